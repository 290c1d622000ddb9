"""Only the admin may delete a provisioned queue or its dead-letter queue, on any protocol."""

import pika
import pytest
import requests
from botocore.exceptions import ClientError
from pika.exceptions import ChannelClosedByBroker

from support.admin import call_api
from support.common import make_unique_name
from support.server import ADMIN_CREDENTIALS
from support.sqs import make_json_client

pytestmark = pytest.mark.siding_only


def delete_with_native_api(server, app, name, credentials):
    response = requests.delete(f"{server.url}/v1/apps/{app}/queues/{name}", auth=credentials, timeout=10)
    return None if response.ok else response.json()["error"]


def delete_with_remove_route(server, app, name, credentials):
    url = f"{server.url}/v1/apps/{app}/queues/{name}/remove"
    response = requests.post(url, json={"confirm": name}, auth=credentials, timeout=10)
    return None if response.ok else response.json()["error"]


def delete_with_sqs(server, app, name, credentials):
    account = call_api(server, "PUT", f"/apps/{app}").json()["account"]
    try:
        make_json_client(server.url, *credentials or ()).delete_queue(QueueUrl=f"{server.url}/{account}/{name}")
    except ClientError as error:
        return str(error)
    return None


def delete_with_amqp(server, app, name, credentials):
    login = pika.PlainCredentials(*credentials or ("guest", "guest"))
    parameters = pika.ConnectionParameters("127.0.0.1", server.amqp_port, "/" if app == "default" else app, login)
    with pika.BlockingConnection(parameters) as connection:
        try:
            connection.channel().queue_delete(name)
        except ChannelClosedByBroker as error:
            assert error.reply_code == 403
            return error.reply_text
    return None


@pytest.mark.parametrize(
    "delete_queue", [delete_with_native_api, delete_with_remove_route, delete_with_sqs, delete_with_amqp]
)
@pytest.mark.parametrize("is_anonymous", [False, True])
def test_only_admin_deletes_provisioned_queue(server, delete_queue, is_anonymous):
    app = "default" if is_anonymous else make_unique_name("shop")
    name = make_unique_name()
    login = call_api(server, "POST", f"/apps/{app}/queues", {"name": name}).json()
    credentials = None if is_anonymous else (login["user"], login["password"])

    for protected_name in name, f"{name}.dead":
        assert "only the admin" in (delete_queue(server, app, protected_name, credentials) or "deleted")
    call_api(
        server, "PATCH", f"/apps/{app}/queues/{name}", {"dead_letters": {"to": "queue", "name": make_unique_name()}}
    )
    assert "only the admin" in (delete_queue(server, app, f"{name}.dead", credentials) or "deleted")

    unprotected_name = make_unique_name()
    unprotected_url = f"{server.url}/v1/apps/{app}/queues/{unprotected_name}"
    requests.put(unprotected_url, json={}, auth=credentials, timeout=10).raise_for_status()
    assert delete_queue(server, app, unprotected_name, credentials) is None
    assert delete_queue(server, app, name, ADMIN_CREDENTIALS) is None
