"""The settings file at startup and on SIGHUP."""

import json
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.admin import call_api, get_login_status, restart_server, run_failing_server, send_sighup
from support.common import run_command
from support.server import ADMIN_CREDENTIALS, Server

LOGIN_TOML = '[[logins]]\napp = "shop"\nuser = "clerk"\npassword = "{}"\n'
QUEUE_TOML = '[[queues]]\napp = "shop"\nname = "orders"\nstorage = "1MB"\nuser = "clerk"\npassword = "{}"\n'
LOGIN_PATH = "/apps/shop/logins/clerk"
QUEUE_PATH = "/apps/shop/queues/orders"
RELOADED_LOG_TEXT = "reloaded the settings file"
REVOCATIONS = {
    "rotate": ("POST", f"{LOGIN_PATH}/rotate-password", None),
    "replace": ("PUT", LOGIN_PATH, {"password": "chosen"}),
    "delete": ("DELETE", LOGIN_PATH, None),
    "remove_queue": ("POST", f"{QUEUE_PATH}/remove", {"confirm": "orders"}),
}


@pytest.fixture
def settings_path(tmp_path):
    path = tmp_path / "siding.toml"
    path.touch()
    return path


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("revocation", REVOCATIONS)
def test_revoked_password_stays_revoked_until_file_has_new_one(start_server, settings_path, revocation):
    settings_path.write_text(QUEUE_TOML.format("first"))
    server = start_server("--config", settings_path)
    call_api(server, *REVOCATIONS[revocation])
    restart_server(server)
    assert get_login_status(server.url, "clerk", "first") == 401
    assert f'"clerk" in {settings_path}' in server.log_path.read_text()

    settings_path.write_text(QUEUE_TOML.format("second"))
    restart_server(server)
    assert get_login_status(server.url, "clerk", "second") == 200
    assert server.get_app_env("shop")["SIDING_QUEUE_ORDERS_PASSWORD"] == "second"
    assert call_api(server, "GET", QUEUE_PATH).json()["settings"]["quota"]["max_bytes"] == 1 << 20


@pytest.mark.stores("postgres")
def test_node_with_outdated_file_does_not_restore_deleted_login(start_server, settings_path, tmp_path):
    settings_path.write_text(LOGIN_TOML.format("first"))
    outdated_node = start_server("--config", settings_path)
    updated_settings_path = tmp_path / "updated.toml"
    updated_settings_path.write_text(LOGIN_TOML.format("second"))
    updated_node = start_server("--config", updated_settings_path, same_store_as=outdated_node)
    call_api(updated_node, "DELETE", LOGIN_PATH)
    for node in outdated_node, updated_node:
        restart_server(node)
        assert [get_login_status(node.url, "clerk", password) for password in ("first", "second")] == [401, 401]


def import_first_release_login(server, password):
    """Stores the login `clerk` as 0.1.0 did, with no record of the passwords that a settings file has set."""
    login = {"app": "shop", "user": "clerk", "password": password, "created_at": "2027-01-04T13:50:17Z"}
    document = {"key": {"kind": "login", "app": "", "name": "clerk"}, "value": login}
    lines = [{"siding_export": {"version": 1}}, {"document": document}, {"end": {"messages": 0}}]
    export = "\n".join(map(json.dumps, lines))
    requests.post(f"{server.url}/v1/import", data=export, auth=ADMIN_CREDENTIALS, timeout=10).raise_for_status()


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(("stored_password", "expected_status"), [(None, 401), ("in-file", 200)])
def test_login_stored_by_first_release_keeps_its_revocation(
    start_server, settings_path, stored_password, expected_status
):
    server = start_server("--config", settings_path)
    import_first_release_login(server, stored_password)
    settings_path.write_text(LOGIN_TOML.format("in-file"))
    restart_server(server)
    assert get_login_status(server.url, "clerk", "in-file") == expected_status

    settings_path.write_text(LOGIN_TOML.format("edited"))
    restart_server(server)
    assert get_login_status(server.url, "clerk", "edited") == 200


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize(
    ("template", "stored_password"),
    [
        (LOGIN_TOML, "0123456789abcdef" * 2),
        (QUEUE_TOML, "Lg4h2UBa6kUmtlFjZdudQChjFrmF6JtZ"),
        (LOGIN_TOML, "set-by-api"),
    ],
    ids=["hexadecimal", "generated", "chosen"],
)
def test_file_password_that_differs_from_first_release_login_is_refused(
    start_server, settings_path, tmp_path, template, stored_password
):
    server = start_server("--config", settings_path)
    import_first_release_login(server, stored_password)
    server.stop()
    settings_path.write_text(template.format("new-in-file"))
    error = run_failing_server(tmp_path, "--store", server.store_url, "--config", settings_path)
    assert str(settings_path) in error and '"clerk"' in error and "current password" in error
    assert stored_password not in error and "new-in-file" not in error

    # The steps that the error gives.
    settings_path.write_text(template.format(stored_password))
    server.start()
    settings_path.write_text(template.format("new-in-file"))
    send_sighup(server, RELOADED_LOG_TEXT)
    assert get_login_status(server.url, "clerk", stored_password) == 401
    assert get_login_status(server.url, "clerk", "new-in-file") == 200


