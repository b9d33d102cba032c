"""First-stage retrieval: the `Retriever` interface and its implementations for text search and vector search."""

from dataclasses import dataclass
from typing import Protocol, override

from es_acg.linalg import Vector
from es_acg.search.request import SearchRequest
from es_acg.storage.base import Candidates, Searcher
from es_acg.storage.query_conditions import QueryConditions, build_vector_request


class Retriever(Protocol):
    """Finds the candidates of a request, under the caller's credentials."""

    def retrieve_candidates(self, request: SearchRequest, limit: int, *, prefetch_features: bool = False) -> Candidates:
        """Return the top hits of `request`, best first.

        Args:
            request: The search request. Its pagination is ignored.
            limit: The maximum number of candidates.
            prefetch_features: Whether the caller will load the features, which may then share the round trip.
        """


@dataclass(frozen=True)
class TextRetriever(Retriever):
    """Runs the request's own query on `searcher`. The other attributes are as in `Searcher.search_candidates`."""

    searcher: Searcher
    exact_ids: bool = False
    required_phrase: str | None = None

    @override
    def retrieve_candidates(self, request: SearchRequest, limit: int, *, prefetch_features: bool = False) -> Candidates:
        return self.searcher.search_candidates(
            request.body,
            limit,
            prefetch_features=prefetch_features,
            required_phrase=self.required_phrase,
            exact_ids=self.exact_ids,
        )


@dataclass(frozen=True, eq=False)
class VectorRetriever(Retriever):
    """Finds the documents of `searcher` that are nearest to `probe`, among those that meet the request's `conditions`.

    `exact_ids` is as in `Searcher.search_candidates`.
    """

    searcher: Searcher
    conditions: QueryConditions
    probe: Vector
    exact_ids: bool = False

    @override
    def retrieve_candidates(self, request: SearchRequest, limit: int, *, prefetch_features: bool = False) -> Candidates:
        body = build_vector_request(request.body, self.conditions)
        return self.searcher.search_vectors(
            body, self.probe, limit, prefetch_features=prefetch_features, exact_ids=self.exact_ids
        )
