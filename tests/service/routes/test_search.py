"""`_search`, `_msearch` and forwarding, through the official clients and plain HTTP, on each real engine."""

import gzip
import json
import math
from dataclasses import dataclass

import elasticsearch
import opensearchpy
import pytest
import requests

import es_acg
from tests.support.engines import ENGINE_KINDS, Engine
from tests.support.samples import add_rows, create_populated_index, generate_dataset, get_hit_ids
from tests.support.service import run_service

DOG_QUERY = {"match": {"tags": "dog"}}
ACG_CLAUSE = {"window_size": 500, "acg": {}}
RESCORE_REQUEST = {"query": DOG_QUERY, "rescore": ACG_CLAUSE}


@dataclass
class Deployment:
    """The sample dataset on an engine, behind a service."""

    engine: Engine
    index_name: str
    service_url: str

    def search_service(self, body, endpoint="_search", expected_status=200, index_name=None):
        url = f"{self.service_url}/{index_name or self.index_name}/{endpoint}"
        response = requests.post(url, json=body, auth=self.engine.auth)
        assert response.status_code == expected_status, response.text
        return response.json()

    def search_engine(self, body, index_name=None):
        return self.engine.send_request("POST", f"{index_name or self.index_name}/_search", body)

    def search_library(self, body):
        with self.open_index(self.index_name) as index:
            return es_acg.Reranker(index).search(body).response

    def open_index(self, index_name):
        return es_acg.open_index(f"{self.engine.url}/{index_name}")

    def create_client(self):
        """Return Elasticsearch's client if it has the engine's major version, and otherwise OpenSearch's."""
        if self.engine.kind == f"es{elasticsearch.__version__[0]}":
            return elasticsearch.Elasticsearch(self.service_url, basic_auth=self.engine.auth, http_compress=True)
        return opensearchpy.OpenSearch(self.service_url, http_auth=self.engine.auth, http_compress=True)


@pytest.fixture(scope="module", params=ENGINE_KINDS)
def deployment(request, tmp_path_factory):
    with (
        create_populated_index(request.param, tmp_path_factory.mktemp("service")) as target,
        run_service(target) as service,
    ):
        yield Deployment(Engine(request.param), target.rpartition("/")[2], service.url)


def get_response_ids(response):
    return get_hit_ids(response["hits"]["hits"])


def test_search_through_client_returns_same_order_as_library(deployment):
    plain_request = {"query": DOG_QUERY, "size": 20}
    with deployment.create_client() as client:
        response = client.search(index=deployment.index_name, body={**RESCORE_REQUEST, "size": 20})
    assert response["acg"]["status"] == "rescored"
    assert get_response_ids(response) == get_response_ids(deployment.search_library(plain_request))
    assert get_response_ids(response) != get_response_ids(deployment.search_engine(plain_request))
    assert all("acg" not in hit["_source"] and hit["_source"]["subject"] == "dog" for hit in response["hits"]["hits"])


def test_msearch_answers_each_item_independently(deployment):
    lines = [
        *({}, RESCORE_REQUEST),
        *({"index": deployment.index_name}, {"query": DOG_QUERY}),
        *({"index": "absent"}, RESCORE_REQUEST),
        *({}, {**RESCORE_REQUEST, "sort": "price"}),
    ]
    with deployment.create_client() as client:
        responses = client.msearch(index=deployment.index_name, body=lines)["responses"]
    assert [response["status"] for response in responses] == [200, 200, 404, 400]
    assert get_response_ids(responses[0]) == get_response_ids(deployment.search_library({"query": DOG_QUERY}))
    assert responses[1]["hits"] == deployment.search_engine({"query": DOG_QUERY})["hits"]


def test_other_requests_are_forwarded_to_engine(deployment):
    index_name = deployment.engine.create_index_name()
    lines = []
    for position in range(3000):
        lines += [{"index": {"_id": f"a/{position}"}}, {"position": position, "padding": "x" * 500}]
    with deployment.create_client() as client:
        assert not client.bulk(index=index_name, body=lines, refresh=True)["errors"]
        assert client.get(index=index_name, id="a/7")["_source"]["position"] == 7
        assert client.exists(index=index_name, id="a/7")
        assert len(client.search(index=index_name, body={"size": 3000})["hits"]["hits"]) == 3000
        client.indices.delete(index=index_name)
        with pytest.raises((elasticsearch.NotFoundError, opensearchpy.NotFoundError)):
            client.search(index=index_name, body=RESCORE_REQUEST)


