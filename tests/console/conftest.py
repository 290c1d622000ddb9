"""Runs the console in headless Chromium, against the binary at SIDING_BIN."""

import re
import shutil

import pytest
from page_helpers import QueueClient, call_api
from playwright.sync_api import expect, sync_playwright

from support.server import Server, make_store_url

expect.set_options(timeout=10_000)


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium was not found on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


def run_server(directory):
    server = Server(make_store_url("sqlite", directory), directory).start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    yield from run_server(tmp_path_factory.mktemp("console"))


@pytest.fixture
def empty_server(tmp_path):
    yield from run_server(tmp_path)


@pytest.fixture
def anonymous_page(browser, server):
    """A page that is not signed in. A script error, a dialog or a Content Security Policy violation fails the test."""
    page_errors = []

    def record_dialog(dialog):
        page_errors.append(dialog.message)
        dialog.dismiss()

    def record_policy_violation(console_message):
        if re.search("(script|style|default)-src", console_message.text):
            page_errors.append(console_message.text)

    with browser.new_context(base_url=server.url) as context:
        context.set_default_timeout(10_000)
        page = context.new_page()
        page.on("pageerror", page_errors.append)
        page.on("dialog", record_dialog)
        page.on("console", record_policy_violation)
        yield page
    assert not page_errors


@pytest.fixture
def page(anonymous_page, server):
    """A page that is signed in as the admin."""
    anonymous_page.request.get(call_api(server.url, "POST", "/sign-in-links")["url"], max_redirects=0)
    return anonymous_page


@pytest.fixture
def queue(server):
    return QueueClient(server.url)
