"""Anonymous access depends on the uid that owns the client's socket."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest
import requests
from botocore.exceptions import ClientError
from pika.exceptions import ProbableAuthenticationError

from support.server import ADMIN_CREDENTIALS, ADMIN_TOKEN
from support.sqs import make_json_client

pytestmark = [
    pytest.mark.stores("memory"),
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a client as another user"),
]

OTHER_UID = 65534

# Relays bytes and adds no header, like nginx with only `proxy_pass`.
PROXY_SOURCE = """
import encodings.idna, os, socket, sys, threading

def copy_bytes(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)

os.setuid(int(sys.argv[1]))
listener = socket.create_server(("127.0.0.1", 0), backlog=512)
print(listener.getsockname()[1], flush=True)
while True:
    client, _ = listener.accept()
    upstream = socket.create_connection((sys.argv[2], int(sys.argv[3])))
    for pair in (client, upstream), (upstream, client):
        threading.Thread(target=copy_bytes, args=pair, daemon=True).start()
"""


@contextlib.contextmanager
def start_proxy(uid, host, port):
    command = [sys.executable, "-c", PROXY_SOURCE, str(uid), host, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def skip_without_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback address")


@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_http_refuses_other_uid_without_credentials(server, host):
    if ":" in host:
        skip_without_ipv6()
    with start_proxy(OTHER_UID, host, server.http_port) as port:
        url = f"http://127.0.0.1:{port}"
        for path in ["/stats", "/v1/queues", "/metrics", "/"]:
            assert requests.get(url + path, timeout=10).status_code == 401, path
            assert requests.get(url + path, auth=ADMIN_CREDENTIALS, timeout=10).status_code == 200, path
            assert requests.get(server.url + path, timeout=10).status_code == 200, path
        assert requests.get(f"{url}/healthz", timeout=10).status_code == 200
        assert f"uid {OTHER_UID}" in requests.post(f"{url}/purge", timeout=10).json()["error"]
        with pytest.raises(ClientError, match=f"uid {OTHER_UID}"):
            make_json_client(url).list_queues()


def test_amqp_refuses_guest_from_other_uid(server):
    with start_proxy(OTHER_UID, "127.0.0.1", server.amqp_port) as port:
        with pytest.raises(ProbableAuthenticationError, match=f"uid {OTHER_UID}.*admin token"):
            pika.BlockingConnection(pika.URLParameters(f"amqp://guest:guest@127.0.0.1:{port}"))
        pika.BlockingConnection(pika.URLParameters(f"amqp://admin:{ADMIN_TOKEN}@127.0.0.1:{port}")).close()
    pika.BlockingConnection(pika.URLParameters(server.amqp_url)).close()


def test_allow_anonymous_accepts_other_uid(start_server):
    server = start_server("--allow-anonymous")
    with start_proxy(OTHER_UID, "127.0.0.1", server.http_port) as port:
        assert requests.get(f"http://127.0.0.1:{port}/stats", timeout=10).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_lookup_needs_no_free_file_descriptor(start_server):
    server = start_server()
    with requests.Session() as session:
        assert session.get(f"{server.url}/healthz", timeout=10).status_code == 200
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        status = session.get(f"{server.url}/v1/caller", timeout=10).status_code
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
    assert status == 200


def test_concurrent_connections_keep_their_own_uid(server):
    with start_proxy(OTHER_UID, "127.0.0.1", server.http_port) as port, ThreadPoolExecutor(32) as pool:
        urls = [f"http://127.0.0.1:{port}/v1/caller", f"{server.url}/v1/caller"] * 100
        statuses = pool.map(lambda url: requests.get(url, timeout=10).status_code, urls)
        assert list(statuses) == [401, 200] * 100
