import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from faults.harness.postgres import find_postgres_bin_directory
from faults.harness.server import Server
from faults.harness.system import create_temporary_directory


@pytest.fixture
def temporary_directory() -> Iterator[Path]:
    with create_temporary_directory() as path:
        yield path


@pytest.fixture
def server(temporary_directory: Path) -> Iterator[Server]:
    with Server(temporary_directory) as server:
        yield server.wait_until_ready()


@pytest.fixture
def seed() -> int:
    return int(os.environ.get("SIDING_TEST_SEED", "1"))


@pytest.fixture
def postgres_installation() -> None:
    if not find_postgres_bin_directory():
        pytest.skip("Postgres is not installed; set SIDING_TEST_POSTGRES_BIN")


@pytest.fixture(params=["sqlite", "postgres"])
def store(request: pytest.FixtureRequest) -> str:
    if request.param == "postgres":
        request.getfixturevalue("postgres_installation")
    return str(request.param)
