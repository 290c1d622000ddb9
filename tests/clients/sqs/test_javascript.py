"""The AWS SDK for JavaScript and sqs-consumer."""

import pytest

from support.common import run_node_script
from support.sqs import NONEXISTENT_QUEUE


@pytest.mark.siding_only
def test_javascript_sdk_and_sqs_consumer_work_with_login(server):
    provisioned = server.provision_app()
    report = run_node_script("sqs.js", server.url, provisioned.user, provisioned.password)
    assert report.pop("wrongSecret")[1:] == ["SignatureDoesNotMatch", 403]
    assert report == {
        "handled": {f"job {index}": [1, []] for index in range(10)} | {"flaky é😀": [3, [0, 255]]},
        "failedInBatch": None,
        "remainingCounts": ["0", "0"],
        "missingQueue": ["QueueDoesNotExist", NONEXISTENT_QUEUE, 400],
    }
