"""Conversion between a model and named numeric arrays, which NumPy saves without pickle.

The keys are the format of users' `--fitted` files. They must not change when an attribute is renamed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from es_acg.annotation.calibration import LogisticCalibrator
from es_acg.annotation.dataset import Dataset
from es_acg.annotation.graph import WordCooccurrence
from es_acg.annotation.methods.weighted_walk import WhiteningTransform
from es_acg.annotation.methods.zero_shot import WordEmbeddings
from es_acg.annotation.model import AnnotationModel
from es_acg.annotation.options import ModelOptions
from es_acg.annotation.selection import TagSelector

type Arrays = Mapping[str, NDArray[Any]]


def serialize_model(model: AnnotationModel) -> dict[str, Any]:
    """Return the arrays of `model`, by key. The options and the logit scale are not included."""
    arrays = {
        "examples.codes": model.dataset.quantized_vectors,
        **_serialize_binary_matrix("examples.tags", model.dataset.tags),
        "examples.folds": model.dataset.folds,
        "rule.bars": model.selector.tag_thresholds,
        "rule.rarities": model.selector.rarity_weights,
        "rule.threshold": model.selector.global_threshold,
        "rule.least_likeness": model.selector.outlier_thresholds,
    }
    if model.word_embeddings:
        arrays["word_codes"] = model.word_embeddings.quantized_vectors
    if model.cooccurrence:
        arrays |= {
            **_serialize_binary_matrix("hits.mentions", model.cooccurrence.occurrences),
            "hits.folds": model.cooccurrence.folds,
            "hits.pairs": model.cooccurrence.external_pairs,
            "hits.distances": model.cooccurrence.external_distances,
        }
    if model.whitening:
        arrays |= {
            "space.axes": model.whitening.components,
            "space.origin": model.whitening.projected_mean,
            "space.scales": model.whitening.scales,
        }
    if model.calibrator:
        arrays |= {
            "calibration.low": model.calibrator.minimum,
            "calibration.high": model.calibrator.maximum,
            "calibration.mean": model.calibrator.mean,
            "calibration.deviation": model.calibrator.std,
            "calibration.weights": model.calibrator.weights,
        }
    return arrays


def deserialize_model(arrays: Arrays, options: ModelOptions, logit_scale: float) -> AnnotationModel:
    """Rebuild a model from the `arrays` of `serialize_model`, its `options` and its text encoder's `logit_scale`.

    Raises:
        KeyError: An array is missing.
        ValueError: A sparse matrix is malformed.
    """
    tags = _deserialize_binary_matrix("examples.tags", arrays)
    dataset = Dataset(arrays["examples.codes"], tags, arrays["examples.folds"])
    selector = TagSelector(
        arrays["rule.bars"], arrays["rule.rarities"], float(arrays["rule.threshold"]), arrays["rule.least_likeness"]
    )
    groups = {key.partition(".")[0] for key in arrays}
    word_embeddings = cooccurrence = whitening = calibrator = None
    if "word_codes" in groups:
        word_embeddings = WordEmbeddings(arrays["word_codes"], logit_scale)
    if "hits" in groups:
        occurrences = _deserialize_binary_matrix("hits.mentions", arrays)
        cooccurrence = WordCooccurrence(
            occurrences, arrays["hits.folds"], arrays["hits.pairs"], arrays["hits.distances"]
        )
    if "space" in groups:
        whitening = WhiteningTransform(arrays["space.axes"], arrays["space.origin"], arrays["space.scales"])
    if "calibration" in groups:
        calibrator = LogisticCalibrator(
            arrays["calibration.low"],
            arrays["calibration.high"],
            arrays["calibration.mean"],
            arrays["calibration.deviation"],
            arrays["calibration.weights"],
        )
    return AnnotationModel(options, dataset, selector, word_embeddings, cooccurrence, whitening, calibrator)


def _serialize_binary_matrix(key: str, matrix: csr_array) -> dict[str, Any]:
    return {f"{key}.indices": matrix.indices, f"{key}.indptr": matrix.indptr, f"{key}.shape": matrix.shape}


def _deserialize_binary_matrix(key: str, arrays: Arrays) -> csr_array:
    indices = arrays[f"{key}.indices"]
    values = np.ones(len(indices), np.float32)
    matrix = csr_array((values, indices, arrays[f"{key}.indptr"]), shape=tuple(arrays[f"{key}.shape"]))
    matrix.check_format()
    return matrix
