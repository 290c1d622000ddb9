"""TLS on the HTTP and AMQP ports, with a certificate from a private certificate authority."""

import contextlib
import json
import os
import ssl

import boto3
import pika
import pytest
import requests
from pika.exceptions import AMQPConnectionError

from support.common import make_unique_name, run_command
from support.server import ADMIN_TOKEN, Server
from support.sqs import Queue

pytestmark = [pytest.mark.siding_only, pytest.mark.xdist_group("tls")]


class TlsServer(Server):
    def __init__(self, directory):
        self.issuer_certificate = str(directory / "ca")
        issuer_key = str(directory / "ca.key")
        certificate = str(directory / "cert")
        key = str(directory / "key")
        openssl_command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:prime256v1",
            "-nodes",
        ]
        issuer_options = ["-subj", "/CN=Issuer", "-addext", "keyUsage=critical,keyCertSign"]
        run_command(*openssl_command, *issuer_options, "-out", self.issuer_certificate, "-keyout", issuer_key)
        server_options = ["-subj", "/CN=Siding", "-CA", self.issuer_certificate, "-CAkey", issuer_key]
        server_options += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
        run_command(*openssl_command, *server_options, "-out", certificate, "-keyout", key)
        super().__init__("memory", directory, ("--tls-cert", certificate, "--tls-key", key))
        self.url = f"https://127.0.0.1:{self.http_port}"

    def is_healthy(self):
        assert self.is_running, self.log_path.read_text()
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/healthz", verify=self.issuer_certificate, timeout=5).ok
        return False

    def post_json(self, path, body):
        response = requests.post(self.url + path, json=body, verify=self.issuer_certificate, timeout=10)
        response.raise_for_status()
        return response.json()

    def run_cli(self, *arguments, check=True, trust_issuer=True):
        trust_variables = {"SSL_CERT_FILE": self.issuer_certificate} if trust_issuer else {}
        environment = {"SIDING_URL": self.url, "SIDING_TOKEN": ADMIN_TOKEN} | trust_variables
        return run_command(os.environ["SIDING_BIN"], *arguments, env=environment, check=check)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = TlsServer(tmp_path_factory.mktemp("tls")).start()
    yield server
    server.stop()


def test_rest_api_works_over_https(server):
    queue = make_unique_name()
    server.post_json(f"/queues/{queue}/send", {"message": "hello"})
    reserve_response = server.post_json(f"/v1/apps/default/queues/{queue}/reserve", {"max": 10})
    assert [message["body"] for message in reserve_response["messages"]] == ["hello"]


def test_boto3_works_over_https_and_receives_https_queue_urls(server):
    queue = Queue.create(boto3.client("sqs", endpoint_url=server.url, verify=server.issuer_certificate))
    assert queue.url.startswith(f"{server.url}/")
    queue.send_body("x" * 100_000)
    assert queue.receive_one()["Body"] == "x" * 100_000


def test_pika_connects_to_provisioned_amqps_url(server):
    url = server.provision_app().amqp_url
    assert url.startswith("amqps://")
    parameters = pika.URLParameters(url)
    parameters.ssl_options = pika.SSLOptions(
        ssl.create_default_context(cafile=server.issuer_certificate), parameters.host
    )
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("", "orders", b"x" * 300_000)
        assert next(channel.consume("orders", inactivity_timeout=10))[2] == b"x" * 300_000


def test_plaintext_connections_fail(server):
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{server.http_port}/healthz", timeout=5)
    with pytest.raises(AMQPConnectionError):
        pika.BlockingConnection(pika.URLParameters(f"amqp://guest:guest@127.0.0.1:{server.amqp_port}"))
    assert server.is_healthy()


def test_cli_trusts_private_issuer_only_with_ssl_cert_file(server):
    app = server.provision_app().app
    untrusted_result = server.run_cli("env", app, "--json", check=False, trust_issuer=False)
    assert untrusted_result.returncode != 0
    assert "SSL_CERT_FILE" in untrusted_result.stderr
    assert "AMQP_URL" in json.loads(server.run_cli("env", app, "--json").stdout)
