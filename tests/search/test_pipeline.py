import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest

import es_acg
from es_acg.encoders.registry import get_text_encoder
from es_acg.errors import IndexUnavailableError, ModelUnavailableError, RerankSkippedError
from es_acg.search.cache import SearchCache
from es_acg.search.pipeline import SearchPipeline
from es_acg.search.request import parse_search_request
from tests.support.samples import add_rows, generate_dataset, get_hit_ids

DOG_QUERY = {"match": {"tags": "dog"}}
UNCACHED_CALLS = ["retrieve with features", "fetch"]
CACHED_CALLS = ["retrieve", "fetch"]


class RecordingIndex:
    """Forwards to `storage` and records each round trip. `permission_filter` acts as document-level security."""

    def __init__(self, storage, permission_filter=None):
        self.storage = storage
        self.permission_filter = permission_filter
        self.calls = []
        self.before_retrieval = lambda: None

    def __getattr__(self, name):
        return getattr(self.storage, name)

    def search_candidates(self, body, size, **options):
        self.before_retrieval()
        if options.get("required_phrase"):
            self.calls.append((options["required_phrase"], size))
        else:
            self.calls.append("retrieve with features" if options.get("prefetch_features") else "retrieve")
        if self.permission_filter:
            body = body | {"query": {"bool": {"must": body["query"], "filter": self.permission_filter}}}
        return self.storage.search_candidates(body, size, **options)

    def search_vectors(self, body, vector, size, **options):
        self.calls.append("neighbors with features" if options["prefetch_features"] else "neighbors")
        return self.storage.search_vectors(body, vector, size, **options)

    def search(self, body):
        self.calls.append("search")
        return self.storage.search(body)

    def fetch_hits(self, body, keys):
        self.calls.append("fetch")
        return self.storage.fetch_hits(body, keys)


@pytest.fixture(scope="module")
def storage(tmp_path_factory, fake_model):
    with es_acg.open_index(tmp_path_factory.mktemp("pipeline") / "photos.db") as index:
        add_rows(index, *generate_dataset(), model=fake_model)
        yield index.storage


@pytest.fixture
def index(storage):
    return RecordingIndex(storage)


@pytest.fixture
def text_encoder(fake_model):
    return get_text_encoder(fake_model)


def build_request(body=None, **clause):
    return parse_search_request({"query": DOG_QUERY, **(body or {}), "rescore": {"acg": clause}})


def execute_search(index, cache=None, body=None, admit_query=nullcontext, **clause):
    pipeline = SearchPipeline(index, cache or SearchCache(0), admit_query)
    response = pipeline.execute_search(build_request(body, **clause))
    return {"hits": response["hits"]["hits"], **response["acg"]}


def test_pipeline_with_repeated_query_checks_window_and_reuses_order(index):
    cache = SearchCache()
    expected_hits = execute_search(index, cache, {"size": 20})["hits"]
    pages = [execute_search(index, cache, {"from": start})["hits"] for start in (0, 10)]
    assert pages[0] + pages[1] == expected_hits
    assert index.calls == UNCACHED_CALLS + 2 * CACHED_CALLS


@pytest.mark.parametrize(
    "clause",
    [
        {"ranker": "rrf"},
        {"concept": "husky"},
        {"like": "p6"},
        {"query_text": "cat"},
        {"negative_text": "cat"},
        {"retrieval": "hybrid"},
    ],
)
def test_pipeline_with_other_options_does_not_reuse_order(index, clause):
    cache = SearchCache()
    default_response = execute_search(index, cache)
    assert execute_search(index, cache, **clause) == execute_search(index, **clause) != default_response


def test_pipeline_with_disabled_cache_ranks_every_time(index):
    cache = SearchCache(0)
    assert execute_search(index, cache) == execute_search(index, cache)
    assert index.calls == 2 * UNCACHED_CALLS


def test_pipeline_with_shared_cache_serves_each_caller_only_own_order(storage):
    cache = SearchCache()
    callers = [RecordingIndex(storage), RecordingIndex(storage, {"term": {"subject": "cat"}})]
    expected = [execute_search(caller) for caller in callers]
    assert "husky" in str(expected[0])
    assert "husky" not in str(expected[1])
    assert [execute_search(caller, cache) for caller in callers] == expected
    for caller, expected_response in zip(callers, expected, strict=True):
        caller.calls.clear()
        assert execute_search(caller, cache) == expected_response
        assert caller.calls == CACHED_CALLS


def test_pipeline_with_paper_graph_searches_once_per_concept_and_never_caches(index):
    cache = SearchCache()
    for _ in range(2):
        index.calls.clear()
        concepts = execute_search(index, cache, ranker="kernel-topn")["concepts"]
        assert len(concepts) > 1
        assert index.calls == ["retrieve with features", *((concept["word"], 300) for concept in concepts), "fetch"]


@pytest.mark.parametrize(
    "clause", [{}, {"ranker": "ib"}, {"ranker": "rwalk", "graph": "window"}, {"ranker": "rwalk", "distance": "text"}]
)
def test_pipeline_with_window_graph_retrieves_once(index, clause):
    assert execute_search(index, **clause)["concepts"]
    assert index.calls == UNCACHED_CALLS


