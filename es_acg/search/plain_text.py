"""Converts what a user types into a search request with the `acg` clause."""

import re
from collections.abc import Sequence

from es_acg.document import Json
from es_acg.errors import InvalidRequestError
from es_acg.search.request import MAX_NEGATIVE_TEXT_COUNT, add_acg_clause, drop_none_values
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.query_dsl import build_text_request
from es_acg.storage.query_filters import add_filters

# A minus at the start of a word, followed by a quoted phrase or by a letter.
_EXCLUSION = re.compile(r'(?<!\S)-(?:["“]([^"“”]*)["”]|([^\W\d_]\S*))')


def split_exclusions(text: str) -> tuple[str, list[str]]:
    """Return `text` without its `-word` and `-"two words"`, and those words and phrases."""
    phrases = [" ".join((phrase or word).split()) for phrase, word in _EXCLUSION.findall(text)]
    if not phrases:
        return text, []
    return " ".join(_EXCLUSION.sub(" ", text).split()), list(dict.fromkeys(filter(None, phrases)))


def build_plain_text_body(
    text: str | None,
    metadata: IndexMetadata,
    *,
    filters: Sequence[str] = (),
    window_size: int | None = None,
    options: Json | None = None,
) -> Json:
    """Return the request body for a plain-text query. Its retrieval is hybrid, unless the ranker is `text`.

    Args:
        text: The user's words, in which only an exclusion has a special meaning.
        metadata: The metadata of the index.
        filters: Each is `FIELD=VALUE`, `FIELD>=VALUE` or `FIELD<=VALUE`.
        window_size: The number of top text hits to re-rank.
        options: The options of the `acg` clause. A value of None selects the default.

    Raises:
        InvalidRequestError: A filter is malformed, or there is nothing to search by.
    """
    options = drop_none_values(options or {})
    has_other_criteria = bool(filters or options.keys() & {"image", "like"})
    if text is None and not has_other_criteria:
        raise InvalidRequestError("There is nothing to search by. Pass a query, an image, like or a filter.")
    positive_text, excluded_phrases = split_exclusions(text or "")
    matches_all = not positive_text.strip() and (has_other_criteria or bool(excluded_phrases))
    body = build_text_request(None if matches_all else positive_text, metadata, excluded_phrases)

    defaults: Json = {"retrieval": "text" if options.get("ranker") == "text" and not matches_all else "hybrid"}
    if excluded_phrases:
        defaults["negative_text"] = excluded_phrases[:MAX_NEGATIVE_TEXT_COUNT]
    return add_acg_clause(add_filters(body, filters, metadata), window_size, defaults | options)
