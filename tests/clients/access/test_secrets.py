"""Sessions end at sign-out, and secrets reach no log, other program or other user."""

import contextlib
import http.server
import os
import socket
import subprocess
import threading

import pytest
import requests

from support.admin import call_api, restart_server
from support.common import find_free_port, run_command, wait_until
from support.server import ADMIN_CREDENTIALS, ADMIN_TOKEN, start_nodes


def sign_in(server):
    form = {"user": "admin", "password": ADMIN_TOKEN}
    return requests.post(f"{server.url}/sign-in", data=form, allow_redirects=False, timeout=10).cookies.get_dict()


def get_session_user(server, cookies):
    return requests.get(f"{server.url}/v1/caller", cookies=cookies, timeout=10).json().get("user")


@pytest.mark.stores("sqlite", "postgres")
def test_sign_out_revokes_only_that_session(start_server, store):
    nodes = start_nodes(start_server, store)
    server = nodes[0]
    revoked_session = sign_in(server)
    other_session = sign_in(server)
    assert get_session_user(server, revoked_session) == "admin"
    requests.post(f"{nodes[-1].url}/sign-out", cookies=revoked_session, allow_redirects=False, timeout=10)
    for node in nodes:
        assert [get_session_user(node, revoked_session), get_session_user(node, other_session)] == [None, "admin"]
    restart_server(server)
    assert [get_session_user(server, revoked_session), get_session_user(server, other_session)] == [None, "admin"]


def test_trace_log_contains_no_secret(start_server, monkeypatch):
    monkeypatch.setenv("SIDING_LOG", "trace")
    server = start_server()
    login = server.provision_app()
    link = call_api(server, "POST", "/sign-in-links").json()["url"]
    requests.get(link, headers={"traceparent": f"00-{'1' * 32}-{'1' * 16}-01"}, timeout=10)
    metrics = requests.get(f"{server.url}/metrics", auth=ADMIN_CREDENTIALS, timeout=10).text
    for secret in ADMIN_TOKEN, login.password, link.rsplit(".", 1)[1]:
        assert secret not in server.log_path.read_text() + metrics


@pytest.mark.stores("sqlite")
def test_files_with_secrets_are_private(start_server, tmp_path):
    server = start_server()
    server.provision_app()
    server.run_cli("export", "--output", tmp_path / "export")
    server.run_cli("backup", tmp_path / "backup")
    server.run_cli("restore", tmp_path / "backup", "--data-dir", tmp_path / "restored")
    store_files = list(server.data_directory.parent.glob("queue.db*"))
    assert store_files
    for path in [*store_files, server.data_directory, *tmp_path.iterdir(), tmp_path / "restored" / "siding.db"]:
        assert path.stat().st_mode & 0o077 == 0, path


@contextlib.contextmanager
def start_other_program(port=0, redirect_url=None):
    """Yields the URL of an HTTP server and the `Authorization` headers that it receives."""
    authorization_headers = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            authorization_headers.append(self.headers["Authorization"])
            self.send_response(307 if redirect_url else 404)
            self.send_header("Location", redirect_url)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", port), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{http_server.server_port}", authorization_headers
        finally:
            http_server.shutdown()


class TokenFileServer:
    """A server without SIDING_TOKEN, which writes its admin token to the data directory."""

    def __init__(self, data_directory):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {"SIDING_DATA_DIR": str(data_directory)}
        command = [os.environ["SIDING_BIN"], "--http", f"127.0.0.1:{self.port}", "--amqp", "off"]
        self.process = subprocess.Popen(command, env=os.environ | self.env)

    def run_cli(self, url, *arguments, **env):
        return run_command(os.environ["SIDING_BIN"], *arguments, env=self.env | {"SIDING_URL": url} | env, check=False)

    def kill_process(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def token_file_server(tmp_path):
    server = TokenFileServer(tmp_path)
    try:
        wait_until(lambda: server.run_cli(server.url, "health").returncode == 0)
        yield server
    finally:
        server.kill_process()


def test_cli_sends_token_file_to_its_server_without_proxy(token_file_server):
    with start_other_program() as (proxy_url, authorization_headers):
        for host in "127.0.0.1", "localhost", "[::ffff:127.0.0.1]":
            result = token_file_server.run_cli(
                f"http://{host}:{token_file_server.port}", "export", http_proxy=proxy_url, no_proxy=""
            )
            assert result.returncode == 0, result.stderr
        assert authorization_headers == []


def test_cli_withholds_token_file_from_other_program(token_file_server):
    with start_other_program(redirect_url=token_file_server.url) as (url, authorization_headers):
        assert token_file_server.run_cli(url, "queues", "list").returncode == 1
        assert token_file_server.run_cli(url, "health").returncode == 1
        result = token_file_server.run_cli("http://127.0.0.2:1", "queues", "list", http_proxy=url, no_proxy="")
        assert result.returncode == 1
        assert set(authorization_headers) == {None}


def test_cli_withholds_token_file_after_port_changes_owner(token_file_server):
    token_file_server.kill_process()
    with start_other_program(token_file_server.port) as (url, authorization_headers):
        assert "does not own the data directory" in token_file_server.run_cli(url, "queues", "list").stderr
        assert authorization_headers == []


def test_running_command_withholds_token_file_after_port_changes_owner(token_file_server):
    assert token_file_server.run_cli(token_file_server.url, "queues", "create", "shop", "orders").returncode == 0
    command = [os.environ["SIDING_BIN"], "run", "shop", "--", "sh", "-c", "echo started; exec sleep 60"]
    env = os.environ | token_file_server.env | {"SIDING_URL": token_file_server.url}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            token_file_server.kill_process()
            with socket.create_server(("127.0.0.1", token_file_server.port)) as listener:
                listener.settimeout(30)
                connection, _ = listener.accept()
                with connection:
                    assert connection.recv(4096) == b""
        finally:
            process.terminate()
