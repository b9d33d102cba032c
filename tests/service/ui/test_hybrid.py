"""The page with hybrid retrieval. The service runs in a subprocess, so its text encoder is the real one."""

import numpy as np
import pytest
from playwright.sync_api import expect

import es_acg
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
from es_acg.linalg import normalize_rows
from tests.service.ui.helpers import (
    PHONE_OPTIONS,
    assert_accessible,
    get_api_ids,
    get_card_ids,
    search_api,
    wait_for_image_dialog,
    wait_for_results,
)
from tests.support.samples import add_rows
from tests.support.service import run_service


@pytest.fixture(scope="module")
def hybrid_url(tmp_path_factory):
    """The URL of a service on 60 images of dogs and 140 random vectors. The tag `dog` is on 20 dogs and 10 others."""
    encoder = get_text_encoder(DEFAULT_MODEL)
    dog_vector = encoder.encode_queries([encoder.spec.build_query_prompt("dog")])[0]
    vectors = normalize_rows(np.random.default_rng(0).standard_normal((200, len(dog_vector)), np.float32))
    vectors[:60] += dog_vector
    rows = [{"id": f"p{position}", "tags": ["dog"] if 40 <= position < 70 else []} for position in range(200)]
    path = tmp_path_factory.mktemp("hybrid") / "photos.db"
    with es_acg.open_index(path) as index:
        add_rows(index, rows, vectors, model=DEFAULT_MODEL)
    with run_service(path, "--budget", 30) as service:
        yield service.url


def test_vector_only_hits_are_labeled_and_continue_after_text_grid_ends(open_page, hybrid_url):
    text_order = get_api_ids(hybrid_url, size=200)
    text_ranks = search_api(hybrid_url, size=200, retrieval="hybrid")["acg"]["text_ranks"]
    page = open_page(f"{hybrid_url}/?q=dog")
    status = f"{len(text_ranks)} hits, {len(text_ranks) - 30} found by meaning, all re-ranked"
    expect(page.get_by_role("status")).to_have_text(status)
    for start in 0, 24, 48:
        if start:
            page.get_by_role("link", name="Next").click()
        assert get_card_ids(page, "before") == text_order[start : start + 24]
        assert get_card_ids(page) == get_api_ids(hybrid_url, start=start, retrieval="hybrid")
        labels = page.locator("#after .rank-change").all_inner_texts()
        assert [label == "meaning" for label in labels] == [rank is None for rank in text_ranks[start : start + 24]]
    expect(page.locator("#before")).to_contain_text("The text order ends after 30 hits.")


def test_text_grid_is_complete_when_text_hits_exceed_window(open_page, hybrid_url):
    page = open_page(f"{hybrid_url}/?q=dog&window=20")
    text_order = get_api_ids(hybrid_url, size=200)
    assert get_card_ids(page, "before") == text_order[:24]
    expect(page.get_by_role("status")).to_contain_text("the first 20 text hits re-ranked")
    page.get_by_role("link", name="Next").click()
    assert get_card_ids(page, "before") == text_order[24:]
    expect(page.locator("#after header")).to_contain_text("By what the images show")


def test_query_without_text_hits_shows_vector_hits_and_like_works_for_them(open_page, hybrid_url):
    page = open_page(f"{hybrid_url}/?q=puppy", color_scheme="dark", **PHONE_OPTIONS)
    expect(page.locator("#before")).to_contain_text("No text matches this query.")
    assert_accessible(wait_for_results(page))
    document_id = get_card_ids(page)[5]
    page.locator("#after .card a").nth(5).click()
    expect(wait_for_image_dialog(page).locator(".rank-change")).to_have_text("meaning")
    page.get_by_role("link", name="More like this").click()
    assert get_card_ids(page)[0] == document_id


def test_page_without_hits_suggests_annotate_only_with_text_retrieval(open_page, hybrid_url):
    page = wait_for_results(open_page(f"{hybrid_url}/?q=ZX9981723"))
    expect(page.locator(".message p")).to_have_text(["Try fewer or plainer words."])
    page.get_by_label("Ranker").select_option("text")
    expect(page.locator(".message")).to_contain_text("es-acg annotate")
    page.goto(hybrid_url)
    expect(page.locator(".message")).to_contain_text("find it by meaning")
