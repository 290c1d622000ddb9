"""Sends every HTTP route, SQS action and AMQP method to the app `shop` as principals that are not authorized for it.

Each protocol has a table, which must list exactly the operations that the server implements.
"""

import base64
import contextlib
import enum
import http.client
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import botocore
import botocore.exceptions
import pytest
from pika import frame, spec

from faults.harness import surface
from faults.harness.clients import create_query_session, create_sqs_client
from faults.harness.http_client import build_basic_auth_headers, build_bearer_headers, build_queue_path
from faults.harness.server import TOKEN, Server
from faults.harness.sockets import AMQP_PROTOCOL_HEADER, build_amqp_handshake, encode_amqp_methods, exchange_amqp_frames
from faults.harness.system import create_temporary_directory

SECRET = "only-for-shop"
METRICS_TOKEN = "token-for-metrics"
OWNER_LOGIN = "shop-user", "shop-password"
OTHER_APP_LOGIN = "blog-user", "blog-password"
UNAUTHORIZED_LOGINS = {
    "no login": None,
    "wrong password": (OWNER_LOGIN[0], "wrong"),
    "other app login": OTHER_APP_LOGIN,
}
PATH_PARAMETERS = {
    "app": "shop",
    "queue": "orders",
    "name": "orders",
    "user": OWNER_LOGIN[0],
    "cache": "tills",
    "schedule": "stocktake",
}


class AccessPolicy(enum.Enum):
    # Intentionally public, with the same response for every principal.
    PUBLIC = enum.auto()
    # Intentionally public: the sign-in form and sign-out. Neither creates a session.
    SESSION = enum.auto()
    # Authenticates with the secret in the form or path, regardless of the principal.
    SIGN_IN = enum.auto()
    # Available to any login, and scoped to the app of that login.
    OWN_APP = enum.auto()
    FORBIDDEN = enum.auto()
    # Denied with 404, to hide whether the resource exists.
    HIDDEN = enum.auto()


APP_PATH = "/v1/apps/{app}"
QUEUE_PATH = "/v1/apps/{app}/queues/{queue}"
# By method, the paths relative to the root, to `APP_PATH` and to `QUEUE_PATH`.
_NATIVE_ROUTES = {
    "GET": (
        "/v1/export /v1/backup",
        "env logins schedules caches caches/{cache}",
        ". messages messages/{id} dead webhook",
    ),
    "POST": (
        "/v1/import /v1/import/rabbitmq",
        "queues caches logins/{user}/rotate-password caches/{cache}/rotate-password",
        "messages reserve settle purge remove rotate-password dead/replay dead/discard dead/{id}/replay webhook/resume",
    ),
    "PUT": ("", ". logins/{user} schedules/{schedule}", ". webhook"),
    "PATCH": ("", "", ". caps"),
    "DELETE": ("", ". logins/{user} schedules/{schedule} caches/{cache}", ". messages/{id} webhook"),
}
_SIMPLE_ROUTES = {"POST": "send receive delete extend purge", "GET": "stats config"}
_QUEUE_PAGES = ". messages messages/{id} messages/{id}/body dead dead/{id} settings connect"


def expand_paths(base: str, names: str) -> list[str]:
    """Joins `base` to each whitespace-separated name in `names`. The name `.` means `base` itself."""
    return [base if name == "." else f"{base}/{name}" if base else name for name in names.split()]


# The console's buttons and forms have no routes of their own: they call `/v1` with the session's cookie.
ROUTES = {
    **{
        ("GET", path): AccessPolicy.PUBLIC
        for path in ["/healthz", *expand_paths("/assets", "console.css console.js icon.svg")]
    },
    ("GET", "/sign-in"): AccessPolicy.SESSION,
    ("POST", "/sign-out"): AccessPolicy.SESSION,
    ("POST", "/sign-in"): AccessPolicy.SIGN_IN,
    ("GET", "/sign-in/{ticket}"): AccessPolicy.SIGN_IN,
    **{
        (method, path): AccessPolicy.FORBIDDEN
        for method, groups in _NATIVE_ROUTES.items()
        for base, names in zip(("", APP_PATH, QUEUE_PATH), groups, strict=True)
        for path in expand_paths(base, names)
    },
    **{("GET", path): AccessPolicy.OWN_APP for path in expand_paths("/v1", "caller apps queues caches openapi.json")},
    ("GET", "/v1/queues?app={app}"): AccessPolicy.FORBIDDEN,
    ("POST", "/v1/sign-in-links"): AccessPolicy.OWN_APP,
    ("GET", "/metrics"): AccessPolicy.OWN_APP,
    **{
        (method, f"{base}/{name}"): AccessPolicy.OWN_APP
        for method, names in _SIMPLE_ROUTES.items()
        for name in names.split()
        for base in ("", "/queues/{name}")
    },
    **{("GET", path): AccessPolicy.OWN_APP for path in expand_paths("", "/ /schedules /webhooks /caches /logins")},
    **{("GET", path): AccessPolicy.FORBIDDEN for path in expand_paths("/apps/{app}/queues/{queue}", _QUEUE_PAGES)},
    ("GET", "/logins/{user}"): AccessPolicy.HIDDEN,
}

