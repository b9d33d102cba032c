"""The gallery, which is the sample dataset with images and injection payloads, and functions that read the page."""

import os
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect

import es_acg
from es_acg.storage.base import UpdateAction, WriteStatus
from tests.support.samples import generate_dataset, get_hit_ids
from tests.support.websites import generate_image

INJECTION_PAYLOADS = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(2)</script>",
    '"><svg/onload=alert(3)>',
    "{static_path} ${alert(4)} &amp; ' \\",
]
PHONE_OPTIONS = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


def create_gallery_index(target, directory, external_url):
    """Index the gallery at `target`, with its image files in `directory`, and return `target`.

    Every hit of `dog` has a thumbnail. The hits of `unsafe` have injection payloads, and those of `bare` no vectors.
    """
    rows, vectors = generate_dataset()
    documents = []
    for row, vector in zip(rows, vectors, strict=True):
        row |= {"title": f"Image {row['price']}", "page_url": f"{external_url}/{row['id']}", "licence": "CC0"}
        row["predicted_tags"] = ["outdoors"]
        location = None
        if "dog" in row["tags"]:
            location = str(directory / row["id"])
            (directory / row["id"]).write_bytes(generate_image(row["id"]))
        documents.append(es_acg.Document(row, location, vector))

    secret_path = directory / "secret.jpg"
    secret_path.write_bytes(generate_image("secret"))
    unsafe_rows = [
        {"id": "__proto__", "page_url": "javascript:alert(5)", "image": f"{external_url}/image.jpg"},
        {"id": "constructor", "page_url": " JaVaScRiPt:alert(6)//https://", "image": str(secret_path)},
        {"id": '"]<b>&q=x#/..', "page_url": "data:text/html,<script>alert(7)</script>", "image": secret_path.as_uri()},
        {"id": "long", "caption": "W" * 20_000, "page_url": f"{external_url}/{'w' * 900}", "image": "//" + "w" * 900},
    ]
    for row, payload, vector in zip(unsafe_rows, INJECTION_PAYLOADS, vectors, strict=False):
        fields = {"id": row["id"], "title": payload, "licence": payload}
        fields |= {"tags": ["unsafe", *INJECTION_PAYLOADS], "predicted_tags": INJECTION_PAYLOADS}
        documents.append(es_acg.Document(fields, vector=vector))
    for position in range(3):  # Exported rows with an image hash and no vector.
        documents.append(es_acg.Document({"id": f"b{position}", "tags": ["bare"], "acg": {"picture": "0"}}))

    with es_acg.open_index(target) as index:
        index.add(documents)
        for row in unsafe_rows:  # These fields bypass `add`, which would open their URLs.
            [document] = index.storage.get_documents([row["id"]]).values()
            [result] = index.storage.write_documents([UpdateAction(document, row)])
            assert result.status is WriteStatus.SUCCEEDED
        index.storage.refresh_index()
    return target


def search_api(service_url, query="dog", start=0, size=24, **clause_options):
    """Return the API's response to the page's search. Without `clause_options`, the hits are in text order."""
    body = {"query": {"multi_match": {"query": query, "fields": ["title", "tags"]}}, "from": start, "size": size}
    if clause_options:
        body["rescore"] = {"acg": clause_options}
    return requests.post(f"{service_url}/_search", json=body).json()


def get_api_ids(service_url, **options):
    return get_hit_ids(search_api(service_url, **options)["hits"]["hits"])


def wait_for_results(page):
    expect(page.locator("#content:not([aria-busy]) > *").first).to_be_attached()
    return page


def get_card_ids(page, column_id="after"):
    cards = wait_for_results(page).locator(f"#{column_id} .card")
    return cards.evaluate_all("cards => cards.map(card => card.dataset.id)")


def wait_for_image_dialog(page):
    dialog = page.locator("#image-dialog")
    expect(dialog.get_by_role("heading", name="Why it ranks here")).to_be_visible()
    return dialog


def get_section(dialog, heading):
    return dialog.locator("section").filter(has=dialog.page.get_by_role("heading", name=heading, exact=True))


def has_horizontal_overflow(page):
    return page.evaluate(
        "width => [...document.querySelectorAll('html, dialog')].some(element => element.scrollWidth > width)",
        page.viewport_size["width"],
    )


def assert_accessible(page):
    if "ES_ACG_AXE" not in os.environ:
        pytest.skip("ES_ACG_AXE does not name axe.min.js, from the npm package axe-core")
    if not page.evaluate("'axe' in window"):
        page.evaluate(Path(os.environ["ES_ACG_AXE"]).read_text("utf-8"))
    assert not has_horizontal_overflow(page)
    violations = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")["violations"]
    summaries = [
        (violation["id"], violation["impact"], node["failureSummary"], node["html"])
        for violation in violations
        for node in violation["nodes"]
    ]
    assert summaries == []
