"""The empty, loading and error states, and accessibility."""

import pytest
from playwright.sync_api import expect

from tests.service.ui.helpers import (
    PHONE_OPTIONS,
    assert_accessible,
    get_api_ids,
    get_card_ids,
    wait_for_image_dialog,
    wait_for_results,
)


def submit_search(page, query):
    page.get_by_role("searchbox").fill(query)
    page.keyboard.press("Enter")


def test_page_without_hits_or_vectors_shows_reason(open_page, service_url):
    page = open_page(f"{service_url}/?q=zebra")
    expect(page.get_by_role("heading", name="No hits for “zebra”")).to_be_visible()
    page.goto(f"{service_url}/?q=dog&page=99")
    page.get_by_role("link", name="First page").click()
    assert len(get_card_ids(page)) == 24
    page.goto(f"{service_url}/?q=bare")
    assert get_card_ids(page, "before") == ["b0", "b1", "b2"]
    assert get_card_ids(page, "after") == []
    expect(page.get_by_role("region", name="Not re-ranked")).to_contain_text("0 of the 3 hits have vectors")


def test_pending_search_shows_loading_state_and_is_aborted_by_next_search(open_page, service_url):
    page = wait_for_results(open_page(service_url))
    pending_routes = []
    page.route("**/results?q=cat", lambda route: pending_routes.append(route))
    with page.expect_request("**/results?q=cat"):
        page.keyboard.type("cat\n")
    expect(page.get_by_role("status")).to_have_text("Searching…")
    expect(page.locator("#content")).to_have_attribute("aria-busy", "true")
    with page.expect_event("requestfailed"):
        submit_search(page, "dog")
    assert get_card_ids(page) == get_api_ids(service_url, ranker="default")
    for route in pending_routes:
        route.abort()


def test_failed_search_shows_cause_and_recovery_actions(open_page, service_url):
    page = open_page(f"{service_url}/?q=dog&ranker=zero-shot", expected_failures=[400, "DISCONNECTED"])
    expect(page.get_by_role("alert")).to_contain_text("text encoder")
    page.get_by_role("link", name="Use the default settings").click()
    assert len(get_card_ids(page)) == 24
    page.context.set_offline(True)
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("alert")).to_contain_text("The service does not respond")
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    assert get_card_ids(page) == get_api_ids(service_url, start=24, ranker="default")
    for parameter, message in ("page=x", "[page] must be an integer"), ("open=absent", "no longer among the hits"):
        page.goto(f"{service_url}/?q=dog&{parameter}")
        expect(page.get_by_role("alert")).to_contain_text(message)


@pytest.mark.parametrize(
    ("color_scheme", "device_options"), [("light", {}), ("dark", PHONE_OPTIONS)], ids=["light desktop", "dark phone"]
)
def test_every_view_has_no_overflow_or_axe_violation(open_page, service_url, color_scheme, device_options):
    page = open_page(service_url, color_scheme=color_scheme, **device_options)
    assert_accessible(wait_for_results(page))
    background_red = page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))")
    assert (background_red < 128) == (color_scheme == "dark")
    submit_search(page, "zebra")
    assert_accessible(wait_for_results(page))
    submit_search(page, "dog")
    wait_for_results(page).locator(".chip").first.click()
    wait_for_results(page).locator("#after .card a").first.click()
    wait_for_image_dialog(page).get_by_role("button", name="Not relevant").click()
    assert_accessible(page)
    page.get_by_role("button", name="Close").click()
    assert_accessible(page)
    page.get_by_role("button", name="Marks").click()
    assert_accessible(page)