@pytest.mark.stores("postgres")
def test_nodes_start_concurrently_from_one_file(start_server, settings_path):
    first_node = start_server()
    queues = [f'[[queues]]\nname = "q{index}"\nuser = "u{index}"\npassword = "p"\n' for index in range(10)]
    settings_path.write_text("".join(queues))
    with ThreadPoolExecutor(2) as pool:
        nodes = list(pool.map(lambda _: start_server("--config", settings_path, same_store_as=first_node), range(2)))
    for node in nodes:
        assert len(call_api(node, "GET", "/apps/default/logins").json()) == len(queues)


def test_sighup_applies_settings_file(start_server, settings_path):
    settings_path.write_text(QUEUE_TOML.format("first"))
    server = start_server("--config", settings_path)
    settings_path.write_text(
        'dead_letter_suffix = ".failed"\ntoken = "overridden-by-variable"\n'
        + QUEUE_TOML.format("second")
        + 'max_deliveries = 2\nwebhook = { url = "http://127.0.0.1:1/hook" }\n'
        + '[[schedules]]\napp = "shop"\nname = "daily"\nqueue = "orders"\nevery = "1d"\nmessage = { body = "a" }\n'
    )
    log = send_sighup(server, RELOADED_LOG_TEXT)
    assert log.count("needs a restart") == 1
    assert "dead_letter_suffix" in log
    assert [get_login_status(server.url, "clerk", password) for password in ("first", "second")] == [401, 200]
    assert call_api(server, "GET", QUEUE_PATH).json()["settings"]["max_redeliveries"] == 2
    assert call_api(server, "GET", f"{QUEUE_PATH}/webhook").json()["url"].endswith("/hook")
    assert len(call_api(server, "GET", "/apps/shop/schedules").json()) == 1


def test_sighup_with_invalid_file_changes_nothing(start_server, settings_path):
    settings_path.write_text(QUEUE_TOML.format("first"))
    server = start_server("--config", settings_path)
    server.run_cli("push", "shop", "orders", "waiting")
    export = server.run_cli("export").stdout
    invalid_suffixes = {
        "[[": "line 7",
        "settings = { leese_seconds = 1 }": "leese_seconds",
        "settings = { ordered = true }": "while the queue is empty",
        'webhook = { url = "ftp://127.0.0.1" }': "orders",
        '[[schedules]]\nname = "daily"\nqueue = "absent"\nevery = "1d"\nmessage = { body = "a" }': "daily",
        '[[logins]]\nuser = "other"\npassword = 918273645': "expected a string",
    }
    for suffix, expected_cause in invalid_suffixes.items():
        settings_path.write_text(QUEUE_TOML.format("second") + suffix)
        log = send_sighup(server, "cannot reload the settings file")
        assert expected_cause in log
        assert "918273645" not in log
        assert server.run_cli("export").stdout == export


@pytest.mark.stores("memory")
def test_sighup_without_files_keeps_server_running(start_server):
    server = start_server()
    send_sighup(server, "SIGHUP")
    assert server.is_healthy()


def test_sighup_replaces_certificate_on_both_ports(tmp_path):
    certificate = tmp_path / "certificate.pem"
    key = tmp_path / "key.pem"

    def generate_certificate(key_path):
        options = ["-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-subj", "/CN=a"]
        run_command("openssl", "req", *options, "-out", certificate, "-keyout", key_path)
        return ssl.PEM_cert_to_DER_cert(certificate.read_text())

    def fetch_certificate(port):
        return ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("127.0.0.1", port), timeout=10))

    def is_listening():
        with socket.socket() as probe_socket:
            return probe_socket.connect_ex(("127.0.0.1", server.amqp_port)) == 0

    generate_certificate(key)
    server = Server("memory", tmp_path, ("--tls-cert", certificate, "--tls-key", key))
    server.is_healthy = is_listening
    try:
        server.start()
        expected = [generate_certificate(key)] * 2
        send_sighup(server, "reloaded the TLS certificate")
        assert [fetch_certificate(port) for port in (server.http_port, server.amqp_port)] == expected

        generate_certificate(tmp_path / "mismatched-key.pem")
        assert str(key) in send_sighup(server, "cannot reload the TLS certificate")
        assert [fetch_certificate(port) for port in (server.http_port, server.amqp_port)] == expected
    finally:
        server.stop()


