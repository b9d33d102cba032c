"""Relevance marks: their storage in the browser, and their export for `es-acg evaluate`."""

import json
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.service.ui.helpers import create_gallery_index, get_card_ids, wait_for_image_dialog, wait_for_results


def download_marks(page, directory):
    page.get_by_role("button", name="Marks").click()
    for file_name in "qrels.txt", "queries.tsv":
        with page.expect_download() as download:
            page.get_by_role("button", name=f"Save {file_name}").click()
        download.value.save_as(directory / download.value.suggested_filename)
    return directory / "queries.tsv", directory / "qrels.txt"


def test_marks_persist_across_pages_and_export_for_evaluate(open_page, service_url, external_site, run_cli, tmp_path):
    page = open_page(f"{service_url}/?q=dog")
    dog_ids = get_card_ids(page)
    for position, label in (0, "Relevant"), (1, "Relevant"), (1, "Not relevant"), (2, "Relevant"), (2, "Relevant"):
        page.locator("#after .card").nth(position).get_by_role("button", name=label, exact=True).click()
    page.goto(f"{service_url}/?q={quote(' Tabby  cat/é')}")
    cat_ids = get_card_ids(page)
    page.locator("#after .card a").nth(1).click()
    wait_for_image_dialog(page).get_by_role("button", name="Relevant", exact=True).click()
    page.get_by_role("button", name="Close").click()

    queries_path, qrels_path = download_marks(page, tmp_path)
    queries = dict(line.split("\t") for line in queries_path.read_text("utf-8").splitlines())
    assert queries == {"dog": "dog", "tabby_cat_47_é": "tabby cat/é"}
    assert qrels_path.read_text("utf-8").splitlines() == [
        f"dog 0 {dog_ids[0]} 1",
        f"dog 0 {dog_ids[1]} 0",
        f"tabby_cat_47_é 0 {cat_ids[1]} 1",
    ]
    index_path = create_gallery_index(tmp_path / "photos.db", tmp_path, external_site.url)
    result = run_cli("evaluate", "--index", index_path, "--queries", queries_path, "--qrels", qrels_path, "--json")
    assert json.loads(result.stdout)["rankers"]["default"]["map"] == pytest.approx((1 + 1 / 2) / 2)

    page.get_by_role("row", name="dog").get_by_role("button", name="Clear").click()
    expect(page.locator("#mark-count")).to_have_text("1")


def test_marks_keep_released_storage_key_and_format(open_page, service_url):
    page = open_page(f"{service_url}/?q=dog")
    first_id, second_id, *_ = get_card_ids(page)
    stored_marks = json.dumps([["dog", [[first_id, 1]]], ["cat", [["p1", 0]]]])
    page.evaluate("value => localStorage.setItem('es-acg marks photos', value)", stored_marks)
    page.reload()
    expect(page.locator("#after .card .relevant").first).to_have_attribute("aria-pressed", "true")
    page.locator("#after .card .not-relevant").nth(1).click()
    stored_marks = page.evaluate("localStorage.getItem('es-acg marks photos')")
    assert json.loads(stored_marks) == [["dog", [[first_id, 1], [second_id, 0]]], ["cat", [["p1", 0]]]]


def test_marks_synchronize_between_tabs(open_page, service_url):
    first_tab = wait_for_results(open_page(f"{service_url}/?q=dog"))
    second_tab = first_tab.context.new_page()
    second_tab.goto(f"{service_url}/?q=cat")
    wait_for_results(second_tab)
    for mark_count, active_tab in enumerate([first_tab, second_tab], 1):
        active_tab.locator("#after .card .relevant").first.click()
        for tab in first_tab, second_tab:
            expect(tab.locator("#mark-count")).to_have_text(str(mark_count))
