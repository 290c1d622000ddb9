"""Rules that the Postgres store implements in SQL, and that must agree with the other stores."""

import os
from pathlib import Path

import pytest
import requests

from support.admin import call_api
from support.common import make_unique_name, run_command
from support.server import ADMIN_CREDENTIALS

MAX_HEADER_BYTES = 120 * 1024


def create_queue(server, **settings):
    name = make_unique_name()
    path = f"/apps/default/queues/{name}"
    call_api(server, "PUT", path, settings)
    return name, path


def post_json(server, path, body):
    return requests.post(f"{server.url}/v1{path}", json=body, auth=ADMIN_CREDENTIALS, timeout=30)


def run_sql(server, sql):
    """Runs `sql` with the store's schema as the search path."""
    database_url, schema = server.store_url.split("?siding_schema=")
    psql = Path(os.environ["SIDING_TEST_POSTGRES_BIN"]) / "psql"
    return run_command(str(psql), "-X", database_url, "-c", f"SET search_path = {schema}; {sql}", check=False)


@pytest.mark.parametrize("key_field", ["dedupe_key", "unique_key"])
def test_key_of_refused_message_passes_to_next_accepted_message(server, key_field):
    _, path = create_queue(server, max_bytes=100)
    messages = [{"body": "x" * size, key_field: "k"} for size in (367, 200, 12, 13, 367)]
    results = post_json(server, f"{path}/messages", {"messages": messages}).json()["results"]
    assert [result["problem"]["code"] for result in results[:2]] == ["full", "full"]
    assert not results[2].get("duplicate")
    results += call_api(server, "POST", f"{path}/messages", {"messages": messages[2:3]}).json()["results"]
    assert [(result["id"], result["duplicate"]) for result in results[3:]] == [(results[2]["id"], True)] * 3


@pytest.mark.stores("postgres")
def test_sql_push_has_the_same_header_limit_as_http(server):
    name, path = create_queue(server)
    # Each header counts its name and 8 bytes, and a string also counts its length.
    max_length = MAX_HEADER_BYTES - len("text") - len("number") - 2 * 8
    for length, is_accepted in [(max_length, True), (max_length + 1, False)]:
        message = {"body": "x", "headers": {"text": "x" * length, "number": 12345}}
        assert post_json(server, f"{path}/messages", {"messages": [message]}).ok == is_accepted
        headers = f"jsonb_build_object('text', repeat('x', {length}), 'number', 12345)"
        result = run_sql(server, f"SELECT push('{name}', 'x', headers => {headers})")
        assert (result.returncode == 0) == is_accepted, result.stderr
    assert f"headers are {MAX_HEADER_BYTES + 1} bytes" in result.stderr


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("delay => '60s', expire_after => '60s'", "delay of 60 seconds must be less than expire_after"),
        ("expire_after => '5s'", "delay of 10 seconds must be less than expire_after"),
        ("delay => '1h'", "delay of 3600 seconds must be less than retention_seconds (3600)"),
        ("deliver_at => now() + '2h'", "must be less than retention_seconds (3600)"),
        ("delay => '59s', expire_after => '60s'", None),
        ("deliver_at => now() - interval '1h', expire_after => '5s'", None),
    ],
)
def test_sql_push_requires_delay_to_end_before_expiry(server, arguments, expected_error):
    name, _ = create_queue(server, retention_seconds=3600, delay_seconds=10)
    result = run_sql(server, f"SELECT push('{name}', 'x', {arguments})")
    if expected_error is None:
        assert result.returncode == 0, result.stderr
    else:
        assert expected_error in result.stderr


@pytest.mark.stores("postgres")
def test_failed_purge_reports_deleted_count(start_server):
    server = start_server()
    _, path = create_queue(server)
    # Each group has its own row, and a purge deletes 500 rows per statement.
    messages = [{"body": "x", "group": str(index)} for index in range(501)]
    call_api(server, "POST", f"{path}/messages", {"messages": messages})
    result = run_sql(
        server,
        """CREATE FUNCTION raise_error() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'injected error'; END $$;
        CREATE TRIGGER fail_delete BEFORE DELETE ON part FOR EACH ROW WHEN (OLD.fair_group = '500')
        EXECUTE FUNCTION raise_error()""",
    )
    assert result.returncode == 0, result.stderr
    response = post_json(server, f"{path}/purge", {})
    assert response.status_code == 503, response.text
    assert "500 messages" in response.text
    assert call_api(server, "GET", path).json()["counts"]["ready"] == 1
