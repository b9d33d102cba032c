"""Parsing and validation of a search request and the `acg` clause of its `rescore`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from es_acg.document import Json
from es_acg.errors import InvalidRequestError
from es_acg.ranking.options import DISTANCE_NAMES, GRAPH_NAMES, MAX_ANCHOR_COUNT, MAX_CONCEPT_LENGTH, RankingOptions
from es_acg.ranking.rankers.base import RANKERS, uses_paper_graph
from es_acg.search.query_image import parse_query_image
from es_acg.storage.query_dsl import (
    MAX_RESULT_WINDOW,
    extract_query_text,
    parse_integer,
    parse_pagination,
    wrap_in_list,
)

# For each key, the type that msgspec validates its value against, and the description of that type for an error.
type _Schema = dict[str, tuple[Any, str]]

DEFAULT_WINDOW_SIZE = 500
# In characters. The text encoder reads fewer.
MAX_QUERY_TEXT_LENGTH = 1000
# Each negative text costs one text embedding.
MAX_NEGATIVE_TEXT_COUNT = 8
RETRIEVAL_MODES = ("text", "vector", "hybrid")

_RANKING_OPTION_SCHEMA: _Schema = {
    "ranker": (Literal[*RANKERS], f"one of: {', '.join(RANKERS)}"),
    "distance": (Literal[*DISTANCE_NAMES], f"one of: {', '.join(DISTANCE_NAMES)}"),
    "graph": (Literal[*GRAPH_NAMES], f"one of: {', '.join(GRAPH_NAMES)}"),
    "concept": (
        Annotated[str, Meta(pattern=r"\S", max_length=MAX_CONCEPT_LENGTH)],
        f"a word or a phrase of up to {MAX_CONCEPT_LENGTH} characters",
    ),
    "text_weight": (Annotated[float, Meta(ge=0, le=1)], "a number from 0 to 1"),
    "anchors": (Annotated[int, Meta(ge=1, le=MAX_ANCHOR_COUNT)], f"an integer from 1 to {MAX_ANCHOR_COUNT}"),
    "damping": (Annotated[float, Meta(ge=0, lt=1)], "a number that is at least 0 and less than 1"),
}
_CLAUSE_SCHEMA: _Schema = _RANKING_OPTION_SCHEMA | {
    "query_text": (str, "a string"),
    "negative_text": (
        str | Annotated[list[str], Meta(max_length=MAX_NEGATIVE_TEXT_COUNT)],
        f"a string, or a list of up to {MAX_NEGATIVE_TEXT_COUNT} strings",
    ),
    "retrieval": (Literal[*RETRIEVAL_MODES], f"one of: {', '.join(RETRIEVAL_MODES)}"),
    "image": (Any, "an image file as base64"),
    "like": (str | int, "a document id"),
    "explain": (bool, "true or false"),
}
_INCOMPATIBLE_KEYS = ("search_after", "retriever", "rank", "slice")
_SORTS_BY_SCORE: tuple[Any, ...] = ("_score", {"_score": "desc"}, {"_score": {"order": "desc"}}, {"_score": {}})


@dataclass(frozen=True)
class SearchRequest:
    """A validated search request that has the `acg` clause.

    Attributes:
        body: The request without that clause, its sort and its pagination. It keeps the engine's own rescorers.
        start: The request's `from`.
        size: The number of hits on the page.
        window_size: The number of top hits to re-rank.
        query_text: The text for the encoder, which may be empty.
        options: The options of the ranking.
        like_id: The id of the document to search by, if any.
        explain: Whether each hit gets an `_explanation`.
        retrieval: One of `RETRIEVAL_MODES`, or None if the clause names none.
        image: The image file to search by, if any.
        negative_texts: The words and phrases whose images are ranked lower.
    """

    body: Json
    start: int
    size: int
    window_size: int
    query_text: str
    options: RankingOptions
    like_id: str | None
    explain: bool
    retrieval: str | None = None
    image: bytes | None = field(default=None, repr=False)
    negative_texts: Sequence[str] = ()

    @property
    def has_example(self) -> bool:
        """Whether the request searches by an image or by a document."""
        return self.image is not None or self.like_id is not None

    @property
    def has_prompt(self) -> bool:
        """Whether the request has a query text or a concept for the text encoder."""
        return bool(self.query_text or self.options.concept)

    @property
    def has_text_order(self) -> bool:
        """Whether the hits of `body` alone are an answer. They are not if only the clause says what to search for."""
        searches_by_clause = self.has_example or (self.has_prompt and self.retrieval in ("vector", "hybrid"))
        return not searches_by_clause or bool(extract_query_text(self.body))

    @property
    def is_slow(self) -> bool:
        """Whether ranking may take seconds instead of milliseconds."""
        return RANKERS[self.options.ranker].is_slow or uses_paper_graph(self.options)


def has_acg_clause(body: Any) -> bool:
    """Return whether the request `body` has an `acg` rescorer."""
    return isinstance(body, dict) and any(map(_is_acg_rescorer, wrap_in_list(body.get("rescore"))))


def add_acg_clause(body: Json, window_size: int | None, options: Json) -> Json:
    """Return `body` with an `acg` rescorer, which it may have already, and set `window_size` and `options` in that."""
    rescorers = wrap_in_list(body.get("rescore")) + ([] if has_acg_clause(body) else [{"acg": {}}])
    for position, rescorer in enumerate(rescorers):
        if _is_acg_rescorer(rescorer):
            clause = _get_acg_clause(rescorer) | options
            rescorers[position] = rescorer | drop_none_values({"window_size": window_size, "acg": clause})
    return {**body, "rescore": rescorers}


def parse_search_request(body: Json) -> SearchRequest:
    """Parse the request `body`, which has an `acg` rescorer.

    Raises:
        InvalidRequestError: The clause is invalid, or `body` uses a feature that is incompatible with it.
    """
    *engine_rescorers, acg_rescorer = wrap_in_list(body["rescore"])
    if any(map(_is_acg_rescorer, engine_rescorers)):
        raise InvalidRequestError("[acg] must be the last rescorer, and appear once.")
    _reject_unknown_keys(acg_rescorer, ("acg", "window_size"))
    clause = _validate_values(_get_acg_clause(acg_rescorer), _CLAUSE_SCHEMA)
    _reject_incompatible_features(body)
    start, size = parse_pagination(body)

    engine_body = {key: value for key, value in body.items() if key not in ("rescore", "sort", "from", "size")}
    if engine_rescorers:
        engine_body["rescore"] = engine_rescorers
    if "knn" in body:
        # `k` defaults to `size`, which differs between the searches that the pipeline sends.
        knn_searches = wrap_in_list(body["knn"])
        engine_body["knn"] = [{"k": size or 10, **knn} if isinstance(knn, dict) else knn for knn in knn_searches]

    window_size = acg_rescorer.get("window_size", DEFAULT_WINDOW_SIZE)
    query_text = clause.pop("query_text", None) or extract_query_text(body)
    like_id = clause.pop("like", None)
    image = clause.pop("image", None)
    if image is not None and like_id is not None:
        raise InvalidRequestError("[image] and [like] cannot be combined. Remove one of them.")
    retrieval = clause.pop("retrieval", None)
    negative_texts = [_normalize_text(text) for text in wrap_in_list(clause.pop("negative_text", None))]
    explain = clause.pop("explain", False) or body.get("explain") in (True, "true")
    return SearchRequest(
        body=engine_body,
        start=start,
        size=size,
        window_size=parse_integer(window_size, "window_size", 1, MAX_RESULT_WINDOW),
        query_text=_normalize_text(query_text),
        options=RankingOptions(**clause),
        like_id=None if like_id is None else str(like_id),
        explain=explain,
        retrieval=retrieval,
        image=None if image is None else parse_query_image(image),
        negative_texts=list(filter(None, negative_texts)),
    )


def remove_condition_text(request: SearchRequest, conditions: Json) -> SearchRequest:
    """Return `request` without the values of the query `conditions` in its text, unless the clause set that text."""
    query_text = _normalize_text(extract_query_text(request.body, conditions))
    if query_text and request.query_text == _normalize_text(extract_query_text(request.body)):
        return replace(request, query_text=query_text)
    return request


def parse_ranking_options(values: Json) -> RankingOptions:
    """Return the ranking options in `values`, where None selects the default.

    Raises:
        InvalidRequestError: A key is unknown, or its value is invalid.
    """
    return RankingOptions(**_validate_values(values, _RANKING_OPTION_SCHEMA))


def build_incompatibility_error(feature: str) -> InvalidRequestError:
    """Return the error for a request that combines `feature` with the `acg` clause."""
    return InvalidRequestError(
        f"[{feature}] cannot be used with an acg rescore. Remove one of them; paginate with [from] and [size]."
    )


def drop_none_values(values: Json) -> Json:
    """Return the entries of `values` that are not None."""
    return {key: value for key, value in values.items() if value is not None}


def _normalize_text(text: str) -> str:
    return " ".join(text[:MAX_QUERY_TEXT_LENGTH].split())


def _validate_values(values: Json, schema: _Schema) -> Json:
    """Return the entries of `values` that are not None, after checking each against `schema`."""
    _reject_unknown_keys(values, schema)
    values = drop_none_values(values)
    for key, value in values.items():
        value_type, description = schema[key]
        try:
            # msgspec rejects subclasses of float, such as numpy.float64.
            msgspec.convert(float(value) if isinstance(value, float) else value, value_type)
        except ValueError:
            raise InvalidRequestError(f"Invalid [{key}] {value!r:.60}. It must be {description}.") from None
    return values


def _reject_unknown_keys(values: Json, valid_keys: Collection[str]) -> None:
    if unknown_keys := values.keys() - valid_keys:
        raise InvalidRequestError(
            f"Unknown key [{min(unknown_keys)}] in the acg rescore. Use: {', '.join(sorted(valid_keys))}."
        )


def _reject_incompatible_features(body: Json) -> None:
    for key in _INCOMPATIBLE_KEYS:
        if body.get(key) is not None:
            raise build_incompatibility_error(key)
    if any(sort not in _SORTS_BY_SCORE for sort in wrap_in_list(body.get("sort"))):
        raise build_incompatibility_error("sort")
    if isinstance(body.get("collapse"), dict) and "inner_hits" in body["collapse"]:
        raise build_incompatibility_error("collapse with inner_hits")
    if "_none_" in wrap_in_list(body.get("stored_fields")):
        raise build_incompatibility_error("stored_fields: _none_")


def _get_acg_clause(rescorer: Json) -> Json:
    clause = rescorer["acg"]
    if not isinstance(clause, dict):
        raise InvalidRequestError(f'[acg] must be an object, not {clause!r:.60}. For the defaults, write "acg": {{}}.')
    return clause


def _is_acg_rescorer(rescorer: Any) -> bool:
    return isinstance(rescorer, dict) and "acg" in rescorer
