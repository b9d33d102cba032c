"""Score normalization."""

from functools import reduce

import numpy as np

from es_acg.linalg import Indices, Vector
from es_acg.ranking.types import ScoreParts


def compute_z_scores(values: Vector) -> Vector:
    """Standardize `values` to mean 0 and standard deviation 1. If they differ only by rounding error, return zeros."""
    centered: Vector = values - values.sum(dtype=np.float64) / len(values)
    deviation: float = float(centered @ centered / len(values)) ** 0.5
    if deviation > 1e-7 + 1e-5 * float(np.abs(values).max()):
        return centered / deviation
    return np.zeros(len(values))


def map_to_unit_interval(values: Vector) -> Vector:
    """Map `values` monotonically into (0, 1). The sigmoid has long tails, so that extreme values stay distinct."""
    mapped: Vector = 0.5 + values / (2 * np.sqrt(2 + np.square(values)))
    return mapped


def compute_text_order_scores(candidate_count: int) -> Vector:
    """Return `candidate_count` scores that decrease linearly from 1."""
    return 1 - np.arange(candidate_count) / max(candidate_count, 1)


def compute_ranks(scores: Vector) -> Indices:
    """Return the zero-based rank of each of `scores`, highest first. Ties keep the text order."""
    return np.argsort(np.argsort(-scores, kind="stable"))


def sum_parts(parts: ScoreParts) -> Vector:
    """Return each candidate's sum of `parts`."""
    return reduce(np.add, parts.values())
