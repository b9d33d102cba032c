"""Search by an image, and the fallbacks on an index without vector search."""

import io
import shutil
from pathlib import Path

import pytest
from PIL import Image

import es_acg
from es_acg.errors import InvalidRequestError
from es_acg.search.query_image import MAX_LOCAL_IMAGE_BYTES, MAX_QUERY_IMAGE_BYTES
from es_acg.search.request import parse_search_request
from es_acg.utils.serialization import encode_base64
from tests.search.catalog import create_catalog_index, select_ids
from tests.support.samples import add_rows, generate_dataset, get_hit_ids


def encode_image(size=(64, 64), image_format="PNG", mode="RGB"):
    stream = io.BytesIO()
    Image.new(mode, size).save(stream, image_format)
    return stream.getvalue()


IMAGE = encode_image()


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with create_catalog_index("embedded", tmp_path_factory.mktemp("image")) as index:
        yield es_acg.Reranker(index)


def test_search_with_image_as_bytes_path_or_base64_searches_whole_index(reranker, tmp_path):
    (path := tmp_path / "boat.png").write_bytes(IMAGE)
    body = {"rescore": {"acg": {"image": encode_base64(IMAGE)}}}
    for arguments in {"image": IMAGE}, {"image": path}, {"image": str(path)}, {"query": body}:
        page = reranker.search(size=60, **arguments)
        assert set(get_hit_ids(page.hits)) == select_ids(subject="boat")
        assert page.response["acg"]["retrieval"] == "vector"


def test_search_with_image_and_text_retrieval_orders_only_text_hits(reranker):
    page = reranker.search("item", image=IMAGE, retrieval="text", size=30)
    assert {(hit["_source"]["subject"], hit["_source"]["title"][:4]) for hit in page.hits} == {("boat", "item")}
    assert page.total == 120


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "empty file"),
        (b"<html>", "not a picture"),
        (IMAGE[:60], "damaged"),
        (encode_image((9000, 8000), mode="1"), "9000 x 8000 pixels"),
        ("absent.png", "file not found"),
        (5, "a path, a URL or bytes"),
    ],
    ids=["empty", "not an image", "truncated", "too many pixels", "missing file", "wrong type"],
)
@pytest.mark.parametrize("arguments", [{}, {"query": "zeppelin", "retrieval": "text"}], ids=["alone", "without hits"])
def test_search_with_invalid_image_raises(reranker, image, message, arguments):
    with pytest.raises(InvalidRequestError, match=message):
        reranker.search(image=image, **arguments)


def test_search_with_oversized_file_raises_without_reading_it(reranker, tmp_path, monkeypatch):
    with (path := tmp_path / "large.png").open("wb") as stream:
        stream.truncate(MAX_LOCAL_IMAGE_BYTES + 1)
    monkeypatch.delattr(Path, "read_bytes")
    with pytest.raises(InvalidRequestError, match="limit is 100 MiB"):
        reranker.search(image=path)


def test_parse_search_request_never_reads_image_from_path_or_url(tmp_path):
    (path := tmp_path / "boat.png").write_bytes(IMAGE)
    for value in str(path), path.as_uri(), "https://example.invalid/boat.png", {"path": str(path)}, "é":
        with pytest.raises(InvalidRequestError, match="as base64"):
            parse_search_request({"rescore": {"acg": {"image": value}}})


@pytest.mark.parametrize(
    ("clause", "message"),
    [
        ({"image": encode_base64(bytes(MAX_QUERY_IMAGE_BYTES + 1))}, "limit is 7 MiB"),
        ({"image": encode_base64(IMAGE), "like": "p1"}, "cannot be combined"),
        ({"retrieval": "semantic"}, "one of: text, vector, hybrid"),
    ],
    ids=["oversized", "with like", "unknown retrieval"],
)
def test_parse_search_request_with_invalid_clause_raises(clause, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse_search_request({"rescore": {"acg": clause}})


def test_search_without_model_falls_back_to_text_and_supports_only_like(tmp_path):
    with es_acg.open_index(tmp_path / "photos.db") as index:
        add_rows(index, *generate_dataset(60))
        reranker = es_acg.Reranker(index)
        summary = reranker.search("dog").response["acg"]
        assert (summary["status"], summary["retrieval"]) == ("rescored", "text")
        assert "no text encoder" in summary["retrieval_reason"]
        assert reranker.search(like="p7").response["acg"]["retrieval"] == "vector"
        with pytest.raises(InvalidRequestError, match="no text encoder"):
            reranker.search("dog", retrieval="vector")
        with pytest.raises(InvalidRequestError, match=r"model .* is unknown"):
            reranker.search(image=IMAGE)


@pytest.mark.parametrize("file_name", ["animals.db", "photos.db"])
def test_search_on_format_1_falls_back_to_text_or_names_upgrade(tmp_path, file_name):
    path = shutil.copy(Path(__file__).parents[1] / "compatibility/1" / file_name, tmp_path)
    with es_acg.open_index(path) as index:
        reranker = es_acg.Reranker(index)
        like_id = index.storage.search({"size": 2})["hits"]["hits"][1]["_id"]
        for query in None, {"query": {"match_all": {}}}:
            page = reranker.search(query, like=like_id)
            assert (page.hits[0]["_id"], page.response["acg"]["retrieval"]) == (like_id, "text")
            assert "es-acg upgrade" in page.response["acg"]["retrieval_reason"]
        for arguments in {"query": "dog", "retrieval": "vector"}, {"like": like_id, "window": 2}:
            with pytest.raises(InvalidRequestError, match="es-acg upgrade"):
                reranker.search(**arguments)
