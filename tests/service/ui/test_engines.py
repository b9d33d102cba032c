"""The page on real engines: login, document-level security, and an attached index's field names."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import requests
from playwright.sync_api import expect

import es_acg
from tests.service.ui.helpers import create_gallery_index, get_card_ids, get_section, wait_for_image_dialog
from tests.support.engines import Engine, parametrize_engines
from tests.support.samples import generate_dataset, get_hit_ids
from tests.support.service import run_service
from tests.support.websites import generate_image

BROWSER_HEADERS = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


class SecuredService(NamedTuple):
    engine: Engine
    index_name: str
    url: str


@pytest.fixture(scope="module")
def secured_service(external_site, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch, Engine("es9").activate(monkeypatch) as engine:
        index_name = engine.create_index_name()
        target = create_gallery_index(f"{engine.url}/{index_name}", tmp_path_factory.mktemp("es"), external_site.url)
        with run_service(target, "--budget", 30) as service:
            yield SecuredService(engine, index_name, service.url)


@contextmanager
def create_read_only_user(engine, index_name, **restrictions):
    """Yield the user name and password of a user who may only read `index_name`."""
    password = "a reader's password"
    role = {"indices": [{"names": [index_name], "privileges": ["read"], **restrictions}]}
    engine.send_request("PUT", f"_security/role/{index_name}", role)
    engine.send_request("PUT", f"_security/user/{index_name}", {"password": password, "roles": [index_name]})
    try:
        yield index_name, password
    finally:
        engine.send_request("DELETE", f"_security/user/{index_name}")
        engine.send_request("DELETE", f"_security/role/{index_name}")


def test_page_without_credentials_returns_401_with_login_prompt(secured_service):
    engine, _, url = secured_service
    for path in "/", "/_acg/page/results", "/_acg/page/results?q=dog", "/_acg/page/image?q=dog&open=p0":
        assert requests.get(url + path, headers=BROWSER_HEADERS, auth=engine.auth).status_code == 200
        response = requests.get(url + path, headers=BROWSER_HEADERS)
        assert response.status_code == 401
        assert response.headers["WWW-Authenticate"].startswith("Basic")
    assert "Log in" in requests.get(url, headers=BROWSER_HEADERS).text
    assert requests.get(url, auth=engine.auth).text == requests.get(engine.url, auth=engine.auth).text


def test_page_with_document_level_security_shows_only_permitted_images(open_page, secured_service):
    engine, index_name, url = secured_service
    rows, _ = generate_dataset()
    permitted_ids = {row["id"] for row in rows if row["kind"] == "puppy"}
    hidden_id = next(row["id"] for row in rows if row["kind"] == "husky")
    assert "husky" in requests.get(f"{url}/_acg/page/results?q=dog", auth=engine.auth).text
    with create_read_only_user(engine, index_name, query={"term": {"kind": "puppy"}}) as (username, password):
        page = open_page(f"{url}/?q=dog", http_credentials={"username": username, "password": password})
        card_ids = get_card_ids(page)
        assert len(card_ids) == 24
        assert {*card_ids, *get_card_ids(page, "before")} <= permitted_ids
        page.locator("#after .card a").first.click()
        expect(wait_for_image_dialog(page).locator("img")).to_be_visible()
        for query_string in "", "q=dog", "q=dog&ranker=text", f"q=zebra&like={hidden_id}", f"q=dog&like={hidden_id}":
            response = requests.get(f"{url}/_acg/page/results?{query_string}", auth=(username, password))
            assert "husky" not in response.text
            assert response.json().get("thumbnails", {}).keys() <= permitted_ids
        response = requests.get(f"{url}/_acg/page/image?q=dog&open={hidden_id}", auth=(username, password))
        assert response.status_code == 400


def test_cross_origin_post_without_json_returns_403(secured_service):
    engine, index_name, url = secured_service
    options = {"headers": {"Origin": "http://127.0.0.1:1"}, "auth": engine.auth}
    assert requests.post(f"{url}/{index_name}/_close", **options).status_code == 403
    assert requests.post(f"{url}/{index_name}/_count", json={}, **options).json()["count"] == 607


@parametrize_engines("os3")
def test_page_on_attached_index_shows_its_field_names(open_page, engine, tmp_path):
    index_name = engine.create_index_name()
    for row, vector in zip(*generate_dataset(36), strict=True):
        file_name = f"{row['id']}.jpg"
        (tmp_path / file_name).write_bytes(generate_image(row["id"]))
        product = {"about": {"name": f"Toy {row['id']}"}, "labels": row["tags"], "photo": file_name}
        engine.send_request("PUT", f"{index_name}/_doc/{row['id']}", product | {"embedding": vector.tolist()})
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        es_acg.attach(
            index,
            image_base=tmp_path,
            image_field="photo",
            text_fields=["about.name"],
            tags_field="labels",
            vector_field="embedding",
        )
        expected_ids = get_hit_ids(es_acg.Reranker(index).search("dog", size=24).hits)
    with run_service(f"{engine.url}/{index_name}", "--budget", 30) as service:
        page = open_page(f"{service.url}/?q=dog", expected_failures=[404])
        assert get_card_ids(page) == expected_ids
        page.locator("#after .card a").first.click()
        dialog = wait_for_image_dialog(page)
        expect(get_section(dialog, "Text").locator("dt, dd")).to_have_text(["about.name", f"Toy {expected_ids[0]}"])
        expect(get_section(dialog, "People’s tags")).to_contain_text("dog")
        expect(dialog.locator("img")).to_be_visible()
        page.goto(f"{service.url}/?q=dog&index={index_name}-missing")
        expect(page.get_by_role("alert")).to_contain_text("no such index")
