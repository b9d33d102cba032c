"""The crawl loop: it dispatches the frontier's URLs to the scheduler, and records the results."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from es_acg.crawlers.downloader import CrawlTask, DownloadedImage, Downloader, FetchResult, FetchStatus, ResourceType
from es_acg.crawlers.extractors.sitemaps import Sitemap
from es_acg.crawlers.politeness import PolitenessPolicy
from es_acg.crawlers.process_pool import ProcessPool
from es_acg.crawlers.references import ImageReferenceStore
from es_acg.crawlers.scheduler import HostScheduler
from es_acg.crawlers.scope import CrawlScope
from es_acg.errors import ItemError, SkipReason
from es_acg.net.client import HttpClient
from es_acg.net.urls import get_origin
from es_acg.report import Outcome, Report
lazy from es_acg.crawlers.extractors.page import ParsedPage

# Crawler-trap limit: stop following a link chain after this many consecutive pages without a page-specific image.
MAX_CONSECUTIVE_EMPTY_PAGES = 30
# Crawler-trap limit for traps that branch: stop in a section after this many consecutive new URLs without a new image.
MAX_EMPTY_URLS_PER_SECTION = 1000
# Pages up to this depth are exempt from the section limit.
MAX_EXEMPT_DEPTH = 2
# A section at its limit may fetch this many new URLs in the next round, because it may have gained images.
EMPTY_URL_ALLOWANCE_PER_ROUND = 100

MAX_SITEMAP_DEPTH = 4
MAX_SITEMAPS_PER_HOST = 50_000
# This many of a host's sitemaps are fetched before its pages, to which they add images. A large site has thousands.
PRIORITY_SITEMAP_COUNT = 10

# The concurrent tasks of a host without a delay. Those beyond its connection limit keep the worker processes busy.
MAX_TASKS_PER_HOST = 12
# The dispatched pages of one host. After a crawler trap is detected, it receives at most this many more requests.
MAX_PENDING_PAGES_PER_HOST = 36

# A crawler trap has thousands of pruned URLs, so only this many are logged for each reason.
_MAX_LOGGED_PRUNED_URLS = 10

# The id of a document to write, and its image, which is None if the server did not send the bytes.
type PendingDocument = tuple[str, DownloadedImage | None]


@dataclass(frozen=True)
class CrawlLimits:
    """The `delay`, `max_pages`, `max_depth` and `timeout` parameters of `crawl`."""

    delay: float
    max_pages: int | None
    max_depth: int
    timeout: float


class CrawlEngine:
    """Runs the rounds of one crawl.

    Args:
        scope: The start URLs, and the pages to follow.
        trusted_urls: The start URLs as the user gave them, with any credentials.
        limits: The limits on rate, size and time.
        process_image: Decodes an image's bytes, or raises `ItemError`. It is called on many threads.
        pool: Parses pages.
        references: Records which page references which image, and holds the frontier.
        report: Receives the counts of pages and skipped URLs.

    Attributes:
        start_errors: The error of each start URL that failed. These are not counted in `report`.
    """

    def __init__(
        self,
        scope: CrawlScope,
        trusted_urls: Iterable[str],
        limits: CrawlLimits,
        process_image: Callable[[bytes], DownloadedImage],
        pool: ProcessPool,
        references: ImageReferenceStore,
        report: Report,
    ) -> None:
        self.start_errors: dict[str, ItemError] = {}
        self._scope = scope
        self._limits = limits
        self._references = references
        self._frontier = references.frontier
        self._report = report
        client = HttpClient([*scope.included_origins, *trusted_urls], limits.timeout)
        self._politeness = PolitenessPolicy(client, limits.delay)
        self._scheduler = HostScheduler(
            Downloader(self._politeness, scope, process_image, pool).run_task,
            lambda origin: 1 if self._politeness.has_delay(origin) else MAX_TASKS_PER_HOST,
        )
        self._max_pending_tasks = 16 if limits.delay else 512
        # A pending task has been dispatched, and has no result yet. The counters are keyed by origin.
        self._pending_tasks: Counter[str] = Counter()
        self._pending_sitemaps: Counter[str] = Counter()
        self._pending_pages: Counter[str] = Counter()
        self._sitemap_counts: Counter[str] = Counter()
        self._page_count = 0

    def begin_round(self) -> None:
        """Queue the start URLs, and the URLs that an interrupted run left or that a new round revalidates."""
        self._frontier.begin_round()
        self._references.begin_round()
        self._page_count = self._frontier.count_fetched_urls(ResourceType.PAGE).total()
        self._sitemap_counts = self._frontier.count_fetched_urls(ResourceType.SITEMAP)
        self._frontier.add_urls(ResourceType.PAGE, self._scope.start_urls)
        for start_url, redirect_url in self._frontier.get_start_redirects():
            self._scope.apply_start_redirect(start_url, redirect_url)

    def fetch_queued_urls(self) -> Iterator[PendingDocument | None]:
        """Fetch URLs until none is queued, and yield each document that is ready to be written.

        None is yielded for every other result, and while none arrives, so that the caller can flush on a timer.
        """
        while True:
            self._dispatch_tasks()
            if not self._pending_tasks:
                return
            result = self._scheduler.poll_result(timeout=0.25)
            yield self._record_result(result) if result else None

    def count_remaining_urls(self) -> int:
        """Return the number of URLs that are queued or pending."""
        return self._frontier.count_queued_urls() + self._pending_tasks.total()

    def end_round(self) -> None:
        """Mark the round as complete, so that the next run begins a new one."""
        self._frontier.end_round(MAX_EMPTY_URLS_PER_SECTION - EMPTY_URL_ALLOWANCE_PER_ROUND)
        self._references.end_round()

    def close(self) -> None:
        """Cancel the pending tasks."""
        self._politeness.close()
        self._scheduler.close()

    def _dispatch_tasks(self) -> None:
        for origin in sorted(self._frontier.active_origins):
            while self._pending_tasks[origin] <= self._max_pending_tasks // 2:
                tasks = self._frontier.take_tasks(
                    origin,
                    self._max_pending_tasks - self._pending_tasks[origin],
                    max_pages=self._get_page_capacity(origin),
                    sitemaps_first=self._sitemap_counts[origin] < PRIORITY_SITEMAP_COUNT,
                )
                if not tasks:
                    break
                for task in tasks:
                    if error := self._check_limits(task):
                        self._prune_task(task, error)
                    else:
                        self._update_pending_counts(task, 1)
                        self._scheduler.submit_task(task)

    def _get_page_capacity(self, origin: str) -> int:
        if self._pending_sitemaps[origin]:
            return 0
        if self._limits.max_pages is None:
            return min(MAX_TASKS_PER_HOST, MAX_PENDING_PAGES_PER_HOST - self._pending_pages[origin])
        # With `max_pages`, pages are fetched one at a time, so that every run selects the same ones.
        return int(not self._pending_pages.total() and self._page_count < self._limits.max_pages)

    def _check_limits(self, task: CrawlTask) -> ItemError | None:
        if task.resource_type == ResourceType.SITEMAP and (
            task.depth > MAX_SITEMAP_DEPTH or self._sitemap_counts[task.origin] >= MAX_SITEMAPS_PER_HOST
        ):
            return ItemError(SkipReason.TOO_MANY_SITEMAPS)
        if task.resource_type != ResourceType.PAGE:
            return None
        if task.depth > self._limits.max_depth:
            return ItemError(SkipReason.MAX_DEPTH_EXCEEDED, f"over {self._limits.max_depth:,} links from a start URL")
        if not task.is_new:
            return None
        if task.empty_page_count > MAX_CONSECUTIVE_EMPTY_PAGES:
            return ItemError(
                SkipReason.CRAWLER_TRAP, f"no new image on {MAX_CONSECUTIVE_EMPTY_PAGES} consecutive pages"
            )
        if (
            task.depth > MAX_EXEMPT_DEPTH
            and self._frontier.get_empty_url_count(_get_section(task.url)) >= MAX_EMPTY_URLS_PER_SECTION
        ):
            return ItemError(
                SkipReason.CRAWLER_TRAP, f"no new image at {MAX_EMPTY_URLS_PER_SECTION:,} consecutive URLs"
            )
        return None

    def _prune_task(self, task: CrawlTask, error: ItemError) -> None:
        self._frontier.finish_task(FetchResult(task, task.url, FetchStatus.PRUNED))
        if self._report.skipped[error.label] < _MAX_LOGGED_PRUNED_URLS:
            self._report.skip_item(task.url, error)
        else:
            self._report.skipped[error.label] += 1

    def _update_pending_counts(self, task: CrawlTask, delta: int) -> None:
        self._pending_tasks[task.origin] += delta
        if not self._pending_tasks[task.origin]:
            del self._pending_tasks[task.origin]
        if task.resource_type == ResourceType.SITEMAP:
            self._pending_sitemaps[task.origin] += delta
            self._sitemap_counts[task.origin] += delta > 0
        elif task.resource_type == ResourceType.PAGE:
            self._pending_pages[task.origin] += delta

    def _record_result(self, result: FetchResult) -> PendingDocument | None:
        task = result.task
        is_page = task.resource_type == ResourceType.PAGE
        self._update_pending_counts(task, -1)
        if result.error and is_page and task.url in self._scope.start_urls:
            self.start_errors[task.url] = result.error
        elif result.error and not _is_sitemap_probe(task):
            self._report.skip_item(task.url, result.error)
        if is_page:
            self._record_page(result)
        else:
            self._frontier.finish_task(result)
        if isinstance(result.content, Sitemap):
            self._record_sitemap(task, result.content)
        if task.resource_type != ResourceType.IMAGE:
            return None
        image = result.content if isinstance(result.content, DownloadedImage) else None
        document_id = self._references.record_image(task, result.status, image.document_id if image else None)
        return (document_id, image) if document_id else None

    def _record_page(self, result: FetchResult) -> None:
        task = result.task
        if task.url in self._scope.start_urls:
            self._record_start_page(result)
        if result.url != task.url:
            redirect_status = FetchStatus.GONE if result.is_permanent_redirect else FetchStatus.UNUSABLE
            self._finish_page(FetchResult(task, task.url, redirect_status))
            self._frontier.add_urls(ResourceType.PAGE, [result.url], task.depth, task.empty_page_count)
            if not self._frontier.is_page_queued(result.url):  # The target has a task of its own.
                return
            result = replace(result, task=task._replace(url=result.url, origin=get_origin(result.url)))
        self._finish_page(result)
        self._report.done[Outcome.PAGE_READ] += result.status == FetchStatus.FETCHED
        self._page_count += result.status in (FetchStatus.FETCHED, FetchStatus.NOINDEX)
        page = result.content
        if isinstance(page, ParsedPage):
            has_new_images = self._references.has_specific_image(result.url)
            if task.is_new and task.depth > MAX_EXEMPT_DEPTH and not has_new_images:
                self._frontier.update_empty_url_count(_get_section(result.url), has_new_images=False)
            links = filter(self._scope.contains_page, page.links)
            empty_page_count = 0 if has_new_images else task.empty_page_count + 1
            self._frontier.add_urls(ResourceType.PAGE, links, task.depth + 1, empty_page_count)
            if page.icon_count:
                self._report.skipped[SkipReason.ICON_OR_LOGO] += page.icon_count

    def _finish_page(self, result: FetchResult) -> None:
        self._frontier.finish_task(result)
        if result.status == FetchStatus.FETCHED:
            images = result.content.images if isinstance(result.content, ParsedPage) else None
            self._references.record_page(result.url, images, _get_section(result.url))
        elif result.status <= FetchStatus.NOINDEX:
            self._references.record_page(result.url, [], "")

    def _record_start_page(self, result: FetchResult) -> None:
        if result.url != result.task.url:
            self._frontier.set_start_redirect(result.task.url, result.url)
            self._scope.apply_start_redirect(result.task.url, result.url)
        self._frontier.add_urls(ResourceType.SITEMAP, [f"{get_origin(result.url)}/robots.txt"])

    def _record_sitemap(self, task: CrawlTask, sitemap: Sitemap) -> None:
        self._frontier.add_urls(ResourceType.SITEMAP, sitemap.sitemap_urls, task.depth + 1, origin=task.origin)
        page_urls = list(filter(self._scope.contains_page, sitemap.pages))
        self._frontier.add_urls(ResourceType.PAGE, page_urls, depth=1)
        for page_url in page_urls:
            self._frontier.set_sitemap_images(page_url, sitemap.pages[page_url], task.url)


def _get_section(url: str) -> str:
    """Return the top-level directory of `url`, such as `https://example.org/calendar`, with its numbers set to 0."""
    origin = get_origin(url)
    directory, slash, _ = url[len(origin) + 1 :].partition("?")[0].partition("/")
    return f"{origin}/{re.sub(r'[0-9]+', '0', directory) if slash else ''}"


def _is_sitemap_probe(task: CrawlTask) -> bool:
    """Return whether `task` looks for a sitemap at a conventional URL. Most sites have none, which is not an error."""
    is_conventional_url = task.url.endswith(("/robots.txt", "/sitemap.xml"))
    return task.resource_type == ResourceType.SITEMAP and task.depth <= 1 and is_conventional_url
