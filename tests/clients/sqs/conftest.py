import functools

import pytest

from support.sqs import QueryBridge, Queue, make_json_client


@pytest.fixture(scope="session")
def query_bridge(tmp_path_factory):
    bridge = QueryBridge(tmp_path_factory.mktemp("bridge"))
    with bridge.process:
        yield bridge


@pytest.fixture(params=["json", "query"])
def make_client(request):
    """A function that creates a client from a URL and an optional access key, secret key and region."""
    return make_json_client if request.param == "json" else request.getfixturevalue("query_bridge").make_client


@pytest.fixture
def sqs(make_client, server):
    return make_client(server.url)


@pytest.fixture
def create_queue(sqs):
    return functools.partial(Queue.create, sqs)


@pytest.fixture
def queue(create_queue):
    return create_queue()


@pytest.fixture
def fifo_queue(create_queue):
    return create_queue(FifoQueue=True, ContentBasedDeduplication=True)
