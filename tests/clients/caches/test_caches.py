"""Managed Valkey caches, tested with redis-py and ioredis."""

import contextlib
import json
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
import redis
import requests
from redis.backoff import NoBackoff
from redis.retry import Retry

from support.common import (
    find_free_port,
    is_process_running,
    make_unique_name,
    run_node_script,
    wait_until,
    wait_until_equal,
)
from support.server import ADMIN_TOKEN, Server

# Clients connect directly to Valkey, so the store matters only to tests of persisted cache settings. All tests run in
# one pytest worker, because every cache tries port 6379 first and a restarted cache must rebind its previous port.
pytestmark = [pytest.mark.siding_only, pytest.mark.stores("sqlite"), pytest.mark.xdist_group("caches")]
on_every_store = pytest.mark.stores("memory", "sqlite", "postgres")
on_durable_stores = pytest.mark.stores("sqlite", "postgres")

MEBIBYTE = 1 << 20
LARGE_VALUE = b"x" * 100_000
RATE_LIMIT_SCRIPT = """
local used = redis.call('INCR', KEYS[1])
if used == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return used <= tonumber(ARGV[1]) and 1 or 0
"""


class Cache:
    def __init__(self, server, *flags, app=None, name="sessions"):
        self.server = server
        self.app = app or make_unique_name("shop")
        self.name = name
        self.create_result = self.run_cli("create", *flags)
        self.url = self.get_variable("URL")
        self.client = connect_redis(self.url)

    def run_cli(self, command, *flags, check=True):
        return self.server.run_cli("caches", command, self.app, self.name, *flags, check=check)

    def get_variable(self, suffix):
        return self.server.get_app_env(self.app)[f"SIDING_CACHE_{self.name.upper()}_{suffix}"]

    def get_listing(self):
        (listing,) = json.loads(self.server.run_cli("caches", "list", self.app, "--json").stdout)
        return listing

    def get_process_id(self):
        """Returns the Valkey process ID, or None if the connection fails."""
        with contextlib.suppress(redis.ConnectionError):
            return self.client.info("server")["process_id"]
        return None


def connect_redis(url):
    return redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), socket_timeout=10)


def find_files_containing(text, server):
    return [path for path in server.data_directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def cache(server):
    return Cache(server)


@on_every_store
def test_new_cache_is_reachable_at_its_variables_and_requires_password(cache):
    assert cache.client.ping()
    host, port, password = map(cache.get_variable, ("HOST", "PORT", "PASSWORD"))
    assert cache.server.get_app_env(cache.app)["REDIS_URL"] == cache.url == f"redis://default:{password}@{host}:{port}"
    info = cache.client.info()
    assert (info["maxmemory"], info["maxmemory_policy"]) == (192 * MEBIBYTE, "allkeys-lru")
    for url in (f"redis://{host}:{port}", f"redis://default:wrong@{host}:{port}"):
        with pytest.raises(redis.AuthenticationError):
            connect_redis(url).get("key")
    command_line = Path(f"/proc/{cache.get_process_id()}/cmdline").read_text()
    assert password not in command_line + cache.server.log_path.read_text()


def test_redis_py_stores_sessions_and_limits_rate(cache):
    client = cache.client
    check_rate_limit = cache.client.register_script(RATE_LIMIT_SCRIPT)
    client.set("short-lived", "Ada", px=200)
    client.set("long-lived", "Bo", ex=60)
    assert [check_rate_limit(["rate"], [3, 1000]) for _ in range(5)] == [1, 1, 1, 0, 0]
    wait_until_equal([None, b"Bo"], lambda: client.mget("short-lived", "long-lived"))
    assert wait_until(lambda: check_rate_limit(["rate"], [3, 1000]))


def test_ioredis_stores_sessions_and_limits_rate(cache):
    assert run_node_script("cache.js", RATE_LIMIT_SCRIPT, REDIS_URL=cache.url) == {
        "allowed": [1, 1, 1, 0, 0],
        "storedSession": {"name": "Ada"},
        "expiredSession": {},
        "configErrorName": "ReplyError",
    }


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "volatile-lru"])
def test_full_cache_evicts_by_policy(server, policy):
    client = Cache(server, "--memory", "64", "--eviction", policy).client
    client.set("long-lived", LARGE_VALUE)
    for index in range(800):
        client.set(f"filler {index}", LARGE_VALUE, ex=600)
        if policy == "allkeys-lfu":
            client.touch("long-lived")
    info = client.info()
    assert (info["maxmemory_policy"], info["maxmemory"]) == (policy, 48 * MEBIBYTE)
    assert info["evicted_keys"] > 250
    assert info["used_memory"] < 50 * MEBIBYTE
    # The LRU clock has a resolution of one second, too coarse to predict which key allkeys-lru evicts.
    assert policy == "allkeys-lru" or client.exists("long-lived")


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_full_cache_without_evictable_keys_refuses_writes_until_keys_are_deleted(server, policy):
    client = Cache(server, "--memory", "64", "--eviction", policy).client
    with pytest.raises(redis.OutOfMemoryError):
        for index in range(800):
            client.set(index, LARGE_VALUE)
    assert client.dbsize() == index > 300
    assert client.delete(*range(50)) == 50
    assert client.set("again", LARGE_VALUE)


