"""Holdout evaluation of the tagging methods, on the images of an index that have tags."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from es_acg.annotation.dataset import Dataset, build_incidence_matrix
from es_acg.annotation.metrics import TaggingMetrics, compute_tagging_metrics
from es_acg.annotation.options import ModelOptions, validate_tag_count
from es_acg.document import Json
from es_acg.errors import InvalidInputError
from es_acg.jobs.annotate.tagger import Tagger
from es_acg.jobs.annotate.training_data import read_training_set
from es_acg.storage.base import IndexHandle

# One in this many tagged images is a test image.
_TEST_STRIDE = 5
_MAX_TEST_IMAGES = 10_000


def evaluate_annotation(index: IndexHandle, methods: Sequence[ModelOptions], top: int | None = 5) -> Json:
    """Fit each method without every fifth tagged image, and score its tags for those images. Nothing is written.

    Args:
        index: An index with tagged images.
        methods: The options of each model to evaluate.
        top: The number of tags for each image. None applies the fitted thresholds.

    Returns:
        The output of `evaluate --annotation --json`.
    """
    storage = index.storage
    validate_tag_count(top)
    full_set = read_training_set(storage, "tags")
    example_count = len(full_set.dataset)
    if example_count < _TEST_STRIDE:
        raise InvalidInputError(
            f"{storage.name} has {example_count} tagged images, and one in {_TEST_STRIDE} is held out. Tag more images."
        )
    is_test = np.zeros(example_count, bool)
    is_test[_TEST_STRIDE - 1 : _TEST_STRIDE * _MAX_TEST_IMAGES : _TEST_STRIDE] = True
    test_data = full_set.dataset[is_test]
    test_id_hashes = frozenset(full_set.id_hashes[is_test].tolist())
    training_data = Dataset.create_with_folds(
        full_set.dataset.quantized_vectors[~is_test], full_set.dataset.tags[~is_test]
    )
    training_set = replace(full_set, dataset=training_data, id_hashes=full_set.id_hashes[~is_test])
    word_indices = {word: word_index for word_index, word in enumerate(full_set.words)}
    results = {}
    for options in methods:
        tagger = Tagger.from_training_set(storage, training_set, options, test_id_hashes)
        rows = [[word_indices[word] for word in tags] for tags in tagger.predict(test_data.quantized_vectors, top)]
        metrics = compute_tagging_metrics(build_incidence_matrix(rows, len(word_indices)), test_data.tags)
        results[options.method] = _serialize_metrics(metrics)
    return {
        "examples": len(training_data),
        "left_out": len(test_data),
        "words": len(word_indices),
        "top": top,
        "methods": results,
    }


def _serialize_metrics(metrics: TaggingMetrics) -> Json:
    """Programs read these keys, so they must not change when an attribute is renamed."""
    return {
        "accuracy": metrics.accuracy,
        "normalised_score": metrics.normalized_score,
        "precision": metrics.precision,
        "recall": metrics.recall,
        "f1": metrics.f1,
        "words_recalled": metrics.recalled_word_count,
        "tags_right": metrics.micro_precision,
    }
