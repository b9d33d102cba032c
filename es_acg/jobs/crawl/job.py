"""Synchronizes an index with web sites.

The frontier is committed only after the documents that it marks as written are in the index. A killed run therefore
repeats about a second's requests, and loses nothing.
"""

import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from es_acg.crawlers.downloader import DownloadedImage, is_robots_exclusion
from es_acg.crawlers.engine import CrawlEngine, CrawlLimits
from es_acg.crawlers.frontier import SCHEMA_VERSION, Frontier
from es_acg.crawlers.process_pool import MAX_WORKER_COUNT, ProcessPool
from es_acg.crawlers.references import ImageReferenceStore
from es_acg.crawlers.scope import CrawlScope, get_site
from es_acg.encoders.base import DEFAULT_MODEL, ImageEncoder
from es_acg.encoders.pipeline import process_image, process_image_within_budget
from es_acg.encoders.registry import check_model_runtime, get_image_encoder
from es_acg.errors import EsAcgError, IndexNotFoundError, InvalidInputError, ItemError, SkipReason
from es_acg.images.decoding import DECODE_BUDGET_BYTES
from es_acg.jobs.crawl.merge import get_page_entries
from es_acg.jobs.crawl.writer import CrawlWriter, DocumentBatch, ImageDirectory
from es_acg.jobs.statistics import fit_collection_statistics
from es_acg.net.client import DEFAULT_TIMEOUT_SECONDS
from es_acg.net.urls import get_host, normalize_url
from es_acg.report import Outcome, Report
from es_acg.settings import read_settings
from es_acg.storage.base import DocumentFilter, IndexHandle, Projection, Slice, Storage
from es_acg.storage.features import Feature
from es_acg.storage.metadata import ensure_index, register_embedding_model
from es_acg.utils.serialization import compute_digest
lazy from es_acg.crawlers.extractors.images import is_too_small

WRITE_BATCH_SIZE = 256
# A batch that is to be embedded is smaller, because it holds the model's input for each image.
EMBEDDING_BATCH_SIZE = 96
MAX_BATCH_AGE_SECONDS = 1.0

_WORKER_MODULES = ("es_acg.crawlers.extractors.page", "es_acg.encoders.pipeline", "es_acg.images.decoding")


class CrawlFailedError(EsAcgError):
    """No start URL could be fetched, or the frontier cannot be written."""


def crawl(  # noqa: PLR0913
    urls: str | Iterable[str],
    index: IndexHandle,
    *,
    max_pages: int | None = None,
    delay: float = 1.0,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    save_images: str | os.PathLike[str] | None = None,
    vectors: bool = True,
    slice: Slice | tuple[int, int] = (1, 1),  # noqa: A002
    max_depth: int = 1000,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    model: str | None = None,
    languages: Sequence[str] | None = None,
    worker_cpus: Collection[int] = (),
    report: Report | None = None,
) -> Report:
    """Add, update and delete documents so that `index` matches the sites at `urls`, as `es-acg crawl` does.

    Args:
        urls: The pages or sitemaps to start from. A URL may contain credentials, and its scheme defaults to https.
        index: The index, which is created if necessary.
        max_pages: Stop after this many pages.
        delay: The seconds between a host's response and the next request to it.
        include: Globs of further page URLs to crawl.
        exclude: Globs of page and image URLs to skip.
        save_images: A directory in which to save each image.
        vectors: Whether to embed the images. A later run can add the vectors.
        slice: `(I, N)` crawls every Nth of the start sites, beginning with the Ith.
        max_depth: The maximum number of links from a start URL.
        timeout: The seconds allowed for one whole response.
        model: The embedding model. It defaults to that of the index, and then to the default model.
        languages: The language codes for the text analysis of a new index.
        worker_cpus: The CPU affinity of the worker processes, on Linux. By default they inherit the caller's.
        report: A report to update while the job runs.

    Raises:
        EsAcgError: An argument is invalid, the index is unusable, or every start URL failed.
    """
    storage = index.storage
    report = report or Report()
    start_urls = _parse_start_urls(_to_list(urls), Slice.parse(slice))
    patterns = _to_list(include), _to_list(exclude)
    scope = CrawlScope(list(start_urls), *patterns)
    crawl_key = compute_digest([storage.location, sorted(start_urls), patterns, max_depth])
    is_new_index = not _index_exists(storage)
    metadata = ensure_index(storage, languages)
    encoder = None
    if vectors:
        model = model or metadata.model or DEFAULT_MODEL
        register_embedding_model(storage, model, None)
        check_model_runtime(model)
        encoder = get_image_encoder(model)
    image_directory = ImageDirectory(Path(save_images).expanduser()) if save_images else None
    pool = ProcessPool(_WORKER_MODULES, worker_cpus)
    with _open_frontier(crawl_key, reset=is_new_index) as frontier, closing(pool):
        pool.start_worker()
        references = ImageReferenceStore(frontier)
        if vectors and not is_new_index:
            documents = storage.scan_documents(DocumentFilter(has_vector=False), Projection())
            references.clear_validators(document.document_id for document in documents)
        limits = CrawlLimits(delay, max_pages, max_depth, timeout)
        process_download = partial(_process_download, encoder, pool, image_directory)
        engine = CrawlEngine(scope, start_urls.values(), limits, process_download, pool, references, report)
        writer = CrawlWriter(storage, encoder, image_directory, references, report)
        batch_size = EMBEDDING_BATCH_SIZE if vectors else WRITE_BATCH_SIZE
        with closing(engine):
            _CrawlRound(storage, scope, engine, references, writer, report, batch_size).run_round(is_new_index)
    writer.call_with_retry(lambda: fit_collection_statistics(storage))
    _report_start_errors(engine.start_errors, len(start_urls), report)
    return report


