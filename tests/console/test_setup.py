"""Creating and deleting queues, logins, caches, schedules and webhooks."""

from page_helpers import assert_toast_text, call_api, click_button, confirm_by_name, submit_dialog
from playwright.sync_api import expect

from support.common import find_free_port, make_unique_name, run_command


def get_app_env(server, app):
    return call_api(server.url, "GET", f"/apps/{app}/env")


def test_new_queue_snippet_works_after_secrets_are_revealed(page, server):
    app = make_unique_name("shop")
    page.goto("/")
    submit_dialog(page, "New queue", {"App": app, "Name": "orders"})
    page.get_by_role("link", name="Connect").click()
    page.wait_for_url("**/connect")
    password = get_app_env(server, app)["SIDING_QUEUE_ORDERS_PASSWORD"]
    assert password not in page.content()
    page.get_by_role("link", name="Show secrets").click()
    expect(page.locator("pre")).to_contain_text(password)
    assert '"body":"hello"' in run_command("sh", "-ec", page.locator("pre").inner_text()).stdout

    page.get_by_role("link", name="Settings").click()
    click_button(page, "Delete queue")
    confirm_by_name(page, "orders")
    assert_toast_text(page, "Queue deleted")
    assert call_api(server.url, "GET", f"/queues?app={app}")["queues"] == []


def test_login_can_be_created_rotated_and_deleted(page, server, queue):
    user = make_unique_name("user")
    page.goto("/logins")
    submit_dialog(page, "New login", {"App": queue.app, "User": user})
    page.get_by_role("link", name="Show secrets").click()
    page.wait_for_url("**reveal=secrets")
    password = page.locator(".properties code").inner_text()
    click_button(page, "Rotate password")
    confirm_by_name(page, user)
    assert_toast_text(page, "Password rotated")
    expect(page.locator(".properties code")).not_to_have_text(password)
    click_button(page, "Delete")
    confirm_by_name(page, user)
    assert_toast_text(page, "Login deleted")
    assert call_api(server.url, "GET", f"/apps/{queue.app}/logins") == []


def test_cache_can_be_created_rotated_and_deleted(page, server, queue):
    page.goto("/caches")
    submit_dialog(page, "New cache", {"App": queue.app, "Name": "sessions", "Memory": "64"})
    expect(page.locator("#caches")).to_contain_text("of 64 MB")
    password = get_app_env(server, queue.app)["SIDING_CACHE_SESSIONS_PASSWORD"]
    assert password not in page.content()
    click_button(page, "Rotate password")
    confirm_by_name(page, "sessions")
    assert_toast_text(page, "Password rotated")
    page.get_by_role("link", name="Show secrets").click()
    expect(page.locator("pre")).to_have_text(get_app_env(server, queue.app)["REDIS_URL"])
    assert password not in page.content()
    click_button(page, "Delete")
    confirm_by_name(page, "sessions")
    expect(page.locator("#caches")).to_contain_text("No caches")


def test_schedule_can_be_created_edited_and_deleted(page, server, queue):
    def list_schedule_plans():
        return [schedule["plan"] for schedule in call_api(server.url, "GET", f"/apps/{queue.app}/schedules")]

    page.goto("/schedules")
    name_fields = {"App": queue.app, "Name": "nightly", "Queue": "orders"}
    submit_dialog(page, "New schedule", name_fields | {"Expression": "30 2 * * *", "Body": "report"})
    expect(page.locator("tbody")).to_contain_text("30 2 * * * UTC")
    click_button(page, "Edit")
    page.get_by_role("dialog").get_by_role("combobox").select_option("At an interval")
    page.get_by_role("spinbutton", name="Interval").fill("3600")
    click_button(page, "Save")
    expect(page.locator("td[data-label=Timing]")).to_contain_text("every")
    assert list_schedule_plans() == [
        {"queue": "orders", "timing": {"every_seconds": 3600}, "message": {"body": "report"}}
    ]
    click_button(page, "Delete")
    confirm_by_name(page, "nightly")
    assert_toast_text(page, "Schedule deleted")
    assert list_schedule_plans() == []


def test_paused_webhook_is_marked_and_can_be_resumed(page, queue):
    queue.send_request("PUT", "/webhook", {"url": f"http://127.0.0.1:{find_free_port()}/hook", "paused": True})
    page.goto("/webhooks")
    expect(page.locator("#webhooks .badge")).to_have_text("Paused")
    click_button(page, "Resume")
    assert_toast_text(page, "Webhook resumed")
    assert queue.send_request("GET", "/webhook")["paused"] is False
    queue.send_request("DELETE", "/webhook")


def test_webhook_can_be_created_and_deleted(page, queue):
    url = f"http://127.0.0.1:{find_free_port()}/hook"
    page.goto("/webhooks")
    submit_dialog(page, "New webhook", {"App": queue.app, "Queue": "orders", "URL": url})
    assert_toast_text(page, "Webhook saved")
    webhook = queue.send_request("GET", "/webhook")
    assert webhook["url"] == url
    assert webhook["secret"] not in page.content()
    page.get_by_role("link", name="Show secrets").click()
    expect(page.locator("tbody")).to_contain_text(webhook["secret"])
    click_button(page, "Delete")
    confirm_by_name(page, "orders")
    expect(page.locator("#webhooks")).to_contain_text("No webhooks")
