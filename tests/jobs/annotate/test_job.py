"""`annotate` on a live index of each kind."""

import csv
import gc
import io

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import es_acg
from es_acg.annotation.options import METHODS, ModelOptions
from es_acg.errors import IndexMismatchError, InvalidInputError
from es_acg.jobs.annotate.job import AnnotateOptions, run_annotate_job
from es_acg.jobs.annotate.tagger import Tagger
from es_acg.report import Report
from es_acg.storage.base import DeleteAction, UpdateAction, WriteStatus
from es_acg.storage.features import Feature
from tests.support.engines import INDEX_KINDS
from tests.support.predictions import read_predicted_tags, read_sources, read_stored_documents
from tests.support.samples import add_rows


def write_action(index, action_type, document_id, **changes):
    document = index.storage.get_documents([document_id])[document_id]
    results = index.storage.write_documents([action_type(document, **changes)])
    assert [result.status for result in results] == [WriteStatus.SUCCEEDED]


@pytest.mark.parametrize("index_target", INDEX_KINDS, indirect=True)
def test_annotate_makes_untagged_images_searchable_and_undo_restores_them(index):
    sources_before = read_sources(index)
    assert es_acg.annotate(index).done["annotated"] == 60
    untagged_ids = {document_id for document_id, source in sources_before.items() if "tags" not in source}
    assert read_predicted_tags(index).keys() == untagged_ids
    for document_id, source in read_sources(index).items():
        if tags := source.pop("predicted_tags", None):
            scores = source["acg"].pop("tag_scores")
            assert tags[0] == source["subject"]
            assert scores == sorted(scores, reverse=True)
            assert len(scores) == len(tags)
            del source["acg"]["annotated"]
        assert source == sources_before[document_id]
    hits = es_acg.Reranker(index).search("boat", size=100, ranker="text").hits
    assert ["tags" in hit["_source"] for hit in hits] == [True] * 40 + [False] * 10
    assert es_acg.annotate(index, undo=True).done["cleared"] == 60
    assert read_sources(index) == sources_before


def test_annotate_command_writes_tags_of_dry_run_and_export_lists_them(run_cli, embedded_index, tmp_path):
    index_option = ("--index", tmp_path / "photos.db")
    assert "es-acg annotate" in run_cli("search", "zebra", *index_option).stderr
    *dry_run_lines, summary = run_cli("annotate", "--top", 2, "--dry-run", *index_option).stdout.splitlines()
    assert "60 would be annotated" in summary
    assert not read_predicted_tags(embedded_index)
    assert "60 annotated" in run_cli("annotate", "--top", 2, *index_option).stdout
    rows = csv.DictReader(io.StringIO(run_cli("export", "--csv", *index_option).stdout))
    assert [f"{row['id']}\t{row['predicted_tags']}" for row in rows if not row["tags"]] == dry_run_lines
    assert "annotate" not in run_cli("search", "zebra", *index_option).stderr


def test_annotate_command_passes_same_options_as_function(run_cli, embedded_index, tmp_path):
    (tmp_path / "words.txt").write_text("cat\ndog\nboat\n")
    command = ["annotate", "--index", tmp_path / "photos.db", "--method", "rwr", "--top", 2, "--all", "--restart", 0.5]
    command += ["--neighbours", 4, "--vocabulary", tmp_path / "words.txt", "--learn-from", "tags", "--slice", "2/3"]
    command += ["--query", '{"term": {"shop": "north"}}', "--fitted", tmp_path / "model.npz"]
    assert "examples in the model" in run_cli(*command, "--fit-only").stdout
    assert not read_predicted_tags(embedded_index)
    run_cli(*command)
    annotated_count = len(read_predicted_tags(embedded_index))
    assert 30 < annotated_count < 70
    report = es_acg.annotate(
        embedded_index,
        method="rwr",
        top=2,
        all=True,
        restart=0.5,
        neighbours=4,
        vocabulary=["cat", "dog", "boat"],
        learn_from="tags",
        slice=(2, 3),
        query={"term": {"shop": "north"}},
        redo=True,
    )
    assert report.done == {"unchanged": annotated_count}
    assert f"{annotated_count} cleared" in run_cli(*command, "--undo").stdout


def test_annotate_with_dry_run_shows_tags_without_writing(index):
    documents_before = read_stored_documents(index)
    planned_tags = {}
    es_acg.annotate(index, dry_run=True, show=planned_tags.__setitem__)
    assert read_stored_documents(index) == documents_before
    es_acg.annotate(index)
    assert planned_tags == read_predicted_tags(index)

    documents_before = read_stored_documents(index)
    removed_tags = {}
    report = es_acg.annotate(index, undo=True, dry_run=True, show=removed_tags.__setitem__)
    assert read_stored_documents(index) == documents_before
    assert removed_tags == planned_tags
    assert report.done == {"would be cleared": 60}


