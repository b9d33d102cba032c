"""Vector search on the embedded index: its blocks, their cache, and the upgrade that creates them."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import es_acg
from es_acg import open_index
from es_acg.errors import InvalidRequestError
from es_acg.linalg import normalize_rows
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, UpdateAction
from es_acg.storage.features import Feature, get_vector_dimensions, pack_vector, unpack_vectors
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.sqlite import upgrade, vectors
from tests.support.samples import add_rows, generate_dataset, write_dataset

ROWS, VECTORS = generate_dataset()
PROBE = np.random.default_rng(1).standard_normal(32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "photos.db"


@pytest.fixture
def index(path):
    with open_index(path) as index:
        add_rows(index, ROWS, VECTORS)
        yield index


@pytest.fixture
def format_1_index(path):
    with open_index(path) as index:
        index.storage.create_index(IndexMetadata(format_version=1))
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("DROP TABLE vector_blocks; DROP TABLE vector_block_revisions")
        add_rows(index, ROWS, VECTORS)
        yield index


def search_ids(index, size=1000, probe=PROBE, **request):
    return [document_id for _, document_id in index.storage.search_vectors(request, probe, size).keys]


def compute_cosines(index):
    """Return the cosine of each document's stored vector to `PROBE`, best first."""
    cosines = {
        document.document_id: float(unpack_vectors([document.features.vector], 32)[0] @ normalize_rows(PROBE))
        for document in index.storage.scan_documents(DocumentFilter())
        if get_vector_dimensions(document.features.vector) == 32
    }
    return dict(sorted(cosines.items(), key=lambda item: -item[1]))


def set_vector(index, document_id, packed_vector):
    document = index.storage.get_documents([document_id])[document_id]
    list(index.storage.write_features([UpdateAction(document, features={Feature.VECTOR: packed_vector})]))


def change_documents(index):
    es_acg.delete(index, ["p3", "p300"])
    add_rows(index, [{"id": "new"}, ROWS[130]], [PROBE, -PROBE])
    set_vector(index, "p4", None)
    set_vector(index, "p5", pack_vector(np.ones(3)))


@pytest.fixture
def read_block_numbers(monkeypatch):
    block_numbers, read_block = [], vectors._read_block

    def record_block_number(connection, block_number, dimensions):
        block_numbers.append(block_number)
        return read_block(connection, block_number, dimensions)

    monkeypatch.setattr(vectors, "_read_block", record_block_number)
    return block_numbers


def test_search_vectors_returns_the_exact_cosines_in_order(index):
    candidates = index.storage.search_vectors({}, 7 * PROBE, 1000, prefetch_features=True)
    cosines = compute_cosines(index)
    assert [document_id for _, document_id in candidates.keys] == list(cosines)
    assert candidates.scores == pytest.approx(list(cosines.values()), abs=1e-6)
    features = index.storage.load_features(candidates)
    assert features.vectors @ normalize_rows(PROBE) == pytest.approx(candidates.scores, abs=1e-6)


@pytest.mark.parametrize("size", [0, 1, 5, 1000])
@pytest.mark.parametrize(
    ("request_body", "is_expected"),
    [
        ({"query": {"range": {"price": {"lt": 6}}}}, lambda row: row["price"] < 6),
        ({"post_filter": {"term": {"shop": "north"}}}, lambda row: row["shop"] == "north"),
        ({"query": {"bool": {"must_not": {"match": {"tags": "dog"}}}}}, lambda row: "dog" not in row["tags"]),
        ({"query": {"match_none": {}}}, lambda row: False),
    ],
)
def test_search_vectors_filters_before_it_selects(index, request_body, is_expected, size):
    passing_ids = {row["id"] for row in ROWS if is_expected(row)}
    expected_ids = [document_id for document_id in compute_cosines(index) if document_id in passing_ids]
    assert search_ids(index, size, **request_body) == expected_ids[:size]


def test_search_vectors_with_equal_vectors_returns_the_oldest_first(index):
    copy_ids = [f"copy-{position}" for position in range(300, 0, -1)]
    add_rows(index, [{"id": document_id} for document_id in copy_ids], [PROBE] * 300)
    assert search_ids(index, 200) == copy_ids[:200]


@pytest.mark.parametrize("probe", [np.ones(3), np.zeros(32), np.full(32, np.nan), np.ones((1, 32))])
def test_search_vectors_with_invalid_probe_raises(index, probe):
    with pytest.raises(InvalidRequestError, match="32 finite numbers"):
        search_ids(index, probe=probe)


