"""Command-line options that would have no effect are refused."""

import pytest

pytestmark = [pytest.mark.siding_only, pytest.mark.stores("memory")]


@pytest.mark.parametrize(("command", "option"), [("peek", "--limit"), ("reserve", "--max")])
def test_zero_count_is_refused(server, command, option):
    result = server.run_cli(command, server.provision_app().app, "orders", option, "0", check=False)
    assert result.returncode == 2
    assert option in result.stderr


def test_max_deliveries_help_names_its_setting(server):
    assert "Sets max_redeliveries" in server.run_cli("queues", "create", "--help").stdout
