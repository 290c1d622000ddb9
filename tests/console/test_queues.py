"""The queue pages: overview, settings, message search and dead letters."""

import base64

from page_helpers import (
    HTML_MARKUP,
    QueueClient,
    assert_toast_text,
    click_button,
    confirm_by_name,
    fill_fields,
    submit_dialog,
    submit_search,
)
from playwright.sync_api import expect

from support.common import run_command


def test_empty_server_shows_working_push_command(anonymous_page, empty_server):
    anonymous_page.goto(empty_server.url)
    run_command("sh", "-ec", anonymous_page.locator("pre").inner_text())
    expect(anonymous_page.locator("#queues tbody .name")).to_have_text(["default / orders"])


def test_overview_lists_alerts_first_and_sorts_and_filters(page, server, queue):
    queue.push_messages(*"abcde")
    QueueClient(server.url, "throttled", queue.app, max_messages=2).push_messages("a", "b")
    QueueClient(server.url, "rejected", queue.app).dead_letter_messages("boom", "a")
    page.goto(f"/?app={queue.app}")
    rows = page.locator("#queues tbody tr")
    expect(rows).to_contain_text(["rejectedDead letters growing", "throttled100% of limit", "orders"])
    page.get_by_role("link", name="Ready", exact=True).click()
    expect(rows).to_contain_text(["orders", "throttled", "rejected"])
    submit_search(page, "THR")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("throttled")


def test_page_refreshes_unless_paused(page, queue):
    page.clock.install()
    page.goto(queue.path)
    ready_count = page.locator(".tile .value").first
    page.get_by_role("switch").uncheck()
    queue.push_messages("a")
    requests = []
    page.on("request", requests.append)
    page.clock.run_for(60_000)
    assert ready_count.inner_text() == "0"
    assert requests == []
    page.get_by_role("switch").check()
    expect(ready_count).to_have_text("1")


def test_push_deduplicates_unique_key_and_purge_requires_queue_name(page, queue):
    page.goto(queue.path)
    submit_dialog(page, "Push a message", {"Body": "hello", "Headers": '{"n": 1}', "Unique key": "k"})
    assert_toast_text(page, "Message pushed")
    (message,) = queue.send_request("GET", "/messages")["messages"]
    assert (message["body"], message["headers"], message["unique_key"]) == ("hello", {"n": 1}, "k")
    submit_dialog(page, "Push a message", {"Unique key": "k"})
    expect(page.get_by_role("dialog")).to_contain_text(f"duplicate of message {message['id']}")
    page.keyboard.press("Escape")

    click_button(page, "Pause")
    assert_toast_text(page, "Deliveries paused")
    assert queue.settings["paused"]
    click_button(page, "Purge")
    confirm_by_name(page, "order")
    expect(page.locator("#confirmation [type=submit]")).to_be_disabled()
    confirm_by_name(page, "orders")
    assert_toast_text(page, "Purged 1 message")
    assert queue.list_bodies() == []


def test_save_settings_changes_only_edited_fields(page, server):
    queue = QueueClient(server.url, max_messages=9)
    page.goto(queue.path + "/settings")
    initial_settings = queue.send_request("PATCH", "", {"lease_seconds": 77})["settings"]
    page.locator("[name=is_rate_limited]").select_option("Limited")
    fill_fields(page, {"Max in progress": "0", "per group": "2", "Max messages": "", "Sliding window": "60"})
    page.locator("[name='rate.deliveries']").fill("100")
    click_button(page, "Save settings")
    expect(page.locator(".settings .form-error")).to_contain_text("at least 1")
    fill_fields(page, {"Max in progress": "8"})
    click_button(page, "Save settings")
    assert_toast_text(page, "Settings saved")
    limits = {"max_in_flight": 8, "max_in_flight_per_group": 2, "rate": {"deliveries": 100, "period_seconds": 60}}
    assert queue.settings == initial_settings | limits | {"max_messages": None}


def test_browse_renders_json_or_hex_without_leasing(page, queue):
    binary_message = {"body_base64": base64.b64encode(b"\x00\xffok").decode(), "delay_seconds": 600}
    queue.push_messages({"body": '{"z":9007199254740993,"a":[]}', "headers": {"tenant": "acme"}}, binary_message)
    page.goto(queue.path + "/messages")
    page.get_by_role("link", name="9007199254740993").click()
    assert page.locator(".copyable pre").inner_text() == '{\n  "z": 9007199254740993,\n  "a": []\n}'
    expect(page.locator("main")).to_contain_text("tenantacme")
    page.goto(queue.path + "/messages?state=delayed")
    page.locator("#results tbody a").click()
    expect(page.locator(".copyable pre")).to_have_text("00000000 00 ff 6f 6b ..ok")
    assert queue.send_request("GET")["activity"]["delivered"] == 0