# The error code for another app's login. `None` means that the action succeeds, scoped to that login's app.
SQS_ACTIONS = {
    **dict.fromkeys(expand_paths("", "CreateQueue ListQueues")),
    "GetQueueUrl": "AWS.SimpleQueueService.NonExistentQueue",
    **dict.fromkeys(
        expand_paths(
            "",
            """SendMessage SendMessageBatch ReceiveMessage DeleteMessage DeleteMessageBatch ChangeMessageVisibility
            ChangeMessageVisibilityBatch DeleteQueue PurgeQueue GetQueueAttributes SetQueueAttributes
            ListDeadLetterSourceQueues TagQueue UntagQueue ListQueueTags AddPermission RemovePermission""",
        ),
        "InvalidAddress",
    ),
    **dict.fromkeys(
        expand_paths("", "StartMessageMoveTask ListMessageMoveTasks CancelMessageMoveTask"), "ResourceNotFoundException"
    ),
}

# A virtual host is chosen once, in the handshake, so no method is public and none can address another app.
AMQP_METHODS = [
    getattr(getattr(spec, class_name), name)
    for class_name, names in {
        "Connection": "StartOk TuneOk Open UpdateSecret Close CloseOk",
        "Channel": "Open Flow Close CloseOk",
        "Access": "Request",
        "Exchange": "Declare Delete Bind Unbind",
        "Queue": "Declare Bind Unbind Purge Delete",
        "Basic": "Qos Consume Cancel CancelOk Publish Get Ack Reject Nack Recover RecoverAsync",
        "Confirm": "Select",
        "Tx": "Select Commit Rollback",
    }.items()
    for name in names.split()
]


@dataclass
class HttpResponse:
    status: int
    headers: http.client.HTTPMessage
    body: str

    @property
    def cookie(self) -> str:
        """The `name=value` pair, or an empty string if the response creates no session."""
        pair = self.headers.get("Set-Cookie", "").split(";")[0]
        return "" if pair.endswith("=") else pair


@dataclass
class ProtectedApp:
    server: Server
    message_id: str
    sqs_url: str

    def snapshot_state(self) -> list[object]:
        counts = self.server.request_json("GET", build_queue_path("orders", "shop"))["counts"]
        message_counts = [counts[state] for state in ("ready", "in_flight")]
        return [
            message_counts,
            *(self.server.send_request("GET", path).text for path in ("/v1/export?app=shop", "/v1/apps/shop/env")),
        ]

    def build_path(self, route: str, **names: str) -> str:
        return route.format(**PATH_PARAMETERS | {"id": self.message_id, "ticket": "forged"} | names)

    def send_request(
        self, method: str, path: str, headers: Mapping[str, str], form: Mapping[str, str] | None = None
    ) -> HttpResponse:
        content_headers = {"Content-Type": "application/x-www-form-urlencoded"} if form else {}
        with contextlib.closing(http.client.HTTPConnection(*self.server.http_address, timeout=30)) as connection:
            connection.request(method, path, urlencode(form) if form else None, {**headers, **content_headers})
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read().decode(errors="replace"))

    def sign_in(self, user: str, password: str) -> HttpResponse:
        return self.send_request("POST", "/sign-in", {}, {"user": user, "password": password})

    def find_leaked_secrets(self, response: HttpResponse, path: str) -> list[str]:
        """Returns the app's secrets that appear in `response`, except those that the request's `path` contains."""
        secrets = [
            SECRET,
            *OWNER_LOGIN,
            TOKEN,
            METRICS_TOKEN,
            PATH_PARAMETERS["cache"],
            PATH_PARAMETERS["schedule"],
            self.message_id,
        ]
        text = f"{response.headers}{response.body}"
        return [secret for secret in secrets if secret not in path and re.search(rf"\b{secret}\b", text)]


