"""`attach` with concurrent writers, engine faults and a killed process."""

import multiprocessing
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import es_acg
from es_acg.cli.main import main
from tests.support.engines import parametrize_engines
from tests.support.products import (
    IMAGE_OPTIONS,
    VECTOR_FLAGS,
    VECTOR_OPTIONS,
    ProductIndex,
    attach_index,
    build_image_documents,
    generate_products,
    get_report_counts,
)
from tests.support.proxies import DROP_CONNECTION, Proxy, drop_response
from tests.support.waiting import wait_until
from tests.support.websites import generate_image


@pytest.fixture
def proxy(engine, disable_retry_delays):
    with Proxy(engine) as server:
        yield server


@contextmanager
def run_follower(target, monkeypatch, **options):
    monkeypatch.setattr("es_acg.jobs.attach.follow.POLL_INTERVAL_SECONDS", 0.03)
    stop_event = threading.Event()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(attach_index, target, **options, follow=stop_event)
        try:
            yield
        finally:
            stop_event.set()
            future.result()


def build_reference_index(engine, documents):
    """Return an index of `documents` that was attached without faults or concurrent writes."""
    products = ProductIndex(engine, documents)
    products.attach(**VECTOR_OPTIONS)
    return products


def get_vectors(products):
    acg_objects = products.get_acg_objects()
    return {document_id: acg["vector"] for document_id, acg in acg_objects.items() if acg.get("vector")}


@parametrize_engines("es9")
def test_attach_and_undo_with_concurrent_writes_keep_owners_last_write(engine, proxy):
    """Before each of the job's first bulk requests, the owner replaces, updates and deletes what the job has read."""
    documents = generate_products(150)
    replacements = list(generate_products(200).values())
    products = ProductIndex(engine, documents, number_of_shards=3)
    generator = random.Random(5)

    def write_as_owner(request):
        document_ids = generator.sample(sorted(documents), 45)
        replaced_documents = {
            document_id: {**generator.choice(replacements), "store": documents[document_id]["store"]}
            for document_id in document_ids[:40]
        }
        documents.update(replaced_documents)
        products.put_documents(replaced_documents)
        for document_id in document_ids[40:44]:
            changes = {"stock": generator.randrange(10**6)}
            documents[document_id] = documents[document_id] | changes
            products.update_document(document_id, changes, documents[document_id]["store"])
        deleted_document = documents.pop(document_ids[44])
        engine.send_request("DELETE", f"{products.name}/_doc/{document_ids[44]}?routing={deleted_document['store']}")

    proxy.inject_fault("_bulk", write_as_owner, times=3)
    assert not attach_index(f"{proxy.url}/{products.name}", **VECTOR_OPTIONS).skipped
    assert len(documents) == 147
    assert products.get_owner_sources() == documents
    expected_objects = build_reference_index(engine, documents).get_acg_objects()
    assert all(acg == expected_objects[document_id] for document_id, acg in products.get_acg_objects().items())
    products.attach()
    assert products.get_acg_objects() == expected_objects

    proxy.inject_fault("_bulk", write_as_owner, times=3)
    attach_index(f"{proxy.url}/{products.name}", undo=True)
    assert products.get_sources() == documents


@parametrize_engines("es9")
def test_attach_with_conflicts_on_same_id_in_two_indexes_retries_each_in_its_index(engine, proxy):
    first_document, second_document = generate_products(2).values()
    first_index = ProductIndex(engine, {"same": first_document})
    second_index = ProductIndex(engine, {"same": second_document})

    def write_as_owner(request):
        first_index.update_document("same", {"stock": 9}, first_document["store"])
        second_index.put_documents({"same": second_document})

    proxy.inject_fault("_bulk", write_as_owner)
    report = attach_index(f"{proxy.url}/{first_index.name},{second_index.name}", **VECTOR_OPTIONS)
    assert get_report_counts(report) == {"attached": 2}
    assert first_index.get_owner_sources()["same"] == {**first_document, "stock": 9}
    assert second_index.get_owner_sources()["same"] == second_document
    assert get_vectors(first_index)["same"] != get_vectors(second_index)["same"]


@parametrize_engines("os3")
@pytest.mark.parametrize("endpoint", ["scroll", "_bulk"])
def test_attach_with_dropped_response_writes_each_document_once(engine, proxy, endpoint):
    products = ProductIndex(engine, generate_products(35))
    proxy.inject_fault(endpoint, drop_response)
    with es_acg.open_index(f"{proxy.url}/{products.name}") as index:
        index.storage.reader.page_size = 10
        assert get_report_counts(es_acg.attach(index, **VECTOR_OPTIONS)) == {"attached": 35}
    assert endpoint in [request.endpoint for request in proxy.requests if request.method == "POST"]
    assert set(products.get_versions().values()) == {2}
    search_statistics = engine.send_request("GET", f"{products.name}/_stats/search")["_all"]["total"]["search"]
    assert search_statistics["scroll_current"] == 0


