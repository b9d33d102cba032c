"""`index`, and its round trips through `export` and `delete`."""

import csv
import io
import json

import numpy as np
import pytest

import es_acg
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.errors import IndexMismatchError, InvalidInputError
from tests.support.samples import add_rows, generate_dataset, get_hit_ids, write_dataset
from tests.support.websites import generate_image


@pytest.fixture
def index(index_target):
    with es_acg.open_index(index_target) as index:
        yield index


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "holiday"
    directory.mkdir()
    for seed, name in enumerate(["red fox", "old barn"]):
        (directory / f"{name}.jpg").write_bytes(generate_image(seed))
    return directory


def ingest_source(index, source, vectors=None, **options):
    """Index `source`, and return the non-zero counts of the report."""
    report = index.add(es_acg.read_documents(source, vectors), **options)
    return {**+report.done, **report.skipped}


def write_source(directory, rows, vectors, name="images"):
    rows_path, _, vectors_path = write_dataset(directory, rows, vectors, name)
    return rows_path, vectors_path


def search_ids(index, query):
    return get_hit_ids(es_acg.Reranker(index).search(query, ranker="text").hits)


def export_ids(index):
    return sorted(row["id"] for row in es_acg.export(index))


def test_add_without_model_embeds_with_default_model(index, image_directory):
    assert ingest_source(index, image_directory) == {"added": 2}
    metadata = index.storage.get_metadata()
    assert (metadata.model, metadata.dimensions) == (DEFAULT_MODEL, 768)


def test_add_on_second_run_writes_only_new_or_changed_rows(index, image_directory, fake_model):
    (image_directory / "truncated.jpg").write_bytes(generate_image(9)[:200])
    report = index.add(es_acg.read_documents(image_directory), model=fake_model)
    assert (report.done["added"], report.skipped.total()) == (2, 1)
    (image_directory / "truncated.jpg").unlink()
    assert ingest_source(index, image_directory) == {"unchanged": 2}
    (fox_id,) = search_ids(index, "foxes")
    assert index.storage.load_thumbnails([fox_id])[fox_id][6:10] == b"JFIF"

    (image_directory / "red fox.jpg").rename(image_directory / "vixen.jpg")
    assert ingest_source(index, image_directory) == {"unchanged": 1, "updated": 1}
    assert (search_ids(index, "vixen"), search_ids(index, "fox")) == ([fox_id], [])


def test_add_with_identical_images_merges_their_text_into_one_document(index, image_directory, fake_model):
    (image_directory / "vixen.jpg").write_bytes(generate_image(0))
    for _ in range(2):
        assert ingest_source(index, image_directory, model=fake_model)["copies"] == 1
        assert search_ids(index, "vixen") == search_ids(index, "fox") != []
        assert len(export_ids(index)) == 2


def test_add_with_image_urls_downloads_them(index, website, fake_model):
    website.routes["/a.jpg"] = generate_image(1)
    report = index.add([{"image": f"{website.url}/{name}.jpg", "title": "otter"} for name in "ab"], model=fake_model)
    assert (report.done["added"], report.skipped) == (1, {"HTTP 404": 1})
    assert es_acg.Reranker(index).search("otter", ranker="text").response["acg"]["coverage"] == 1


def test_add_with_document_objects_validates_them_like_rows(index):
    rows = [{"id": 7, "tags": "dog"}, {"id": "zero"}, {"id": "nan"}, {"id": "7"}]
    report = add_rows(index, rows, [[1, 2], [0, 0], [1, np.nan], [2, 1]])
    assert report.skipped == {"unusable vector": 2, "repeated id": 1}
    assert [(row["id"], row["tags"]) for row in es_acg.export(index)] == [("7", ["dog"])]


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [("photos/", {}, "documents is a str"), ([{"title": "dog"}], {"prune": True}, "prune=True")],
)
def test_add_with_invalid_arguments_raises(tmp_path, documents, options, message):
    with es_acg.open_index(tmp_path / "photos.db") as index, pytest.raises(InvalidInputError, match=message):
        index.add(documents, **options)


