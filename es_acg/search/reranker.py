"""The Python interfaces to re-ranking: `Reranker` for an index, and `rerank` for hits that are given as arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from es_acg.analysis import DEFAULT_LANGUAGES, get_analyzer, normalize_language_codes
from es_acg.document import Json
from es_acg.encoders.registry import get_model_spec
from es_acg.errors import InvalidInputError, InvalidRequestError, RerankSkippedError, format_exception
from es_acg.linalg import Indices, Mask, Matrix, Vector, normalize_rows
from es_acg.ranking.collection_stats import CollectionStatistics
from es_acg.ranking.prompts import build_prompts
from es_acg.ranking.scoring import rank_candidates
from es_acg.ranking.types import CandidateSet, Concept, ConceptEdge, RankingInput
from es_acg.search.cache import DEFAULT_CACHE_BYTES, SearchCache
from es_acg.search.pipeline import SearchPipeline, check_text_order
from es_acg.search.plain_text import build_plain_text_body
from es_acg.search.query_encoder import encode_prompts
from es_acg.search.query_image import ImageSource, read_query_image
from es_acg.search.request import (
    add_acg_clause,
    drop_none_values,
    parse_ranking_options,
    parse_search_request,
)
from es_acg.search.response import WindowOrder, compute_hit_scores
from es_acg.search.retrievers import TextRetriever
from es_acg.storage.base import IndexHandle
from es_acg.storage.query_filters import add_filters
from es_acg.utils.concurrency import use_single_blas_thread

_MAX_BACKGROUND_SAMPLE_SIZE = 5000


@dataclass(frozen=True)
class Page:
    """One page of search results. `response` is the engine's, with the hits in their new order and an `acg` key."""

    response: Json

    @property
    def hits(self) -> list[Json]:
        """The hits, in the engine's format."""
        hits: list[Json] = self.response["hits"]["hits"]
        return hits

    @property
    def concepts(self) -> list[Json]:
        """The query's anchor concepts, each with `word`, `label`, `count` and the id of an `example`."""
        concepts: list[Json] = self.response["acg"]["concepts"]
        return concepts

    @property
    def total(self) -> int | None:
        """The number of matching documents, or None if the request does not track it."""
        total: int | None = self.response["hits"].get("total", {}).get("value")
        return total