def encode_command(*arguments):
    return b"".join(redis.Connection().pack_command(*arguments))


@pytest.mark.parametrize("client_count", [1, 40])
@pytest.mark.parametrize("workload", ["pipeline", "large reply", "subscription", "incomplete query", "transaction"])
def test_clients_that_do_not_read_evict_no_keys(server, workload, client_count):
    cache = Cache(server, "--memory", "64")
    # Valkey copies values of this size into the output buffer; it may send larger ones by reference.
    value = b"x" * 10_000
    key_count = 2700
    for index in range(key_count):
        cache.client.set(index, value)
    value_count = 8000 // client_count
    request = {
        "pipeline": lambda: encode_command("GET", 0) * value_count,
        "large reply": lambda: encode_command("MGET", *[0] * value_count),
        "subscription": lambda: encode_command("SUBSCRIBE", "news"),
        "incomplete query": lambda: encode_command("DEL", *[value] * value_count)[:-10],
        "transaction": lambda: encode_command("MULTI") + encode_command("SET", 0, value) * value_count,
    }[workload]()
    address = cache.get_variable("HOST"), int(cache.get_variable("PORT"))
    auth_command = encode_command("AUTH", cache.get_variable("PASSWORD"))
    with contextlib.ExitStack() as stack:
        for _ in range(client_count):
            connection = stack.enter_context(socket.create_connection(address, timeout=10))
            connection.sendall(auth_command)
            assert connection.recv(5) == b"+OK\r\n"
            # Valkey disconnects a client whose buffers are too large.
            with contextlib.suppress(ConnectionError):
                connection.sendall(request)
        for _ in range(3000 if workload == "subscription" else 300):
            cache.client.publish("news", value)
        assert cache.client.dbsize() == key_count
        assert cache.client.info()["evicted_keys"] == 0