@pytest.mark.parametrize("retrieval", ["text", "hybrid"])
def test_pipeline_encodes_query_while_it_retrieves(index, text_encoder, monkeypatch, retrieval):
    barrier = threading.Barrier(2, timeout=30)

    def encode_during_retrieval(prompts):
        barrier.wait()
        return text_encoder.encode_texts(prompts)

    monkeypatch.setattr(text_encoder, "encode_queries", encode_during_retrieval)
    index.before_retrieval = barrier.wait
    assert execute_search(index, retrieval=retrieval)["status"] == "rescored"


def test_pipeline_without_free_thread_encodes_on_calling_thread(index, monkeypatch):
    expected = execute_search(index)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *_: Future())
    assert execute_search(index) == expected


def test_pipeline_with_same_text_in_other_request_encodes_once(index, text_encoder, monkeypatch):
    encoded_prompts = []

    def record_prompts(prompts):
        encoded_prompts.extend(prompts)
        return text_encoder.encode_texts(prompts)

    monkeypatch.setattr(text_encoder, "encode_queries", record_prompts)
    cache = SearchCache()
    execute_search(index, cache)
    execute_search(index, cache, anchors=3)
    assert encoded_prompts == ["a photo of a dog."]


def test_pipeline_with_unavailable_model_fails_only_if_query_has_hits(index, text_encoder, monkeypatch):
    def raise_unavailable(_):
        raise ModelUnavailableError("No network.")

    monkeypatch.setattr(text_encoder, "encode_queries", raise_unavailable)
    assert execute_search(index, body={"query": {"match": {"tags": "zeppelin"}}})["hits"] == []
    with pytest.raises(ModelUnavailableError):
        execute_search(index)


@contextmanager
def deny_admission():
    raise RerankSkippedError("too busy")
    yield


def test_pipeline_when_hybrid_query_is_denied_reports_text_retrieval(index):
    denied = execute_search(index, admit_query=deny_admission, retrieval="hybrid")
    assert (denied["retrieval"], denied["retrieval_reason"], len(denied["hits"])) == ("text", "too busy", 10)


@pytest.mark.parametrize("clause", [{"like": "p6"}, {"image": "AAAA"}, {"query_text": "dog", "retrieval": "vector"}])
def test_pipeline_when_query_without_text_clause_is_denied_raises(index, clause):
    with pytest.raises(IndexUnavailableError, match="too busy"):
        execute_search(index, body={"query": {"match_all": {}}}, admit_query=deny_admission, **clause)


def test_pipeline_with_hybrid_query_makes_three_searches_and_reads_no_features_when_cached(index):
    cache = SearchCache()
    assert execute_search(index, cache, retrieval="hybrid") == execute_search(index, cache, retrieval="hybrid")
    assert index.calls == [
        "retrieve with features",
        "neighbors with features",
        "fetch",
        "retrieve",
        "neighbors",
        "fetch",
    ]


def test_pipeline_when_admission_is_denied_returns_text_order_unless_cached(index):
    cache = SearchCache()
    denied = execute_search(index, cache, admit_query=deny_admission)
    assert (denied["status"], denied["reason"]) == ("skipped", "too busy")
    assert denied["hits"] == index.storage.search({"query": DOG_QUERY})["hits"]["hits"]
    assert index.calls == ["search"]
    admitted = execute_search(index, cache)
    assert execute_search(index, cache, admit_query=deny_admission) == admitted


def test_pipeline_without_query_text_returns_text_order(index):
    response = execute_search(index, body={"query": {"match_all": {}}})
    assert (response["status"], len(response["hits"])) == ("skipped", 10)
    assert "query_text" in response["reason"]


def test_pipeline_times_the_stages_that_ran(index):
    cache = SearchCache()
    for expected_stages in {"window", "encode", "rank", "page"}, {"check", "page"}:
        pipeline = SearchPipeline(index, cache)
        pipeline.execute_search(build_request())
        assert pipeline.timer.get_stage_seconds().keys() == expected_stages


@pytest.mark.parametrize(("deletion_count", "expected_status"), [(1, "rescored"), (2, "skipped")])
def test_pipeline_when_hits_are_deleted_before_fetch_returns_full_page(
    index_target, monkeypatch, deletion_count, expected_status
):
    with es_acg.open_index(index_target) as index:
        add_rows(index, *generate_dataset(120))
        fetch_hits = index.storage.fetch_hits
        deleted_ids = []

        def delete_then_fetch(body, keys):
            if len(deleted_ids) < deletion_count:
                _, document_id = keys[0]
                deleted_ids.append(document_id)
                es_acg.delete(index, document_id)
            return fetch_hits(body, keys)

        monkeypatch.setattr(index.storage, "fetch_hits", delete_then_fetch)
        page = es_acg.Reranker(index).search("dog", window=10)
    assert (page.response["acg"]["status"], len(page.hits)) == (expected_status, 10)
    assert not set(deleted_ids) & set(get_hit_ids(page.hits))