@pytest.mark.stores("sqlite")
def test_login_keys_apply_to_existing_queue(start_server, settings_path):
    server = start_server("--config", settings_path)
    server.run_cli("queues", "create", "shop", "emails", "--default")
    call_api(server, "PUT", QUEUE_PATH, {})
    settings_path.write_text(QUEUE_TOML.format("first") + "default = true\n")
    restart_server(server)
    assert "clerk:first@" in server.get_app_env("shop")["AMQP_URL"]

    call_api(server, "DELETE", QUEUE_PATH)
    settings_path.write_text(QUEUE_TOML.format("first") + "default = false\n")
    restart_server(server)
    assert "clerk" not in server.get_app_env("shop")["AMQP_URL"]
    for path in QUEUE_PATH, f"{QUEUE_PATH}.dead":
        assert call_api(server, "GET", path).json()["settings"]["quota"]["max_bytes"] == 1 << 20


@pytest.mark.parametrize(
    ("text", "expected_cause"),
    [
        ('body_cache = "1MB"', "body_cache applies only to a SQLite store"),
        ('min_free_disk = "1MB"', "min_free_disk applies only to a SQLite store"),
        ("max_memory = true", "expected a size"),
        ('public_url = "https://a.example/?b"', "public_url must not contain"),
        ('queues = [{ name = "a", sqs = {}, default = true }]', "`default` needs a login"),
        ('queues = [{ name = "a" }, { name = "a" }]', "declared twice"),
        ('queues = [{ name = "a", default = true }, { name = "b", default = true }]', "two queues with `default"),
        ('queues = [{ name = "a", max_deliveries = 2, settings = { max_redeliveries = 3 } }]', "give either"),
        ('queues = [{ name = "a", user = "u", storage = 1 }, { name = "b", user = "u" }]', "belongs to the queue"),
        ('logins = [{ user = "u", password = "a" }, { user = "u", password = "b" }]', "two different passwords"),
        (
            'queues = [{ name = "a" }]\n'
            'schedules = [{ name = "s", queue = "a", every = "1d", zone = "Asia/Tokyo", message = { body = "a" } }]',
            "`zone` applies only to `cron`",
        ),
    ],
)
def test_ineffective_key_is_refused(settings_path, tmp_path, text, expected_cause):
    settings_path.write_text(text)
    assert expected_cause in run_failing_server(tmp_path, "--store", "memory", "--config", settings_path)


@pytest.mark.parametrize(
    ("text", "expected_cause"),
    [
        ('logins = [{ user = "u", password = 918273645 }]', "logins[0].password: expected a string"),
        ('queues = [{ name = "a", webhook = "http://u:918273645@127.0.0.1" }]', "queues[0].webhook: expected a table"),
        ('queues = [{ name = "a", max_deliveries = -918273645 }]', "queues[0].max_deliveries: expected an integer"),
    ],
)
def test_type_error_names_key_and_omits_value(settings_path, tmp_path, text, expected_cause):
    settings_path.write_text(text)
    error = run_failing_server(tmp_path, "--store", "memory", "--config", settings_path)
    assert f"{settings_path} line 1: {expected_cause}" in error
    assert "918273645" not in error


def test_ineffective_option_is_refused(tmp_path):
    postgres = {"SIDING_STORE": os.environ["SIDING_TEST_POSTGRES"] + "?siding_schema=refused_options"}
    assert "does not apply to Postgres" in run_failing_server(tmp_path, "--max-memory", "1GB", env=postgres)
    assert "a quarter" in run_failing_server(tmp_path, "--max-memory", "64MB", "--body-cache", "32MB")
    assert "SIDING_LOG" in run_failing_server(tmp_path, env={"SIDING_LOG": "siding=loud"})


@pytest.mark.stores("memory")
def test_ineffective_cli_flag_is_refused(server):
    app = server.provision_app().app
    commands = {
        f"settle {app} orders delete receipt --for 1m": "--for applies to",
        f"settle {app} orders defer receipt --error failed": "--error applies to",
        f"dead discard {app} orders --all --search text": "cannot be used with",
        f"queues update {app} orders --lease 5 --set lease_seconds=9": "given twice",
    }
    for command, expected_cause in commands.items():
        assert expected_cause in server.run_cli(*command.split(), check=False).stderr