def test_search_with_invalid_query_returns_engine_error(deployment):
    body = {"query": {"bool": {"must": DOG_QUERY, "filter": {"range": {"price": {"gte": "cheap"}}}}}}
    url = f"{deployment.engine.url}/{deployment.index_name}/_search"
    expected = requests.post(url, json=body, auth=deployment.engine.auth).json()
    assert deployment.search_service({**body, "rescore": ACG_CLAUSE}, expected_status=400) == expected


def test_search_by_get_with_gzip_applies_url_parameters(deployment):
    response = requests.get(
        f"{deployment.service_url}/{deployment.index_name}/_search",
        params={
            "q": "tags:dog",
            "from": 3,
            "size": 2,
            "_source_includes": "price",
            "filter_path": "hits.hits,acg.sta*",
        },
        data=gzip.compress(json.dumps({"rescore": ACG_CLAUSE, "size": 50}).encode()),
        headers={"Content-Encoding": "gzip", "Content-Type": "application/json"},
        auth=deployment.engine.auth,
    ).json()
    assert get_response_ids(response) == get_response_ids(deployment.search_library({"query": DOG_QUERY}))[3:5]
    assert [list(hit["_source"]) for hit in response["hits"]["hits"]] == [["price"]] * 2
    assert list(response) == ["hits", "acg"]
    assert response["acg"] == {"status": "rescored"}


@pytest.mark.parametrize(
    "options",
    [
        {
            "query": {
                "bool": {"must": DOG_QUERY, "filter": {"term": {"shop": "north"}}, "must_not": {"term": {"price": 0}}}
            }
        },
        {"post_filter": {"term": {"shop": "north"}}, "aggs": {"shops": {"terms": {"field": "shop"}}}},
        {"highlight": {"fields": {"tags": {}}}, "_source": {"excludes": ["kind", "acg"]}, "version": True},
        {"fields": ["price"], "docvalue_fields": ["shop"], "_source": False, "seq_no_primary_term": True},
        {"query": {"match": {"tags": {"query": "dog", "_name": "named"}}}, "track_total_hits": 5},
        {"query": {"match": {"tags": "dog husky"}}, "min_score": 1},
        {"collapse": {"field": "kind"}},
        {"track_total_hits": False, "sort": ["_score"]},
    ],
    ids=lambda options: "+".join(options),
)
def test_search_with_request_options_differs_from_engine_only_in_order(deployment, options):
    body = {"query": DOG_QUERY, "size": 300, "_source": ["tags"], **options}
    actual = deployment.search_service({**body, "rescore": ACG_CLAUSE})
    expected = deployment.search_engine(body)
    assert actual.pop("acg")["status"] == "rescored"
    for response in actual, expected:
        del response["took"], response["hits"]["max_score"]
        response["hits"]["hits"] = {hit["_id"]: hit | {"_score": 0} for hit in response["hits"]["hits"]}
    assert expected["hits"]["hits"]
    assert actual == expected


def test_search_with_native_rescorer_runs_it_first(deployment):
    native_rescorer = {
        "window_size": 500,
        "query": {"rescore_query": {"match": {"tags": "husky"}}, "rescore_query_weight": 9},
    }
    body = {"query": DOG_QUERY, "size": 20}
    actual = deployment.search_service({**body, "rescore": [native_rescorer, {"window_size": 20, "acg": {}}]})
    expected = deployment.search_engine({**body, "rescore": native_rescorer})
    assert set(get_response_ids(actual)) == set(get_response_ids(expected))
    assert all("husky" in hit["_source"]["tags"] for hit in actual["hits"]["hits"])


def test_search_with_explain_includes_engine_explanation(deployment):
    [hit] = deployment.search_service({**RESCORE_REQUEST, "explain": True, "size": 1})["hits"]["hits"]
    assert hit["_explanation"]["value"] == hit["_score"]
    assert "tags:dog" in hit["_explanation"]["details"][-1]["description"]


