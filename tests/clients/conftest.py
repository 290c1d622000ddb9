"""Tests that run real clients against the Siding binary, on each store. Run them with `scripts/test clients`.

To validate the tests themselves, run them against a peer (another SQS or AMQP server that you started):

    scripts/test clients amqp091 --amqp-peer amqp://guest:guest@127.0.0.1:5673
    scripts/test clients sqs --sqs-peer http://127.0.0.1:5000
"""

import contextlib

import pytest

pytest.register_assert_rewrite("support")

from support.server import PeerServer, Server, make_store_url  # noqa: E402

STORES = ("memory", "sqlite", "postgres")


def pytest_addoption(parser):
    parser.addoption("--sqs-peer", metavar="URL", help="test this SQS server instead of Siding")
    parser.addoption("--amqp-peer", metavar="URL", help="test this AMQP broker instead of Siding")


def get_peer_server(config):
    sqs_url = config.getoption("sqs_peer")
    amqp_url = config.getoption("amqp_peer")
    return PeerServer(sqs_url, amqp_url) if sqs_url or amqp_url else None


def pytest_generate_tests(metafunc):
    if "store" in metafunc.fixturenames:
        stores_marker = metafunc.definition.get_closest_marker("stores")
        stores = stores_marker.args if stores_marker else STORES
        metafunc.parametrize("store", ["peer"] if get_peer_server(metafunc.config) else stores)


def pytest_runtest_setup(item):
    if get_peer_server(item.config) and (item.get_closest_marker("siding_only") or "start_server" in item.fixturenames):
        pytest.skip("this test requires Siding, but --sqs-peer or --amqp-peer is set")


@pytest.fixture(scope="session")
def shared_servers():
    servers = {}
    yield servers
    with contextlib.ExitStack() as stack:
        for server in servers.values():
            stack.callback(server.stop)


@pytest.fixture
def server(store, shared_servers, tmp_path_factory, pytestconfig):
    """A server that is shared between tests, so each test must use unique app, queue and exchange names."""
    if store == "peer":
        yield get_peer_server(pytestconfig)
        return
    if store not in shared_servers or not shared_servers[store].is_running:
        directory = tmp_path_factory.mktemp(store)
        shared_servers[store] = Server(make_store_url(store, directory), directory).start()
    yield shared_servers[store]
    shared_servers[store].check_log()
    assert shared_servers[store].is_running


@pytest.fixture
def start_server(store, tmp_path_factory):
    """Starts a dedicated server, which the test may kill. `same_store_as` is a server whose store it shares."""
    with contextlib.ExitStack() as stack:

        def start_new_server(*flags, same_store_as=None):
            directory = tmp_path_factory.mktemp(store)
            store_url = same_store_as.store_url if same_store_as else make_store_url(store, directory)
            server = Server(store_url, directory, flags)
            stack.callback(server.stop)
            return server.start()

        yield start_new_server