def test_second_run_updates_only_new_and_changed_documents(index, dataset):
    rows, vectors = dataset
    es_acg.annotate(index)
    add_rows(index, [rows[0], {"id": "new"}, {"id": "example", "tags": ["cat"]}], vectors[[1, 2, 7]])
    before = read_stored_documents(index)
    assert es_acg.annotate(index).done == {"annotated": 2, "unchanged": 59}
    after = read_stored_documents(index)
    assert {document_id for document_id in after if after[document_id] != before[document_id]} == {"p0", "new"}
    assert read_predicted_tags(index)["p0"][0] == "cat"
    assert es_acg.annotate(index, redo=True).done == {"annotated": 59, "unchanged": 2}
    assert es_acg.annotate(index, top=3).done == {"annotated": 61}


def test_annotate_with_concurrent_edits_preserves_them(index, monkeypatch):
    cat_vector = read_stored_documents(index)["p1"].features.vector
    pending_edits = [
        (UpdateAction, "p0", {"fields": {"price": -1}}),
        (DeleteAction, "p5", {}),
        (UpdateAction, "p10", {"fields": {"tags": ["manual"]}}),
        (UpdateAction, "p15", {"features": {Feature.VECTOR: cat_vector}}),
        (UpdateAction, "p20", {"fields": {"predicted_tags": ["external"]}}),
    ]
    predict = Tagger.predict

    def edit_and_predict(*arguments):
        """Prediction runs after the documents are read, and before they are written."""
        while pending_edits:
            action_type, document_id, changes = pending_edits.pop()
            write_action(index, action_type, document_id, **changes)
        return predict(*arguments)

    monkeypatch.setattr(Tagger, "predict", edit_and_predict)
    es_acg.annotate(index)
    sources = read_sources(index)
    assert (sources["p0"]["price"], sources["p0"]["predicted_tags"][0]) == (-1, "dog")
    assert "p5" not in sources
    assert sources["p10"]["tags"] == ["manual"]
    assert "predicted_tags" not in sources["p10"]
    assert sources["p15"]["predicted_tags"][0] == "cat"
    assert sources["p20"]["predicted_tags"] == ["external"]


def test_external_predicted_tags_are_not_learned_replaced_or_undone(embedded_index):
    external_tags = {f"p{position}": ["external"] for position in range(0, 300, 10)}
    for document_id, tags in external_tags.items():
        write_action(embedded_index, UpdateAction, document_id, fields={"predicted_tags": tags})
    assert es_acg.annotate(embedded_index, top=100).skipped == {"predicted_tags from elsewhere": 30}
    predicted_tags = read_predicted_tags(embedded_index)
    assert {document_id for document_id, tags in predicted_tags.items() if "external" in tags} == external_tags.keys()
    write_action(embedded_index, UpdateAction, "p5", fields={"predicted_tags": ["corrected"]})
    es_acg.annotate(embedded_index)
    es_acg.annotate(embedded_index, undo=True)
    assert read_predicted_tags(embedded_index) == external_tags | {"p5": ["corrected"]}


def test_earlier_predictions_are_not_training_data(embedded_index):
    es_acg.annotate(embedded_index, top=3)
    expected = read_sources(embedded_index)
    es_acg.annotate(embedded_index, top=12)
    es_acg.annotate(embedded_index, top=3)
    assert read_sources(embedded_index) == expected


@pytest.mark.parametrize("method", METHODS)
def test_annotate_with_all_does_not_predict_from_documents_own_tags(empty_index, dataset, method):
    rows, vectors = dataset
    add_rows(empty_index, [{**row, "tags": [row["subject"], f"unique {row['id']}"]} for row in rows[:90]], vectors[:90])
    es_acg.annotate(empty_index, method=method, all=True, top=5)
    sources = read_sources(empty_index).values()
    assert all(len(source["predicted_tags"]) == 5 for source in sources)
    assert not any(source["tags"][1] in source["predicted_tags"] for source in sources)
    subjects = {tag: source["subject"] for source in sources for tag in source["tags"]}
    assert np.mean([subjects[source["predicted_tags"][0]] == source["subject"] for source in sources]) > 0.9


def test_outlier_gets_no_tag(empty_index, dataset):
    rows, vectors = dataset
    orthogonal_vector = np.eye(33)[-1]
    add_rows(empty_index, [*rows, {"id": "outlier"}], np.vstack([np.pad(vectors, ((0, 0), (0, 1))), orthogonal_vector]))
    assert es_acg.annotate(empty_index).done == {"annotated": 60, "with no likely tag": 1}
    predicted_tags = read_predicted_tags(empty_index)
    assert predicted_tags["outlier"] == []
    assert len({len(tags) for tags in predicted_tags.values()}) > 2
    assert es_acg.annotate(empty_index).done == {"unchanged": 61}