@pytest.fixture(scope="module")
def shared_protected_app() -> Iterator[ProtectedApp]:
    env = {"SIDING_ADVERTISE_HOST": "localhost", "SIDING_METRICS_TOKEN": METRICS_TOKEN}
    with create_temporary_directory() as temporary_directory, Server(temporary_directory, env=env) as server:
        server.wait_until_ready()
        for app in "shop", "blog":
            server.request_json("PUT", f"/v1/apps/{app}/logins/{app}-user", {"password": f"{app}-password"})
        for name in "orders", SECRET:
            server.request_json("PUT", build_queue_path(name, "shop"))
        server.request_json("POST", "/v1/apps/shop/caches", {"name": PATH_PARAMETERS["cache"]})
        server.request_json("PUT", f"{build_queue_path(SECRET, 'shop')}/webhook", {"url": f"{server.url}/{SECRET}"})
        schedule = {"queue": "orders", "timing": {"every_seconds": 86400}, "message": {"body": SECRET}}
        server.request_json("PUT", f"/v1/apps/shop/schedules/{PATH_PARAMETERS['schedule']}", schedule)
        push_response = server.request_json(
            "POST", f"{build_queue_path('orders', 'shop')}/messages", {"messages": [{"body": SECRET}]}
        )
        url = create_sqs_client(server, *OWNER_LOGIN).get_queue_url(QueueName="orders")["QueueUrl"]
        yield ProtectedApp(server, push_response["results"][0]["id"], url)
        server.stop()


@pytest.fixture
def protected_app(shared_protected_app: ProtectedApp) -> Iterator[ProtectedApp]:
    initial_state = shared_protected_app.snapshot_state()
    assert SECRET in str(initial_state)
    yield shared_protected_app
    assert shared_protected_app.snapshot_state() == initial_state


def test_route_table_lists_every_http_route(protected_app: ProtectedApp) -> None:
    """Takes the paths from the source and the OpenAPI document, and probes the server for the methods of each."""
    paths = surface.find_http_paths() | set(protected_app.server.request_json("GET", "/v1/openapi.json")["paths"])
    served_routes = {
        (method, path)
        for path in paths
        for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE")
        if protected_app.send_request(method, re.sub(r"\{.*?\}", "a", path), {}).status != 405
    }
    # A route for GET serves HEAD with the same handler.
    served_routes -= {("HEAD", path) for method, path in served_routes if method == "GET"}
    assert served_routes == {(method, path.split("?")[0]) for method, path in ROUTES}


def test_action_table_lists_every_sqs_action() -> None:
    assert surface.find_sqs_actions() == set(SQS_ACTIONS)


def test_method_table_lists_every_amqp_method() -> None:
    assert surface.find_amqp_methods() == {divmod(method_class.INDEX, 1 << 16) for method_class in AMQP_METHODS}


def build_credential_headers(protected_app: ProtectedApp, principal: str) -> dict[str, str]:
    other_app_cookie = protected_app.sign_in(*OTHER_APP_LOGIN).cookie
    owner_cookie = protected_app.sign_in(*OWNER_LOGIN).cookie
    return {
        "no login": {},
        "wrong password": build_basic_auth_headers(OWNER_LOGIN[0], "wrong"),
        "wrong token": build_bearer_headers("wrong"),
        "wrong session": {"Cookie": f"{owner_cookie.split('.')[0]}.{other_app_cookie.split('.')[1]}"},
        "metrics token": build_bearer_headers(METRICS_TOKEN),
        "other app login": build_basic_auth_headers(*OTHER_APP_LOGIN),
        "other app session": {"Cookie": other_app_cookie},
    }[principal]


@pytest.mark.parametrize(
    "principal", [*UNAUTHORIZED_LOGINS, "wrong token", "wrong session", "metrics token", "other app session"]
)
def test_http_routes_deny_unauthorized_principal(protected_app: ProtectedApp, principal: str) -> None:
    headers = build_credential_headers(protected_app, principal)
    for route, policy in ROUTES.items():
        method = route[0]
        path = protected_app.build_path(route[1])
        form = {"user": OWNER_LOGIN[0], "password": "wrong"} if route == ("POST", "/sign-in") else None
        response = protected_app.send_request(method, path, headers, form)
        if (principal, path) == ("metrics token", "/metrics"):
            assert response.status == 200
            continue
        assert not protected_app.find_leaked_secrets(response, path) and not response.cookie, route
        if policy is AccessPolicy.PUBLIC:
            assert (response.status, response.body) == (200, protected_app.server.send_request(method, path).text), (
                route
            )
        elif policy is AccessPolicy.SESSION:
            assert response.status == (200 if method == "GET" else 303), route
            # Signing out revokes the session.
            headers = build_credential_headers(protected_app, principal)
        elif policy is AccessPolicy.SIGN_IN or not principal.startswith("other app"):
            assert response.status == 401, route
        elif policy is AccessPolicy.OWN_APP:
            # Some routes return 400 without a body, and 404 if the app has no such queue.
            assert response.status in (200, 201, 204, 400, 404), route
        else:
            assert response.status == (403 if policy is AccessPolicy.FORBIDDEN else 404), route