@parametrize_engines("os3")
def test_follow_processes_writes_through_outage_and_alias_swap(engine, proxy, monkeypatch):
    documents = {document_id: {**document, "store": "north"} for document_id, document in generate_products(20).items()}
    products = ProductIndex(engine, documents)
    alias = f"{products.name}-live"
    engine.send_request("PUT", f"{products.name}/_alias/{alias}")
    with run_follower(f"{proxy.url}/{alias}", monkeypatch, **VECTOR_OPTIONS):
        wait_until(lambda: len(products.get_acg_objects()) == 20, timeout=60)
        initial_objects = products.get_acg_objects()
        products.put_documents({"p1": documents["p1"], "new": documents["p2"]})
        products.update_document("p3", {"media": documents["p4"]["media"]})
        wait_until(lambda: len(products.get_acg_objects()) == 21, timeout=60)
        wait_until(lambda: get_vectors(products)["p3"] == initial_objects["p4"]["vector"], timeout=60)

        proxy.fault = lambda request: DROP_CONNECTION
        request_count = len(proxy.requests)
        products.put_documents({"p5": documents["p5"]})
        wait_until(lambda: len(proxy.requests) > request_count + 25, timeout=60)
        proxy.fault = lambda request: None
        wait_until(lambda: "p5" in products.get_acg_objects(), timeout=60)
        assert products.get_versions()["p6"] == 2

        rebuilt_products = ProductIndex(engine, documents)
        actions = [
            {"remove": {"index": products.name, "alias": alias}},
            {"add": {"index": rebuilt_products.name, "alias": alias}},
        ]
        engine.send_request("POST", "_aliases", {"actions": actions})
        wait_until(lambda: rebuilt_products.get_acg_objects() == initial_objects, timeout=60)


@parametrize_engines("os3")
def test_follow_caches_fetched_image_and_retries_failed_one(engine, website, fake_model, monkeypatch):
    monkeypatch.setattr("es_acg.jobs.attach.follow.RETRY_INTERVAL_SECONDS", 0.3)
    documents = build_image_documents(a="a.jpg", late="late.jpg")
    products = ProductIndex(engine, documents)
    website.routes["/a.jpg"] = generate_image(1)
    with run_follower(products.url, monkeypatch, **IMAGE_OPTIONS, image_base=website.url, model=fake_model):
        wait_until(lambda: website.paths.count("/late.jpg") > 1, timeout=60)
        website.routes["/late.jpg"] = generate_image(2)
        products.put_documents(documents)
        wait_until(lambda: len(get_vectors(products)) == 2, timeout=60)
    assert website.paths.count("/a.jpg") == 1


@parametrize_engines("os3")
def test_follow_on_sigterm_prints_report_and_exits_with_0(engine):
    products = ProductIndex(engine, generate_products(5))
    command = [sys.executable, "-m", "es_acg", "attach", "--index", products.url, *VECTOR_FLAGS, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first_log_line = process.stderr.readline()
        process.terminate()
        assert "Following" in first_log_line
        assert process.communicate(timeout=30) == (f"{products.name}: 5 attached.\n", "")
    assert process.returncode == 0


@parametrize_engines("os3")
def test_attach_after_kill_at_any_request_reaches_same_state(engine, proxy):
    """Each run is on a new index. Kill point 2n is just before request n takes effect, and 2n + 1 is just after."""
    documents = generate_products(60)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pytest", "es_acg.cli.commands.attach", "es_acg.jobs.attach.job", "es_acg.storage.engine.transport"]
    )

    def run_attach(kill_point=None):
        products = ProductIndex(engine, documents)
        arguments = ["attach", "--index", f"{proxy.url}/{products.name}", *VECTOR_FLAGS]
        process = context.Process(target=main, args=[arguments])

        def inject_fault(request):
            if kill_point is not None and len(proxy.requests) == kill_point // 2 + 1:
                if kill_point % 2:
                    request.forward()
                process.kill()
                return DROP_CONNECTION
            if request.endpoint == "_bulk" and len(request.body) > 6000:
                return 413, ""  # Forces several smaller bulk requests.
            return None

        proxy.requests = []
        proxy.fault = inject_fault
        process.start()
        process.join()
        assert process.exitcode == (0 if kill_point is None else -9)
        return products

    reference = run_attach()
    expected_sources = reference.get_sources()
    expected_mappings = reference.get_mappings()
    attached_counts = set()
    for kill_point in random.Random(9).sample(range(2 * len(proxy.requests)), 20):
        products = run_attach(kill_point)
        attached_counts.add(len(products.get_acg_objects()))
        products.attach(**VECTOR_OPTIONS)
        assert products.get_sources() == expected_sources
        assert products.get_mappings() == expected_mappings
    assert attached_counts > {0, 60}
