"""A Celery app that reads its broker from `siding run`, and logs when each task starts and finishes."""

import os
import time

from celery import Celery

app = Celery("deploys", broker=os.environ["AMQP_URL"])
app.conf.update(task_acks_late=True, task_default_queue="orders", worker_prefetch_multiplier=16)


def log_event(event: str, task_index: int) -> None:
    with open(os.environ["TASK_LOG"], "a") as log_file:
        log_file.write(f"{event} {task_index}\n")


@app.task(name="run_task")
def run_task(task_index: int) -> None:
    log_event("started", task_index)
    time.sleep(0.3)
    log_event("finished", task_index)
