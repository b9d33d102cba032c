"""The window of a request: its top text hits, followed by the vector hits that are not among them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from es_acg.linalg import Indices, Mask, Vector
from es_acg.search.plan import RetrievalPlan
from es_acg.storage.base import Candidates, HitKey

# The result of a search that did not run.
NO_CANDIDATES = Candidates({"hits": {}}, [], [], [])


@dataclass(frozen=True, eq=False)
class VectorSelection:
    """The neighbors that are hits, besides the top text hits. It holds no ids, so that it can be cached.

    Attributes:
        hit_rows: Their rows among the neighbors.
        is_text_match: Whether each matches the query's text too, although it is not among the top text hits.
        text_scores: The engine's score of each, or 0 if it does not match the text.
    """

    hit_rows: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    is_text_match: Mask = field(default_factory=lambda: np.zeros(0, bool))
    text_scores: Vector = field(default_factory=lambda: np.zeros(0))

    def select_entries(self, entries: Indices | Mask) -> VectorSelection:
        """Return the selection of only `entries`, in their order."""
        return VectorSelection(self.hit_rows[entries], self.is_text_match[entries], self.text_scores[entries])


@dataclass(frozen=True, eq=False)
class Window:
    """The hits that are ranked. A position is an index into `keys`.

    Attributes:
        plan: The retrieval that found them.
        text_hits: The top text hits.
        neighbors: The result of the vector search.
        selection: The neighbors that are additional hits.
    """

    plan: RetrievalPlan
    text_hits: Candidates
    neighbors: Candidates = NO_CANDIDATES
    selection: VectorSelection = field(default_factory=VectorSelection)

    @cached_property
    def additions(self) -> VectorSelection:
        """The part of `selection` that is ranked. With `collapse`, it has the first hit of each additional group."""
        if self.neighbors.collapse_values is None:
            return self.selection
        groups = set(self.text_hits.collapse_values or ())
        entries = []
        for entry, row in enumerate(self.selection.hit_rows):
            if (group := self.neighbors.collapse_values[row]) not in groups:
                groups.add(group)
                entries.append(entry)
        return self.selection.select_entries(np.array(entries, np.int64))

    @cached_property
    def keys(self) -> list[HitKey]:
        """The keys of `text_hits`, and then those of `additions`."""
        return self.text_hits.keys + [self.neighbors.keys[row] for row in self.additions.hit_rows.tolist()]

    @cached_property
    def text_scores(self) -> Vector:
        """The engine's score at each position."""
        return np.concatenate([self.text_hits.scores, self.additions.text_scores])

    @property
    def vector_hit_keys(self) -> list[HitKey]:
        """The keys of `selection`. Like an engine's total and aggregations, they disregard `collapse`."""
        return [self.neighbors.keys[row] for row in self.selection.hit_rows.tolist()]

    @property
    def min_text_score(self) -> float:
        """The lowest score among `text_hits`, which no hit beyond the window exceeds."""
        return min(self.text_hits.scores, default=0)

    def find_remaining_rows(self, candidates: Candidates) -> list[int]:
        """Return the rows of `candidates` that are not in the window, nor in one of its `collapse` groups."""
        neighbor_groups = _get_groups(self.neighbors)
        groups = {*_get_groups(self.text_hits), *(neighbor_groups[row] for row in self.additions.hit_rows)}
        return [row for row, group in enumerate(_get_groups(candidates)) if group not in groups]


def _get_groups(candidates: Candidates) -> list[Any]:
    """Return the `collapse` group of each of `candidates`. Without `collapse`, each hit is its own group."""
    return candidates.keys if candidates.collapse_values is None else candidates.collapse_values
