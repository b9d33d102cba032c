"""Full-text search through the MediaWiki Action API. Requests are sequential and use `maxlag`, as its manual asks."""

import time
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

from bs4 import BeautifulSoup

from es_acg.crawlers.extractors.items import normalize_whitespace
from es_acg.crawlers.politeness import MAX_WAIT_SECONDS
from es_acg.document import Json
from es_acg.errors import EsAcgError, InvalidInputError, ItemError, SkipReason, format_exception
from es_acg.net.client import BUSY_STATUS_CODES, HttpClient, follow_redirects
from es_acg.net.urls import normalize_url
from es_acg.utils.retry import RetryPolicy
from es_acg.utils.serialization import decode_json

MAX_SNIPPETS_PER_QUERY = 10
# The replication lag at which the wiki rejects a request. Its manual asks for a retry delay of at least this length.
MAXLAG_SECONDS = 5

_RETRY_DELAYS_SECONDS = (MAXLAG_SECONDS, 2 * MAXLAG_SECONDS, 4 * MAXLAG_SECONDS, 8 * MAXLAG_SECONDS)
_TRANSIENT_CODE_PREFIXES = (
    "maxlag",
    "ratelimited",
    "cirrussearch-too-busy-error",
    "cirrussearch-backend-error",
    "internal_api_error",
)
# The API error codes that every query would get.
_FATAL_CODES = ("readapidenied", "search-text-disabled")
_MAX_RESPONSE_BYTES = 5_000_000
_MAX_REQUESTS_PER_QUERY = 3
_API_URL_REMEDY = (
    "Set api_url (--mediawiki) to a searchable wiki's api.php, such as https://en.wikipedia.org/w/api.php."
)


class WikiUnavailableError(EsAcgError):
    """The wiki cannot be searched."""


class WikiSnippet(NamedTuple):
    """A passage of the article called `title`. If the wiki returns no passage, `text` is the title."""

    title: str
    text: str


class WikiSearchResult(NamedTuple):
    """The result of one query. `hit_count` is None if the wiki's search backend does not count hits."""

    hit_count: int | None
    snippets: list[WikiSnippet]


class _WikiBusyError(Exception):
    def __init__(self, error_code: str, retry_after_seconds: float) -> None:
        super().__init__(error_code)
        self.retry_after_seconds = retry_after_seconds


class MediaWikiClient:
    """A client for the API at `api_url`, which waits `delay` seconds between a response and the next request.

    Attributes:
        url: The normalized `api_url`, without credentials or a query.
    """

    def __init__(self, api_url: str, delay: float) -> None:
        url = normalize_url(api_url)
        if not url:  # The value is not shown, because it may contain a password.
            raise InvalidInputError(f"The wiki's URL is not a valid http or https URL. {_API_URL_REMEDY}")
        self.url = url.partition("?")[0]
        self._fetch = partial(HttpClient([api_url]).fetch_url, max_bytes=_MAX_RESPONSE_BYTES)
        self._delay = delay
        self._next_request_time = 0.0  # It stays 0 until the first response.

    def fetch_page_counts(self) -> tuple[int, int]:
        """Return the number of articles, and the number of pages of any kind."""
        try:
            statistics = self._query_api({"meta": "siteinfo", "siprop": "statistics"})["query"]["statistics"]
            return statistics["articles"], statistics["pages"]
        except (ItemError, KeyError) as error:
            message = f"{self.url} returned no statistics ({format_exception(error)}). {_API_URL_REMEDY}"
            raise WikiUnavailableError(message) from None

    def search_articles(self, query: str) -> WikiSearchResult:
        """Search for the articles that contain all the words of `query`.

        Raises:
            ItemError: The wiki rejected this query.
            WikiUnavailableError: The wiki cannot answer any query.
        """
        parameters = {
            "list": "search",
            "srsearch": query,
            "srwhat": "text",
            "srlimit": MAX_SNIPPETS_PER_QUERY,
            "srinfo": "totalhits",
            "srprop": "snippet",
        }
        hits: list[Json] = []
        continuation: Json = {}
        for _ in range(_MAX_REQUESTS_PER_QUERY):  # A response may have fewer hits than `srlimit`.
            body = self._query_api(parameters | continuation)
            hits += body["query"]["search"]
            continuation = body.get("continue", {})
            if len(hits) >= MAX_SNIPPETS_PER_QUERY or not continuation:
                break
        hit_count = body["query"].get("searchinfo", {}).get("totalhits")
        return WikiSearchResult(hit_count, list(map(_parse_snippet, hits[:MAX_SNIPPETS_PER_QUERY])))

    def _query_api(self, parameters: Json) -> Json:
        url = f"{self.url}?{urlencode({'action': 'query', 'format': 'json', 'maxlag': MAXLAG_SECONDS, **parameters})}"
        policy = RetryPolicy(_RETRY_DELAYS_SECONDS, self._should_retry, _get_retry_after)
        try:
            body = policy.call(lambda: self._send_request(url))
        except ItemError as error:
            raise WikiUnavailableError(f"No response from {self.url} ({error.label}). {_API_URL_REMEDY}") from None
        except _WikiBusyError as error:
            raise WikiUnavailableError(f"{self.url} is too busy ({error}). Nothing was changed; retry later.") from None
        if error_code := _get_error_code(body):
            raise ItemError(SkipReason.REJECTED_BY_WIKI, error_code)
        return body

    def _should_retry(self, outcome: object) -> bool:
        if isinstance(outcome, _WikiBusyError):
            return outcome.retry_after_seconds <= MAX_WAIT_SECONDS
        # If the wiki has never responded, a wrong URL is more likely than an outage.
        return isinstance(outcome, ItemError) and self._next_request_time > 0

    def _send_request(self, url: str) -> Json:
        """Return the body of a response that succeeded, or whose API error concerns only this query."""
        time.sleep(max(0, self._next_request_time - time.monotonic()))
        response = follow_redirects(url, self._fetch)
        self._next_request_time = time.monotonic() + self._delay
        body = self._parse_body(response.body) if response.is_success else {}
        error_code = _get_error_code(body)
        description = error_code or response.build_error().label
        if response.status_code in BUSY_STATUS_CODES or error_code.startswith(_TRANSIENT_CODE_PREFIXES):
            raise _WikiBusyError(description, response.retry_after_seconds)
        if not response.is_success or error_code in _FATAL_CODES:
            raise WikiUnavailableError(f"{self.url} responded with {description}. {_API_URL_REMEDY}")
        return body

    def _parse_body(self, data: bytes) -> Json:
        try:
            body = decode_json(data)
        except ValueError, RecursionError:
            body = None
        if not isinstance(body, dict) or not body.keys() & {"query", "error"}:
            raise WikiUnavailableError(f"{self.url} is not a MediaWiki API. {_API_URL_REMEDY}")
        return body


def _get_retry_after(outcome: object) -> float:
    return outcome.retry_after_seconds if isinstance(outcome, _WikiBusyError) else 0


def _get_error_code(body: Json) -> str:
    return body.get("error", {}).get("code") or ""


def _parse_snippet(hit: Json) -> WikiSnippet:
    text = normalize_whitespace(BeautifulSoup(f"<p>{hit.get('snippet', '')}", "lxml").get_text())
    return WikiSnippet(hit["title"], text or hit["title"])