def test_value_within_size_limit_is_stored_and_oversized_value_evicts_nothing(server):
    client = Cache(server, "--memory", "64").client
    value = os.urandom(64 * MEBIBYTE // 12)
    assert client.set("large", value)
    assert client.get("large") == value
    with pytest.raises(redis.ResponseError, match="maximum allowed size"):
        client.setrange("sparse", 100 * MEBIBYTE, "x")
    with pytest.raises((redis.ConnectionError, redis.ResponseError)):
        client.set("too large", value * 9)
    assert client.keys() == [b"large"]


def test_many_connections_stay_open(cache):
    connections = [connect_redis(cache.url) for _ in range(900)]
    try:
        assert all(connection.set("key", "value") for connection in connections)
        assert cache.client.info()["evicted_clients"] == 0
    finally:
        for connection in connections:
            connection.close()


def test_valkey_inherits_no_server_secret(start_server, monkeypatch, tmp_path):
    # Valkey overwrites its environment with its process title, so a wrapper records it first.
    wrapper_path = tmp_path / "valkey"
    executable = shutil.which("valkey-server") or shutil.which("redis-server")
    wrapper_path.write_text(f'#!/bin/sh\nenv > {tmp_path}/environment\nexec {executable} "$@"\n')
    wrapper_path.chmod(0o755)
    secret = make_unique_name("secret")
    for name in ("SIDING_METRICS_TOKEN", "PGPASSWORD", "DATABASE_URL"):
        monkeypatch.setenv(name, secret)
    Cache(start_server("--cache-program", wrapper_path))
    environment = (tmp_path / "environment").read_text()
    assert "PATH=" in environment
    assert secret not in environment
    assert ADMIN_TOKEN not in environment


def test_variables_reflect_changed_cache_bind(server, cache):
    server.stop()
    server.flags = ("--cache-bind", "127.0.0.2")
    server.start()
    wait_until_equal("running", lambda: cache.get_listing()["state"])
    assert cache.get_variable("HOST") == "127.0.0.2"
    assert connect_redis(cache.get_variable("URL")).ping()


def test_administrative_commands_are_refused(cache, tmp_path):
    process_id = cache.get_process_id()
    for command in [
        ("CONFIG", "SET", "maxmemory", "0"),
        ("CONFIG", "SET", "dir", str(tmp_path)),
        ("CONFIG", "REWRITE"),
        ("ACL", "SETUSER", "default", "+@all"),
        ("MODULE", "LOAD", str(tmp_path / "missing.so")),
        ("REPLICAOF", "NO", "ONE"),
        ("SLAVEOF", "NO", "ONE"),
        ("DEBUG", "SLEEP", "0"),
        ("SAVE",),
        ("BGSAVE",),
        ("SYNC",),
        ("SHUTDOWN", "NOSAVE"),
    ]:
        with pytest.raises(redis.ResponseError, match=r"permissions|not allowed|unknown"):
            cache.client.execute_command(*command)
    assert cache.get_process_id() == process_id


def test_job_library_commands_are_allowed(cache):
    client = cache.client
    assert client.client_setname("worker")
    assert "worker" in [client_info["name"] for client_info in client.client_list()]
    assert client.pipeline().lpush("jobs", "a").zadd("later", {"b": 1}).xadd("events", {"c": 1}).execute()[:2] == [1, 1]
    assert client.brpop("jobs", 1) == (b"jobs", b"a")
    assert client.bzpopmin("later", 1)[1] == b"b"
    assert client.keys("ev*") == [b"events"]
    assert client.evalsha(client.script_load("return 7"), 0) == 7
    with client.pubsub() as subscriber:
        subscriber.psubscribe("news.*")
        subscriber.get_message(timeout=5)
        assert client.publish("news.today", "hello") == 1
    assert client.flushdb()


@pytest.mark.parametrize("persist", [True, False], ids=["persisted", "volatile"])
def test_killed_cache_restarts_with_data_only_if_persisted(server, persist):
    cache = Cache(server, *(["--persist"] if persist else []))
    marker = make_unique_name("marker")
    cache.client.set("key", marker)
    assert bool(find_files_containing(marker, server)) == persist
    old_process_id = cache.get_process_id()
    os.kill(old_process_id, signal.SIGKILL)
    wait_until(lambda: cache.get_process_id() not in (None, old_process_id))
    assert cache.client.get("key") == (marker.encode() if persist else None)


@on_durable_stores
def test_restart_after_sigkill_leaves_one_cache_process_with_data(server):
    cache = Cache(server, "--persist", "--storage", "1", "--eviction", "noeviction")
    cache.client.rpush("jobs", *range(1000))
    old_process_id = cache.get_process_id()
    server.kill()
    server.start()
    # The first response may come from the old process, before Siding has replaced it.
    time.sleep(0.5)
    new_process_id = wait_until(cache.get_process_id)
    assert new_process_id == old_process_id or not is_process_running(old_process_id)
    assert cache.get_variable("URL") == cache.url
    assert cache.client.llen("jobs") == 1000
    server.stop()
    assert not is_process_running(new_process_id)


def test_restored_server_does_not_stop_original_cache_process(server, tmp_path):
    cache = Cache(server, "--persist")
    cache.client.set("job", "kept")
    original_process_id = cache.get_process_id()
    directory = tmp_path / "copy"
    server.run_cli("backup", tmp_path / "backup.tar")
    server.run_cli("restore", tmp_path / "backup.tar", "--data-dir", directory / "data")
    (database,) = (directory / "data").glob("*.db")
    restored_server = Server(f"sqlite:{database}", directory).start()
    try:
        wait_until(lambda: "is in use by another process" in restored_server.log_path.read_text())
        assert cache.get_process_id() == original_process_id
        server.stop()
        assert wait_until(cache.get_process_id, 30) != original_process_id
        assert cache.client.get("job") == b"kept"
    finally:
        restored_server.stop()


@on_durable_stores
def test_password_rotation_keeps_data_and_connections_and_survives_restart(server):
    cache = Cache(server, "--persist")
    cache.client.set("key", "kept")
    client_id = cache.client.client_id()
    cache.run_cli("rotate-password")
    assert cache.client.client_id() == client_id
    for should_restart in (False, True):
        if should_restart:
            server.stop()
            server.start()
        cache.client = connect_redis(cache.get_variable("URL"))
        wait_until(cache.get_process_id)
        assert cache.client.get("key") == b"kept"
        with pytest.raises(redis.AuthenticationError):
            connect_redis(cache.url).get("key")


@on_every_store
def test_delete_requires_confirmation_and_removes_process_files_and_variables(server):
    cache = Cache(server, "--persist", app=server.provision_app().app)
    marker = make_unique_name("marker")
    cache.client.set("key", marker)
    process_id = cache.get_process_id()
    assert cache.run_cli("delete", "--confirm", "other", check=False).returncode != 0
    assert cache.client.get("key") == marker.encode()
    cache.run_cli("delete", "--confirm", "sessions")
    assert is_process_running(process_id) is False
    assert find_files_containing(marker, server) == []
    assert [name for name in server.get_app_env(cache.app) if "CACHE" in name or "REDIS" in name] == []


@pytest.mark.stores("postgres")
def test_another_node_lists_rotates_and_deletes_cache(server, start_server):
    other_node = start_server(same_store_as=server)
    cache = Cache(server, "--persist")
    marker = make_unique_name("marker")
    cache.client.set("key", marker)
    process_id = cache.get_process_id()
    owner_listing = cache.get_listing()
    assert owner_listing["state"] == "running"
    assert owner_listing["node"].endswith(f":{server.http_port}")

    cache.server = other_node
    wait_until(lambda: json.loads(other_node.run_cli("caches", "list", "--json").stdout))
    assert cache.get_listing() == owner_listing | {"state": "elsewhere", "usage": None}

    cache.run_cli("rotate-password")
    cache.client = connect_redis(cache.get_variable("URL"))
    assert wait_until(cache.get_process_id) == process_id
    assert cache.client.get("key") == marker.encode()
    with pytest.raises(redis.AuthenticationError):
        connect_redis(cache.url).get("key")

    assert find_files_containing(marker, server)
    cache.run_cli("delete", "--confirm", "sessions")
    wait_until(lambda: not is_process_running(process_id))
    wait_until_equal([], lambda: list(server.data_directory.rglob("*.aof")))
    for node in server, other_node:
        assert json.loads(node.run_cli("caches", "list", "--json").stdout) == []


@on_durable_stores
def test_listing_shows_new_node_name_after_port_change(server, cache):
    hostname = cache.get_listing()["node"].removesuffix(f":{server.http_port}")
    server.stop()
    server.http_port = find_free_port()
    server.url = f"http://127.0.0.1:{server.http_port}"
    server.start()
    wait_until_equal("running", lambda: cache.get_listing()["state"])
    assert cache.get_listing()["node"] == f"{hostname}:{server.http_port}"


def test_cache_near_storage_limit_compacts_then_refuses_writes(server):
    cache = Cache(server, "--persist", "--storage", "1")
    client = cache.client
    storage_limit = cache.get_listing()["storage_bytes"]
    client.set("spare", "a")
    for _ in range(20):
        client.set("key", LARGE_VALUE)
    (aof_path,) = server.data_directory.rglob("*.incr.aof")
    # A sparse file counts at its apparent size, which avoids writing a gigabyte.
    padding_file = aof_path.with_name("padding")
    padding_file.touch()

    os.truncate(padding_file, storage_limit * 3 // 4)
    wait_until(lambda: not aof_path.exists())
    assert cache.get_listing()["state"] == "running"
    assert client.set("early", "a")

    os.truncate(padding_file, storage_limit * 17 // 20)
    wait_until_equal("refusing_writes", lambda: cache.get_listing()["state"])
    with pytest.raises(redis.exceptions.NoPermissionError):
        client.set("late", "a")
    assert client.get("key") == LARGE_VALUE
    assert client.delete("spare") == 1

    padding_file.unlink()
    wait_until_equal("running", lambda: cache.get_listing()["state"])
    assert client.set("late", "a")


def test_redis_url_refers_to_first_or_default_cache(server, cache):
    second_cache = Cache(server, app=cache.app, name="jobs")
    assert "sessions" in second_cache.create_result.stdout + second_cache.create_result.stderr
    assert server.get_app_env(cache.app)["REDIS_URL"] == cache.url != second_cache.url
    third_cache = Cache(server, "--default", app=cache.app, name="pages")
    assert server.get_app_env(cache.app)["REDIS_URL"] == third_cache.url
    listings = json.loads(server.run_cli("caches", "list", cache.app, "--json").stdout)
    assert sorted(listing["name"] for listing in listings) == ["jobs", "pages", "sessions"]
    metrics = requests.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}).text
    assert 'cache="pages"' in metrics


def test_create_with_invalid_options_creates_nothing(server):
    app = server.provision_app().app
    for flags in ["--memory 63", "--memory 4097", "--eviction random", "--storage 5", "--persist --storage 21"]:
        assert server.run_cli("caches", "create", app, "jobs", *flags.split(), check=False).returncode != 0, flags
    assert json.loads(server.run_cli("caches", "list", app, "--json").stdout) == []
