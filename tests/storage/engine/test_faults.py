"""Reads and writes through a proxy that injects faults."""

import json
import socket

import pytest

import es_acg
from es_acg.errors import IndexUnavailableError
from es_acg.storage.base import DeleteAction, DocumentFilter, IndexAction, UpdateAction, WriteStatus
from es_acg.storage.factory import open_storage
from tests.support.clock import FakeClock
from tests.support.engines import parametrize_engines
from tests.support.products import ProductIndex, generate_products
from tests.support.proxies import DROP_CONNECTION, Proxy, drop_response
from tests.support.samples import add_rows, create_populated_index, generate_dataset

pytestmark = parametrize_engines("es9")

DOCUMENT_COUNT = 20
OVERLOAD_ERROR = {"type": "es_rejected_execution_exception", "reason": "rejected execution of primary operation"}
OVERLOADED_ITEM = {"update": {"status": 429, "error": OVERLOAD_ERROR}}


@pytest.fixture
def retry_clock(monkeypatch):
    """The clock of every retry policy. Its `now` is the number of seconds that they have slept."""
    clock = FakeClock()
    monkeypatch.setattr("es_acg.utils.retry.time", clock)
    return clock


@pytest.fixture
def proxy(engine, retry_clock):
    with Proxy(engine) as server:
        yield server


@pytest.fixture(scope="module")
def index_name(tmp_path_factory):
    with create_populated_index("es9", tmp_path_factory.getbasetemp(), size=DOCUMENT_COUNT) as target:
        yield target.rpartition("/")[2]


@pytest.fixture
def index(index_name, proxy):
    """Creating an index is slow, so the tests share one, and its documents are restored after each."""
    with es_acg.open_index(f"{proxy.url}/{index_name}") as index:
        yield index
        proxy.fault = lambda request: None
        index.storage.refresh_index()
        actions = [
            UpdateAction(document, {"price": 0})
            if int(document.document_id[1:]) < DOCUMENT_COUNT
            else DeleteAction(document)
            for document in index.storage.scan_documents(DocumentFilter())
        ]
        list(index.storage.write_documents(actions))
        index.storage.refresh_index()


@pytest.fixture
def storage(index):
    return index.storage


def build_price_updates(storage):
    return [UpdateAction(document, {"price": -1}) for document in storage.scan_documents(DocumentFilter())]


def count_updated_prices(storage):
    storage.refresh_index()
    return storage.count_documents(DocumentFilter(query={"term": {"price": -1}}))


def reject_all_but_three_items(request):
    lines = request.body.splitlines(keepends=True)
    items = request.forward_json(b"".join(lines[:6]))["items"]
    return 200, {"items": items + [OVERLOADED_ITEM] * (len(lines[6:]) // 2)}


def fail_one_shard(request):
    response = request.forward_json()
    response["hits"]["hits"].clear()
    shards = {"total": 2, "successful": 1, "failed": 1, "failures": [{"reason": OVERLOAD_ERROR}]}
    return 200, {**response, "_shards": shards}


def time_out_search(request):
    response = request.forward_json()
    response["hits"]["hits"].clear()
    return 200, {**response, "timed_out": True}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda request: (429, {"error": OVERLOAD_ERROR}), id="429"),
        pytest.param(lambda request: (502, "<html>Bad Gateway</html>"), id="502"),
        pytest.param(lambda request: DROP_CONNECTION, id="dropped connection"),
        pytest.param(lambda request: (200, b'{"items": [{"upd'), id="truncated response"),
        pytest.param(lambda request: (413, "") if request.body.count(b"\n") > 10 else None, id="413"),
        pytest.param(reject_all_but_three_items, id="429 for items"),
    ],
)
def test_write_with_transient_fault_applies_every_action(storage, proxy, fault):
    proxy.inject_fault("_bulk", fault, times=5)
    results = storage.write_documents(build_price_updates(storage))
    assert [result.status for result in results] == [WriteStatus.SUCCEEDED] * DOCUMENT_COUNT
    assert count_updated_prices(storage) == DOCUMENT_COUNT


def test_add_with_lost_response_writes_each_document_once(index, proxy):
    proxy.inject_fault("_bulk", drop_response)
    assert not add_rows(index, *generate_dataset(30)).skipped
    assert index.storage.count_documents(DocumentFilter()) == 30


def test_write_with_lasting_overload_yields_the_results_so_far_and_raises(storage, proxy):
    def reject_items(request):
        item_count = request.body.count(b"\n") // 2
        if item_count == DOCUMENT_COUNT:
            return reject_all_but_three_items(request)
        return 200, {"items": [OVERLOADED_ITEM] * item_count}

    proxy.inject_fault("_bulk", reject_items, times=100)
    results = []
    with pytest.raises(IndexUnavailableError, match=r"429.*rejected execution"):
        results.extend(storage.write_documents(build_price_updates(storage)))
    assert len(results) == count_updated_prices(storage) == 3


def test_write_with_exhausted_request_retries_is_not_retried_again(storage, proxy, retry_clock):
    proxy.inject_fault("_bulk", lambda request: (429, {"error": OVERLOAD_ERROR}), times=1000)
    with pytest.raises(IndexUnavailableError, match="429"):
        list(storage.write_documents(build_price_updates(storage)))
    assert 60 <= retry_clock.now < 61


