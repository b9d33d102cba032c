"""Fetching and parsing of one URL, and the classification of its result. It runs on the scheduler's threads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from es_acg.crawlers.extractors.items import ImageReference
from es_acg.crawlers.extractors.sitemaps import MAX_SITEMAP_BYTES, Sitemap, is_sitemap, parse_sitemap
from es_acg.crawlers.politeness import PolitenessPolicy
from es_acg.crawlers.process_pool import ProcessPool
from es_acg.crawlers.robots import NOINDEX_DIRECTIVES, can_follow_links, get_noindex_reason, parse_directives
from es_acg.crawlers.scope import CrawlScope
from es_acg.errors import EsAcgError, ItemError, SkipReason, format_exception
from es_acg.net.client import MAX_RESPONSE_BYTES, HttpResponse, SizeLimit, follow_redirects
from es_acg.net.urls import normalize_url
lazy from es_acg.crawlers.extractors.page import MAX_PAGE_BYTES, ParsedPage, parse_page

# The failures that delete what a URL contributed to the index.
_GONE_STATUS_CODES = (404, 410)
_GONE_REASONS = (SkipReason.ROBOTS_DISALLOWED, SkipReason.IMAGE_TOO_SMALL, SkipReason.EXCLUDED)

_ROBOTS_EXCLUSION_REASONS = (
    SkipReason.ROBOTS_DISALLOWED,
    SkipReason.REDIRECT_DISALLOWED,
    SkipReason.ROBOTS_UNAVAILABLE,
    *NOINDEX_DIRECTIVES.values(),
)
_PERMANENT_REDIRECT_STATUS_CODES = (301, 308)
_PAGE_ACCEPT_HEADER = "text/html,application/xhtml+xml,*/*;q=0.5"


class ResourceType(IntEnum):
    """What a URL is expected to return. The frontier stores the values."""

    SITEMAP = 0
    IMAGE = 1
    PAGE = 2


class FetchStatus(IntEnum):
    """The result of a task. The frontier stores the values.

    The order matters. A status up to `NOINDEX` is conclusive: it replaces what the URL contributed to the index. After
    any later status, that contribution is kept.
    """

    # The response was read, or was `304 Not Modified`.
    FETCHED = 1
    # The resource is missing, disallowed by robots.txt, excluded or too small. Its contribution is deleted.
    GONE = 2
    # A robots directive forbids indexing. As `GONE`, but an image's fallback URL is not tried.
    NOINDEX = 3
    # The request or the parser failed, and a retry would not help.
    UNUSABLE = 4
    # The request failed, and is retried if the round is resumed.
    TRANSIENT_FAILURE = 5
    # The URL was not requested, because it exceeds a depth or crawler-trap limit.
    PRUNED = 6


class CacheValidators(NamedTuple):
    """The `ETag` and `Last-Modified` headers of the response from `url`, for a conditional request."""

    url: str
    etag: str | None
    last_modified: str | None


class CrawlTask(NamedTuple):
    """A URL to fetch.

    Attributes:
        url: The normalized URL.
        resource_type: What it is expected to return.
        origin: The key of its queue. It is the origin of `url` or, for a sitemap, of the site that listed it.
        depth: The number of links from a start URL.
        empty_page_count: The consecutive pages without a page-specific image on the link path to `url`.
        validators: Those of the last response, if any.
        sitemap_images: The images that sitemaps list for a page.
        is_new: Whether no earlier request for `url` had a conclusive result.
    """

    url: str
    resource_type: ResourceType
    origin: str
    depth: int = 0
    empty_page_count: int = 0
    validators: CacheValidators | None = None
    sitemap_images: tuple[ImageReference, ...] = ()
    is_new: bool = True


class DownloadedImage(NamedTuple):
    """What a crawl keeps of an image. `document_id` is the hash of its bytes; `model_input` is None without vectors."""

    document_id: str
    thumbnail: bytes
    model_input: Any


type ResponseContent = ParsedPage | Sitemap | DownloadedImage


@dataclass(frozen=True)
class FetchResult:
    """The result of a `CrawlTask`.

    Attributes:
        task: The task.
        url: The final URL, after any redirects.
        status: The classification of the result.
        error: Why the URL is skipped, if it is.
        content: The parsed body. It is None after an error or `304 Not Modified`.
        validators: Those to send with the next request.
        is_permanent_redirect: Whether every redirect from the task's URL to `url` was permanent.
    """

    task: CrawlTask
    url: str
    status: FetchStatus = FetchStatus.FETCHED
    error: ItemError | None = None
    content: ResponseContent | None = None
    validators: CacheValidators | None = None
    is_permanent_redirect: bool = False


class Downloader:
    """Runs tasks. It is thread-safe.

    Args:
        politeness: Sends the requests.
        scope: Is checked before each request, including each redirect.
        process_image: Decodes an image's bytes, or raises `ItemError`.
        pool: Parses pages.
    """

    def __init__(
        self,
        politeness: PolitenessPolicy,
        scope: CrawlScope,
        process_image: Callable[[bytes], DownloadedImage],
        pool: ProcessPool,
    ) -> None:
        self._politeness = politeness
        self._scope = scope
        self._process_image = process_image
        self._pool = pool

    def run_task(self, task: CrawlTask) -> FetchResult:
        """Fetch and parse the URL of `task`. A failure that concerns only this URL is returned, not raised."""
        try:
            if task.resource_type == ResourceType.SITEMAP and task.url.endswith("/robots.txt"):
                return self._discover_sitemaps(task)
            response, is_permanent_redirect = self._fetch_response(task)
            return self._build_result(task, response, is_permanent_redirect)
        except ItemError as error:
            # A copy has no traceback, whose frames would keep the response's body in memory.
            error_copy = ItemError(error.reason, error.detail, error.status_code)
            return FetchResult(task, task.url, classify_failure(error), error_copy)
        except EsAcgError, OSError:
            raise
        except Exception as error:  # One malformed resource must not abort the crawl, and again on every resume.
            parser_error = ItemError(SkipReason.PARSER_FAILED, format_exception(error))
            return FetchResult(task, task.url, FetchStatus.UNUSABLE, parser_error)

    def _discover_sitemaps(self, task: CrawlTask) -> FetchResult:
        references = self._politeness.get_robots_rules(task.url).sitemap_urls or ["/sitemap.xml"]
        urls = [url for reference in references if (url := normalize_url(reference, task.url))]
        return FetchResult(task, task.url, content=Sitemap(sitemap_urls=urls))

    def _fetch_response(self, task: CrawlTask) -> tuple[HttpResponse, bool]:
        """Return the final response for `task`, and whether all the redirects to it were permanent."""
        is_permanent = True

        def fetch_hop(url: str) -> HttpResponse:
            nonlocal is_permanent
            headers = _build_conditional_headers(task, url)
            if task.resource_type == ResourceType.PAGE:
                if not self._scope.contains_page(url):
                    raise ItemError(SkipReason.REDIRECT_OUT_OF_SCOPE, f"to {url}")
                headers["Accept"] = _PAGE_ACCEPT_HEADER
            elif task.resource_type == ResourceType.IMAGE and self._scope.is_excluded(url):
                raise ItemError(SkipReason.EXCLUDED)
            try:
                response = self._politeness.fetch_url(url, headers, _get_size_limit(task))
            except ItemError as error:
                if error.reason == SkipReason.ROBOTS_DISALLOWED and url != task.url and not is_permanent:
                    # A temporary redirect, such as one to a login page, does not show that the resource is gone.
                    raise ItemError(SkipReason.REDIRECT_DISALLOWED) from None
                raise
            if response.redirect_url and response.status_code not in _PERMANENT_REDIRECT_STATUS_CODES:
                is_permanent = False
            return response

        response = follow_redirects(task.url, fetch_hop)
        return response, is_permanent

    def _build_result(self, task: CrawlTask, response: HttpResponse, is_permanent_redirect: bool) -> FetchResult:
        headers = response.headers
        directives = parse_directives(headers.getlist("X-Robots-Tag"))
        content = None
        validators = task.validators
        if response.is_success:
            validators = CacheValidators(response.url, headers.get("ETag"), headers.get("Last-Modified"))
            if task.resource_type != ResourceType.IMAGE or not get_noindex_reason(directives):
                content = self._parse_body(task, response)
        elif response.status_code != 304 or not _build_conditional_headers(task, response.url):
            raise response.build_error()
        if isinstance(content, ParsedPage):
            directives |= content.robots_directives
            if not can_follow_links(directives):
                content = replace(content, links=[])
        result = FetchResult(task, response.url, FetchStatus.FETCHED, None, content, validators, is_permanent_redirect)
        noindex_reason = get_noindex_reason(directives)
        if noindex_reason and task.resource_type != ResourceType.SITEMAP and not isinstance(content, Sitemap):
            return replace(result, status=FetchStatus.NOINDEX, error=ItemError(noindex_reason), validators=None)
        return result

    def _parse_body(self, task: CrawlTask, response: HttpResponse) -> ResponseContent:
        if task.resource_type == ResourceType.IMAGE:
            return self._process_image(response.body)
        if task.resource_type == ResourceType.SITEMAP or (task.depth == 0 and is_sitemap(response.body)):
            return parse_sitemap(response.body, response.url)
        _get_page_size_limit(response.headers)  # The content type of a start URL has not been checked yet.
        content_type = response.headers.get("Content-Type")
        return self._pool.run_task(parse_page, response.body, response.url, content_type, task.sitemap_images)


def classify_failure(error: ItemError) -> FetchStatus:
    """Return the status of a task that failed with `error`, which decides whether its documents are deleted."""
    if error.reason in _GONE_REASONS or error.status_code in _GONE_STATUS_CODES:
        return FetchStatus.GONE
    return FetchStatus.TRANSIENT_FAILURE if error.is_transient else FetchStatus.UNUSABLE


def is_robots_exclusion(error: ItemError) -> bool:
    """Return whether `error` means that a site excludes robots from a URL, or that its robots.txt is unavailable."""
    return error.reason in _ROBOTS_EXCLUSION_REASONS


def _build_conditional_headers(task: CrawlTask, url: str) -> dict[str, str]:
    if not task.validators or task.validators.url != url:
        return {}
    headers = {"If-None-Match": task.validators.etag, "If-Modified-Since": task.validators.last_modified}
    return {name: value for name, value in headers.items() if value}


def _get_size_limit(task: CrawlTask) -> SizeLimit:
    if task.resource_type == ResourceType.IMAGE:
        return MAX_RESPONSE_BYTES
    if task.resource_type == ResourceType.SITEMAP or task.depth == 0:  # A start URL may be a sitemap.
        return MAX_SITEMAP_BYTES
    return _get_page_size_limit


def _get_page_size_limit(headers: Mapping[str, str]) -> int:
    """Return the size limit of a page. Raise `ItemError` if `headers` show another content type."""
    content_type = headers.get("Content-Type", "html")
    if "html" not in content_type.lower():
        raise ItemError(SkipReason.NOT_HTML, content_type[:60])
    return MAX_PAGE_BYTES
