"""Celery workers over SQS."""

import time
from urllib.parse import quote, urlsplit

import pytest

from support.celery_app import start_worker
from support.common import wait_until_equal
from support.sqs import Queue, make_json_client


@pytest.mark.stores("sqlite", "postgres")
def test_celery_worker_runs_tasks_retries_and_countdowns(server, store, tmp_path):
    provisioned = None if store == "peer" else server.provision_app()
    access_key, secret_key = (provisioned.user, provisioned.password) if provisioned else ("dummy", "dummy")
    settings = {
        "broker_url": f"sqs://{quote(access_key, safe='')}:{quote(secret_key, safe='')}@{urlsplit(server.url).netloc}",
        "broker_transport_options": {"is_secure": False, "wait_time_seconds": 1, "polling_interval": 0.05},
        "result_backend": f"file://{tmp_path}",
    }
    with start_worker(settings, tmp_path, "--concurrency=2") as app:
        sent_at = time.time()
        countdown_result = app.send_task("get_time", countdown=1)
        retry_result = app.send_task("retry_then_succeed", [2])
        sum_results = [app.send_task("add_numbers", [index, index]) for index in range(12)]
        assert [result.get(30, interval=0.05) for result in sum_results] == [2 * index for index in range(12)]
        assert retry_result.get(30, interval=0.05) == 2
        assert countdown_result.get(30, interval=0.05) >= sent_at + 1
        wait_until_equal((0, 0, 0), Queue(make_json_client(server.url, access_key, secret_key), "celery").get_counts)
