"""Indexes, attachments, exports and taggers in format 1 open without loss, and only `upgrade` rewrites them."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import es_acg
from es_acg.errors import InvalidRequestError
from es_acg.storage.base import DocumentFilter
from es_acg.storage.features import unpack_vectors
from es_acg.utils.serialization import compute_digest
from tests.support.engines import INDEX_KINDS, Engine
from tests.support.products import ProductIndex, get_report_counts, to_canonical_json
from tests.support.samples import search_vector_ids

pytestmark = pytest.mark.usefixtures("format_1")

TAGGING_METHODS = ["default", "rwr", "rwr-ala", "rwr-ngd", "first-passage"]
# An export omits these keys of `acg`, because `index` derives them again.
DERIVED_KEYS = {"id", "slot", "words", "snippet_words", "digest", "origins"}


def read_json(name):
    return json.loads(Path(name).read_bytes())


def read_json_lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def read_animal_documents():
    documents = []
    for row in read_json_lines("animals.jsonl"):
        vector = np.array(row.pop("vector")) if "vector" in row else None
        documents.append(es_acg.Document(row, vector=vector))
    return documents


@pytest.fixture(params=INDEX_KINDS)
def photo_index(request, monkeypatch):
    if request.param == "embedded":
        with es_acg.open_index("photos.db") as index:
            yield index
        return
    dump = read_json("engine.json")
    with Engine(request.param).activate(monkeypatch) as engine:
        name = engine.create_index_name()
        engine.send_request("PUT", name, dump["index"])
        for document_id, source in dump["documents"].items():
            engine.send_request("PUT", f"{name}/_doc/{document_id}", source)
        engine.send_request("POST", f"{name}/_refresh")
        with es_acg.open_index(f"{engine.url}/{name}") as index:
            yield index


@pytest.fixture
def attached_products(engine):
    dump = read_json("attached.json")
    return ProductIndex(engine, dump["documents"], dump["mappings"])


def test_export_returns_every_stored_field_and_feature(photo_index):
    expected_rows = {}
    for document_id, source in read_json("engine.json")["documents"].items():
        features = {key: value for key, value in source["acg"].items() if key not in DERIVED_KEYS}
        expected_rows[document_id] = source | {"acg": {"model": "google/siglip-base-patch16-224", **features}}
    assert {row["id"]: row for row in es_acg.export(photo_index)} == expected_rows


def test_search_reranks_stored_documents_and_finds_new_ones(photo_index):
    hit_count = read_json("engine.json")["pandas"]
    page = es_acg.Reranker(photo_index).search("pandas")
    assert (page.total, page.response["acg"]["status"], page.response["acg"]["coverage"]) == (hit_count, "rescored", 1)
    photo_index.add([{"id": "new", "title": "panda"}])
    assert es_acg.Reranker(photo_index).search("pandas").total == hit_count + 1


def test_jobs_keep_writing_format_1(photo_index):
    photo_index.add(
        [es_acg.Document({"id": "new"}, vector=np.ones(768))], model=photo_index.storage.get_metadata().model
    )
    status = es_acg.get_status(photo_index)
    assert (status.format, status.next_command) == (1, "es-acg upgrade")
    with pytest.raises(InvalidRequestError, match=r"format 1.*es-acg upgrade"):
        search_vector_ids(photo_index, np.ones(768), 1)


def test_upgrade_makes_every_vector_searchable_and_changes_nothing_else(photo_index, request):
    def get_versions():
        return [document.version for document in photo_index.storage.scan_documents(DocumentFilter())]

    rows, versions = list(es_acg.export(photo_index)), get_versions()
    documents = list(photo_index.storage.scan_documents(DocumentFilter(has_vector=True)))
    # OpenSearch scores the stored vectors of such an index, so it rewrites no document.
    expected_count = 0 if request.node.callspec.id.startswith("os") else len(documents)
    assert es_acg.upgrade(photo_index, dry_run=True).done["to upgrade"] == expected_count
    assert (es_acg.get_status(photo_index).format, get_versions()) == (1, versions)

    assert es_acg.upgrade(photo_index).done["upgraded"] == expected_count
    status = es_acg.get_status(photo_index)
    assert (status.format, status.pending, status.vector_search_blocker, status.next_command) == (2, 0, None, None)
    assert list(es_acg.export(photo_index)) == rows
    for document in documents:
        (vector,) = unpack_vectors([document.features.vector], 768)
        assert search_vector_ids(photo_index, vector, 1) == [document.document_id]

    versions = get_versions()
    assert get_report_counts(es_acg.upgrade(photo_index)) == {}
    assert get_versions() == versions


def test_status_and_upgrade_commands_report_the_format(run_cli):
    status = json.loads(run_cli("status", "--json", "--index", "animals.db").stdout)
    assert status == status | {"format": 1, "documents": 97, "with_vectors": 96, "pending": 96}
    assert run_cli("upgrade", "--index", "animals.db").stdout == "animals: changed from format 1 to 2 (96 upgraded).\n"
    stored_bytes = Path("animals.db").read_bytes()
    assert "nothing to do" in run_cli("upgrade", "--index", "animals.db").stdout
    assert Path("animals.db").read_bytes() == stored_bytes
    assert "Vector search  available" in run_cli("status", "--index", "animals.db").stdout
    run_cli("upgrade", "--index", "missing.db", exit_code=1)
    assert not Path("missing.db").exists()


def test_version_option_prints_the_installed_version(run_cli):
    assert run_cli("--version").stdout == f"es-acg {version('es-acg')}\n"


def test_rerunning_index_and_annotate_leaves_the_file_unchanged():
    stored_bytes = Path("animals.db").read_bytes()
    with es_acg.open_index("animals.db") as index:
        assert get_report_counts(index.add(read_animal_documents())) == {"unchanged": 97}
        assert get_report_counts(es_acg.annotate(index)) == {"unchanged": 12, "no vector": 1}
    assert Path("animals.db").read_bytes() == stored_bytes


def test_indexing_the_same_rows_gives_the_same_ids_and_vectors(index_target):
    def get_vectors(rows):
        return {row["id"]: row["acg"].get("vector") for row in rows}

    with es_acg.open_index(index_target) as index:
        index.add(read_animal_documents())
        assert get_vectors(es_acg.export(index)) == get_vectors(read_json_lines("animals-export.jsonl"))


def test_exported_rows_survive_a_round_trip(index_target):
    with es_acg.open_index(index_target) as index:
        index.add(es_acg.read_documents("animals-export.jsonl"))
        assert list(es_acg.export(index)) == read_json_lines("animals-export.jsonl")


def test_attached_index_is_reranked_and_not_rewritten(attached_products):
    versions = attached_products.get_versions()
    mappings = attached_products.get_mappings()
    with es_acg.open_index(attached_products.url) as index:
        page = es_acg.Reranker(index).search("dog")
        assert (page.response["acg"]["status"], page.response["acg"]["coverage"]) == ("rescored", 1)
        assert {hit["_id"] for hit in page.hits} == set(read_json("attached.json")["dog_hits"])
        assert get_report_counts(es_acg.attach(index)) == {"unchanged": 24}
        assert get_report_counts(es_acg.annotate(index)) == {"with tags already": 16, "unchanged": 8}
        assert get_report_counts(es_acg.upgrade(index)) == {}
        status = es_acg.get_status(index)
        assert (status.format, status.documents, status.next_command) == (1, 24, None)
        assert "attached" in status.vector_search_blocker
    assert attached_products.get_versions() == versions
    assert attached_products.get_mappings() == mappings


def test_undo_restores_the_documents_of_an_attached_index(attached_products):
    expected_sources = read_json("attached.json")["documents"]
    for source in expected_sources.values():
        del source["acg"]
        source.pop("predicted_tags", None)
    assert get_report_counts(attached_products.attach(undo=True)) == {"restored": 24}
    assert to_canonical_json(attached_products.get_sources()) == to_canonical_json(expected_sources)
    assert "acg" not in attached_products.get_mappings()["_meta"]


@pytest.mark.parametrize("method", TAGGING_METHODS)
def test_saved_tagger_predicts_the_same_tags(method):
    tagger = es_acg.Tagger.load(f"tagger-{method}.npz")
    for case in read_json("taggers.json")[method]:
        tags = tagger.tag(case["vector"], top=case["top"])
        assert list(tags) == list(case["tags"])
        assert tags == pytest.approx(case["tags"], abs=1e-4)


@pytest.mark.parametrize("method", TAGGING_METHODS)
def test_new_tagger_file_has_the_same_arrays_and_header(method):
    with es_acg.open_index("animals.db") as index:
        es_acg.annotate(index, method=method, fitted="new.npz", fit_only=True)
    with np.load("new.npz") as arrays, np.load(f"tagger-{method}.npz") as expected_arrays:
        assert set(arrays) == set(expected_arrays)
        assert json.loads(arrays["about"].tobytes()) == json.loads(expected_arrays["about"].tobytes())


@pytest.mark.parametrize(
    ("value", "expected_digest"),
    [
        (b"", "e3b0c44298fc1c149afbf4c8996fb924"),
        (b"\xff\xd8", "71563ad80061407ede9c6f316836284b"),
        (None, "74234e98afe7498fb5daf1f36ac2d78a"),
        ("panda", "f354c6fb4efc659bce3cbdd82ae4b3f8"),
        (["a", 1, 0.5, None, True], "0ed4fb24bb6b4db8de14248965f613f0"),
        (
            {"b": [1e16, 2.5e-07, -1.5e300, 1e15], "a": {"é": "1e16]", "z": '"e1\n\x7f'}},
            "1b96a081e19c784433e97d5113da7464",
        ),
        (2**63 - 1, "b34a1c30a715f6bf8b7243afa7fab883"),
        pytest.param("\ud83d", "2ef39d7e532783c70326bd1414557d41", id="lone surrogate"),
        (("x", {"🐼": 19.0}), "50d70537d063cbe0bf5da9943993e4af"),
    ],
)
def test_compute_digest_returns_the_released_values(value, expected_digest):
    assert compute_digest(value) == expected_digest
