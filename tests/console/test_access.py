"""Console authentication, authorization and cross-site protection."""

import http.server
import os
import subprocess
import threading
from pathlib import Path

import pytest
from page_helpers import QueueClient, assert_toast_text, call_api, click_button, sign_in, submit_dialog
from playwright.sync_api import expect

from support.common import make_unique_name, run_command
from support.server import ADMIN_TOKEN


def test_token_sign_in_redirects_to_requested_page(anonymous_page, queue):
    response = anonymous_page.goto(queue.path)
    assert response.status == 401
    assert "default-src 'none'" in response.headers["content-security-policy"]
    sign_in(anonymous_page, "admin", "wrong")
    expect(anonymous_page.locator("main")).to_contain_text("do not match")
    sign_in(anonymous_page, "admin", ADMIN_TOKEN)
    expect(anonymous_page.locator("h1")).to_have_text("orders")
    (cookie,) = anonymous_page.context.cookies()
    assert cookie["httpOnly"] is True
    assert cookie["sameSite"] == "Lax"
    with anonymous_page.expect_navigation():
        click_button(anonymous_page, "Sign out")
    assert anonymous_page.goto(queue.path).status == 401


def test_sign_in_never_redirects_to_another_origin(anonymous_page):
    for redirect_target in ["//other.invalid", "/%5Cother.invalid", "/%09/other.invalid", "http://other.invalid"]:
        form = {"user": "admin", "password": ADMIN_TOKEN}
        assert (
            anonymous_page.request.post(f"/sign-in?next={redirect_target}", form=form, max_redirects=0).headers[
                "location"
            ]
            == "/"
        )


def test_sign_in_link_is_single_use_and_invalid_as_cookie(anonymous_page, server):
    link = server.run_cli("console").stdout.strip()
    anonymous_page.goto(link)
    expect(anonymous_page.locator(".user")).to_have_text("admin")
    (cookie,) = anonymous_page.context.cookies()
    anonymous_page.context.clear_cookies()
    anonymous_page.goto(link)
    expect(anonymous_page.locator("main")).to_contain_text("has been used")
    for invalid_session in [link.rsplit("/", 1)[1], cookie["value"][:-4] + "AAAA"]:
        anonymous_page.context.add_cookies([cookie | {"value": invalid_session}])
        assert anonymous_page.request.get("/logins").status == 401


def test_anonymous_user_sees_only_default_app(anonymous_page, server, queue):
    default_app_queue = QueueClient(server.url, make_unique_name(), "default")
    anonymous_page.goto("/")
    expect(anonymous_page.locator("#queues")).to_contain_text(default_app_queue.name)
    for path in ["/", "/schedules"]:
        assert queue.app not in anonymous_page.request.get(path).text()
    for path in [f"/?app={queue.app}", queue.path + "/messages", "/caches", "/logins", "/webhooks"]:
        assert anonymous_page.request.get(path).status == 401, path


def test_login_sees_only_own_app_and_password_until_rotation(anonymous_page, server, queue):
    app = make_unique_name("shop")
    own_login = call_api(server.url, "POST", f"/apps/{app}/queues", {"name": "orders"})
    other_login = call_api(server.url, "POST", f"/apps/{app}/queues", {"name": "refunds"})
    anonymous_page.goto("/sign-in")
    sign_in(anonymous_page, own_login["user"], own_login["password"])
    expect(anonymous_page.locator("#queues tbody .name")).to_have_text([f"{app} / orders", f"{app} / refunds"])
    assert anonymous_page.request.get(queue.path).status == 403
    assert anonymous_page.request.get(f"/logins/{other_login['user']}?reveal=secrets").status == 404
    snippet = anonymous_page.request.get(f"/apps/{app}/queues/refunds/connect?reveal=secrets").text()
    assert own_login["password"] in snippet
    assert other_login["password"] not in snippet
    server.run_cli("queues", "rotate-password", app, "orders")
    assert anonymous_page.request.get("/logins").status == 401


@pytest.fixture
def other_origin():
    """A server on another port of the same host: it is cross-origin, but the browser still sends the cookie."""

    class EmptyPageHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyPageHandler) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_cross_origin_link_works_but_form_and_frame_are_denied(page, server, queue, other_origin):
    queue.push_messages("must not be purged")
    for path in [f"/v1{queue.path}/purge", "/sign-out"]:
        page.goto(other_origin)
        page.set_content(f"<form method=post action='{server.url}{path}'><button>Go</button></form>")
        with page.expect_navigation() as navigation:
            click_button(page, "Go")
        assert navigation.value.status == 403
    assert queue.list_bodies() == ["must not be purged"]

    page.goto(other_origin)
    with page.expect_response(server.url + queue.path) as frame_response:
        page.set_content(f"<iframe src='{server.url}{queue.path}'></iframe><a href='{server.url}{queue.path}'>Look</a>")
    assert frame_response.value.status == 403
    page.get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("orders")


def test_embedded_console_and_cli_work_under_path_prefix(anonymous_page, tmp_path):
    command = [Path(os.environ["SIDING_BIN"]).parent / "examples/embedded_console", "127.0.0.1:0"]
    environment = os.environ | {"SIDING_TOKEN": ADMIN_TOKEN}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as program:
        try:
            url = program.stdout.readline().split()[-1]
            assert anonymous_page.goto(url).status == 401
            link = run_command(
                os.environ["SIDING_BIN"], "console", env={"SIDING_URL": url, "SIDING_TOKEN": ADMIN_TOKEN}
            ).stdout
            anonymous_page.goto(link.strip())
            anonymous_page.get_by_role("link", name="welcomes").click()
            anonymous_page.wait_for_url(f"{url}/apps/default/queues/welcomes")
            submit_dialog(anonymous_page, "Push a message", {"Body": "a visitor"})
            assert_toast_text(anonymous_page, "Message pushed")
            assert program.stdout.readline() == "Welcome, a visitor\n"
        finally:
            program.kill()
