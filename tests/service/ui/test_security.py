"""A document's text is never parsed as markup, and its URLs are never requested."""

from urllib.parse import quote

import pytest
import requests
from playwright.sync_api import Error, expect

from tests.service.ui.helpers import (
    INJECTION_PAYLOADS,
    PHONE_OPTIONS,
    get_card_ids,
    get_section,
    has_horizontal_overflow,
    wait_for_image_dialog,
    wait_for_results,
)


def test_page_renders_document_fields_as_text(open_page, service_url, external_site):
    page = open_page(f"{service_url}/?q=unsafe", **PHONE_OPTIONS)
    card_ids = get_card_ids(page)
    assert len(card_ids) == 4
    expect(page.locator("#after .thumbnail")).to_have_text(["No thumbnail"] * 4)
    assert set(INJECTION_PAYLOADS[:3]) < set(page.locator("#after .label").all_text_contents())
    expect(page.get_by_role("contentinfo")).to_contain_text("alert(")
    assert not has_horizontal_overflow(page)
    titles = []
    for position, document_id in enumerate(card_ids):
        card_link = page.locator("#after .card a").nth(position)
        card_link.click()
        dialog = wait_for_image_dialog(page)
        expect(get_section(dialog, "Source").locator("dd").last).to_have_text(document_id)
        expect(get_section(dialog, "People’s tags").get_by_role("link")).to_have_text(["unsafe", *INJECTION_PAYLOADS])
        expect(get_section(dialog, "Predicted tags").get_by_role("link")).to_have_text(INJECTION_PAYLOADS)
        titles.append(get_section(dialog, "Text").locator("dd").first.text_content())
        link_urls = page.locator("a").evaluate_all(
            "links => links.map(link => new URL(link.getAttribute('href'), location).href)"
        )
        assert all(url.startswith((f"{service_url}/", f"{external_site.url}/")) for url in link_urls)
        assert not has_horizontal_overflow(page)
        dialog.get_by_role("button", name="Not relevant").click()
        dialog.get_by_role("button", name="Close").click()
        expect(card_link).to_be_focused()
    assert sorted(titles) == sorted(INJECTION_PAYLOADS)
    expect(page.locator("#mark-count")).to_have_text("4")
    expect(page.locator("body script, body b, [onerror], [onload], .card img")).to_have_count(0)
    assert external_site.paths == []


def test_page_renders_url_parameters_as_text(open_page, service_url):
    page = open_page(f"{service_url}/?q={quote('<blink>zebra</blink>')}", expected_failures=[400])
    expect(page.get_by_role("heading", level=2)).to_have_text("No hits for “<blink>zebra</blink>”")
    page.goto(f"{service_url}/?q=dog&ranker={quote(INJECTION_PAYLOADS[0])}")
    expect(page.get_by_role("alert")).to_contain_text(INJECTION_PAYLOADS[0])


def test_content_security_policy_blocks_markup_and_other_origins(browser, service_url, external_site):
    with browser.new_page() as page:
        page.goto(service_url)
        with pytest.raises(Error, match="TrustedHTML"):
            wait_for_results(page).evaluate("document.body.innerHTML = '<b>'")
        with pytest.raises(Error, match="decoded"):
            page.evaluate("url => Object.assign(new Image(), {src: url}).decode()", external_site.url)
    assert external_site.paths == []


def test_static_route_serves_only_static_files(service_url):
    assert requests.get(f"{service_url}/_acg/static/any/app.js").headers["Content-Type"].startswith("text/javascript")
    assert requests.get(f"{service_url}/_acg/static/any/..%2Froutes.py").status_code == 404


def test_root_without_html_accept_header_returns_json(service_url):
    assert requests.get(service_url).json()["cluster_name"] == "photos"
