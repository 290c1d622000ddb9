"""The files under deploy/, against the real binary."""

import functools
import json
import operator
import os
import pwd
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from faults.harness.clients import create_sqs_client
from faults.harness.http_client import build_basic_auth_headers, build_queue_path
from faults.harness.server import Server
from faults.harness.system import BINARY, CLEAN_ENV, REPOSITORY

DEPLOY_DIRECTORY = REPOSITORY / "deploy"


def test_compose_file_serves_declared_queues_to_any_access_key(temporary_directory: Path) -> None:
    service = yaml.safe_load((DEPLOY_DIRECTORY / "compose/compose.yaml").read_text())["services"]["sqs"]
    # SIDING_ADVERTISE_HOST disables anonymous access by default, as a non-loopback address does in the container.
    env = service["environment"] | {
        "SIDING_CONFIG": str(DEPLOY_DIRECTORY / "compose/siding.toml"),
        "SIDING_ADVERTISE_HOST": "localhost",
    }
    with Server(temporary_directory, env=env) as server:
        sqs = create_sqs_client(server.wait_until_ready())
        urls = {url.split("/")[-1]: url for url in sqs.list_queues()["QueueUrls"]}
        assert set(urls) == {"orders", "orders-dlq", "payments.fifo"}
        attributes = sqs.get_queue_attributes(QueueUrl=urls["orders"], AttributeNames=["All"])["Attributes"]
        assert attributes["VisibilityTimeout"] == "60"
        assert json.loads(attributes["RedrivePolicy"])["maxReceiveCount"] == 3
        sqs.send_message(QueueUrl=f"{server.url}/queue/payments.fifo", MessageBody="paid", MessageGroupId="a")
        server.restart()
        assert sqs.receive_message(QueueUrl=urls["payments.fifo"])["Messages"][0]["Body"] == "paid"


