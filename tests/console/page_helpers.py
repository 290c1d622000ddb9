"""Helpers that operate console pages and call the HTTP API."""

import json
import urllib.request
from urllib.parse import quote

from playwright.sync_api import expect

from support.common import make_unique_name
from support.server import ADMIN_TOKEN

HTML_MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'{name}"


def call_api(url, method, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"{url}/v1{path}", data, {"Authorization": f"Bearer {ADMIN_TOKEN}"}, method=method)
    with urllib.request.urlopen(request, timeout=20) as response:
        return json.loads(response.read() or "null")


class QueueClient:
    """Creates a queue through the HTTP API, to set up test state and to verify the effect of console actions."""

    def __init__(self, url, name="orders", app=None, **settings):
        self.url = url
        self.name = name
        self.app = app or make_unique_name("shop")
        self.path = f"/apps/{self.app}/queues/{quote(name, safe='')}"
        self.send_request("PUT", "", settings)

    def send_request(self, method, subpath="", body=None):
        return call_api(self.url, method, self.path + subpath, body)

    def push_messages(self, *messages):
        messages = [{"body": message} if isinstance(message, str) else message for message in messages]
        return [result["id"] for result in self.send_request("POST", "/messages", {"messages": messages})["results"]]

    def dead_letter_messages(self, error, *bodies):
        self.push_messages(*bodies)
        receipts = [
            message["receipt"] for message in self.send_request("POST", "/reserve", {"max": len(bodies)})["messages"]
        ]
        self.send_request(
            "POST", "/settle", {"settlements": [{"action": "reject", "receipts": receipts, "error": error}]}
        )

    def list_bodies(self, subpath="/messages"):
        return [message["body"] for message in self.send_request("GET", subpath)["messages"]]

    @property
    def settings(self):
        return self.send_request("GET")["settings"]


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def fill_fields(scope, fields):
    for label, value in fields.items():
        scope.get_by_label(label).first.fill(value)


def submit_dialog(page, button_name, fields):
    click_button(page, button_name)
    fill_fields(page.get_by_role("dialog"), fields)
    page.locator("dialog[open] [type=submit]").click()


def confirm_by_name(page, name):
    page.get_by_label("to confirm").fill(name)
    page.keyboard.press("Enter")


def assert_toast_text(page, text):
    expect(page.locator("#toast")).to_have_text(text)


def submit_search(page, text):
    page.get_by_role("searchbox").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def sign_in(page, user, secret):
    fill_fields(page, {"User": user, "Token or password": secret})
    with page.expect_navigation():
        page.keyboard.press("Enter")