def test_foreign_resource_names_under_own_app_leak_nothing(protected_app: ProtectedApp) -> None:
    for method, route in ROUTES:
        if "{app}" in route:
            protected_app.server.request_json("PUT", build_queue_path("orders", "blog"))
            path = protected_app.build_path(route, app="blog")
            response = protected_app.send_request(method, path, build_basic_auth_headers(*OTHER_APP_LOGIN))
            assert (
                response.status != 401
                and response.status < 500
                and not protected_app.find_leaked_secrets(response, path)
            ), (method, route)


def build_sqs_arguments(protected_app: ProtectedApp, shape: Any) -> dict[str, object]:
    account = protected_app.sqs_url.split("/")[-2]
    arn = f"arn:aws:sqs:us-east-1:{account}:orders"
    entry = {"Id": "a", "MessageBody": "a", "ReceiptHandle": "a"}
    values = {
        "QueueUrl": protected_app.sqs_url,
        "QueueName": "orders",
        "SourceArn": arn,
        "TaskHandle": base64.b64encode(json.dumps({"taskId": "a", "sourceArn": arn}).encode()).decode(),
        "VisibilityTimeout": 1,
        "Attributes": {"DelaySeconds": "1"},
        "Tags": {"a": "a"},
        "AWSAccountIds": [account],
        "Actions": ["SendMessage"],
        "TagKeys": ["a"],
    }
    if "Entries" in shape.members:
        values["Entries"] = [{name: entry[name] for name in shape.members["Entries"].member.required_members}]
    owner_argument = {"QueueOwnerAWSAccountId": account} if "QueueOwnerAWSAccountId" in shape.members else {}
    return {name: values.get(name, "a") for name in shape.required_members} | owner_argument


@pytest.mark.parametrize("protocol", ["json", "query"])
@pytest.mark.parametrize("principal", UNAUTHORIZED_LOGINS)
def test_sqs_actions_deny_unauthorized_principal(protected_app: ProtectedApp, principal: str, protocol: str) -> None:
    login = UNAUTHORIZED_LOGINS[principal]
    options: dict[str, Any] = {} if login else {"signature_version": botocore.UNSIGNED}
    if protocol == "query":
        options["session"] = create_query_session()
    client = create_sqs_client(protected_app.server, *login or (), **options)
    assert client.meta.service_model.protocol == protocol
    for action, expected_code in SQS_ACTIONS.items():
        call_action = getattr(client, botocore.xform_name(action))
        arguments = build_sqs_arguments(protected_app, client.meta.service_model.operation_model(action).input_shape)
        if login == OTHER_APP_LOGIN and expected_code is None:
            assert protected_app.sqs_url.split("/")[-2] not in str(call_action(**arguments)), action
            continue
        with pytest.raises(botocore.exceptions.ClientError) as error:
            call_action(**arguments)
        if login == OTHER_APP_LOGIN:
            assert error.value.response["Error"]["Code"] == expected_code, action
        else:
            assert error.value.response["ResponseMetadata"]["HTTPStatusCode"] in (401, 403), action


def test_sqs_query_actions_require_authentication(protected_app: ProtectedApp) -> None:
    queue_url_path = "/" + protected_app.sqs_url.split("/", 3)[3]
    for action in SQS_ACTIONS:
        form = {"Action": action, "QueueUrl": protected_app.sqs_url}
        for response in (
            protected_app.send_request("POST", "/", {}, form),
            protected_app.send_request("GET", f"{queue_url_path}?Action={action}", {}),
        ):
            assert response.status in (401, 403) and "<ErrorResponse" in response.body, action


def encode_amqp_request(method_class: Any) -> bytes:
    """Encodes `method_class`, with its target fields set to the queue `orders` or the virtual host `shop`."""
    target_fields = {"queue": "orders", "routing_key": "orders", "virtual_host": "shop"}
    method = method_class()
    for field, value in vars(method).items():
        if field in target_fields:
            setattr(method, field, target_fields[field])
        elif value is None and field not in ("arguments", "client_properties"):
            setattr(method, field, 1 if field.endswith(("_count", "_code", "_id", "delivery_tag")) else "a")
    request = encode_amqp_methods(0 if method_class.NAME.startswith("Connection.") else 1, method)
    return request + (
        frame.Header(1, 0, spec.BasicProperties()).marshal() if method_class is spec.Basic.Publish else b""
    )


