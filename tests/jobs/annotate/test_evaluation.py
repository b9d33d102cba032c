"""`evaluate --annotation`, and the minimum quality of the default method."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import es_acg
from es_acg.annotation.options import METHODS, ModelOptions
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.errors import InvalidInputError
from es_acg.evaluation.tagging import evaluate_annotation
from tests.support.predictions import read_stored_documents
from tests.support.samples import add_rows

METRIC_KEYS = ["accuracy", "normalised_score", "precision", "recall", "f1", "words_recalled", "tags_right"]


def test_evaluate_command_scores_every_method_without_writing(run_cli, embedded_index, tmp_path):
    documents_before = read_stored_documents(embedded_index)
    command = ("evaluate", "--annotation", "--index", tmp_path / "photos.db")
    results = json.loads(run_cli(*command, "--json").stdout)
    assert list(results) == ["examples", "left_out", "words", "top", "methods"]
    assert (results["examples"], results["left_out"], tuple(results["methods"])) == (192, 48, METHODS)
    for metrics in results["methods"].values():
        assert list(metrics) == METRIC_KEYS
        assert metrics["accuracy"] > 0.9
    assert f"{results['methods']['rwr']['f1']:.3f}" in run_cli(*command, "--method", "rwr").stdout
    assert read_stored_documents(embedded_index) == documents_before


def test_evaluate_annotation_does_not_leak_test_tags_into_training(empty_index, dataset):
    _, vectors = dataset
    add_rows(
        empty_index, [{"tags": [f"first {position}", f"second {position}"]} for position in range(50)], vectors[:50]
    )
    results = evaluate_annotation(empty_index, [ModelOptions(method) for method in METHODS])
    assert [metrics["words_recalled"] for metrics in results["methods"].values()] == [0] * len(METHODS)


def test_evaluate_annotation_with_too_few_tagged_images_raises(empty_index, dataset):
    rows, vectors = dataset
    add_rows(empty_index, rows[:4], vectors[:4])
    with pytest.raises(InvalidInputError, match="has 3 tagged images"):
        evaluate_annotation(empty_index, [ModelOptions()])


def test_default_method_on_corel5k_beats_rwr_and_rejects_noise(empty_index, data_directory):
    directory = data_directory / "corel5k"
    rows = [json.loads(line) for line in (directory / "train.jsonl").read_text().splitlines()]
    tagged_rows = [{"id": row["id"], "tags": row["tags"]} for row in rows]
    add_rows(empty_index, tagged_rows, np.load(directory / "train.npy"), model=DEFAULT_MODEL)
    results = evaluate_annotation(empty_index, [ModelOptions(), ModelOptions("rwr")])["methods"]
    assert results["default"]["f1"] >= max(0.55, results["rwr"]["f1"] + 0.04)
    assert results["default"]["words_recalled"] > results["rwr"]["words_recalled"]

    tagger = es_acg.Tagger.fit(empty_index)
    noise_image = io.BytesIO()
    pixels = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(noise_image, "PNG")
    assert tagger.tag(noise_image.getvalue()) == {}
    assert np.mean([bool(tagger.tag(vector)) for vector in np.load(directory / "test.npy")[::5]]) > 0.9
