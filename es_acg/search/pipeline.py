"""The search pipeline: check the cache, retrieve, load features, rank, fetch the page and build the response."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from es_acg.document import Json
from es_acg.errors import IndexUnavailableError, RerankSkippedError
from es_acg.linalg import Vector
from es_acg.ranking.constraints import constrain_order
from es_acg.ranking.features import CandidateFeatures, extract_candidate_features
from es_acg.ranking.graph.svm import AnchorHits, select_anchor_terms
from es_acg.ranking.rankers.base import uses_paper_graph
from es_acg.ranking.scoring import has_order_constraints, needs_graph, rank_candidates
from es_acg.ranking.types import CandidateSet, QueryVectors
from es_acg.ranking.vector_retrieval import build_probe_vector
from es_acg.search.cache import (
    CachedOrder,
    RankedQuery,
    SearchCache,
    compute_query_key,
    compute_window_key,
    get_collection_statistics,
)
from es_acg.search.candidates import add_vector_hits, apply_score_factors, build_ranking_input, find_additional_hits
from es_acg.search.page import PageFetcher
from es_acg.search.plan import RetrievalPlan, check_like_fallback, plan_retrieval
from es_acg.search.query_encoder import encode_query, load_like_vector
from es_acg.search.request import SearchRequest, remove_condition_text
from es_acg.search.response import WindowOrder, build_rescored_response, build_skipped_response
from es_acg.search.retrievers import TextRetriever, VectorRetriever
from es_acg.search.window import NO_CANDIDATES, Window
from es_acg.storage.base import Candidates, FeatureBatch, HitKey, SearchableIndex
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW, has_summaries, remove_summaries
from es_acg.utils.concurrency import run_in_background

# A vector search takes this multiple of `window_size`.
NEIGHBOR_FACTOR = 2
# A window is re-ranked only if at least this fraction of its hits have vectors.
_MIN_COVERAGE = 0.5


class StageTimer:
    """Accumulates the time that one request spends in each stage."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to `stage`."""
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[stage] = self._seconds.get(stage, 0) + time.perf_counter() - start_time

    def get_stage_seconds(self) -> dict[str, float]:
        """Return a snapshot of the seconds in each stage. The request may still be running."""
        return self._seconds.copy()