def test_write_with_invalid_documents_rejects_only_those(storage, proxy):
    proxy.inject_fault("_bulk", lambda request: (413, "") if len(request.body) > 5000 else None, times=100)
    sources = {"valid": {"title": "a"}, "invalid": {"title": {"a": "b"}}, "huge": {"title": "a" * 5000}, "empty": {}}
    actions = [IndexAction(document_id, fields, None) for document_id, fields in sources.items()]
    results = storage.write_documents(actions)
    reasons = {result.action.document_id: result.reason for result in results if result.status is WriteStatus.REJECTED}
    assert set(reasons) == {"invalid", "huge"}
    assert "[title]" in reasons["invalid"]
    documents = storage.get_documents(list(sources))
    assert set(documents) == {"valid", "empty"}
    list(storage.write_documents(map(DeleteAction, documents.values())))


def test_blocked_or_closed_index_raises_without_a_retry(engine, storage, proxy):
    updates = build_price_updates(storage)
    for block in "write", "read_only":
        engine.send_request("PUT", f"{storage.name}/_settings", {f"index.blocks.{block}": True})
        proxy.requests.clear()
        try:
            with pytest.raises(IndexUnavailableError, match=r"blocked.*Remove the block"):
                list(storage.write_documents(updates))
        finally:
            engine.send_request("PUT", f"{storage.name}/_settings", {f"index.blocks.{block}": None})
        assert [request.endpoint for request in proxy.requests].count("_bulk") == 1
    engine.send_request("POST", f"{storage.name}/_close")
    for operation in (
        lambda: list(storage.write_documents(updates)),
        lambda: storage.get_documents(["p1"]),
        lambda: storage.count_documents(DocumentFilter()),
    ):
        with pytest.raises(IndexUnavailableError, match="is closed"):
            operation()
    engine.send_request("POST", f"{storage.name}/_open")


def test_write_with_full_disk_raises_without_a_retry(storage, proxy):
    error = {"type": "cluster_block_exception", "reason": "blocked by: [TOO_MANY_REQUESTS/12/disk usage exceeded]"}
    items = [{"update": {"status": 429, "error": error}}] * DOCUMENT_COUNT
    proxy.inject_fault("_bulk", lambda request: (200, {"items": items}))
    with pytest.raises(IndexUnavailableError, match="free disk space"):
        list(storage.write_documents(build_price_updates(storage)))


@pytest.mark.parametrize(("fault", "cause"), [(fail_one_shard, "rejected execution"), (time_out_search, "timed out")])
def test_read_with_partial_result_retries_and_then_raises(index, proxy, fault, cause):
    proxy.inject_fault("_search", fault, times=3)
    assert len(list(index.storage.scan_documents(DocumentFilter()))) == DOCUMENT_COUNT
    proxy.inject_fault("_search", fault, times=100)
    with pytest.raises(IndexUnavailableError, match=f"partial result.*{cause}"):
        list(index.storage.scan_documents(DocumentFilter()))
    with pytest.raises(IndexUnavailableError, match=f"partial result.*{cause}"):
        es_acg.Reranker(index).search("dog")


def test_scan_with_an_unassigned_shard_raises(engine, storage, proxy):
    broken_name = engine.create_index_name()
    settings = {"index.routing.allocation.require._name": "no-such-node"}
    engine.send_request("PUT", f"{broken_name}?wait_for_active_shards=0", {"settings": settings})
    with es_acg.open_index(f"{proxy.url}/{storage.name},{broken_name}") as both, pytest.raises(IndexUnavailableError):
        list(both.storage.scan_documents(DocumentFilter()))


def test_get_documents_with_failed_shard_retries_and_then_raises(storage, proxy):
    response = {"docs": [{"_id": "p1", "error": {"type": "no_shard_available_action_exception", "reason": "down"}}]}
    proxy.inject_fault("_mget", lambda request: (200, response), times=2)
    assert set(storage.get_documents(["p1"])) == {"p1"}
    proxy.inject_fault("_mget", lambda request: (200, response), times=100)
    with pytest.raises(IndexUnavailableError, match="no_shard_available"):
        storage.get_documents(["p1"])


def test_scan_unprocessed_documents_with_lost_page_restarts_the_scroll(engine, proxy):
    documents = generate_products(12)
    attempts = []
    with es_acg.open_index(f"{proxy.url}/{ProductIndex(engine, documents).name}") as index:
        index.storage.reader.page_size = 5
        proxy.inject_fault("scroll", drop_response)

        def collect_ids(scroll):
            attempts.append([])
            attempts[-1].extend(document.document_id for document in scroll)

        index.storage.load_attachment().scan_unprocessed_documents(DocumentFilter(), collect_ids)
    assert [len(document_ids) for document_ids in attempts] == [5, 12]
    assert set(attempts[-1]) == set(documents)


def test_candidates_with_prefetched_features_take_one_search(storage, proxy):
    candidates = storage.search_candidates({"query": {"match": {"tags": "dog"}}}, 10, prefetch_features=True)
    assert storage.load_features(candidates).has_vector.any()
    assert [request.endpoint for request in proxy.requests].count("_search") == 1


def test_add_during_an_engine_restart_waits_for_it(index, proxy, retry_clock):
    index.storage.get_metadata()
    proxy.fault = lambda request: DROP_CONNECTION if retry_clock.now < 50 else None
    assert add_rows(index, *generate_dataset(30)).done["added"] == 10


def test_url_without_an_engine_fails_quickly(proxy, retry_clock):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(IndexUnavailableError, match="Check the URL"):
            es_acg.attach(es_acg.open_index(f"http://127.0.0.1:{unused_socket.getsockname()[1]}/photos"))
    assert retry_clock.now < 1
    for body in "<html>Welcome</html>", json.dumps(["a list"]).encode():
        proxy.fault = lambda request, body=body: (200, body)
        with pytest.raises(IndexUnavailableError, match="did not respond with a JSON object"):
            open_storage(f"{proxy.url}/photos").get_metadata()