def test_pagination_across_shards_aliases_and_indexes_returns_each_hit_once(deployment):
    engine = deployment.engine
    sharded_name, single_shard_name, alias = (engine.create_index_name() for _ in range(3))
    index_names = [sharded_name, single_shard_name]
    rows, vectors = generate_dataset(300)
    template = {"index_patterns": [sharded_name], "template": {"settings": {"number_of_shards": 3}}}
    engine.send_request("PUT", f"_index_template/{sharded_name}", template)
    for index_name in index_names:
        with deployment.open_index(index_name) as index:
            add_rows(index, rows, vectors)
    engine.send_request("DELETE", f"_index_template/{sharded_name}")
    engine.send_request("PUT", f"{','.join(index_names)}/_alias/{alias}")
    body = {"query": DOG_QUERY, "rescore": {"window_size": 100, "acg": {}}}
    expected_keys = [(name, row["id"]) for name in index_names for row in rows if "dog" in row["tags"]]
    try:
        for target in alias, ",".join(index_names):
            pages = [
                deployment.search_service(body, f"_search?from={start}&size=23", index_name=target)
                for start in range(0, 230, 23)
            ]
            assert {page["acg"]["status"] for page in pages} == {"rescored"}
            keys = [(hit["_index"], hit["_id"]) for page in pages for hit in page["hits"]["hits"]]
            assert sorted(keys) == sorted(expected_keys)
    finally:
        for index_name in index_names:
            engine.send_request("DELETE", index_name)


@pytest.mark.parametrize("deployment", ["es9", "es8"], indirect=True)
def test_search_with_knn_reranks_knn_hits(deployment):
    index_name = deployment.engine.create_index_name()
    rows, vectors = generate_dataset(60)
    for position, row in enumerate(rows):
        row["direction"] = [math.cos(position / 20), math.sin(position / 20)]
    with deployment.open_index(index_name) as index:
        index.add([])
        mapping = {"properties": {"direction": {"type": "dense_vector", "dims": 2}}}
        deployment.engine.send_request("PUT", f"{index_name}/_mapping", mapping)
        add_rows(index, rows, vectors)
    knn = {"field": "direction", "query_vector": [1, 0], "k": 5, "num_candidates": 60}
    body = {"query": DOG_QUERY, "knn": knn, "size": 60}
    try:
        actual = deployment.search_service({**body, "rescore": ACG_CLAUSE}, index_name=index_name)
        expected = deployment.search_engine(body, index_name)
    finally:
        deployment.engine.send_request("DELETE", index_name)
    assert actual["acg"]["status"] == "rescored"
    assert sorted(get_response_ids(actual)) == sorted(get_response_ids(expected))


@pytest.mark.parametrize(
    ("options", "endpoint", "expected_name"),
    [
        ({"sort": [{"price": "asc"}]}, "_search", "sort"),
        ({}, "_search?sort=price", "sort"),
        ({}, "_search?scroll=1m", "scroll"),
        ({"search_after": [1]}, "_search", "search_after"),
        ({"retriever": {"standard": {}}}, "_search", "retriever"),
        ({"rank": {"rrf": {}}}, "_search", "rank"),
        ({"collapse": {"field": "shop", "inner_hits": {"name": "x"}}}, "_search", "inner_hits"),
        ({"rescore": {"window_size": 10_001, "acg": {}}}, "_search", "window_size"),
    ],
)
def test_search_with_incompatible_option_returns_400_naming_it(deployment, options, endpoint, expected_name):
    response = deployment.search_service({**RESCORE_REQUEST, **options}, endpoint, expected_status=400)
    assert expected_name in response["error"]["reason"]


def test_search_without_query_text_returns_text_order(deployment):
    body = {"query": {"term": {"shop": "north"}}, "_source": False}
    response = deployment.search_service({**body, "rescore": ACG_CLAUSE})
    assert response["acg"]["status"] == "skipped"
    assert response["hits"] == deployment.search_engine(body)["hits"]
    assert "query_text" in response["acg"]["reason"]
    response = deployment.search_service({**body, "rescore": {"acg": {"query_text": "dog"}}})
    assert response["acg"]["status"] == "rescored"


def test_search_with_like_alone_returns_neighbors_with_total_as_integer(deployment):
    body = {"rescore": {"window_size": 20, "acg": {"like": "p599", "retrieval": "vector"}}}
    response = deployment.search_service(body, "_search?rest_total_hits_as_int=true")
    assert (get_response_ids(response)[0], response["hits"]["total"]) == ("p599", 40)


@pytest.mark.parametrize(
    ("clause", "message"),
    [({"image": "photos/a.jpg"}, "as base64"), ({"image": ""}, "[image]"), ({"retrieval": "vector"}, "text encoder")],
)
def test_search_with_unusable_image_or_retrieval_returns_400(deployment, clause, message):
    response = deployment.search_service({"query": DOG_QUERY, "rescore": {"acg": clause}}, expected_status=400)
    assert message in response["error"]["reason"]