@pytest.fixture
def volume() -> Iterator[Path]:
    """A directory on a mount other than the root file system."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        ("entrypoint", True),
        ("entrypoint serve", True),
        ("entrypoint --http 127.0.0.1:0", True),
        ("SIDING_STORE= entrypoint serve", True),
        ("XDG_DATA_HOME=$VOLUME entrypoint serve --data-dir data", True),
        ("echo '# store = \"memory\"' > config; SIDING_CONFIG=config entrypoint serve", True),
        ("XDG_DATA_HOME=$VOLUME entrypoint serve", False),
        ("SIDING_DATA_DIR=$VOLUME/new/data entrypoint serve", False),
        ("entrypoint serve --data-dir=$VOLUME", False),
        ("SIDING_STORE=memory entrypoint serve", False),
        ("entrypoint serve --store memory", False),
        ("echo 'store = \"memory\"' > config; SIDING_CONFIG=config entrypoint serve", False),
        ("echo \"data_dir = '$VOLUME'\" > config; entrypoint --config config", False),
        ("entrypoint queues list", False),
        ("entrypoint --version", False),
    ],
)
def test_entrypoint_refuses_to_serve_without_volume_or_store(
    temporary_directory: Path, volume: Path, command: str, is_refused: bool
) -> None:
    if temporary_directory.stat().st_dev != Path("/").stat().st_dev:
        pytest.skip("the temporary directory is not on the root file system")
    # `true` exits at once, so the exit status is the entrypoint's own decision.
    (temporary_directory / "siding").symlink_to("/bin/true")
    env = {
        "PATH": f"{temporary_directory}:{DEPLOY_DIRECTORY}:{CLEAN_ENV['PATH']}",
        "SIDING_USER": "nobody",
        "XDG_DATA_HOME": str(temporary_directory / "home"),
        "VOLUME": str(volume),
    }
    result = subprocess.run(
        ["sh", "-c", command], env=env, cwd=temporary_directory, capture_output=True, text=True, timeout=10
    )
    assert (result.returncode, "is not on a volume" in result.stderr) == (int(is_refused), is_refused), result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="dropping root privileges requires root")
@pytest.mark.parametrize("variable", ["RAILWAY_VOLUME_MOUNT_PATH", "XDG_DATA_HOME"])
def test_entrypoint_chowns_volume_and_drops_root(temporary_directory: Path, volume: Path, variable: str) -> None:
    data_directory = volume / "siding" if variable == "XDG_DATA_HOME" else volume
    data_directory.mkdir(exist_ok=True)
    (temporary_directory / "outside").touch()
    (data_directory / "link").symlink_to(temporary_directory / "outside")
    # The user `nobody` may be unable to read the repository.
    shutil.copy(BINARY, temporary_directory / "siding")
    env = {"PATH": f"{temporary_directory}:{CLEAN_ENV['PATH']}", "SIDING_USER": "nobody", variable: str(volume)}
    unset_launcher = ["env", "-u", "SIDING_DATA_DIR", "-u", "SIDING_STORE", "-u", "SIDING_TOKEN"]
    with Server(
        temporary_directory, env=env, launcher=unset_launcher, program=DEPLOY_DIRECTORY / "entrypoint"
    ) as server:
        server.wait_until_ready()
        nobody_uid = pwd.getpwnam("nobody").pw_uid
        assert f"Uid:\t{nobody_uid}\t{nobody_uid}" in Path(f"/proc/{server.process.pid}/status").read_text()
        assert (data_directory / "token").stat().st_uid == nobody_uid
        assert (temporary_directory / "outside").stat().st_uid == 0
        run_health_check = functools.partial(subprocess.run, [BINARY, "health"], env={"SIDING_URL": server.url})
        assert run_health_check().returncode == 0
        server.stop()
        assert run_health_check().returncode == 1


def test_alerts_use_only_exported_metrics(server: Server) -> None:
    server.request_json("PUT", build_queue_path("jobs"))
    exported_metrics = set(re.findall(r"^siding_\w+", server.send_request("GET", "/metrics").text, re.MULTILINE))
    used_metrics = set(re.findall(r"siding_\w+", (DEPLOY_DIRECTORY / "prometheus/alerts.yaml").read_text()))
    assert used_metrics and used_metrics <= exported_metrics


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_alerts_fire_in_promtool() -> None:
    subprocess.run(["promtool", "test", "rules", "alerts.test.yaml"], cwd=DEPLOY_DIRECTORY / "prometheus", check=True)


def test_keda_scaler_requests_return_the_backlog(server: Server) -> None:
    authentication, scaler = (
        manifest["spec"] for manifest in yaml.safe_load_all((DEPLOY_DIRECTORY / "keda/scaler.yaml").read_text())
    )
    server.request_json("POST", "/v1/apps/shop/queues", {"name": "orders"})
    secret = server.request_json("GET", "/v1/apps/shop/env")
    login = {ref["parameter"]: secret[ref["key"]] for ref in authentication["secretTargetRef"]}

    def get_backlog() -> int:
        values = {}
        for trigger in scaler["triggers"]:
            metadata = trigger["metadata"]
            assert (trigger["type"], metadata["authMode"]) == ("metrics-api", "basic")
            url = urlsplit(metadata["url"])
            headers = build_basic_auth_headers(login["username"], login["password"]) | {"Host": url.netloc}
            response = server.send_request("GET", url.path, None, headers).parse_json()
            values[trigger["name"]] = functools.reduce(operator.getitem, metadata["valueLocation"].split("."), response)
        return sum(int(values[name]) for name in scaler["advanced"]["scalingModifiers"]["formula"].split(" + "))

    # KEDA treats a missing value as an error, so an empty queue must report counts of zero.
    assert get_backlog() == 0
    orders_path = build_queue_path("orders", "shop")
    server.request_json(
        "POST", f"{orders_path}/messages", {"messages": [{"body": "a"}] * 7 + [{"body": "b", "delay_seconds": 600}]}
    )
    server.request_json("POST", f"{orders_path}/reserve", {"max": 3})
    assert get_backlog() == 7