@dataclass
class _CrawlRound:
    storage: Storage
    scope: CrawlScope
    engine: CrawlEngine
    references: ImageReferenceStore
    writer: CrawlWriter
    report: Report
    batch_size: int

    def run_round(self, is_new_index: bool) -> None:
        self.engine.begin_round()
        self._drain_frontier()
        if not is_new_index:
            self.writer.call_with_retry(self._reconcile_with_index)
            self._drain_frontier()
        self.references.detect_site_wide_images()
        while document_ids := self.references.take_deferred_ids(WRITE_BATCH_SIZE):
            self._commit_batch(dict.fromkeys(document_ids), allow_delete=True)
            self._drain_frontier()
        self.engine.end_round()

    def _drain_frontier(self) -> None:
        batch: DocumentBatch = {}
        deadline = time.monotonic() + MAX_BATCH_AGE_SECONDS
        for pending_document in self.engine.fetch_queued_urls():
            if pending_document:
                document_id, image = pending_document
                batch[document_id] = image or batch.get(document_id)
            if len(batch) >= self.batch_size or time.monotonic() > deadline:
                self._commit_batch(batch)
                batch = {}
                deadline = time.monotonic() + MAX_BATCH_AGE_SECONDS
        self._commit_batch(batch)

    def _commit_batch(self, batch: DocumentBatch, *, allow_delete: bool = False) -> None:
        if batch:
            self.writer.write_batch(batch, allow_delete=allow_delete)
        self.references.frontier.database.commit()
        self.report.total = self.report.processed_count + self.engine.count_remaining_urls()

    def _reconcile_with_index(self) -> None:
        """Recheck the indexed pages that nothing links to any more, and those that no longer have an indexed image."""
        hosts = set(map(get_host, self.references.frontier.get_page_origins()))
        document_filter = DocumentFilter(site=hosts.pop() if len(hosts) == 1 else None)
        self.storage.refresh_index()
        for document in self.storage.scan_documents(document_filter, Projection(features=[Feature.PAGES])):
            page_urls = sorted({entry["url"] for entry in get_page_entries(document)})
            self.references.reconcile_document(document.document_id, filter(self.scope.contains_page, page_urls))


def _process_download(
    encoder: ImageEncoder | None, pool: ProcessPool, image_directory: ImageDirectory | None, data: bytes
) -> DownloadedImage:
    """Decode the image file in `data`, and save it. It is thread-safe."""
    image = None
    if not encoder:
        image = pool.run_task(process_image_within_budget, data, DECODE_BUDGET_BYTES // MAX_WORKER_COUNT)
    # An image that exceeds a worker's memory budget is decoded here, within the budget that the threads share.
    image = image or process_image(data, encoder)
    width, height = image.size
    if is_too_small(width, height):
        raise ItemError(SkipReason.IMAGE_TOO_SMALL, f"{width} x {height}")
    document_id = compute_digest(data)
    if image_directory:
        image_directory.save_image(document_id, image.format, data)
    return DownloadedImage(document_id, image.thumbnail, image.model_input)


def _to_list(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _parse_start_urls(urls: list[str], partition: Slice) -> dict[str, str]:
    """Map each normalized start URL in `partition` to its original form, which may contain credentials."""
    remedy = "Pass a URL such as https://example.org/photos/."
    start_urls = {}
    for position, raw_url in enumerate(map(str.strip, urls), 1):
        if "://" not in raw_url:
            raw_url = f"https://{raw_url}"
        url = normalize_url(raw_url)
        if not url:  # The value is not shown, because it may contain a password.
            raise InvalidInputError(f"Start URL {position} is not a valid http or https URL. {remedy}")
        start_urls[url] = raw_url
    if not start_urls:
        raise InvalidInputError(f"urls is empty. {remedy}")
    all_sites = sorted(set(map(get_site, start_urls)))
    sites = set(all_sites[partition.part - 1 :: partition.count])
    return {url: raw_url for url, raw_url in start_urls.items() if get_site(url) in sites}


def _index_exists(storage: Storage) -> bool:
    try:
        storage.get_metadata()
    except IndexNotFoundError:
        return False
    return True


@contextmanager
def _open_frontier(crawl_key: str, *, reset: bool) -> Iterator[Frontier]:
    path = read_settings().cache_directory / "crawls" / f"{crawl_key}.v{SCHEMA_VERSION}.db"
    # Only the owner may read the directory, because a frontier holds the text of password-protected pages.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=1)) as database:
            yield Frontier(database, reset=reset)
            database.commit()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise CrawlFailedError("The same crawl is already running. Wait for it to finish, or stop it.") from None
        raise CrawlFailedError(
            f"Cannot write the crawl frontier {path}: {error}. Free some disk space or delete that file, and run again."
        ) from error


def _report_start_errors(errors: dict[str, ItemError], start_url_count: int, report: Report) -> None:
    """Count `errors` in `report`. Raise if the crawl achieved nothing, unless a site excludes robots."""
    has_results = report.done[Outcome.PAGE_READ] or report.done[Outcome.REMOVED] or len(errors) < start_url_count
    if errors and not has_results and not any(map(is_robots_exclusion, errors.values())):
        url, error = next(iter(errors.items()))
        raise CrawlFailedError(f"Cannot crawl {url} ({error}). Check that it is a page's URL, and that the site is up.")
    for url, error in errors.items():
        report.skip_item(url, error)
    # The unary plus removes the counts of zero.
    report.done = +report.done
    report.skipped = +report.skipped