def test_search_shows_incremental_results_and_can_stop_and_resume(page, queue):
    (first_message_id,) = queue.push_messages("the first needle")
    for _ in range(5):
        queue.push_messages(*["hay"] * 10_000)
    queue.push_messages({"body": "by header", "headers": {"kind": "needle"}})
    # The request for the second page is stalled, so that the search is still running when the test stops it.
    page.route(lambda url: f"after={first_message_id[:8]}" in url, lambda _: None, times=1)
    page.goto(queue.path + "/messages")
    submit_search(page, "needle")
    expect(page.locator("#progress")).to_have_text("Searching… 1 found in 50,000 messages.")
    click_button(page, "Stop")
    expect(page.locator("#progress")).to_contain_text("Stopped.")
    page.get_by_role("link", name="Keep searching").click()
    expect(page.locator("#progress")).to_have_text("Finished. 2 found in 50,002 messages.")
    expect(page.locator("#results tbody code")).to_have_text(["the first needle", "by header"])


def test_replay_and_discard_apply_by_error_selection_id_and_search(page, queue):
    queue.dead_letter_messages("timeout\r\nat line 2", "t1", "t2", "t3", "t4", "t5")
    queue.dead_letter_messages("bad json", "j1", "j2", "junk", "kept")
    page.goto(queue.path + "/dead")
    groups = page.locator("#groups tbody tr")
    expect(groups.locator("[data-label=Count]")).to_have_text(["5", "4"])
    click_button(groups.filter(has_text="timeout"), "Replay")
    assert_toast_text(page, "Replayed 5 messages")

    page.locator("#results tr", has_text="j1").get_by_role("checkbox").check()
    click_button(page, "Replay selected")
    assert_toast_text(page, "Replayed 1 message")

    page.get_by_role("link", name="j2").click()
    submit_dialog(page, "Edit and replay", {"Body": "repaired"})
    assert_toast_text(page, "Replayed with the new body")

    submit_search(page, "junk")
    click_button(page, "Discard all that match")
    confirm_by_name(page, "orders")
    assert_toast_text(page, "Discarded 1 message")
    assert queue.list_bodies() == ["t1", "t2", "t3", "t4", "t5", "j1", "repaired"]
    assert queue.list_bodies("/dead") == ["kept"]


def test_error_grouping_reports_its_limit_and_replay_covers_all_dead_letters(page, queue):
    queue.dead_letter_messages("boom", *["letter"] * 5001)
    page.goto(queue.path + "/dead")
    expect(page.locator("#groups")).to_contain_text("of the oldest 5,000 dead letters")
    click_button(page.locator("#groups"), "Replay")
    assert_toast_text(page, "Replayed 5,001 messages")


def test_markup_in_names_bodies_and_errors_is_escaped(page, server):
    queue = QueueClient(server.url, HTML_MARKUP)
    message = {"body": "</textarea>" + HTML_MARKUP, "headers": {HTML_MARKUP: HTML_MARKUP}, "group": HTML_MARKUP}
    queue.dead_letter_messages(HTML_MARKUP, message)
    (dead_letter,) = queue.send_request("GET", "/dead")["messages"]
    (ready_message_id,) = queue.push_messages(message)
    page.goto(f"/?app={queue.app}")
    page.get_by_role("link", name=HTML_MARKUP).click()
    expect(page.locator("h1")).to_have_text(HTML_MARKUP)
    for subpath in [
        "/settings",
        "/connect?client=rust",
        f"/messages/{ready_message_id}",
        "/dead",
        f"/dead/{dead_letter['id']}",
    ]:
        page.goto(queue.path + subpath)
        expect(page.locator("main img, main script")).to_have_count(0)
    expect(page.locator(".notice pre")).to_have_text(HTML_MARKUP)
    expect(page.locator("[name=body]")).to_have_value(message["body"])
    page.goto(queue.path + "/messages")
    submit_search(page, HTML_MARKUP)
    expect(page.locator("#results tbody code")).to_have_text(message["body"])
    click_button(page, "Purge")
    confirm_by_name(page, HTML_MARKUP)
    assert_toast_text(page, "Purged 1 message")


def test_pages_fit_mobile_viewport(page, server):
    queue = QueueClient(server.url, "long" * 40)
    queue.dead_letter_messages("error" * 200, "body" * 200)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ["/", queue.path, queue.path + "/dead", queue.path + "/settings", queue.path + "/connect"]:
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
