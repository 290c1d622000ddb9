"""Importing an export: keys, admission checks and validation."""

import json

import pytest
import requests

from support.admin import call_api
from support.common import make_unique_name
from support.server import ADMIN_TOKEN


def create_queue(server, app, name="jobs", **settings):
    path = f"/apps/{app}/queues/{name}"
    call_api(server, "PUT", path, settings)
    return path


def push_message(server, path, **message):
    response = call_api(server, "POST", f"{path}/messages", {"messages": [message]})
    return response.json()["results"][0]


def list_bodies(server, path):
    return [message["body"] for message in call_api(server, "GET", f"{path}/messages").json()["messages"]]


def build_export(server, app, messages, **settings):
    """Returns the lines of an export of the queue `jobs` of `app`. Each of `messages` overrides fields of a message."""
    source_app = make_unique_name("source")
    push_message(server, create_queue(server, source_app, **settings), body="template")
    records = [json.loads(line) for line in server.run_cli("export", source_app).stdout.splitlines()]
    (queue,) = [record["queue"] for record in records if record.get("queue", {}).get("name") == "jobs"]
    (template,) = [record["message"] for record in records if "message" in record]
    id_prefix = template["id"][:-8]
    records = [records[0], {"queue": queue | {"app": app}}]
    for index, message in enumerate(messages, start=1):
        records.append({"message": template | {"id": f"{id_prefix}{index:08x}"} | message})
    records.append({"end": {"queues": 1, "documents": 0, "messages": len(messages)}})
    return [json.dumps(record) for record in records]


def post_import(server, lines):
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    return requests.post(f"{server.url}/v1/import", data="\n".join(lines), headers=headers, timeout=120)


@pytest.mark.parametrize("key_field", ["dedupe_key", "unique_key"])
def test_messages_over_the_queue_limit_acquire_their_keys(server, key_field):
    app = make_unique_name("target")
    lines = build_export(server, app, [{"body": key, key_field: key} for key in "abc"], max_messages=1)
    assert post_import(server, lines).json()["not_applied"] == []
    path = f"/apps/{app}/queues/jobs"
    assert all(push_message(server, path, body="x", **{key_field: key})["duplicate"] for key in "abc")
    assert post_import(server, lines).json()["skipped"] == 3
    assert list_bodies(server, path) == ["a", "b", "c"]


def test_key_in_use_stays_with_the_existing_message(server):
    app = make_unique_name("target")
    path = create_queue(server, app)
    existing_id = push_message(server, path, body="existing", unique_key="k")["id"]
    report = post_import(server, build_export(server, app, [{"body": "imported", "unique_key": "k"}])).json()
    assert "keys of 1 of the messages" in report["not_applied"][0]
    _, imported = call_api(server, "GET", f"{path}/messages").json()["messages"]
    call_api(server, "DELETE", f"{path}/messages/{imported['id']}")
    assert push_message(server, path, body="x", unique_key="k")["id"] == existing_id


def test_expired_dedupe_key_is_not_acquired(server):
    app = make_unique_name("target")
    message = {"dedupe_key": "k", "enqueued_at": "2020-01-01T00:00:00Z"}
    post_import(server, build_export(server, app, [message])).raise_for_status()
    assert not push_message(server, f"/apps/{app}/queues/jobs", body="x", dedupe_key="k").get("duplicate")


def test_import_bypasses_admission_checks(server):
    app = make_unique_name("target")
    messages = [
        {"body": "large headers", "headers": {"note": "x" * 200_000}},
        {"body": "x" * 2000},
        {"body": "expires first", "due_at": "2099-01-01T00:00:00Z", "expires_at": "2098-01-01T00:00:00Z"},
    ]
    response = post_import(server, build_export(server, app, messages, max_message_bytes=1024))
    assert response.ok, response.text
    assert list_bodies(server, f"/apps/{app}/queues/jobs") == [message["body"] for message in messages]


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"group": ""}, "group must be 1 to 512 bytes"),
        ({"priority": "high"}, 'message.priority: expected an integer from 0 to 255, got "high"'),
    ],
)
def test_invalid_message_fails_before_any_change(server, fields, expected_error):
    app = make_unique_name("target")
    error = post_import(server, build_export(server, app, [{}, fields])).json()["error"]
    assert f"nothing was imported: line 4: {expected_error}" in error
    assert app not in call_api(server, "GET", "/queues").text


@pytest.mark.stores("memory")
def test_message_missing_from_an_unspooled_import_is_not_skipped_later(start_server, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    server = start_server()
    lines = build_export(server, "target", [{}] * 7000)
    error = post_import(server, lines[:10] + lines[11:]).json()["error"]
    assert "earlier lines were imported" in error
    assert "delete that queue" in post_import(server, lines).json()["error"]
    call_api(server, "DELETE", "/apps/target/queues/jobs")
    assert post_import(server, lines).json()["messages"] == 7000