def test_add_with_prune_deletes_only_rows_missing_from_its_source(index, tmp_path):
    rows, vectors = generate_dataset(6)
    ingest_source(index, *write_source(tmp_path, rows[3:], vectors[3:], "other"))
    ingest_source(index, *write_source(tmp_path, rows[:4], vectors[:4]))
    source = write_source(tmp_path, rows[:1], vectors[:1])
    assert ingest_source(index, *source) == {"unchanged": 1}
    assert ingest_source(index, *source, prune=True) == {"unchanged": 1, "pruned": 2, "kept for other sources": 1}
    assert export_ids(index) == ["p0", "p3", "p4", "p5"]


def test_add_with_prune_keeps_document_whose_image_is_unreadable(index, image_directory, fake_model):
    ingest_source(index, image_directory, model=fake_model)
    (image_directory / "red fox.jpg").write_bytes(b"")
    assert ingest_source(index, image_directory, prune=True) == {"unchanged": 1, "empty file": 1}
    assert len(export_ids(index)) == 2


def test_add_with_prune_and_invalid_row_deletes_nothing(index, tmp_path):
    rows_path, vectors_path = write_source(tmp_path, *generate_dataset(3))
    ingest_source(index, rows_path, vectors_path)
    rows_path.write_text(rows_path.read_text()[:-20])
    with pytest.raises(InvalidInputError, match="Nothing was pruned"):
        ingest_source(index, rows_path, vectors_path, prune=True)
    assert len(export_ids(index)) == 3


@pytest.mark.parametrize("key", ["vector", "thumbnail"])
@pytest.mark.parametrize("invalid_value", [5, ["QQ"], "=", "QQ======", "Q!"])
def test_add_with_invalid_base64_in_export_skips_row(tmp_path, key, invalid_value):
    with es_acg.open_index(tmp_path / "original.db") as index:
        add_rows(index, *generate_dataset(2))
        rows = list(es_acg.export(index))
    rows[0]["acg"][key] = invalid_value
    export_path = tmp_path / "export.jsonl"
    export_path.write_text("\n".join(map(json.dumps, rows)))
    with es_acg.open_index(tmp_path / "copy.db") as copy:
        assert ingest_source(copy, export_path) == {"added": 1, "acg is damaged": 1}
        assert export_ids(copy) == [rows[1]["id"]]


def test_add_with_export_of_changed_image_embeds_it_again(tmp_path, image_directory, fake_model):
    with es_acg.open_index(tmp_path / "original.db") as index:
        ingest_source(index, image_directory / "red fox.jpg", model=fake_model)
        (original_row,) = es_acg.export(index)
    (image_directory / "export.jsonl").write_text(json.dumps(original_row))
    (image_directory / "red fox.jpg").write_bytes(generate_image(5))
    with es_acg.open_index(tmp_path / "copy.db") as copy:
        ingest_source(copy, image_directory / "export.jsonl")
        (new_row,) = es_acg.export(copy)
    assert new_row["id"] == original_row["id"]
    for key in ("vector", "thumbnail", "picture"):
        assert new_row["acg"][key] != original_row["acg"][key]


def test_add_with_other_model_dimensions_or_language_raises(index):
    rows, vectors = generate_dataset(2)
    add_rows(index, rows, vectors, model="one/model")
    for new_vectors, options, message in [
        (vectors, {"model": "other/model"}, "'other/model' does not match.*from one/model"),
        (vectors, {}, "model=None does not match"),
        (vectors[:, :5], {"model": "one/model"}, "32 dimensions, not 5"),
        (vectors, {"model": "one/model", "languages": ["de"]}, "analyzed as en"),
    ]:
        with pytest.raises(IndexMismatchError, match=message):
            add_rows(index, [{"id": "x"}, {"id": "y"}], new_vectors, **options)
    assert len(export_ids(index)) == 2