class SearchPipeline:
    """Executes one request.

    Args:
        index: The index, under the caller's credentials.
        cache: The caches that all requests share.
        admit_query: Returns the context that limits the resources of an uncached query, such as the service's
            admission control. It may raise `RerankSkippedError`.

    Attributes:
        timer: The durations of the stages `check`, `window`, `encode`, `vector`, `rank` and `page`.
    """

    def __init__(
        self,
        index: SearchableIndex,
        cache: SearchCache,
        admit_query: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._index = index
        self._cache = cache
        self._admit_query = admit_query
        self._exact_ids = False
        self.timer = StageTimer()

    def execute_search(self, request: SearchRequest) -> Json:
        """Return the response to `request`: re-ranked, or in text order with the reason."""
        start_time = time.monotonic()
        try:
            # A hit is missing from the page if its document has changed since the retrieval, or has the stored id of
            # another document. The second attempt reads the real ids.
            for exact_ids in False, True:
                self._exact_ids = exact_ids
                window, order = self.order_window(request)
                unfiltered_keys = self._find_unfiltered_keys(request, window.plan)
                with self.timer.measure_stage("page"):
                    fetcher = PageFetcher(self._index, request, window, exact_ids)
                    page = fetcher.fetch_page(order)
                    if page is None:
                        continue
                    summary_response = fetcher.fetch_summary(unfiltered_keys)
                response = build_rescored_response(request, window, order, page, summary_response)
                return {**response, "took": round((time.monotonic() - start_time) * 1000)}
            # The response to the plain search says whether a shard failed.
            raise RerankSkippedError("some hits could not be read again: they are changing, or a shard is unavailable")
        except RerankSkippedError as skipped:
            return self.search_in_text_order(request, skipped)

    def search_in_text_order(self, request: SearchRequest, skipped: RerankSkippedError) -> Json:
        """Return the response to `request` without re-ranking, with the reason in `skipped`.

        Raises:
            IndexUnavailableError: `request` has no text order. An error of the search itself takes precedence.
        """
        response = self._index.search({**request.body, "from": request.start, "size": request.size})
        check_text_order(request, skipped)
        return build_skipped_response(request, response, skipped)

    def order_window(self, request: SearchRequest) -> tuple[Window, WindowOrder]:
        """Return the window of `request`, and its new order, from the cache if possible.

        Raises:
            RerankSkippedError: The hits must stay in text order.
        """
        plan = plan_retrieval(self._index, request)
        if plan.conditions:
            request = remove_condition_text(request, plan.conditions.query)
        like_vector = load_like_vector(self._index, request)
        query_key = compute_query_key(self._index.name, plan.metadata, request, plan.mode, like_vector)
        if ranked_query := self._cache.ranked_queries.get_value(query_key):
            with self.timer.measure_stage("check"):
                text_hits = self._retrieve_text_hits(request, plan, prefetch_features=False)
                neighbors = self._retrieve_neighbors(request, plan, ranked_query.probe, prefetch_features=False)
            if cached := self._cache.orders.get_value((query_key, compute_window_key(text_hits, neighbors))):
                return Window(plan, text_hits, neighbors, cached.selection), cached.order
        with self._admit_query():
            return self._retrieve_and_rank(request, plan, like_vector, query_key)

    def _retrieve_and_rank(
        self, request: SearchRequest, plan: RetrievalPlan, like_vector: Vector | None, query_key: str
    ) -> tuple[Window, WindowOrder]:
        """Return the window and its order. Cache them under `query_key`, unless the order depends on other hits."""
        probe = features = anchor_hits = None
        with run_in_background(partial(self._encode_query, request, plan, like_vector)) as get_query_vectors:
            with self.timer.measure_stage("window"):
                window = Window(plan, self._retrieve_text_hits(request, plan, prefetch_features=True))
                batch = self._load_features(window.text_hits, plan)
            if plan.conditions:
                probe = build_probe_vector(
                    get_query_vectors(), get_collection_statistics(plan.metadata), plan.metadata.model
                )
                window, batch = self._widen_window(request, window, batch, probe, get_query_vectors())
            _check_coverage(batch)
            with self.timer.measure_stage("rank"):
                inputs = build_ranking_input(request, window, batch)
                check_like_fallback(request, plan, len(window.keys), inputs.like_row is not None)
                if needs_graph(inputs, request.options):
                    features = extract_candidate_features(inputs)
                    if uses_paper_graph(request.options):
                        anchor_hits = self._retrieve_anchor_hits(request, features)
            # A text query without hits succeeds even if the model is unavailable.
            query_vectors = get_query_vectors() if window.keys or request.image is not None else QueryVectors()
        if plan.mode == "text" and inputs.like_row is not None:
            query_vectors = replace(query_vectors, example=None)  # The window is ordered by the `distance` option.
        with self.timer.measure_stage("rank"):
            ranking = rank_candidates(inputs, request.options, query_vectors, features, anchor_hits)
            order = WindowOrder.from_ranking(ranking, batch.has_vector)
            if has_order_constraints(inputs, request.options):
                positions = apply_score_factors(self._index, request, window, order.positions, self._exact_ids)
                if not batch.has_vector.all() or positions is not order.positions:
                    positions = constrain_order(positions, window.text_scores, len(window.text_hits.keys))
                order = replace(order, positions=positions)
        if not anchor_hits:
            window_key = compute_window_key(window.text_hits, window.neighbors)
            self._cache.orders.set_value((query_key, window_key), CachedOrder(window.selection, order))
            self._cache.ranked_queries.set_value(query_key, RankedQuery(probe))
        return window, order

    def _encode_query(self, request: SearchRequest, plan: RetrievalPlan, like_vector: Vector | None) -> QueryVectors:
        with self.timer.measure_stage("encode"):
            return encode_query(request, plan.metadata.model, self._cache, like_vector, needs_probe=plan.mode != "text")

    def _retrieve_text_hits(self, request: SearchRequest, plan: RetrievalPlan, prefetch_features: bool) -> Candidates:
        if not plan.has_text_search:
            return NO_CANDIDATES
        if plan.mode == "hybrid":  # The aggregations must wait for the vector hits.
            request = replace(request, body=remove_summaries(request.body))
        retriever = TextRetriever(self._index, self._exact_ids)
        return retriever.retrieve_candidates(request, request.window_size, prefetch_features=prefetch_features)

    def _retrieve_neighbors(
        self, request: SearchRequest, plan: RetrievalPlan, probe: Vector | None, prefetch_features: bool
    ) -> Candidates:
        if plan.conditions is None or probe is None:
            return NO_CANDIDATES
        retriever = VectorRetriever(self._index, plan.conditions, probe, self._exact_ids)
        limit = min(NEIGHBOR_FACTOR * request.window_size, MAX_RESULT_WINDOW)
        return retriever.retrieve_candidates(request, limit, prefetch_features=prefetch_features)

    def _load_features(self, candidates: Candidates, plan: RetrievalPlan) -> FeatureBatch:
        if not candidates.keys:
            return FeatureBatch.from_rows([], plan.metadata.dimensions)
        return self._index.load_features(candidates)

    def _widen_window(
        self, request: SearchRequest, window: Window, batch: FeatureBatch, probe: Vector | None, vectors: QueryVectors
    ) -> tuple[Window, FeatureBatch]:
        """Add the relevant neighbors of `probe` to `window`, and their features to `batch`."""
        with self.timer.measure_stage("vector"):
            neighbors = self._retrieve_neighbors(request, window.plan, probe, prefetch_features=True)
            neighbor_batch = self._load_features(neighbors, window.plan)
            window = replace(window, neighbors=neighbors)
            selection = find_additional_hits(self._index, request, window, neighbor_batch, self._exact_ids)
        with self.timer.measure_stage("rank"):
            return add_vector_hits(request, replace(window, selection=selection), batch, neighbor_batch, vectors)

    def _retrieve_anchor_hits(self, request: SearchRequest, features: CandidateFeatures) -> AnchorHits:
        """Run the paper's second round: the same request once for each anchor term, restricted to hits that have it."""
        anchor_hits = {}
        for term in select_anchor_terms(features, request.options.anchors):
            retriever = TextRetriever(self._index, self._exact_ids, required_phrase=term.word)
            candidates = retriever.retrieve_candidates(request, term.max_hit_count, prefetch_features=True)
            batch = self._index.load_features(candidates)
            anchor_hits[term] = CandidateSet(batch.vectors, batch.words, batch.snippet_words)
        return anchor_hits

    def _find_unfiltered_keys(self, request: SearchRequest, plan: RetrievalPlan) -> list[HitKey]:
        """Return the vector hits of `request` without its `post_filter`, which aggregations must disregard."""
        if plan.mode == "text" or "post_filter" not in request.body or not has_summaries(request.body):
            return []
        body = {key: value for key, value in request.body.items() if key != "post_filter"}
        window, _ = self.order_window(replace(request, body=body))
        return window.vector_hit_keys


def check_text_order(request: SearchRequest, skipped: RerankSkippedError) -> None:
    """Raise `IndexUnavailableError`, with the reason in `skipped`, unless the text order can answer `request`."""
    if not request.has_text_order:
        raise IndexUnavailableError(
            f"The search failed ({skipped}), and has no text order. Retry it, or add a text clause."
        )


def _check_coverage(batch: FeatureBatch) -> None:
    vector_count = len(batch.vectors)
    hit_count = len(batch.has_vector)
    if vector_count < _MIN_COVERAGE * hit_count:
        reason = f"coverage is under a half: only {vector_count} of the {hit_count} hits have vectors"
        raise RerankSkippedError(reason, vector_count / hit_count)
