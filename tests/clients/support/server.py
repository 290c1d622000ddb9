"""Starts and controls the Siding binary under test."""

import contextlib
import json
import os
import subprocess
import urllib.request
from dataclasses import dataclass

from support.common import find_free_port, make_unique_name, run_command, wait_until

ADMIN_TOKEN = "token-for-the-client-tests"
ADMIN_CREDENTIALS = ("admin", ADMIN_TOKEN)

# Removes the developer's settings from the environment that the server under test inherits.
for _name in list(os.environ):
    _is_test_setting = _name == "SIDING_BIN" or _name.startswith("SIDING_TEST_")
    if not _is_test_setting and (
        _name == "PORT" or _name.startswith(("SIDING_", "QUEUE_", "RAILWAY_", "AWS_", "CELERY_"))
    ):
        del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_REGION="us-east-1",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    no_proxy="127.0.0.1,localhost",
)


def make_store_url(store, directory):
    if store == "postgres":
        return f"{os.environ['SIDING_TEST_POSTGRES']}?siding_schema={make_unique_name('clients_')}"
    return f"sqlite:{directory / 'queue.db'}" if store == "sqlite" else store


@dataclass
class PeerServer:
    url: str
    amqp_url: str


@dataclass
class ProvisionedApp:
    """An app with one queue, `orders`. `env` is the output of `siding env`."""

    app: str
    env: dict

    @property
    def user(self):
        return self.env["SIDING_QUEUE_ORDERS_USER"]

    @property
    def password(self):
        return self.env["SIDING_QUEUE_ORDERS_PASSWORD"]

    @property
    def amqp_url(self):
        return self.env["AMQP_URL"]


class Server:
    def __init__(self, store_url, directory, flags=()):
        self.store_url = store_url
        self.flags = flags
        self.data_directory = directory / "data"
        self.log_path = directory / "server.log"
        self.http_port = find_free_port()
        self.amqp_port = find_free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.amqp_url = f"amqp://guest:guest@127.0.0.1:{self.amqp_port}"
        self.process = None
        self.log_offset = 0

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        command = [os.environ["SIDING_BIN"], "serve", "--store", self.store_url, "--data-dir", self.data_directory]
        command += ["--http", f"127.0.0.1:{self.http_port}", "--amqp", f"127.0.0.1:{self.amqp_port}", *self.flags]
        with self.log_path.open("a") as log_file:
            environment = os.environ | {"SIDING_TOKEN": ADMIN_TOKEN}
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
            )
        try:
            wait_until(self.is_healthy, 30)
        except BaseException:
            self.kill()
            raise
        return self

    def is_healthy(self):
        assert self.is_running, self.log_path.read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/healthz", timeout=5):
            return True
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.is_running:
            self.process.terminate()
            try:
                assert self.process.wait(30) == 0, self.log_path.read_text()
            finally:
                self.kill()
        self.check_log()

    def check_log(self):
        """Prints the new log output for pytest's failure report, and asserts that it contains no panic or token."""
        with self.log_path.open(errors="replace") as log_file:
            log_file.seek(self.log_offset)
            new_output = log_file.read()
            self.log_offset = log_file.tell()
        print(new_output[-3000:], end="")
        assert "panicked at" not in new_output
        assert ADMIN_TOKEN not in new_output

    def run_cli(self, *arguments, check=True):
        environment = {"SIDING_URL": self.url, "SIDING_TOKEN": ADMIN_TOKEN}
        return run_command(os.environ["SIDING_BIN"], *arguments, env=environment, check=check)

    def get_app_env(self, app):
        return json.loads(self.run_cli("env", app, "--json").stdout)

    def provision_app(self, *flags):
        app = make_unique_name("shop")
        self.run_cli("queues", "create", app, "orders", *flags)
        return ProvisionedApp(app, self.get_app_env(app))


def start_nodes(start_server, store):
    """Starts two nodes if `store` is Postgres, and otherwise one."""
    first_node = start_server()
    return [first_node, start_server(same_store_as=first_node)] if store == "postgres" else [first_node]
