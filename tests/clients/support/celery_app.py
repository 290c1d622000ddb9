"""A Celery app, and a helper that starts a worker process for it."""

import contextlib
import json
import os
import subprocess
import sys
import time

from celery import Celery

from support.common import CLIENT_TESTS_DIRECTORY, wait_until


def make_app(settings):
    app = Celery("jobs", set_as_current=False)
    app.conf.update(settings, task_acks_late=True, broker_connection_retry_on_startup=False)

    @app.task(name="add_numbers", shared=False)
    def add_numbers(a, b):
        return a + b

    @app.task(name="get_time", shared=False)
    def get_time():
        return time.time()

    @app.task(name="retry_then_succeed", bind=True, shared=False)
    def retry_then_succeed(task, failure_count):
        if task.request.retries < failure_count:
            raise task.retry(countdown=0.2)
        return task.request.retries

    @app.task(name="raise_error", shared=False)
    def raise_error():
        raise ValueError("intentional task failure")

    return app


@contextlib.contextmanager
def start_worker(settings, directory, *flags):
    """Starts a worker process, waits until it is ready, and yields an app that sends tasks to it."""
    log_path = directory / "worker.log"
    command = [sys.executable, "-m", "celery", "-A", "support.celery_app:app", "worker", "-l", "info", *flags]
    environment = os.environ | {"WORKER_SETTINGS": json.dumps(settings), "C_FORCE_ROOT": "1"}
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            command, cwd=CLIENT_TESTS_DIRECTORY, env=environment, stdout=log_file, stderr=log_file
        )
    try:
        wait_until(lambda: " ready." in log_path.read_text() or process.poll() is not None, 60)
        assert process.poll() is None
        with make_app(settings) as app:
            yield app
        # Celery reconnects automatically, which would mask a channel that the server closed.
        assert "onnection to broker lost" not in log_path.read_text()
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()
        print(log_path.read_text()[-5000:])


if "WORKER_SETTINGS" in os.environ:
    app = make_app(json.loads(os.environ["WORKER_SETTINGS"]))
