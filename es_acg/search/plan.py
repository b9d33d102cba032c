"""Decides which retrieval a request gets."""

from dataclasses import dataclass
from typing import NoReturn

from es_acg.encoders.registry import get_text_encoder
from es_acg.errors import InvalidRequestError, RerankSkippedError
from es_acg.search.request import SearchRequest
from es_acg.storage.base import Searcher
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.query_conditions import InseparableQueryError, QueryConditions, extract_conditions
from es_acg.storage.query_dsl import build_access_check_request, extract_query_text

_NO_TEXT_REASON = "no query text: the query has no text clause, so give [query_text] in [acg]"


@dataclass(frozen=True)
class RetrievalPlan:
    """The retrieval of one request.

    Attributes:
        metadata: The metadata of the index.
        mode: One of `RETRIEVAL_MODES`.
        conditions: What a vector hit must meet. None with text retrieval.
        fallback_reason: Why `mode` is `text`, although the request called for a vector search.
    """

    metadata: IndexMetadata
    mode: str = "text"
    conditions: QueryConditions | None = None
    fallback_reason: str | None = None

    @property
    def has_text_search(self) -> bool:
        """Whether the request's own hits are retrieved."""
        return self.mode != "vector"


def plan_retrieval(searcher: Searcher, request: SearchRequest) -> RetrievalPlan:
    """Return the retrieval of `request` on the index of `searcher`. Hybrid retrieval falls back to text retrieval.

    Raises:
        InvalidRequestError: Only a vector search can answer `request`, and it cannot run.
        RerankSkippedError: There is nothing to rank by, or the index has no usable metadata.
    """
    if not request.has_prompt and not request.has_example:
        if request.retrieval == "vector":
            raise InvalidRequestError("[retrieval] is [vector], which needs a text clause, [image] or [like].")
        raise RerankSkippedError(_NO_TEXT_REASON)
    mode = request.retrieval or "text"
    if request.has_example and not request.query_text and request.retrieval != "text":
        # Without `retrieval`, `like` must not remove hits. It adds none, as a query without text is all conditions.
        mode = "hybrid" if request.like_id is not None and request.retrieval is None else "vector"
    has_fallback = request.retrieval != "vector" and not (mode == "vector" and request.image is not None)

    try:
        metadata = searcher.get_metadata()
    except RerankSkippedError as skipped:
        if has_fallback or skipped.coverage is None:
            raise
        _reject_request(searcher, str(skipped))
    if request.image is not None and not metadata.model:
        _reject_request(searcher, "The model of the index's vectors is unknown, so [image] cannot be used. Use [like].")
    if mode == "text":
        return RetrievalPlan(metadata)

    reason = searcher.get_vector_search_blocker()
    needs_text_encoder = not request.has_example or (mode == "hybrid" and bool(request.query_text))
    if not reason and needs_text_encoder and get_text_encoder(metadata.model) is None:
        reason = "The index's vectors have no text encoder. Search by text retrieval, or by [like] alone."
    if not reason:
        try:
            return RetrievalPlan(metadata, mode, _get_conditions(request, metadata, mode))
        except InseparableQueryError as error:
            reason = str(error)
    if not has_fallback:
        _reject_request(searcher, reason)
    return RetrievalPlan(metadata, fallback_reason=reason)


def check_like_fallback(request: SearchRequest, plan: RetrievalPlan, hit_count: int, is_like_in_window: bool) -> None:
    """Raise `InvalidRequestError` if a search by `like` alone fell back to an arbitrary subset of the index.

    Args:
        request: The search request. Without `retrieval`, it may always order the window by one of its hits.
        plan: Its retrieval.
        hit_count: The number of hits in its window.
        is_like_in_window: Whether the `like` document is one of them.
    """
    is_arbitrary_subset = plan.fallback_reason and not request.query_text and hit_count >= request.window_size
    if is_arbitrary_subset and request.like_id is not None and (request.retrieval or not is_like_in_window):
        raise InvalidRequestError(f"[like] without query text needs a vector search. {plan.fallback_reason}")


def _get_conditions(request: SearchRequest, metadata: IndexMetadata, mode: str) -> QueryConditions:
    conditions = extract_conditions(request.body, metadata.fields)
    if mode == "hybrid" and not conditions.has_text and extract_query_text(request.body):
        raise InseparableQueryError("no text clause on a text or tags field of the index")
    return conditions


def _reject_request(searcher: Searcher, reason: str) -> NoReturn:
    # The reason describes the index, so a caller who may not search it gets the engine's error instead.
    searcher.search(build_access_check_request())
    raise InvalidRequestError(f"The request needs a vector search, which is unavailable. {reason}")
