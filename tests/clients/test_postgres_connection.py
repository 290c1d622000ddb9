"""The Postgres connection honours libpq's URL grammar and environment variables."""

import os
import subprocess
import uuid

import pytest


def get_startup_error(tmp_path, url, **variables):
    """Returns None if the server opens its store and starts, and otherwise its error output."""
    command = [os.environ["SIDING_BIN"], "serve", "--http=127.0.0.1:0", "--amqp=off", f"--data-dir={tmp_path}"]
    environment = {**os.environ, **variables, "SIDING_STORE": url}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        lines = []
        for line in server.stdout:
            if "127.0.0.1:" in line and not line.startswith("error"):
                server.terminate()
                return None
            lines.append(line)
        return "".join(lines)


@pytest.fixture
def store_url():
    return f"{os.environ['SIDING_TEST_POSTGRES']}?siding_schema=connection_{uuid.uuid4().hex}"


def test_sslmode_applies_when_password_contains_question_mark(tmp_path):
    # PgBouncer has no TLS here, so only a plaintext connection can succeed.
    url = os.environ["SIDING_TEST_PGBOUNCER"].replace("@", ":hunter2?x@") + "?sslmode=require"
    error = get_startup_error(tmp_path, url)
    assert error
    assert "TLS" in error
    assert "hunter2" not in error


def test_pgsslmode_and_pgsslrootcert_verify_certificate(tmp_path, store_url):
    variables = {"PGSSLMODE": "verify-full", "PGSSLROOTCERT": os.environ["SIDING_TEST_AUTHORITY"]}
    # The certificate names localhost, and not its address.
    error = get_startup_error(tmp_path, store_url, **variables)
    assert error
    assert "certificate" in error
    assert get_startup_error(tmp_path, store_url.replace("127.0.0.1", "localhost"), **variables) is None


@pytest.mark.parametrize(
    ("query", "variables", "expected_name"),
    [
        ("&gssencmode=require", {}, "gssencmode"),
        ("&sslcert=client.pem", {}, "sslkey"),
        ("", {"PGSSLCRLDIR": "revoked"}, "PGSSLCRLDIR"),
        ("", {"PGREQUIREAUTH": "scram-sha-256"}, "PGREQUIREAUTH"),
    ],
)
def test_unsupported_security_parameter_is_refused(tmp_path, store_url, query, variables, expected_name):
    error = get_startup_error(tmp_path, store_url + query, **variables)
    assert error
    assert expected_name in error
