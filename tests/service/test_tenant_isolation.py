"""Every search runs with its caller's credentials and filters, on a secured Elasticsearch."""

import json
from contextlib import contextmanager

import pytest
import requests

import es_acg
from es_acg.search.cache import SearchCache
from es_acg.search.pipeline import SearchPipeline
from es_acg.search.request import parse_search_request
from tests.search.catalog import create_catalog_index, select_ids
from tests.support.engines import parametrize_engines
from tests.support.samples import add_rows, generate_dataset, get_hit_ids
from tests.support.service import run_service

pytestmark = parametrize_engines("es9", "es8")

RESCORE_REQUEST = {"query": {"match": {"tags": "dog"}}, "rescore": {"acg": {}}, "size": 200}


def create_api_key(engine, index_name, privileges, **restrictions):
    role = {"indices": [{"names": [index_name], "privileges": privileges, **restrictions}]}
    body = {"name": index_name, "role_descriptors": {"role": role}}
    return engine.send_request("POST", "_security/api_key", body)["encoded"]


@contextmanager
def open_index_with_api_key(engine, index_name, api_key):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ES_ACG_USERNAME", "")
        monkeypatch.setenv("ES_ACG_API_KEY", api_key)
        with es_acg.open_index(f"{engine.url}/{index_name}") as index:
            yield index


def test_search_with_restricted_api_key_returns_no_hidden_hits_or_concepts(engine):
    index_name = engine.create_index_name()
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        add_rows(index, *generate_dataset())
    tenants = []
    for visible_kind, hidden_kind in ("puppy", "husky"), ("husky", "puppy"):
        role_query = {"bool": {"must_not": {"term": {"kind": hidden_kind}}}}
        tenants.append((create_api_key(engine, index_name, ["read"], query=role_query), visible_kind, hidden_kind))
    service_key = create_api_key(engine, index_name, ["view_index_metadata"])
    environment = {"ES_ACG_USERNAME": "", "ES_ACG_API_KEY": service_key}
    with run_service(f"{engine.url}/{index_name}", env=environment) as service:

        def send_search(api_key):
            headers = {"Authorization": f"ApiKey {api_key}"} if api_key else {}
            return requests.post(f"{service.url}/{index_name}/_search", json=RESCORE_REQUEST, headers=headers)

        for api_key, visible_kind, hidden_kind in tenants * 2:  # The second pass uses the cache.
            response = send_search(api_key).json()
            assert response["acg"]["status"] == "rescored"
            assert visible_kind in [concept["word"] for concept in response["acg"]["concepts"]]
            assert hidden_kind not in json.dumps(response)
        assert send_search(service_key).status_code == 403
        anonymous_response = send_search(None)
        assert anonymous_response.status_code == 401
        assert "Basic" in anonymous_response.headers["WWW-Authenticate"]


def test_search_with_post_filter_returns_no_concepts_of_excluded_hits(engine):
    with es_acg.open_index(f"{engine.url}/{engine.create_index_name()}") as index:
        add_rows(index, *generate_dataset())
        reranker = es_acg.Reranker(index)
        assert "husky" in json.dumps(reranker.search(RESCORE_REQUEST).concepts)
        for ranker in "default", "kernel-topn":
            page = reranker.search({**RESCORE_REQUEST, "post_filter": {"term": {"kind": "puppy"}}}, ranker=ranker)
            assert page.hits
            assert "husky" not in json.dumps(page.response)


@pytest.mark.parametrize("text", ["car", "automobile"], ids=["text hits", "no text hits"])
def test_hybrid_search_with_shared_cache_returns_each_caller_only_own_hits(engine, tmp_path, text):
    body = {"query": {"match": {"title": text}}, "size": 100, "aggs": {"shops": {"terms": {"field": "shop"}}}}
    request = parse_search_request(body | {"rescore": {"acg": {"retrieval": "hybrid"}}})
    with create_catalog_index(engine.kind, tmp_path) as index:
        privileges = ["read", "view_index_metadata"]
        api_key = create_api_key(engine, index.name, privileges, query={"term": {"shop": "south"}})
        with open_index_with_api_key(engine, index.name, api_key) as restricted_index:
            callers = [
                (index.storage, select_ids(subject="car")),
                (restricted_index.storage, select_ids(subject="car", shop="south")),
            ]
            for ordered_callers in callers, callers[::-1]:
                cache = SearchCache()
                for storage, expected_ids in ordered_callers * 2:
                    response = SearchPipeline(storage, cache).execute_search(request)
                    assert set(get_hit_ids(response["hits"]["hits"])) == expected_ids
                    buckets = response["aggregations"]["shops"]["buckets"]
                    assert response["hits"]["total"]["value"] == len(expected_ids)
                    assert sum(bucket["doc_count"] for bucket in buckets) == len(expected_ids)
                    assert response["acg"] == SearchPipeline(storage, SearchCache(0)).execute_search(request)["acg"]


def test_like_with_hidden_document_fails_as_with_missing_one(engine):
    index_name = engine.create_index_name()
    rows, vectors = generate_dataset(120)
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        add_rows(index, rows, vectors)
    visible_query = {"range": {"price": {"lt": 60}}}
    alias_name = f"{index_name}-cheap"
    engine.send_request("PUT", f"{index_name}/_alias/{alias_name}", {"filter": visible_query})
    api_key = create_api_key(engine, index_name, ["read"], query=visible_query)
    administrator = {"auth": engine.auth}
    restricted_callers = [
        (index_name, {"headers": {"Authorization": f"ApiKey {api_key}"}}),
        (alias_name, administrator),
    ]
    with run_service(f"{engine.url}/{index_name}") as service:

        def send_search(name, credentials, like_id):
            body = {"rescore": {"acg": {"like": like_id}}, "size": 200}
            return requests.post(f"{service.url}/{name}/_search", json=body, **credentials)

        for caller in restricted_callers * 2:
            hits = send_search(*caller, "p6").json()["hits"]["hits"]
            assert set(get_hit_ids(hits)) == {row["id"] for row in rows[:60]}
            for like_id in "p6", "p100":
                assert send_search(index_name, administrator, like_id).json()["hits"]["total"]["value"] == 120
            hidden_response, missing_response = (send_search(*caller, like_id) for like_id in ("p100", "p999"))
            assert hidden_response.status_code == missing_response.status_code == 400
            assert hidden_response.text == missing_response.text.replace("p999", "p100")
        assert send_search(index_name, {}, "p6").status_code == 401


@pytest.mark.parametrize("retrieval", ["text", "hybrid"])
def test_search_with_hidden_features_ignores_order_cached_for_other_caller(engine, tmp_path, retrieval):
    request = parse_search_request({"query": {"match": {"title": "car"}}, "rescore": {"acg": {"retrieval": retrieval}}})
    with create_catalog_index(engine.kind, tmp_path) as index:
        cache = SearchCache()
        assert SearchPipeline(index.storage, cache).execute_search(request)["acg"]["status"] == "rescored"
        privileges = ["read", "view_index_metadata"]
        api_key = create_api_key(engine, index.name, privileges, field_security={"grant": ["title"]})
        with open_index_with_api_key(engine, index.name, api_key) as restricted_index:
            summary = SearchPipeline(restricted_index.storage, cache).execute_search(request)["acg"]
    assert (summary["status"], summary["concepts"]) == ("skipped", [])