def test_slices_and_queries_match_full_run(index):
    es_acg.annotate(index, all=True)
    expected = read_sources(index)
    es_acg.annotate(index, undo=True, query={"term": {"shop": "north"}})
    south_ids = {document_id for document_id, source in expected.items() if source["shop"] == "south"}
    assert read_predicted_tags(index).keys() == south_ids

    es_acg.annotate(index, undo=True)
    assert sum(es_acg.annotate(index, all=True, slice=(part, 3)).done.total() for part in (3, 1, 2)) == 300
    assert read_sources(index) == expected

    es_acg.annotate(index, undo=True)
    es_acg.annotate(index, all=True, query={"term": {"subject": "cat"}})
    assert read_predicted_tags(index) == {
        document_id: source["predicted_tags"] for document_id, source in expected.items() if source["subject"] == "cat"
    }


@pytest.mark.parametrize("method", METHODS)
def test_tags_and_scores_are_independent_of_batch_size(embedded_index, method):
    es_acg.annotate(embedded_index, method=method, all=True)
    expected = read_sources(embedded_index)
    es_acg.annotate(embedded_index, undo=True)
    options = AnnotateOptions(model=ModelOptions(method), include_tagged=True, batch_size=7)
    run_annotate_job(embedded_index.storage, options, Report())
    assert read_sources(embedded_index) == expected


@pytest.mark.parametrize("method", ["default", "rwr-ngd"])
def test_slices_with_saved_model_ignore_later_examples(embedded_index, dataset, tmp_path, method):
    _, vectors = dataset
    expected = {}
    es_acg.annotate(embedded_index, method=method, dry_run=True, show=expected.__setitem__)
    es_acg.annotate(embedded_index, method=method, fitted=tmp_path / "model", slice=(1, 2))
    add_rows(embedded_index, [{"id": f"late{position}", "tags": ["late"]} for position in range(300)], vectors)
    es_acg.annotate(embedded_index, method=method, fitted=tmp_path / "model", slice=(2, 2))
    assert read_predicted_tags(embedded_index) == expected


@pytest.mark.parametrize("options", [{"method": "rwr"}, {"learn_from": "text"}, {"vocabulary": ["cat"]}])
def test_saved_model_with_other_options_raises(embedded_index, tmp_path, options):
    es_acg.annotate(embedded_index, fitted=tmp_path / "model", fit_only=True)
    with pytest.raises(InvalidInputError, match=r"was fitted with method='default', restart=0\.65 and neighbours=32"):
        es_acg.annotate(embedded_index, fitted=tmp_path / "model", **options)


def test_saved_model_with_other_embedding_model_raises(embedded_index, dataset, tmp_path, fake_model):
    es_acg.annotate(embedded_index, fitted=tmp_path / "model", fit_only=True)
    with es_acg.open_index(tmp_path / "other.db") as other_index:
        add_rows(other_index, *dataset, model=fake_model)
        with pytest.raises(IndexMismatchError, match="vectors of another model"):
            es_acg.annotate(other_index, fitted=tmp_path / "model")


def test_annotate_with_max_rate_spaces_writes(embedded_index, rate_limiter_clock):
    assert es_acg.annotate(embedded_index, method="rwr", max_rate=100).done.total() == 60
    assert rate_limiter_clock.now == pytest.approx(59 / 100)


def test_annotate_does_not_change_process_state_while_writing(embedded_index):
    def get_process_state():
        return gc.get_threshold(), [pool["num_threads"] for pool in threadpool_info()]

    expected = get_process_state()
    states = []
    options = AnnotateOptions(
        model=ModelOptions(), dry_run=True, batch_size=30, show=lambda *_: states.append(get_process_state())
    )
    run_annotate_job(embedded_index.storage, options, Report())
    assert states == [expected] * 60


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("example_count", [1, 2, 7])
def test_annotate_with_few_examples_predicts_tag_of_identical_image(empty_index, dataset, method, example_count):
    rows, vectors = dataset
    examples = [{"id": row["id"], "tags": [row["subject"].title()]} for row in rows[:example_count]]
    add_rows(empty_index, [*examples, {"id": "new"}], vectors[[*range(example_count), 0]])
    # In so small a graph, no first-passage score is positive.
    needs_top = method == "first-passage" and example_count < 3
    es_acg.annotate(empty_index, method=method, all=True, top=2 if needs_top else None)
    assert "Dog" in read_predicted_tags(empty_index)["new"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "top=0"),
        ({"method": "best"}, "method 'best'"),
        ({"restart": 1}, "restart=1"),
        ({"neighbours": 0}, "neighbours=0"),
        ({"slice": (0, 2)}, r"slice=\(0, 2\)"),
        ({"vocabulary": []}, "vocabulary has no words"),
        ({"learn_from": "titles"}, "learn_from='titles'"),
        ({"fit_only": True}, "fit_only=True"),
    ],
)
def test_annotate_with_invalid_option_names_it(embedded_index, options, message):
    with pytest.raises(InvalidInputError, match=message):
        es_acg.annotate(embedded_index, **options)
