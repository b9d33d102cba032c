"""Each job, with an engine that starts to fail at each of the job's requests in turn."""

from itertools import count

import pytest

import es_acg
from tests.support.engines import parametrize_engines
from tests.support.predictions import read_sources
from tests.support.products import VECTOR_OPTIONS, ProductIndex, generate_products
from tests.support.proxies import Proxy
from tests.support.samples import add_rows, generate_dataset

OVERLOAD_ERROR = {"type": "es_rejected_execution_exception", "reason": "the queue is full"}
SHARD_ERROR = {"type": "unavailable_shards_exception", "reason": "primary shard is not active"}


def reject_request(request):
    return 429, {"error": OVERLOAD_ERROR}


def fail_shard(request):
    """Respond like a running engine with a failed shard: with status 200."""
    if request.endpoint == "_bulk":
        return 200, {"items": [{"update": {"status": 503, "error": SHARD_ERROR}}] * (request.body.count(b"\n") // 2)}
    if request.endpoint == "_mget":
        return 200, {"docs": [{"_id": item["_id"], "error": SHARD_ERROR} for item in request.forward_json()["docs"]]}
    if request.endpoint == "_search":
        response = request.forward_json()
        response["hits"]["hits"].clear()
        shards = {"total": 2, "successful": 1, "failed": 1, "failures": [{"reason": SHARD_ERROR}]}
        return 200, {**response, "_shards": shards}
    return None


def prepare_ingest(engine, website):
    return engine.create_index_name(), lambda index: add_rows(index, *generate_dataset(30))


def prepare_attach(engine, website):
    return ProductIndex(engine, generate_products(30)).name, lambda index: es_acg.attach(index, **VECTOR_OPTIONS)


def prepare_annotate(engine, website):
    index_name = engine.create_index_name()
    rows, vectors = generate_dataset(60)
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        add_rows(index, [row if position % 4 else {"id": row["id"]} for position, row in enumerate(rows)], vectors)
    return index_name, es_acg.annotate


def prepare_crawl(engine, website):
    website.add_page("/", "panda", "otter", links=["/more"])
    website.add_page("/more", "otter", "heron")
    return engine.create_index_name(), lambda index: es_acg.crawl(website.url, index, delay=0, vectors=False)


@parametrize_engines("es9")
@pytest.mark.usefixtures("disable_retry_delays")
@pytest.mark.parametrize("fault", [reject_request, fail_shard])
@pytest.mark.parametrize("prepare_job", [prepare_ingest, prepare_attach, prepare_annotate, prepare_crawl])
def test_job_with_lasting_fault_names_it_and_a_second_run_recovers(
    engine, website, prepare_job, fault, monkeypatch, tmp_path
):
    monkeypatch.setattr("es_acg.jobs.crawl.writer.INDEX_RETRY_TIMEOUT_SECONDS", 0)
    monkeypatch.setenv("ES_ACG_CACHE", str(tmp_path))
    messages, final_states = [], []
    with Proxy(engine) as proxy:
        for healthy_request_count in count():
            index_name, run_job = prepare_job(engine, website)
            proxy.requests = []
            proxy.fault = lambda request, limit=healthy_request_count: (
                fault(request) if len(proxy.requests) > limit else None
            )
            with es_acg.open_index(f"{proxy.url}/{index_name}") as index:
                try:
                    run_job(index)
                except es_acg.EsAcgError as error:
                    messages.append(str(error))
                    proxy.fault = lambda request: None
                    run_job(index)
                finished_before_fault = len(proxy.requests) <= healthy_request_count
                proxy.fault = lambda request: None
                final_states.append((read_sources(index), index.storage.get_metadata()))
            if finished_before_fault:
                break
    assert messages
    causes = OVERLOAD_ERROR["reason"], SHARD_ERROR["reason"]
    assert [message for message in messages if not any(cause in message for cause in causes)] == []
    expected_state = final_states[-1]
    assert expected_state[0]
    assert [position for position, state in enumerate(final_states) if state != expected_state] == []
