"""The service as a process: the embedded backend, request limits, health, TLS, workers and shutdown."""

import gzip
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import elasticsearch
import pytest
import requests

import es_acg
from tests.support.samples import create_populated_index, get_hit_ids
from tests.support.service import run_service
from tests.support.websites import Response, create_certificate

PLAIN_REQUEST = {"query": {"match": {"tags": "dog"}}}
RESCORE_REQUEST = {**PLAIN_REQUEST, "rescore": {"acg": {}}}


@pytest.fixture(scope="module")
def index_path(tmp_path_factory):
    with create_populated_index("embedded", tmp_path_factory.mktemp("server")) as target:
        yield target


@pytest.fixture(scope="module")
def service_url(index_path):
    with run_service(index_path, "--workers", 2) as service:
        yield service.url


def get_rescored_count(service_url):
    lines = requests.get(f"{service_url}/_acg/metrics").text.splitlines()
    return sum(float(line.split()[1]) for line in lines if line.startswith('acg_rescores_total{status="rescored"'))


def test_official_client_searches_embedded_index(index_path, service_url):
    with es_acg.open_index(index_path) as index:
        expected_hits = es_acg.Reranker(index).search("dog").response["hits"]
    with elasticsearch.Elasticsearch(service_url) as client:
        assert client.ping()
        assert client.search(index="photos", **RESCORE_REQUEST)["hits"] == expected_hits
        responses = client.msearch(searches=[{}, PLAIN_REQUEST, {}, RESCORE_REQUEST])["responses"]
        assert [response["status"] for response in responses] == [200, 200]
        with pytest.raises(elasticsearch.BadRequestError, match="wildcard"):
            client.search(index="photos", query={"wildcard": {"tags": "d*"}})
        with pytest.raises(elasticsearch.NotFoundError):
            client.search(index="other", **RESCORE_REQUEST)


def test_two_workers_return_same_order_and_summed_metrics(service_url):
    def get_ranking(_):
        response = requests.post(f"{service_url}/photos/_search", json=RESCORE_REQUEST)
        return tuple(get_hit_ids(response.json()["hits"]["hits"]))

    initial_count = get_rescored_count(service_url)
    with ThreadPoolExecutor(4) as executor:
        assert len(set(executor.map(get_ranking, range(20)))) == 1
    assert get_rescored_count(service_url) == initial_count + 20
    metrics_text = requests.get(f"{service_url}/_acg/metrics").text
    for stage in "check", "window", "encode", "rank", "page", "total":
        assert f'acg_stage_seconds_count{{stage="{stage}"}}' in metrics_text
    assert requests.get(f"{service_url}/_acg/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("endpoint", "body", "headers", "expected_status", "expected_reason"),
    [
        ("_search", b" " * (10 * 2**20 + 1), {}, 413, "10 MiB"),
        ("_search", gzip.compress(b" " * 2**25, 1), {"Content-Encoding": "gzip"}, 413, "10 MiB"),
        ("_search", b"not gzip", {"Content-Encoding": "gzip"}, 400, "Content-Encoding"),
        ("_search", b'{"query":' * 200 + b"1" + b"}" * 200, {}, 400, "nested"),
        ("_search", b"[" * 100_000, {}, 400, "nested"),
        ("_search", b'{"query"', {}, 400, "not JSON"),
        ("_search", b'{"query": {"match": {"tags": "\\ud800"}}, "size": -1}', {}, 400, "size"),
        ("_search", b'{"from": 9999, "size": 2}', {}, 400, "10000"),
        ("_msearch", b"{}\n{}\n" * 101, {}, 400, "100 searches"),
        ("_doc/1", b"{}", {}, 400, "only _search"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_error_naming_cause(
    service_url, endpoint, body, headers, expected_status, expected_reason
):
    response = requests.post(f"{service_url}/photos/{endpoint}", data=body, headers=headers)
    assert response.status_code == expected_status
    assert expected_reason in response.json()["error"]["reason"]


def test_search_over_tls_with_zero_budget_returns_text_order(index_path, tmp_path):
    certificate_path, key_path = create_certificate(tmp_path)
    with run_service(index_path, "--budget", 0, "--tls-cert", certificate_path, "--tls-key", key_path) as service:
        assert service.url.startswith("https://127.0.0.1:")
        search_url = f"{service.url}/photos/_search"
        response = requests.post(search_url, json=RESCORE_REQUEST, verify=certificate_path).json()
        plain_response = requests.post(search_url, json=PLAIN_REQUEST, verify=certificate_path).json()
    assert response["acg"]["status"] == "skipped"
    assert response["acg"]["reason"].startswith("timeout")
    assert response["hits"] == plain_response["hits"]


def test_search_with_engine_down_returns_502_and_health_recovers():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        unused_port = listener.getsockname()[1]
    with run_service(f"http://127.0.0.1:{unused_port}/photos") as service:
        for body in PLAIN_REQUEST, RESCORE_REQUEST:
            response = requests.post(f"{service.url}/photos/_search", json=body)
            assert response.status_code == 502
            assert f"127.0.0.1:{unused_port}" in response.json()["error"]["reason"]
        assert requests.get(f"{service.url}/_acg/health").status_code == 503
        with HTTPServer(("127.0.0.1", unused_port), SimpleHTTPRequestHandler) as fake_engine:
            Thread(target=fake_engine.handle_request).start()
            assert requests.get(f"{service.url}/_acg/health").status_code == 200


def test_sigterm_finishes_request_in_flight(website):
    with run_service(f"{website.url}/photos") as service:

        def terminate_and_respond(_):
            service.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                service.process.wait(0.5)
            return Response(body=json.dumps({"count": 1}))

        website.routes["/photos/_count"] = terminate_and_respond
        assert requests.get(f"{service.url}/photos/_count").json() == {"count": 1}
        assert service.process.wait(10) == 0
