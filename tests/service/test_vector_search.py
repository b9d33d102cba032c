"""Search by an image and by a document over HTTP, on an embedded index."""

import io

import numpy as np
import pytest
import requests
from PIL import Image

import es_acg
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.search.query_image import MAX_QUERY_IMAGE_BYTES
from es_acg.utils.serialization import encode_base64
from tests.support.samples import add_rows, generate_dataset
from tests.support.service import run_service


def send_search(service, clause, **body):
    return requests.post(f"{service.url}/_search", json={**body, "rescore": {"acg": clause}})


def test_search_with_image_finds_original_and_rejects_invalid_files(tmp_path, website):
    with es_acg.open_index(tmp_path / "photos.db") as index:
        for color in "red", "green", "blue":
            Image.new("RGB", (300, 300), color).save(tmp_path / f"{color}.png")
        index.add([{"id": path.stem, "image": str(path)} for path in tmp_path.glob("*.png")], model=DEFAULT_MODEL)
    copy = io.BytesIO()
    Image.new("RGB", (200, 200), "green").save(copy, "JPEG")
    invalid_files = [b"", copy.getvalue()[:200], np.random.default_rng(0).bytes(MAX_QUERY_IMAGE_BYTES + 1)]
    with run_service(tmp_path / "photos.db") as service:
        for image in *map(encode_base64, invalid_files), str(tmp_path / "red.png"), f"{website.url}/red.png":
            response = send_search(service, {"image": image})
            assert response.status_code == 400
            assert response.json()["error"]["reason"].startswith("[image]")
        assert not website.requests
        response = send_search(service, {"image": encode_base64(copy.getvalue())}).json()
    assert (response["hits"]["hits"][0]["_id"], response["acg"]["retrieval"]) == ("green", "vector")


@pytest.mark.parametrize(
    ("body", "expected_status"), [({}, 503), ({"query": {"match": {"tags": "dog"}}}, 200)], ids=["no text", "text"]
)
def test_search_with_like_over_budget_returns_text_order_only_with_text_clause(tmp_path, body, expected_status):
    with es_acg.open_index(tmp_path / "photos.db") as index:
        add_rows(index, *generate_dataset())
    with run_service(tmp_path / "photos.db", "--budget", 0.001) as service:
        response = send_search(service, {"like": "p6"}, **body)
    assert response.status_code == expected_status
    assert "timeout" in response.text
