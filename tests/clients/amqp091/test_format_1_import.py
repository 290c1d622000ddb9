"""An import upgrades the settings of queues that were declared over AMQP and exported in format 1."""

import json

import pytest

from support.admin import call_api
from support.common import make_unique_name

pytestmark = pytest.mark.siding_only


def test_import_upgrades_format_1_quorum_queue(server, amqp, tmp_path):
    name = make_unique_name()
    old_settings = {
        "max_redeliveries": 20,
        "count_every_delivery": True,
        "backoff": {"kind": "constant", "delay_seconds": 0},
        "dead_letters": {"to": "discard"},
        "notes": {"amqp": {"arguments": {"x-queue-type": "quorum"}, "durable": True, "is_quorum": True}},
    }
    records = [
        {"siding_export": {"version": 1}},
        {"queue": {"app": "default", "name": name, "id": "3437f02ac9f285a3", "settings": old_settings}},
        {"end": {"messages": 0}},
    ]
    export_path = tmp_path / "export.jsonl"
    export_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    server.run_cli("import", str(export_path))
    settings = call_api(server, "GET", f"/apps/default/queues/{name}").json()["settings"]
    assert settings["count_every_delivery"] is False
    assert settings["discard_unroutable_dead_letters"] is True
    assert settings["backoff"] == {"kind": "exponential", "first_seconds": 5, "factor": 4, "max_seconds": 3600}

    # Format 1 did not store the strategy, so a redeclaration may set it.
    arguments = {"x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once"}
    amqp.main_channel.queue_declare(name, durable=True, arguments=arguments)
    assert (
        "discard_unroutable_dead_letters"
        not in call_api(server, "GET", f"/apps/default/queues/{name}").json()["settings"]
    )
