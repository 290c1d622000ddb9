"""Celery workers over AMQP."""

import time

import pytest

from support.celery_app import make_app, start_worker
from support.common import wait_until, wait_until_equal


def test_celery_worker_runs_tasks_retries_and_countdowns_with_rpc_results(server, store, tmp_path):
    url = server.amqp_url if store == "peer" else server.provision_app().amqp_url
    settings = {"broker_url": url, "result_backend": "rpc://", "worker_prefetch_multiplier": 1}
    with start_worker(settings, tmp_path, "--concurrency=1", "--task-events", "--hostname=worker@tests") as app:
        sent_at = time.time()
        countdown_results = [app.send_task("get_time", countdown=3) for _ in range(2)]
        immediate_run_time = app.send_task("get_time").get(30)
        countdown_run_times = [result.get(30) for result in countdown_results]
        assert min(countdown_run_times) >= sent_at + 3
        # The worker keeps countdown tasks unacked and raises its prefetch for each, which RabbitMQ ignores.
        assert store == "peer" or immediate_run_time < min(countdown_run_times)

        assert app.send_task("retry_then_succeed", [2]).get(30) == 2
        sum_results = [app.send_task("add_numbers", [index, index]) for index in range(5)]
        assert [result.get(30) for result in sum_results] == [0, 2, 4, 6, 8]
        with pytest.raises(ValueError, match="intentional task failure"):
            app.send_task("raise_error").get(30)
        assert app.control.ping(timeout=10, limit=1) == [{"worker@tests": {"ok": "pong"}}]


@pytest.mark.stores("sqlite")
def test_celery_delay_queues_work_with_quorum_queues(server, store, tmp_path):
    settings = {
        "broker_url": server.amqp_url if store == "peer" else server.provision_app().amqp_url,
        "broker_transport_options": {"confirm_publish": True},
        "result_backend": "rpc://",
        "task_default_queue": "jobs",
        "task_default_queue_type": "quorum",
        "task_default_exchange_type": "topic",
    }
    with start_worker(settings, tmp_path, "--concurrency=1", "--without-mingle") as app:
        sent_at = time.time()
        assert app.send_task("get_time", countdown=3).get(30) >= sent_at + 2
        with app.connection() as connection:
            assert connection.default_channel.queue_declare("celery_delayed_27", passive=True).message_count == 0


@pytest.mark.siding_only
@pytest.mark.stores("sqlite")
def test_countdown_task_survives_more_worker_restarts_than_redelivery_limit(server, connect_client, tmp_path):
    url = server.provision_app().amqp_url
    client = connect_client(url)
    settings = {"broker_url": url, "task_default_queue": "orders"}
    with make_app(settings) as app:
        task_id = app.send_task("get_time", countdown=3600).id
    # Earlier deploys have released the task more often than a requeue at a cancel goes uncounted.
    for _ in range(200):
        channel = client.open_channel()
        client.wait_for_message("orders", channel)
        channel.close()
    for restart_count in range(7):
        with start_worker(settings, tmp_path, "--concurrency=1", "--without-mingle", "--without-gossip"):
            wait_until(lambda: f"{task_id}] received" in (tmp_path / "worker.log").read_text())
        wait_until_equal(1, lambda: client.count_messages("orders") + client.count_messages("orders.dead"))
        assert client.count_messages("orders.dead") == 0, restart_count