CONNECTION_CLOSE_FRAME = encode_amqp_methods(0, spec.Connection.Close(200, "", 0, 0))


@pytest.mark.parametrize("principal", UNAUTHORIZED_LOGINS)
def test_amqp_methods_deny_unauthorized_principal(protected_app: ProtectedApp, principal: str) -> None:
    """Sends each method after the complete handshake, and in place of each handshake step."""
    login = UNAUTHORIZED_LOGINS[principal]
    user, password = login or ("guest", "guest")
    through_start_ok = AMQP_PROTOCOL_HEADER + encode_amqp_methods(
        0, spec.Connection.StartOk({}, "PLAIN", f"\0{user}\0{password}", "en_US")
    )
    through_tune_ok = through_start_ok + encode_amqp_methods(0, spec.Connection.TuneOk(2047, 131072, 0))
    handshake_prefixes = [
        AMQP_PROTOCOL_HEADER,
        through_start_ok,
        through_tune_ok,
        build_amqp_handshake(user, password, "shop"),
        build_amqp_handshake(user, password, "/"),
    ]
    allowed_replies = {"Connection.Start", "Connection.Close", "Connection.CloseOk"}
    allowed_replies |= {"Connection.Tune"} if login == OTHER_APP_LOGIN else set()
    for handshake_prefix in handshake_prefixes:
        for method_class in AMQP_METHODS:
            names = {
                reply.NAME
                for reply in exchange_amqp_frames(
                    protected_app.server.amqp_address,
                    handshake_prefix + encode_amqp_request(method_class) + CONNECTION_CLOSE_FRAME,
                )
            }
            assert names <= allowed_replies, method_class.NAME


def test_amqp_methods_are_confined_to_their_virtual_host(protected_app: ProtectedApp) -> None:
    for method_class in AMQP_METHODS:
        protected_app.server.send_request("DELETE", build_queue_path("orders", "blog"))
        protected_app.server.request_json("PUT", build_queue_path("orders", "blog"))
        replies = exchange_amqp_frames(
            protected_app.server.amqp_address,
            build_amqp_handshake(*OTHER_APP_LOGIN, "blog") + encode_amqp_request(method_class) + CONNECTION_CLOSE_FRAME,
        )
        names = {reply.NAME for reply in replies}
        assert "Channel.OpenOk" in names and not names & {"Basic.GetOk", "Basic.Deliver"}, method_class.NAME
        assert not any(getattr(reply, "message_count", 0) for reply in replies), method_class.NAME


def test_same_requests_succeed_for_owner(protected_app: ProtectedApp) -> None:
    expected_secrets = {
        f"{QUEUE_PATH}/messages": SECRET,
        "/apps/{app}/queues/{queue}/messages/{id}": SECRET,
        "/logins": OWNER_LOGIN[0],
        "/caches": PATH_PARAMETERS["cache"],
        "/schedules": PATH_PARAMETERS["schedule"],
        "/webhooks": SECRET,
        "/metrics": SECRET,
    }
    link = protected_app.server.send_request(
        "POST", "/v1/sign-in-links", None, build_basic_auth_headers(*OWNER_LOGIN)
    ).parse_json()["url"]
    sessions = (
        protected_app.sign_in(*OWNER_LOGIN),
        protected_app.send_request("GET", link[link.index("/sign-in/") :], {}),
    )
    for headers in build_basic_auth_headers(*OWNER_LOGIN), *({"Cookie": session.cookie} for session in sessions):
        for route, secret in expected_secrets.items():
            path = protected_app.build_path(route)
            assert secret in protected_app.find_leaked_secrets(
                protected_app.send_request("GET", path, headers), path
            ), route
    passive_declare = encode_amqp_methods(
        1, spec.Queue.Declare(queue="orders", passive=True), spec.Channel.Close(200, "", 0, 0)
    )
    assert (
        exchange_amqp_frames(
            protected_app.server.amqp_address, build_amqp_handshake(*OWNER_LOGIN, "shop") + passive_declare
        )[-2].message_count
        == 1
    )
    with contextlib.closing(create_sqs_client(protected_app.server, *OWNER_LOGIN)) as client:
        counts = client.get_queue_attributes(QueueUrl=protected_app.sqs_url, AttributeNames=["All"])["Attributes"]
    assert counts["ApproximateNumberOfMessages"] == "1"