def test_search_vectors_sees_updates_and_deletions(index):
    search_ids(index)
    change_documents(index)
    document_ids = search_ids(index)
    assert document_ids == list(compute_cosines(index))
    assert (document_ids[0], document_ids[-1], len(document_ids)) == ("new", "p130", 597)


def test_search_vectors_reads_only_the_block_that_another_process_changed(index, path, run_cli, read_block_numbers):
    search_ids(index)
    read_block_numbers.clear()
    run_cli(
        "index",
        *write_dataset(path.parent, [ROWS[200], ROWS[0] | {"shop": "east"}], [PROBE, VECTORS[0]]),
        "--index",
        path,
    )
    assert search_ids(index, 1) == search_ids(index, 1) == ["p200"]
    assert read_block_numbers == [1]


def test_search_vectors_beyond_the_cache_limit_reads_the_other_blocks_again(index, monkeypatch, read_block_numbers):
    monkeypatch.setattr(vectors, "MAX_CACHE_BYTES", 3 * vectors.BLOCK_SIZE * 32)
    assert search_ids(index) == search_ids(index) == list(compute_cosines(index))
    assert read_block_numbers == [0, 1, 2, 3, 4, 3, 4]


def test_search_vectors_sees_a_read_only_file_that_replaced_the_index(index, path):
    search_ids(index)
    with open_index(path.with_name("other.db")) as other_index:
        add_rows(other_index, ROWS, -VECTORS)
        expected_ids = search_ids(other_index)
    shutil.move(path.with_name("other.db"), path)
    path.chmod(0o444)
    original_bytes = path.read_bytes()
    assert search_ids(index) == expected_ids
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], original_bytes)


def test_search_vectors_from_threads_during_writes_returns_whole_snapshots(index):
    with ThreadPoolExecutor(4) as executor:
        results = [executor.submit(search_ids, index) for _ in range(40)]
        for position in range(10):
            set_vector(index, f"p{60 * position}", pack_vector(PROBE + VECTORS[position]))
    assert {len(set(result.result())) for result in results} == {len(ROWS)}
    assert search_ids(index) == list(compute_cosines(index))


def test_delete_of_every_document_leaves_no_block(index, path):
    es_acg.delete(index, [row["id"] for row in ROWS])
    assert search_ids(index) == []
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT count(*) FROM vector_blocks").fetchone() == (0,)


def test_save_metadata_with_other_dimensions_searches_only_those_vectors(index):
    set_vector(index, "p5", pack_vector(np.ones(3)))
    index.storage.save_metadata(replace(index.storage.get_metadata(), dimensions=3))
    assert search_ids(index, probe=np.ones(3)) == ["p5"]


def test_upgrade_format_enables_vector_search_once(format_1_index, path):
    storage, original_bytes = format_1_index.storage, path.read_bytes()
    stale_metadata = storage.get_metadata()
    with pytest.raises(InvalidRequestError, match="es-acg upgrade"):
        search_ids(format_1_index)
    assert (storage.count_unsearchable_vectors(), path.read_bytes()) == (len(ROWS), original_bytes)

    storage.upgrade_format(report := Report())
    storage.save_metadata(stale_metadata)
    assert (report.done[Outcome.UPGRADED], storage.get_vector_search_blocker()) == (len(ROWS), None)
    assert search_ids(format_1_index) == list(compute_cosines(format_1_index))

    upgraded_bytes = path.read_bytes()
    storage.upgrade_format(report := Report())
    assert (report.processed_count, path.read_bytes()) == (0, upgraded_bytes)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_upgrade_format_includes_the_writes_between_its_transactions(format_1_index, monkeypatch, is_interrupted):
    storage = format_1_index.storage

    def split_blocks(block_numbers, *_, **__):
        yield block_numbers[:3]
        assert storage.count_unsearchable_vectors() == len(ROWS) - (3 * vectors.BLOCK_SIZE - 1)
        change_documents(format_1_index)
        if is_interrupted:
            raise KeyboardInterrupt
        yield block_numbers[3:]

    with monkeypatch.context() as patches:
        patches.setattr(upgrade, "batched", split_blocks)
        try:
            storage.upgrade_format(Report())
        except KeyboardInterrupt:
            assert storage.get_metadata().format_version == 1
    storage.upgrade_format(Report())
    assert storage.count_unsearchable_vectors() == 0
    assert search_ids(format_1_index) == list(compute_cosines(format_1_index))
    set_vector(format_1_index, "p6", None)
    assert search_ids(format_1_index) == list(compute_cosines(format_1_index))