def test_export_round_trips_into_embedded_index(index, index_target, image_directory, tmp_path, run_cli, fake_model):
    (image_directory / "red fox.json").write_text(json.dumps({"tags": ["Füchse", "=1+1"], "price": 2.5}))
    ingest_source(index, image_directory, model=fake_model)
    json_lines = run_cli("export", "--index", index_target, "--vectors", tmp_path / "vectors.npy").stdout
    export_path = tmp_path / "export.jsonl"  # The relative image paths do not resolve from this directory.
    export_path.write_text(json_lines, encoding="utf-8")
    with es_acg.open_index(tmp_path / "copy.db") as copy:
        assert ingest_source(copy, export_path) == {"added": 2}
        assert list(es_acg.export(copy)) == [json.loads(line) for line in json_lines.splitlines()]
        assert copy.storage.get_metadata() == index.storage.get_metadata()
    assert np.linalg.norm(np.load(tmp_path / "vectors.npy"), axis=1) == pytest.approx([1, 1], abs=0.01)
    csv_rows = csv.DictReader(io.StringIO(run_cli("export", "--index", index_target, "--csv").stdout))
    assert "acg" not in csv_rows.fieldnames
    assert sorted(row["price"] for row in csv_rows) == ["", "2.5"]


def test_export_vectors_for_document_without_vector_writes_zeros(tmp_path, run_cli):
    with es_acg.open_index(tmp_path / "photos.db") as index:
        add_rows(index, [{"id": "a"}, {"id": "b", "title": "dog"}], [[0, 2], None])
    json_lines = run_cli("export", "--index", tmp_path / "photos.db", "--vectors", tmp_path / "vectors.npy").stdout
    document_ids = [json.loads(line)["id"] for line in json_lines.splitlines()]
    vectors = dict(zip(document_ids, np.load(tmp_path / "vectors.npy").tolist(), strict=True))
    assert vectors == {"a": pytest.approx([0, 1]), "b": [0, 0]}


@pytest.mark.parametrize("options", [[], ["--csv"]])
def test_export_vectors_from_index_without_vectors_fails(tmp_path, run_cli, options):
    with es_acg.open_index(tmp_path / "photos.db") as index:
        index.add([{"title": "dog"}])
    vectors_path = tmp_path / "vectors.npy"
    result = run_cli("export", "--index", tmp_path / "photos.db", "--vectors", vectors_path, *options, exit_code=1)
    assert "has no vectors" in result.stderr
    assert (result.stdout, vectors_path.exists()) == ("", False)


def test_delete_by_id_or_site_removes_only_matching_documents(index, index_target, run_cli):
    page_urls = {"a": "https://Example.org/1", "b": "http://example.org:81/", "c": "https://notexample.org/", "d": ""}
    index.add([{"id": document_id, "title": "dog", "page_url": url} for document_id, url in page_urls.items()])
    assert "1 deleted, 1 skipped" in run_cli("delete", "--index", index_target, "d", "absent").stdout
    assert "2 deleted" in run_cli("delete", "--index", index_target, "--site", "example.org").stdout
    assert search_ids(index, "dog") == ["c"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["search", "dog"], 1, "es-acg index"),
        (["index", "absent.csv"], 1, "absent.csv"),
        (["search", "dog", "--index", "{url_with_password}/x"], 1, "ES_ACG_PASSWORD"),
        (["search", "dog", "--size", "-1"], 2, "--size"),
        (["delete"], 2, "--site"),
    ],
)
def test_cli_on_failure_names_cause_and_creates_no_file(run_cli, tmp_path, website, arguments, exit_code, message):
    url_with_password = website.url.replace("://", "://user:secret@")
    arguments = [argument.format(url_with_password=url_with_password) for argument in arguments]
    result = run_cli(*arguments, exit_code=exit_code, cwd=tmp_path)
    assert message in result.stderr
    assert "secret" not in result.stderr
    assert exit_code == 2 or len(result.stderr.splitlines()) == 1
    assert (result.stdout, list(tmp_path.iterdir()), website.requests) == ("", [], [])
