"""Extracts the manual's code blocks and runs them in a shell."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from support.common import CLIENT_TESTS_DIRECTORY, find_free_port, wait_until

REPOSITORY_DIRECTORY = CLIENT_TESTS_DIRECTORY.parent.parent


@dataclass(frozen=True)
class CodeBlock:
    page: str
    language: str
    text: str

    @property
    def commands(self) -> list[str]:
        """The lines of a shell block, with continuation lines joined. Any other block is one command."""
        if self.language != "sh":
            return [self.text]
        return [line for line in re.split(r"(?<!\\)\n", self.text) if line.strip() and not line.startswith("#")]


def read_code_blocks() -> list[CodeBlock]:
    return [
        CodeBlock(page.relative_to(REPOSITORY_DIRECTORY).as_posix(), token.info, token.content)
        for page in [REPOSITORY_DIRECTORY / "README.md", *sorted(REPOSITORY_DIRECTORY.glob("docs/**/*.md"))]
        for token in MarkdownIt().parse(page.read_text())
        if token.type in ("fence", "code_block")
    ]


class Terminal:
    """Bash in an empty home directory, with free ports in place of the defaults. Variables persist across commands."""

    def __init__(self, directory: Path) -> None:
        self.home_directory = directory / "home"
        self.log_path = directory / "terminal.log"
        self.home_directory.mkdir(parents=True)
        (directory / "bin").mkdir()
        (directory / "bin/siding").symlink_to(os.environ["SIDING_BIN"])
        (directory / ".curlrc").write_text("silent\nshow-error\nfail-with-body\n")
        self.address = f"127.0.0.1:{find_free_port()}"
        self.url = f"http://{self.address}"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")} | {
            "HOME": str(self.home_directory),
            "CURL_HOME": str(directory),
            "PATH": f"{directory / 'bin'}:{os.environ['PATH']}",
            "SIDING_URL": self.url,
            "SIDING_HTTP": self.address,
            "SIDING_AMQP": f"127.0.0.1:{find_free_port()}",
        }
        self.background_commands = contextlib.ExitStack()

    def localize_addresses(self, text: str) -> str:
        text = re.sub(r"\b(localhost|127\.0\.0\.1):8080\b", self.address, text)
        hosts = re.findall(r"(?m)^[^#\n]*\w://(?:[^\s/]*@)?([\w.-]+)", text)
        assert set(hosts) <= {"127.0.0.1"} and not re.search(r":(8080|5672)\b", text), (
            f"the text contains a non-loopback host or a default port: {text}"
        )
        return text

    def write_file(self, name: str, text: str) -> None:
        (self.home_directory / name).write_text(self.localize_addresses(text))

    def run_command(self, command: str) -> str:
        """Asserts that `command` succeeds, and returns its standard output."""
        variables_path = self.log_path.with_name("variables")
        script = f"{self.localize_addresses(command)}\n(($? == 0)) || exit 1\nenv -0 >'{variables_path}'"
        result = subprocess.run(
            ["bash", "-aeuo", "pipefail", "-c", script],
            env=self.env,
            cwd=self.home_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        self.env = dict(pair.split("=", 1) for pair in variables_path.read_text().split("\0") if pair)
        return result.stdout

    def run_commands(
        self, commands: list[str], placeholders: Mapping[str, Callable[[str], str]] | None = None
    ) -> list[str]:
        """`placeholders` maps each placeholder to a function that computes it from the previous command's output."""
        outputs = [""]
        for command in commands:
            for placeholder, get_value in (placeholders or {}).items():
                if placeholder in command:
                    command = command.replace(placeholder, get_value(outputs[-1]))
            outputs.append(self.run_command(command))
        return outputs[1:]

    def start_command(self, command: str) -> None:
        """Runs `command` in the background until `close` is called."""
        self.background_commands.enter_context(self._run_in_background(command))

    @contextlib.contextmanager
    def _run_in_background(self, command: str) -> Iterator[None]:
        with self.log_path.open("a") as log:
            process = subprocess.Popen(
                ["bash", "-c", self.localize_addresses(command)],
                env=self.env,
                cwd=self.home_directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        try:
            yield
            assert process.poll() is None, f"{command} exited unexpectedly"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
            process.wait(30)

    def start_server(self, command: str = "siding serve") -> None:
        self.start_command(command)
        wait_until(lambda: self.run_command("siding health >/dev/null && echo healthy || true"), 30)

    def close(self) -> None:
        try:
            self.background_commands.close()
        finally:
            log = self.log_path.read_text() if self.log_path.exists() else ""
            print(log[-3000:], end="")
        assert "panicked at" not in log
