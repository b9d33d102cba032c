"""Order constraints that preserve the pins and demotions in the engine's scores."""

import numpy as np

from es_acg.linalg import Indices, Mask, Vector
from es_acg.ranking.normalization import map_to_unit_interval

# Two text hits keep their order if one has at least this multiple of the other's engine score.
MIN_SCORE_RATIO = 20

# The engine's scores are float32, so a boost of exactly `MIN_SCORE_RATIO` can yield a slightly smaller ratio.
_LOG_RATIO = np.log(MIN_SCORE_RATIO) - 1e-6
# Stands for an engine score of 0, which has no logarithm.
_MIN_TEXT_SCORE = 1e-300
# A moved hit's score ends up one to two times this far beyond its bound.
_MARGIN = 0.05


def constrain_scores(scores: Vector, text_scores: Vector, is_text_hit: Mask) -> Vector:
    """Return `scores`, changed so that text hits whose `text_scores` differ by `MIN_SCORE_RATIO` keep their order.

    A hit with that multiple of the median text score is pinned: it is raised, also above the vector-only hits. In any
    other conflict, the hit with the smaller text score is lowered.

    Args:
        scores: The ranker's score of each hit.
        text_scores: The engine's score of each hit.
        is_text_hit: False for the vector-only hits.
    """
    if not is_text_hit.any():
        return scores
    priorities = np.log(np.maximum(text_scores.astype(np.float64), _MIN_TEXT_SCORE))
    text_priorities = np.sort(priorities[is_text_hit])
    median = text_priorities[(len(text_priorities) - 1) // 2]
    priorities[~is_text_hit] = median

    scores = scores.astype(np.float64)
    is_upper = priorities >= median
    scores[is_upper] = -_lower_dominated_scores(-scores[is_upper], -priorities[is_upper])
    scores[is_text_hit] = _lower_dominated_scores(scores[is_text_hit], priorities[is_text_hit])
    return scores


def constrain_order(positions: Indices, text_scores: Vector, text_hit_count: int) -> Indices:
    """Apply `constrain_scores` to an order, which may include hits without vectors, and return the new order.

    Args:
        positions: The positions of a window's hits, best first.
        text_scores: The engine's score at each position.
        text_hit_count: The number of leading positions that are text hits.
    """
    text_scores = np.asarray(text_scores)[positions]
    is_text_hit = (positions < text_hit_count) | (text_scores > 0)
    scores = constrain_scores(-np.arange(len(positions), dtype=np.float64), text_scores, is_text_hit)
    return positions[np.argsort(-scores, kind="stable")]


def _lower_dominated_scores(scores: Vector, priorities: Vector) -> Vector:
    """Lower each of `scores` below those of all hits whose `priorities` exceed its own by `_LOG_RATIO`."""
    order = np.argsort(-priorities, kind="stable")
    sorted_scores = scores[order]
    dominator_counts = np.searchsorted(-priorities[order], -priorities[order] - _LOG_RATIO, side="right")
    # Each iteration finalizes the hits whose dominators are all final.
    start = int(np.searchsorted(dominator_counts, 0, side="right"))
    while start < len(scores):
        end = int(np.searchsorted(dominator_counts, start, side="right"))
        bounds = np.minimum.accumulate(sorted_scores[:start])[dominator_counts[start:end] - 1]
        block = sorted_scores[start:end]
        # The second term preserves the order of hits that are lowered to the same bound.
        sorted_scores[start:end] = np.minimum(block, bounds - _MARGIN * (2 - map_to_unit_interval(block)))
        start = end
    return sorted_scores[np.argsort(order)]
