"""The Node.js client amqplib."""

import json
import os
from pathlib import Path

import pytest

from support.common import run_command, run_node_script


@pytest.mark.siding_only
def test_amqplib_uses_provisioned_queue_with_any_declaration(server, connect_client):
    provisioned = server.provision_app()
    for declaration in ("none", "durable", "quorum"):
        assert run_node_script("amqp.js", declaration, AMQP_URL=provisioned.amqp_url) == ["order 17", 2]
    assert connect_client(provisioned.amqp_url).drain_queue("orders") == []


def test_amqplib_broker_test_suite_passes(server, store):
    # amqplib's tests use fixed queue names, so they run in a separate app.
    url = server.amqp_url if store == "peer" else server.provision_app().amqp_url
    node_modules = Path(os.environ["NODE_PATH"])
    mocha_arguments = [node_modules / "mocha/bin/mocha.js", "--ui=tdd", "--exit", "--timeout=10000", "--reporter=json"]
    # connect.js, the third file of broker tests, is excluded because it connects to fixed ports.
    test_files = ["test/channel_api.js", "test/callback_api.js"]
    result = run_command(
        "node", *mocha_arguments, *test_files, env={"URL": url}, cwd=node_modules / "amqplib", check=False
    )
    assert '"stats"' in result.stdout, result.stderr
    report, _ = json.JSONDecoder().raw_decode(result.stdout[result.stdout.index('{\n  "stats"') :])
    assert {test["fullTitle"]: test["err"].get("message") for test in report["failures"]} == {}
    assert report["stats"]["passes"] == 59
