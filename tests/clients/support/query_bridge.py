"""Runs SQS calls with the old botocore, which cannot be imported in the same process as the current one."""

import functools
import os
import sys
import threading
from multiprocessing.connection import Listener

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError

session = botocore.session.get_session()
client_creation_lock = threading.Lock()


@functools.cache
def make_client(url, access_key, secret_key, region):
    # Validation is off so that the server receives invalid input. Retries are off so that its errors surface.
    config = Config(parameter_validation=False, retries={"total_max_attempts": 1}, read_timeout=30)
    with client_creation_lock:
        return session.create_client(
            "sqs",
            region,
            endpoint_url=url,
            aws_access_key_id=access_key,
            aws_secret_access_key=secret_key,
            config=config,
        )


def handle_request(connection):
    with connection:
        client_arguments, action, parameters = connection.recv()
        try:
            connection.send(("ok", getattr(make_client(*client_arguments), action)(**parameters)))
        except ClientError as error:
            connection.send(("client_error", error.response))
        except Exception as error:
            connection.send(("exception", repr(error)))


def exit_with_parent():
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent).start()
    listener = Listener(sys.argv[1], backlog=64)
    print(session.get_service_model("sqs").protocol, flush=True)
    while True:
        threading.Thread(target=handle_request, args=(listener.accept(),)).start()
