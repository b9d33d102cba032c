"""Fetches the hits of one page, and the total and aggregations of all hits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from es_acg.document import Json
from es_acg.search.request import SearchRequest
from es_acg.search.response import PageHits, WindowOrder
from es_acg.search.window import NO_CANDIDATES, Window
from es_acg.storage.base import Candidates, HitKey, Searcher
from es_acg.storage.query_conditions import build_rank_request, build_widened_request
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW, has_summaries

# A vector hit that matches the text gets its text rank if that is at most this far beyond the window.
MAX_TEXT_RANK_DEPTH = 2000
# Two searches may round one document's score differently.
_SCORE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class PageFetcher:
    """Completes the response to `request`, whose `window` is known, with searches on `searcher`.

    `exact_ids` is as in `Searcher.search_candidates`.
    """

    searcher: Searcher
    request: SearchRequest
    window: Window
    exact_ids: bool

    def fetch_page(self, order: WindowOrder) -> PageHits | None:
        """Return the page's hits in `order`, and then in text order. Return None if any no longer matches."""
        request, window = self.request, self.window
        text_hit_count = len(window.text_hits.keys)
        positions = order.positions[request.start : request.start + request.size].tolist()
        keys = [window.keys[position] for position in positions]
        vector_keys = [window.keys[position] for position in positions if position >= text_hit_count]
        tail_start = max(request.start - len(window.keys), 0)
        tail_size = request.size - len(positions) if text_hit_count >= request.window_size else 0

        if len(window.keys) == text_hit_count:
            return self._fetch_text_page(keys, positions, tail_start, tail_size)
        text_order = self._read_text_order(positions, has_tail=tail_size > 0)
        tail_rows = window.find_remaining_rows(text_order)[tail_start : tail_start + tail_size] if tail_size else []
        hits = self._fetch_hits(self._widen_request(vector_keys), keys + [text_order.keys[row] for row in tail_rows])
        if hits is None:
            return None
        tail_hits = [
            {**hit, "_score": text_order.scores[row]} for hit, row in zip(hits[len(keys) :], tail_rows, strict=True)
        ]
        ranks = {key: rank for rank, key in enumerate(text_order.keys, 1)}
        text_ranks = [
            position + 1 if position < text_hit_count else ranks.get(key)
            for position, key in zip(positions, keys, strict=True)
        ]
        return PageHits(hits[: len(keys)], tail_hits, text_ranks + [row + 1 for row in tail_rows])

    def fetch_summary(self, unfiltered_keys: Sequence[HitKey] = ()) -> Json:
        """Return a response with the total and aggregations. `unfiltered_keys` is as in `build_widened_request`."""
        window = self.window
        response = window.text_hits.response
        if window.plan.mode == "text":
            return response
        total = response["hits"].get("total")
        if window.plan.mode == "vector" or has_summaries(self.request.body) or isinstance(total, int):
            body = self._widen_request(window.vector_hit_keys, unfiltered_keys)
            response = self.searcher.search({**body, "from": 0, "size": 0})
        elif total and total["relation"] == "eq":
            value = total["value"] + int(np.count_nonzero(~window.selection.is_text_match))
            response = {**response, "hits": {**response["hits"], "total": {**total, "value": value}}}
        for search_response in window.text_hits.response, window.neighbors.response:
            if search_response.get("timed_out"):
                response = {**response, "timed_out": True}
            if search_response.get("_shards", {}).get("failed"):
                response = {**response, "_shards": search_response["_shards"]}
        return response

    def _fetch_text_page(
        self, keys: list[HitKey], positions: list[int], tail_start: int, tail_size: int
    ) -> PageHits | None:
        """Fetch a page of a window without vector hits, beyond which the request's own pagination applies."""
        body, window_size = self.request.body, self.request.window_size
        # With the size of the window, the engine's own rescorers work as they did in the retrieval.
        window_hits = self._fetch_hits({**body, "size": window_size}, keys)
        if window_hits is None:
            return None
        start = window_size + tail_start
        tail_hits = (
            self.searcher.search({**body, "from": start, "size": tail_size})["hits"]["hits"] if tail_size else []
        )
        text_positions = [*positions, *range(start, start + len(tail_hits))]
        return PageHits(window_hits, tail_hits, [position + 1 for position in text_positions])

    def _read_text_order(self, positions: list[int], has_tail: bool) -> Candidates:
        """Return the text hits as deep as the page needs: for its tail, and for the text matches at `positions`."""
        request, window = self.request, self.window
        entries = [position - len(window.text_hits.keys) for position in positions]
        additions = window.additions.select_entries(np.array([entry for entry in entries if entry >= 0], np.int64))
        match_scores = additions.text_scores[additions.is_text_match]
        depth = request.window_size + MAX_TEXT_RANK_DEPTH if len(match_scores) else 0
        if has_tail:
            # The window holds every text hit that the tail skips, so the tail ends by the rank of the page's end.
            depth, min_score = max(depth, request.start + request.size), 0.0
        elif depth:
            min_score = float(match_scores.min()) * (1 - _SCORE_TOLERANCE)
        else:
            return NO_CANDIDATES
        body = build_rank_request(request.body, min_score)
        return self.searcher.search_candidates(body, min(depth, MAX_RESULT_WINDOW), exact_ids=self.exact_ids)

    def _fetch_hits(self, body: Json, keys: list[HitKey]) -> list[Json] | None:
        hits = self.searcher.fetch_hits(body, keys) if keys else {}
        return [hits[key] for key in keys] if hits.keys() >= set(keys) else None

    def _widen_request(self, keys: Sequence[HitKey], unfiltered_keys: Sequence[HitKey] = ()) -> Json:
        plan, body = self.window.plan, self.request.body
        if plan.conditions is None:
            return body
        return build_widened_request(
            body, plan.conditions, keys, has_text_hits=plan.has_text_search, unfiltered_keys=unfiltered_keys
        )
