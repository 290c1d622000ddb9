"""Runs the code blocks of the README and docs/. Each block must be run here, compiled, or excluded explicitly."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import pytest
import redis
import requests

from support.common import find_free_port, make_unique_name, wait_until, wait_until_equal
from support.docs import REPOSITORY_DIRECTORY, CodeBlock, Terminal, read_code_blocks

# Maps (page, command prefix) to the reason why no test runs that command.
EXCLUDED_COMMANDS = {
    ("README.md", "cargo run --release"): "A build. The tests start the built binary in its place.",
    ("README.md", "cargo install"): "A build. `scripts/outside install` covers it.",
    ("docs/architecture.md", " your Rust code"): "A diagram.",
    ("docs/deploy.md", "docker "): "Needs a Docker engine.",
    ("docs/deploy.md", "AWS_ACCESS_KEY_ID=x"): "Needs the container, and the AWS command line.",
    ("docs/deploy.md", "cargo build"): "A build.",
    ("docs/deploy.md", "sudo "): "Installs a service, and needs systemd.",
    ("docs/performance.md", "cargo build"): "A build.",
    ("docs/performance.md", "target/dist/siding-bench"): "The benchmark.",
    ("docs/reliability.md", "cargo build"): "A build.",
    ("docs/reliability.md", "source scripts/services"): "Installs packages. `scripts/test` does the same.",
    ("docs/reliability.md", "(cd tests"): "The fault tests themselves.",
    ("docs/scaling.md", "kubectl "): "Needs a cluster.",
}
CODE_BLOCKS = read_code_blocks()
TESTED_BLOCKS: set[CodeBlock] = set()

# Every cache tries port 6379 first, so all tests that create a cache run in one pytest worker.
creates_cache = pytest.mark.xdist_group("caches")
DecoratedTest = Callable[..., None]


def is_excluded(block: CodeBlock, command: str) -> bool:
    return any(page == block.page and command.startswith(prefix) for page, prefix in EXCLUDED_COMMANDS)


def parametrize_with_block(page: str, search_text: str) -> Callable[[DecoratedTest], DecoratedTest]:
    """Passes `code` to the test: the non-excluded commands of the one block on `page` that contains `search_text`."""
    matching_blocks = [block for block in CODE_BLOCKS if block.page == page and search_text in block.text]
    assert len(matching_blocks) == 1, f"{page} has {len(matching_blocks)} blocks with {search_text!r}"
    TESTED_BLOCKS.update(matching_blocks)
    code = [command for command in matching_blocks[0].commands if not is_excluded(matching_blocks[0], command)]
    return pytest.mark.parametrize("code", [code], ids=[page])


def test_every_block_is_run_compiled_or_excluded() -> None:
    compiled_pages = re.findall(r'"(\S+\.md)",', (REPOSITORY_DIRECTORY / "crates/siding-docs/src/lib.rs").read_text())
    untested_commands = [
        (block.page, command)
        for block in CODE_BLOCKS
        if block not in TESTED_BLOCKS
        and not (block.language in ("rust", "rust,no_run") and block.page in compiled_pages)
        for command in block.commands
        if not is_excluded(block, command)
    ]
    assert untested_commands == []


def test_every_excluded_command_exists_in_docs() -> None:
    commands = [(block.page, command) for block in CODE_BLOCKS for command in block.commands]
    for page, prefix in EXCLUDED_COMMANDS:
        is_present = any(page == command_page and command.startswith(prefix) for command_page, command in commands)
        assert is_present, f"{page} has no command that starts with {prefix!r}"


@pytest.fixture
def terminal(tmp_path: Path) -> Iterator[Terminal]:
    with contextlib.closing(Terminal(tmp_path)) as new_terminal:
        yield new_terminal


@pytest.fixture
def server_terminal(terminal: Terminal) -> Terminal:
    terminal.start_server()
    return terminal


@pytest.fixture
def shop_terminal(server_terminal: Terminal) -> Terminal:
    server_terminal.run_command("siding queues create shop orders")
    return server_terminal


def run_json_command(terminal: Terminal, arguments: str) -> Any:
    return json.loads(terminal.run_command(f"siding {arguments} --json"))


def get_counts(terminal: Terminal, queue: str = "shop orders") -> tuple[int, int, int]:
    counts = run_json_command(terminal, f"queues show {queue}")["counts"]
    return counts["ready"], counts["delayed"], counts["in_flight"]


def list_bodies(terminal: Terminal, queue: str = "shop orders") -> list[str]:
    return [message["body"] for message in run_json_command(terminal, f"peek {queue}")]


@parametrize_with_block("README.md", "8080/send")
def test_readme_example_sends_receives_and_deletes(server_terminal: Terminal, code: list[str]) -> None:
    _, receive_output, _ = server_terminal.run_commands(
        code, {"…": lambda receive_output: json.loads(receive_output)[0]["receiptHandle"]}
    )
    assert json.loads(receive_output)[0]["body"] == "hello"
    assert get_counts(server_terminal, "default default") == (0, 0, 0)


@creates_cache
@parametrize_with_block("README.md", "siding run")
def test_readme_example_passes_queue_variables_to_worker(server_terminal: Terminal, code: list[str]) -> None:
    server_terminal.write_file("worker.js", "console.log(JSON.stringify(process.env))")
    *_, output, worker_env_json = server_terminal.run_commands(code)
    for name in "AMQP_URL", "REDIS_URL", "SIDING_QUEUE_ORDERS_SQS_URL", "SIDING_QUEUE_ORDERS_HTTP_URL":
        assert f"{name}={json.loads(worker_env_json)[name]}" in shlex.split(output)
    assert get_counts(server_terminal, "shop orders.dead") == (0, 0, 0)


@parametrize_with_block("docs/amqp.md", "amqplib")
def test_amqplib_example_consumes_messages(shop_terminal: Terminal, code: list[str]) -> None:
    shop_terminal.write_file("worker.js", *code)
    shop_terminal.run_command("siding push shop orders earlier")
    shop_terminal.start_command("siding run shop -- node worker.js")
    metrics_command = 'curl -H "Authorization: Bearer $(cat ~/.local/share/siding/token)" $SIDING_URL/metrics'
    wait_until(
        lambda: 'siding_delivered_total{app="shop",queue="orders"} 2' in shop_terminal.run_command(metrics_command)
    )
    wait_until_equal((0, 0, 0), lambda: get_counts(shop_terminal))


@creates_cache
@parametrize_with_block("docs/caches.md", "caches create")
def test_cache_example_creates_configured_caches(server_terminal: Terminal, code: list[str]) -> None:
    env = dict(pair.split("=", 1) for pair in shlex.split(server_terminal.run_commands(code)[-1]))
    assert env["REDIS_URL"] == env["SIDING_CACHE_SESSIONS_URL"]
    with redis.Redis.from_url(env["SIDING_CACHE_JOBS_URL"]) as jobs_cache:
        info = jobs_cache.info()
    assert (info["maxmemory"], info["maxmemory_policy"], info["aof_enabled"]) == (384 << 20, "noeviction", 1)


@parametrize_with_block("docs/cli.md", "> .env")
def test_env_example_writes_working_variables(server_terminal: Terminal, code: list[str]) -> None:
    server_terminal.run_commands(code)
    assert server_terminal.run_command('source .env; echo "$SIDING_QUEUE_ORDERS_MAX_DELIVERIES"') == "3\n"
    server_terminal.run_command("""curl "$SIDING_QUEUE_ORDERS_HTTP_URL/send" -d '{"message": "hello"}'""")
    assert list_bodies(server_terminal) == ["hello"]


@parametrize_with_block("docs/cli.md", "siding peek")
def test_message_commands_push_peek_reserve_and_replay(shop_terminal: Terminal, code: list[str]) -> None:
    shop_terminal.run_command("siding push shop orders poison")
    receipt = run_json_command(shop_terminal, "reserve shop orders")[0]["receipt"]
    shop_terminal.run_command(f"siding settle shop orders reject {receipt}")
    shop_terminal.write_file("orders.jsonl", '{"item": "lamp"}\n\n{"item": "desk"}\n')
    _, _, peek_output, reserve_output, dead_letter_output, _ = shop_terminal.run_commands(code)
    assert '{"id": 17}' in peek_output
    assert "lamp" not in peek_output
    assert re.findall(r'"id"|lamp|desk', reserve_output) == ['"id"', "lamp", "desk"]
    assert "poison" in dead_letter_output
    assert list_bodies(shop_terminal) == ["poison"]


@parametrize_with_block("docs/cli.md", "siding export")
def test_export_example_moves_messages_to_postgres(shop_terminal: Terminal, code: list[str], tmp_path: Path) -> None:
    shop_terminal.run_command("siding push shop orders moved")
    with contextlib.closing(Terminal(tmp_path / "new")) as new_terminal:
        store = f"{os.environ['SIDING_TEST_POSTGRES']}?siding_schema={make_unique_name('docs_')}"
        new_terminal.env |= {"SIDING_STORE": store, "SIDING_TOKEN": make_unique_name("token-of-the-new-server")}
        new_terminal.start_server()
        shop_terminal.run_commands(
            code,
            {
                "new-server:8080": lambda _: new_terminal.address,
                "ITS_TOKEN": lambda _: new_terminal.env["SIDING_TOKEN"],
            },
        )
        assert list_bodies(new_terminal) == ["moved"]


@parametrize_with_block("docs/console.md", "siding console")
def test_console_link_signs_in_once(shop_terminal: Terminal, code: list[str]) -> None:
    (link,) = shop_terminal.run_commands(code)
    assert link.startswith(shop_terminal.url)
    first_response = requests.get(link.strip())
    second_response = requests.get(link.strip())
    assert "/apps/shop/queues/orders" in first_response.text
    assert second_response.status_code == 401


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
@parametrize_with_block("docs/deploy.md", "scrape_configs")
def test_prometheus_example_scrapes_and_loads_alerts(terminal: Terminal, code: list[str]) -> None:
    terminal.env["SIDING_METRICS_TOKEN"] = make_unique_name("token-of-the-monitor")
    terminal.start_server()
    terminal.run_command("siding queues create shop orders && echo $SIDING_METRICS_TOKEN >siding-token")
    shutil.copy(REPOSITORY_DIRECTORY / "deploy/prometheus/alerts.yaml", terminal.home_directory)
    (settings,) = code
    settings = settings.replace("siding:8080", terminal.address)
    settings = settings.replace("/etc/prometheus", str(terminal.home_directory))
    terminal.write_file("prometheus.yml", settings + "global: { scrape_interval: 500ms }\n")
    address = f"127.0.0.1:{find_free_port()}"
    terminal.start_command(
        f"prometheus --config.file prometheus.yml --storage.tsdb.path data --web.listen-address {address}"
    )

    def query_prometheus(path: str) -> str:
        return terminal.run_command(f"curl {address}/api/v1/{path} || true")

    wait_until(lambda: '"app":"shop"' in query_prometheus("query?query=siding_messages"), 30)
    assert "SidingIsDown" in query_prometheus("rules")


@parametrize_with_block("docs/http.md", "8080/send")
def test_simple_routes_example_sends_and_receives(server_terminal: Terminal, code: list[str]) -> None:
    send_output, receive_output = map(json.loads, server_terminal.run_commands(code))
    assert [(message["id"], message["body"]) for message in receive_output] == [(send_output["id"], "hello")]


@parametrize_with_block("docs/http.md", "$Q/reserve")
def test_native_api_example_pushes_reserves_and_settles(server_terminal: Terminal, code: list[str]) -> None:
    outputs = server_terminal.run_commands(
        code, {"RECEIPT": lambda reserve_output: json.loads(reserve_output)["messages"][0]["receipt"]}
    )
    assert json.loads(outputs[1])["settings"]["max_redeliveries"] == 3
    assert [message["body"] for message in json.loads(outputs[3])["messages"]] == ["a"]
    assert get_counts(server_terminal, "default jobs") == (0, 1, 0)


@parametrize_with_block("docs/jobs.md", "webhooks set")
def test_webhook_example_delivers_message(shop_terminal: Terminal, code: list[str]) -> None:
    received_requests = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            received_requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as receiver:
        (output,) = shop_terminal.run_commands(
            code, {"https://shop.example": lambda _: f"http://127.0.0.1:{receiver.server_port}"}
        )
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        shop_terminal.run_command("siding push shop orders hello")
        wait_until_equal((0, 0, 0), lambda: get_counts(shop_terminal))
    assert "whsec_" in output
    assert received_requests == [("/hooks/orders", b"hello")]


@parametrize_with_block("docs/postgres.md", "siding serve")
def test_postgres_example_serves_from_database(terminal: Terminal, code: list[str]) -> None:
    database = os.environ["SIDING_TEST_POSTGRES"]
    schema = make_unique_name("docs_")
    (command,) = code
    terminal.start_server(
        command.replace("postgres://user:password@host/database?", f"{database}?siding_schema={schema}&")
    )
    terminal.run_command("siding queues create default emails")
    terminal.run_command(f"""psql -X {database} -c "SELECT {schema}.push('emails', 'shared'::text)" """)
    assert list_bodies(terminal, "default emails") == ["shared"]


@parametrize_with_block("docs/postgres.md", "SELECT siding.push")
def test_sql_push_example_deduplicates_and_delays(terminal: Terminal, code: list[str]) -> None:
    database = os.environ["SIDING_TEST_POSTGRES"]
    schema = make_unique_name("docs_")
    terminal.start_server(f"siding serve --store '{database}?siding_schema={schema}'")
    terminal.run_command("siding queues create default emails")
    (statement,) = code
    terminal.write_file("push.sql", statement.replace("siding.", f"{schema}."))
    first_output, repeated_output = terminal.run_commands([f"psql -XAt -v ON_ERROR_STOP=1 {database} -f push.sql"] * 2)
    (message,) = run_json_command(terminal, "peek default emails")
    assert first_output.strip() == repeated_output.strip() == message["id"]
    assert json.loads(message["body"]) == {"order": 17}
    assert get_counts(terminal, "default emails") == (0, 1, 0)


@parametrize_with_block("docs/postgres.md", "TO shop")
def test_documented_grants_allow_only_push(terminal: Terminal, code: list[str]) -> None:
    database = os.environ["SIDING_TEST_POSTGRES"]
    schema = make_unique_name("docs_")
    terminal.start_server(f"siding serve --store '{database}?siding_schema={schema}'")
    terminal.run_command("siding queues create default emails --storage 1")
    psql_as_shop = f"psql -X {database.replace('//siding@', '//shop@')} -c"
    push_command = f"""{psql_as_shop} "SELECT {schema}.push('emails', 'hello', dedupe_key => 'a')" """
    assert "permission denied" in terminal.run_command(f"{push_command} 2>&1 || true")
    terminal.write_file("grant.sql", re.sub(r"\bsiding\b", schema, *code))
    terminal.run_commands([f"psql -X -v ON_ERROR_STOP=1 {database} -f grant.sql", push_command, push_command])
    assert list_bodies(terminal, "default emails") == ["hello"]
    for table in ("document", "part"):
        assert "permission denied" in terminal.run_command(f"{psql_as_shop} 'TABLE {schema}.{table}' 2>&1 || true")


@parametrize_with_block("docs/postgres.md", "siding migrate --print")
def test_printed_migration_runs_in_psql_and_is_repeatable(terminal: Terminal, code: list[str]) -> None:
    database = os.environ["SIDING_TEST_POSTGRES"]
    schema = make_unique_name("docs_")
    print_command, psql_command = code
    example_url = "postgres://owner@host/database"
    terminal.run_command(print_command.replace(example_url, f"{database}?siding_schema={schema}"))
    terminal.run_commands([psql_command.replace(example_url, database)] * 2)
    assert terminal.run_command(f"psql -XAt {database} -c 'SELECT version FROM {schema}.siding_format'").strip() == "2"


@parametrize_with_block("docs/postgres.md", "TO siding_node")
def test_role_without_ddl_privileges_serves_after_migration(terminal: Terminal, code: list[str]) -> None:
    database = os.environ["SIDING_TEST_POSTGRES"]
    schema = make_unique_name("docs_")
    owner_url = f"{database}?siding_schema={schema}"
    serve_command = f"siding serve --store '{owner_url.replace('//siding@', '//shop@')}'"
    assert "siding migrate --print" in terminal.run_command(f"{serve_command} 2>&1 || true")
    terminal.run_command(f"siding migrate --store '{owner_url}'")
    terminal.write_file("grant.sql", re.sub(r"\bsiding\b", schema, *code).replace("siding_node", "shop"))
    terminal.run_command(f"psql -X -v ON_ERROR_STOP=1 {database} -f grant.sql")
    terminal.start_server(serve_command)
    terminal.run_commands(["siding queues create default emails", "siding push default emails hello"])
    assert list_bodies(terminal, "default emails") == ["hello"]


@parametrize_with_block("docs/scaling.md", "--scale-on")
def test_scaling_example_starts_three_workers(shop_terminal: Terminal, code: list[str]) -> None:
    write_url_script = 'require("fs").writeFileSync(`${process.pid}.worker`, process.env.AMQP_URL)'
    shop_terminal.write_file("worker.js", f"{write_url_script}; setInterval(() => 0, 1000)")
    shop_terminal.run_command("seq 250 >orders && siding push shop orders --file orders")
    shop_terminal.start_command(*code)
    url = run_json_command(shop_terminal, "env shop")["AMQP_URL"]
    wait_until_equal(
        [url] * 3, lambda: [worker_file.read_text() for worker_file in shop_terminal.home_directory.glob("*.worker")]
    )


@parametrize_with_block("docs/scaling.md", "kubectl apply")
def test_keda_example_provides_working_credentials(shop_terminal: Terminal, code: list[str]) -> None:
    shop_terminal.run_commands(code)
    login = '"$SIDING_QUEUE_ORDERS_USER:$SIDING_QUEUE_ORDERS_PASSWORD"'
    output = shop_terminal.run_command(f"curl -u {login} $SIDING_URL/v1/apps/shop/queues/orders")
    assert json.loads(output)["counts"]["ready"] == 0


@parametrize_with_block("docs/server.md", "[[queues]]")
def test_settings_file_example_applies(terminal: Terminal, code: list[str]) -> None:
    terminal.write_file("siding.toml", *code)
    terminal.start_server("env -u SIDING_HTTP siding serve --config siding.toml")
    for login in "shop:a long secret", "reports:another secret":
        output = terminal.run_command(f"curl -u '{login}' $SIDING_URL/v1/apps/shop/queues/orders")
        settings = json.loads(output)["settings"]
        assert (settings["max_redeliveries"], settings["max_in_flight"]) == (3, 50)
    assert run_json_command(terminal, "queues show default uploads")["settings"]["lease_seconds"] == 120
    assert get_counts(terminal, "default failed") == (0, 0, 0)
    assert re.search(r"nightly.*0 3 \* \* \*.*Europe/Paris", terminal.run_command("siding schedules list shop"))


@parametrize_with_block("docs/sqs.md", "import boto3")
def test_boto3_example_sends_message(server_terminal: Terminal, code: list[str]) -> None:
    server_terminal.write_file("send.py", *code)
    server_terminal.run_command(f"{sys.executable} send.py")
    assert list_bodies(server_terminal, "default orders") == ["hello"]
