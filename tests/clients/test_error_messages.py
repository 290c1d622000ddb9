"""Error messages and CLI output that operators rely on."""

import json

import pytest
import requests

from support.common import find_free_port

pytestmark = [pytest.mark.siding_only, pytest.mark.stores("memory")]


def test_webhook_set_without_options_shows_defaults(server):
    app = server.provision_app().app
    url = f"http://127.0.0.1:{find_free_port()}/hook"
    for command in ("set", app, "orders", url), ("show", app, "orders"):
        webhook = json.loads(server.run_cli("webhooks", *command).stdout)
        assert (webhook["concurrency"], webhook["timeout_seconds"]) == (16, 15), command


def test_unauthorized_error_suggests_allow_anonymous_only_without_credentials(start_server):
    server = start_server("--advertise-host", "127.0.0.1")

    def get_error_message(**options):
        response = requests.get(f"{server.url}/stats", timeout=10, **options)
        assert response.status_code == 401
        assert "SIDING_TOKEN" in response.json()["error"]
        return response.json()["error"]

    assert "--allow-anonymous" in get_error_message()
    assert "--allow-anonymous" not in get_error_message(headers={"Authorization": "Bearer wrong"})
