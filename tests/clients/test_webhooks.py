"""Webhook delivery, observed by an HTTP receiver on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pika
import pytest
import requests

from support.admin import call_api
from support.common import find_free_port, make_unique_name, wait_until, wait_until_equal
from support.server import ADMIN_CREDENTIALS
from support.sqs import Queue, make_json_client, make_redrive_policy

pytestmark = pytest.mark.siding_only

# Long enough for a webhook that is wrongly active to send a request.
IDLE_SECONDS = 0.3


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, headers = self.server.response
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as receiver:
        receiver.url = f"http://127.0.0.1:{receiver.server_port}/hook"
        receiver.response = (200, {})
        receiver.bodies = []
        threading.Thread(target=receiver.serve_forever, args=(0.02,)).start()
        yield receiver
        receiver.shutdown()


def call_queue_api(server, method, path, body=None, app="default"):
    response = call_api(server, method, f"/apps/{app}/queues/{path}", body)
    return response.json() if response.content else None


def push_messages(server, queue_name, *bodies, app="default"):
    call_queue_api(server, "POST", f"{queue_name}/messages", {"messages": [{"body": body} for body in bodies]}, app)


def list_messages(server, queue_name, app="default"):
    return call_queue_api(server, "GET", f"{queue_name}/messages", app=app)["messages"]


def is_paused(server, queue_name):
    return call_queue_api(server, "GET", f"{queue_name}/webhook").get("paused")


def create_queue(server, protocol, queue_name):
    if protocol == "amqp":
        with pika.BlockingConnection(pika.URLParameters(server.amqp_url)) as connection:
            connection.channel().queue_declare(queue_name, durable=True)
    elif protocol == "sqs":
        Queue.create(make_json_client(server.url), queue_name)
    elif protocol == "simple":
        requests.post(f"{server.url}/queues/{queue_name}/receive").raise_for_status()
    else:
        call_queue_api(server, "PUT", queue_name)


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("protocol", "headers"),
    [
        ("amqp", {}),
        ("amqp", {"Retry-After": "1"}),
        ("sqs", {}),
        ("simple", {}),
        ("native", {"Retry-After": "0"}),
        ("native", {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
    ],
)
def test_failed_delivery_waits_at_least_backoff(server, receiver, protocol, headers):
    queue_name = make_unique_name()
    receiver.response = (503, headers)
    create_queue(server, protocol, queue_name)
    call_queue_api(server, "PUT", f"{queue_name}/webhook", {"url": receiver.url})
    push_messages(server, queue_name, "a")
    wait_until(lambda: receiver.bodies)
    time.sleep(IDLE_SECONDS + (1 if headers.get("Retry-After") == "1" else 0))
    assert receiver.bodies == ["a"]
    messages = list_messages(server, queue_name)
    assert [(message["state"], message["failures"]) for message in messages] == [("delayed", 1)]
    call_queue_api(server, "DELETE", queue_name)


def test_status_410_pauses_webhook_and_counts_no_failure(server, receiver):
    # This queue dead-letters a message after one delivery, even one that did not fail.
    sqs = make_json_client(server.url)
    queue_name = Queue.create(sqs, RedrivePolicy=make_redrive_policy(Queue.create(sqs), 1)).name
    bodies = [f"{index:02}" for index in range(50)]
    push_messages(server, queue_name, *bodies)
    receiver.response = (410, {})
    call_queue_api(server, "PUT", f"{queue_name}/webhook", {"url": receiver.url, "concurrency": 4})
    wait_until(lambda: is_paused(server, queue_name))
    wait_until_equal(50, lambda: call_queue_api(server, "GET", queue_name)["counts"]["ready"])
    assert not any("failures" in message or "deliveries" in message for message in list_messages(server, queue_name))
    assert len(receiver.bodies) <= 4
    assert json.loads(server.run_cli("webhooks", "show", "default", queue_name).stdout)["paused"] is True

    receiver.bodies.clear()
    receiver.response = (200, {})
    server.run_cli("webhooks", "resume", "default", queue_name)
    wait_until_equal([], lambda: list_messages(server, queue_name))
    assert sorted(receiver.bodies) == bodies
    assert is_paused(server, queue_name) is False


@pytest.mark.stores("sqlite", "postgres")
def test_pause_survives_restart_and_applies_to_every_node(start_server, store, receiver, tmp_path):
    settings_path = tmp_path / "siding.toml"
    settings_path.write_text(f'[[queues]]\napp = "default"\nname = "hooks"\nwebhook = {{ url = "{receiver.url}" }}\n')
    server = start_server("--config", settings_path)
    other_node = start_server(same_store_as=server) if store == "postgres" else server
    receiver.response = (410, {})
    push_messages(server, "hooks", "a")
    wait_until(lambda: is_paused(other_node, "hooks"))
    server.stop()
    receiver.response = (200, {})
    server.start()
    push_messages(other_node, "hooks", "b")
    time.sleep(IDLE_SECONDS)
    assert [message["body"] for message in list_messages(server, "hooks")] == ["a", "b"]

    call_queue_api(other_node, "PUT", "hooks/webhook", {"url": receiver.url})
    wait_until_equal([], lambda: list_messages(server, "hooks"))


@pytest.mark.parametrize("is_imported", [False, True])
def test_webhook_does_not_apply_to_recreated_queue(server, receiver, is_imported):
    queue_name = make_unique_name()
    if is_imported:
        webhook = {"url": receiver.url, "secret": "whsec_" + "A" * 32}
        lines = [
            {"siding_export": {"version": 1}},
            {"queue": {"app": "default", "name": queue_name, "id": "1", "settings": {}}},
            {"document": {"key": {"kind": "webhook", "app": "default", "name": queue_name}, "value": webhook}},
            {"end": {"messages": 0}},
        ]
        export = "\n".join(map(json.dumps, lines))
        requests.post(f"{server.url}/v1/import", export, auth=ADMIN_CREDENTIALS).raise_for_status()
    else:
        create_queue(server, "native", queue_name)
        call_queue_api(server, "PUT", f"{queue_name}/webhook", {"url": receiver.url})
    push_messages(server, queue_name, "old")
    wait_until(lambda: receiver.bodies)

    with pika.BlockingConnection(pika.URLParameters(server.amqp_url)) as connection:
        channel = connection.channel()
        # The delete and the declare are pipelined, so the server can observe both changes at once.
        channel._impl.queue_delete(queue_name)
        channel.queue_declare(queue_name, durable=True)
    push_messages(server, queue_name, "new")
    time.sleep(IDLE_SECONDS)
    assert receiver.bodies == ["old"]
    response = requests.get(f"{server.url}/v1/apps/default/queues/{queue_name}/webhook", auth=ADMIN_CREDENTIALS)
    assert response.status_code == 404


@pytest.mark.stores("memory")
def test_webhook_credentials_are_shown_only_to_admin(start_server, monkeypatch):
    monkeypatch.setenv("SIDING_LOG", "debug")
    server = start_server()
    provisioned = server.provision_app()
    address = f"127.0.0.1:{find_free_port()}"
    url = f"http://hidden-user:hidden-password@{address}/hidden-path?token=hidden-query"
    secret = call_queue_api(server, "PUT", "orders/webhook", {"url": url}, provisioned.app)["secret"]
    push_messages(server, "orders", "a", app=provisioned.app)
    last_error = wait_until(lambda: list_messages(server, "orders", provisioned.app)[0].get("last_error"))
    assert "refused" in last_error

    texts = [last_error, server.log_path.read_text()]
    for path in [f"/v1/apps/{provisioned.app}/queues/orders/webhook", "/webhooks?reveal=secrets"]:
        admin_text = requests.get(server.url + path, auth=ADMIN_CREDENTIALS).text
        assert url in admin_text
        assert secret in admin_text
        login_text = requests.get(server.url + path, auth=(provisioned.user, provisioned.password)).text
        assert address in login_text
        texts.append(login_text)
    assert [text for text in texts if "hidden-" in text or secret in text] == []
