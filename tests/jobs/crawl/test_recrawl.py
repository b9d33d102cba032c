import shutil

import numpy as np
import pytest

import es_acg
from es_acg.jobs.delete import delete_site
from es_acg.storage.base import UpdateAction
from es_acg.storage.features import unpack_vectors
from tests.support.fake_encoder import FAKE_DIMENSIONS
from tests.support.websites import Response, build_redirect, generate_image


@pytest.fixture(params=["with frontier", "without frontier"])
def run_recrawl(request, website, run_crawl, frontier_directory):
    """Crawl a small site, and return the function that crawls it again."""
    website.add_page("/", "home", links=["/a", "/b"])
    website.add_page("/a", "unique", "shared")
    website.add_page("/b", "shared")
    run_crawl()
    if request.param == "without frontier":
        shutil.rmtree(frontier_directory)
    return run_crawl


def test_recrawl_sends_conditional_requests(website, run_crawl):
    def respond_by_date(handler):
        if handler.headers["If-Modified-Since"] == last_modified:
            return Response(304)
        return Response(200, {"ETag": None, "Last-Modified": last_modified}, generate_image(1))

    last_modified = "Mon, 01 Jan 2024 00:00:00 GMT"
    website.add_page("/", "a")
    website.routes["/a.jpg"] = respond_by_date
    run_crawl()
    website.statuses.clear()
    assert run_crawl().done == {"pages": 1, "unchanged": 1}
    assert sorted(website.statuses) == [304, 304, 404, 404]


@pytest.mark.parametrize(
    "routes",
    [
        {"/a": Response(404)},
        {"/a": Response(410)},
        {"/a": "No images any more"},
        {"/a": '<meta name=robots content=noindex><img src="/unique.jpg">'},
        {"/a": build_redirect("/b", 301)},
        {"/robots.txt": "User-agent: *\nDisallow: /a"},
        {"/": '<img src="/home.jpg">', "/a": Response(404)},
    ],
)
def test_recrawl_with_removed_page_deletes_only_its_images_and_text(website, run_recrawl, load_documents, routes):
    website.routes |= routes
    assert run_recrawl().done["removed"] == 1
    assert set(load_documents()) == {"home.jpg", "shared.jpg"}
    assert load_documents()["shared.jpg"].fields["caption"] == "shared on /b"


@pytest.mark.parametrize(
    "route",
    [Response(404), Response(200, {"X-Robots-Tag": "noindex"}, generate_image("unique")), generate_image(1, (16, 16))],
    ids=["missing", "noindex", "too small"],
)
def test_recrawl_with_removed_image_deletes_its_document(website, run_recrawl, load_documents, route):
    website.routes["/unique.jpg"] = route
    run_recrawl()
    assert set(load_documents()) == {"home.jpg", "shared.jpg"}


@pytest.mark.parametrize("path", ["/a", "/unique.jpg", "/", "/robots.txt"])
@pytest.mark.parametrize("route", [Response(503), lambda _: None], ids=["busy", "dropped connection"])
def test_recrawl_with_transient_failure_changes_nothing(website, run_recrawl, load_documents, path, route):
    expected = load_documents()
    website.routes[path] = route
    try:
        run_recrawl()
    except es_acg.EsAcgError:
        assert path in ("/", "/robots.txt")
    assert load_documents() == expected


@pytest.mark.parametrize(
    "route", [Response(403), build_redirect("/login"), build_redirect("/private"), Response(200, {}, b"truncated")]
)
def test_recrawl_with_denied_or_invalid_response_changes_nothing(website, run_recrawl, load_documents, route):
    expected = load_documents()
    website.routes |= {"/a": route, "/home.jpg": route, "/login": "Please log in"}
    website.routes["/robots.txt"] = "User-agent: *\nDisallow: /private"
    run_recrawl()
    assert load_documents() == expected


def test_recrawl_with_max_pages_deletes_nothing(run_recrawl, load_documents):
    expected = load_documents()
    run_recrawl(max_pages=1)
    assert load_documents() == expected


def test_recrawl_with_moved_image_keeps_user_tags_and_text(website, run_recrawl, index, load_documents):
    (document,) = index.storage.get_documents([load_documents()["unique.jpg"].document_id]).values()
    user_edit = UpdateAction(document, {"tags": ["mine"], "caption": "unique on /a\nMy note"})
    list(index.storage.write_documents([user_edit]))
    website.add_page("/a", "shared")
    website.add_page("/b", "moved")
    website.routes["/moved.jpg"] = website.routes.pop("/unique.jpg")
    run_recrawl()
    fields = load_documents()["moved.jpg"].fields
    assert (fields["tags"], fields["caption"]) == (["mine"], "My note\nmoved on /b")


def test_recrawl_with_new_bytes_at_same_url_replaces_document(website, run_recrawl, load_documents):
    previous_id = load_documents()["unique.jpg"].document_id
    website.routes["/unique.jpg"] = generate_image("new")
    assert run_recrawl().done.items() >= {("added", 1), ("removed", 1)}
    assert load_documents()["unique.jpg"].document_id != previous_id


def test_recrawl_restores_deleted_document(run_recrawl, index, load_documents):
    expected = load_documents()
    es_acg.delete(index, [expected["unique.jpg"].document_id])
    run_recrawl()
    assert load_documents() == expected


def test_recrawl_keeps_user_document_that_a_page_no_longer_references(
    website, run_crawl, index, load_documents, tmp_path
):
    website.add_page("/", "a")
    (tmp_path / "mine.jpg").write_bytes(website.routes["/a.jpg"])
    fields = {"image": str(tmp_path / "mine.jpg"), "caption": "a on /"}
    index.add([es_acg.Document(fields, fields["image"], np.ones(4))])
    run_crawl()
    assert load_documents()["mine.jpg"].fields["page_url"] == f"{website.url}/"
    website.add_page("/")
    run_crawl()
    document = load_documents()["mine.jpg"]
    assert document.fields == {**fields, "id": document.document_id}


def test_delete_site_keeps_images_of_other_sites(website, external_site, run_crawl, index, load_documents):
    website.add_page("/", "a", "both")
    external_site.add_page("/x", "both")
    run_crawl(website.url, f"{external_site.url}/x")
    delete_site(index, "127.0.0.1")
    (document,) = load_documents().values()
    assert (document.fields["site"], document.fields["caption"]) == ("127.0.0.2", "both on /x")


def test_recrawl_with_vectors_adds_same_vectors_as_ingest(website, run_crawl, load_documents, fake_model, tmp_path):
    def read_vectors(documents):
        return unpack_vectors([documents[name].features.vector for name in ("a.jpg", "b.jpg")], FAKE_DIMENSIONS)

    website.add_page("/", "a", "b")
    run_crawl()
    assert run_crawl(vectors=True, model=fake_model).done["updated"] == 2
    assert website.paths.count("/a.jpg") == 2
    crawled_vectors = read_vectors(load_documents())
    with es_acg.open_index(tmp_path / "reference.db") as reference_index:
        reference_index.add([{"image": f"{website.url}/{name}.jpg"} for name in "ab"], model=fake_model)
        assert np.allclose(crawled_vectors, read_vectors(load_documents(reference_index)), atol=0.002)
    assert not np.allclose(*crawled_vectors, atol=0.002)
    assert run_crawl().done["unchanged"] == 2