class Reranker:
    """Searches an index by text, by meaning or by example, and ranks the hits. It is thread-safe.

    Args:
        index: An index from `open_index`.
        cache_bytes: The size of the cache of orders and query embeddings. A value of 0 disables it.
    """

    def __init__(self, index: IndexHandle, *, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.index = index
        self._cache = SearchCache(cache_bytes)

    def search(
        self,
        query: str | Json | None = None,
        *,
        image: ImageSource | None = None,
        filter: str | Sequence[str] | None = None,  # noqa: A002  The name of the option `--filter`.
        size: int | None = None,
        start: int | None = None,
        window: int | None = None,
        **options: Any,
    ) -> Page:
        """Return one page of ranked hits. An argument of None keeps the request body's value, or the default.

        Args:
            query: Plain text, in which `-word` excludes a word, or a `_search` request body.
            image: An image to search by: a path, an http or https URL, or the bytes of a file.
            filter: Conditions on every hit, each `FIELD=VALUE`, `FIELD>=VALUE` or `FIELD<=VALUE`.
            size: The number of hits on the page.
            start: The number of hits that precede the page.
            window: The number of top text hits to re-rank. A vector search takes twice as many neighbors.
            **options: The options of the `acg` clause, such as `concept`, `like` or `retrieval`. The default
                `retrieval` is `hybrid` for plain text, and `text` for a request body.

        Raises:
            InvalidRequestError: The request, the image or an option is invalid.
        """
        body = self._build_body(query, image, filter, window, options) | drop_none_values({"size": size, "from": start})
        return Page(self._create_pipeline().execute_search(parse_search_request(body)))

    def order(
        self,
        query: str | Json | None = None,
        *,
        image: ImageSource | None = None,
        filter: str | Sequence[str] | None = None,  # noqa: A002  The name of the option `--filter`.
        window: int | None = None,
        **options: Any,
    ) -> list[tuple[str, float]]:
        """Return the id and score of every text hit and vector hit in the window, best first, without the documents.

        `query`, `image`, `filter`, `window` and `options` are as in `search`.
        """
        request = parse_search_request(self._build_body(query, image, filter, window, options))
        try:
            hit_window, order = self._create_pipeline().order_window(request)
            keys = [hit_window.keys[position] for position in order.positions]
            scores = compute_hit_scores(hit_window, order)
        except RerankSkippedError as skipped:
            check_text_order(request, skipped)
            candidates = TextRetriever(self.index.storage).retrieve_candidates(request, request.window_size)
            keys = candidates.keys
            scores = candidates.scores
        return [(document_id, score) for (_, document_id), score in zip(keys, scores, strict=True)]

    def _create_pipeline(self) -> SearchPipeline:
        return SearchPipeline(self.index.storage, self._cache, use_single_blas_thread)

    def _build_body(
        self,
        query: str | Json | None,
        image: ImageSource | None,
        filters: str | Sequence[str] | None,
        window: int | None,
        options: Json,
    ) -> Json:
        if not isinstance(query, str | dict | None):
            raise InvalidRequestError(f"query must be text or a request body, not {type(query).__name__}.")
        options = drop_none_values(options | {"image": None if image is None else read_query_image(image)})
        filters = [filters] if isinstance(filters, str) else filters or []
        if not isinstance(query, dict):
            metadata = self.index.storage.get_metadata()
            return build_plain_text_body(query, metadata, filters=filters, window_size=window, options=options)
        if filters:
            query = add_filters(query, filters, self.index.storage.get_metadata())
        return add_acg_clause(query, window, options)


@dataclass(frozen=True)
class RerankResult:
    """The result of `rerank`. Iterating over it yields `order`.

    Attributes:
        order: The rows of the input, best first.
        scores: The score of each row of the input, in (0, 1].
        concepts: The query's anchor concepts. Each `example` is a row of the input.
        edges: The strongest edges between `concepts`.
    """

    order: Indices
    scores: Vector
    concepts: Sequence[Concept]
    edges: Sequence[ConceptEdge]

    def __iter__(self) -> Iterator[int]:
        return map(int, self.order)

    def __len__(self) -> int:
        return len(self.order)


def rerank(
    query: str,
    vectors: ArrayLike,
    texts: Sequence[str | Iterable[str] | None] | None = None,
    *,
    model: str | None = None,
    background: ArrayLike | None = None,
    languages: Sequence[str] = DEFAULT_LANGUAGES,
    like: int | None = None,
    **options: Any,
) -> RerankResult:
    """Re-rank the hits of any search engine, given in text order, without an index.

    Args:
        query: The query text.
        vectors: The image embeddings, of shape (hit_count, dimensions). A row of zeros or with NaN keeps its position.
        texts: For each hit, a string or a list of tags.
        model: The model that produced `vectors`. Its text encoder improves the ranking.
        background: A sample of the whole collection's vectors, which improves the ranking about as much.
        languages: The ISO 639-1 codes of the languages of `texts`.
        like: The row of a hit. If it is set, the others are ordered by their distance to that one.
        **options: The ranking options of the `acg` clause, such as `ranker` or `concept`.

    Raises:
        InvalidInputError: An argument is invalid. For one of `options`, it is an `InvalidRequestError`.
    """
    ranking_options = parse_ranking_options(options)
    analyzer = get_analyzer(normalize_language_codes(languages) or DEFAULT_LANGUAGES)
    matrix = _convert_to_matrix(vectors, "vectors")
    if texts is None:
        texts = [None] * len(matrix)
    if len(texts) != len(matrix):
        raise InvalidInputError(f"Got {len(matrix)} vectors and {len(texts)} texts. Pass one of each for every hit.")
    has_vector = _find_valid_rows(matrix)
    ranked_rows = np.flatnonzero(has_vector).tolist()
    if like is not None and like not in ranked_rows:
        raise InvalidInputError(f"like={like} is not the row of a hit that has a vector.")
    token_strings = [
        analyzer.build_token_string([text] if isinstance(text, str) else text or ())
        for text in compress(texts, has_vector)
    ]
    candidates = CandidateSet(normalize_rows(matrix[has_vector]), token_strings, [""] * len(ranked_rows))

    statistics = None
    if background is not None:
        sample = _convert_to_matrix(background, "background", matrix.shape[1] if len(matrix) else None)
        sample = sample[_find_valid_rows(sample)][:_MAX_BACKGROUND_SAMPLE_SIZE]
        statistics = CollectionStatistics.fit(sample, [""] * len(sample), analyzer) if len(sample) else None
    prompts = build_prompts(get_model_spec(model), query, ranking_options)
    prompt_vectors = encode_prompts(prompts.texts, model) if ranked_rows else None
    if prompt_vectors is not None:
        prompt_vectors = _convert_to_matrix(prompt_vectors, f"The text embeddings of {model}", matrix.shape[1])

    like_row = None if like is None else ranked_rows.index(like)
    inputs = RankingInput(query, candidates, analyzer, statistics, model, like_row)
    ranking = rank_candidates(inputs, ranking_options, prompts.build_vectors(prompt_vectors))
    order = WindowOrder.from_ranking(ranking, has_vector)
    concepts = [replace(concept, example=ranked_rows[concept.example]) for concept in ranking.concepts]
    return RerankResult(order.positions, order.scores[np.argsort(order.positions)], concepts, ranking.edges)


def _convert_to_matrix(values: ArrayLike, name: str, dimensions: int | None = None) -> Matrix:
    try:
        matrix = np.asarray(values, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{name} must be rows of numbers, of equal length ({format_exception(error)})."
        ) from None
    if not matrix.size:
        return np.zeros((len(matrix), 1), np.float32)
    if matrix.ndim != 2 or dimensions not in (None, matrix.shape[1]):
        raise InvalidInputError(f"{name} must have the shape (rows, {dimensions or 'dimensions'}), not {matrix.shape}.")
    return matrix


def _find_valid_rows(matrix: Matrix) -> Mask:
    is_valid: Mask = np.isfinite(matrix).all(axis=1) & matrix.any(axis=1)
    return is_valid
