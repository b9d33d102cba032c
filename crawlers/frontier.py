"""The crawl frontier: every discovered URL and its state in the current round, in an SQLite file.

A round is one pass over the sites, and may span several runs. The file is a cache: without it, a crawl sends
unconditional requests, and produces the same documents.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from es_acg.crawlers.downloader import CacheValidators, CrawlTask, FetchResult, FetchStatus, ResourceType
from es_acg.crawlers.extractors.items import ImageReference
from es_acg.net.urls import get_origin
from es_acg.utils.serialization import decode_json, encode_json

# Part of the file's name. Increment it when a table changes here or in `references`, or a stored value's meaning does.
SCHEMA_VERSION = 2

# The values of `urls.state`. `IDLE` means that the current round has not reached the URL.
IDLE, QUEUED, IN_PROGRESS, DONE = range(4)

# The empty transaction takes the exclusive lock, which the connection then holds until it closes.
_PRAGMAS = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -32000;
BEGIN EXCLUSIVE; COMMIT;
"""
# Most columns of `urls` are fields of `CrawlTask` and `FetchResult`.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS urls (
    url TEXT,
    resource_type INTEGER,
    origin TEXT,
    state INTEGER,
    depth INTEGER DEFAULT 0,
    empty_page_count INTEGER DEFAULT 0,
    status INTEGER,
    is_new INTEGER DEFAULT 1,
    validators BLOB,
    sitemap_images BLOB,
    sitemap_url TEXT,  -- The sitemap that listed `sitemap_images`.
    redirect_url TEXT, -- The final URL, for a start URL that redirects.
    document_id TEXT,  -- For an image: the hash of its bytes.
    section TEXT,      -- For an image: the section of the page that first referenced it.
    UNIQUE (resource_type, url));
CREATE INDEX IF NOT EXISTS queued_urls ON urls (origin, resource_type) WHERE state = {QUEUED};
CREATE INDEX IF NOT EXISTS urls_by_document ON urls (document_id) WHERE document_id NOT NULL;
CREATE TABLE IF NOT EXISTS sections (name TEXT PRIMARY KEY, empty_url_count INTEGER) WITHOUT ROWID;
"""
_MATCH_PAGE = f"resource_type = {ResourceType.PAGE} AND url = ?"


class Frontier:
    """The URL queue in `database`, which it locks exclusively. With `reset`, the existing rows are deleted.

    Attributes:
        database: The connection. The caller commits it.
        active_origins: The origins that may have queued URLs.
    """

    def __init__(self, database: sqlite3.Connection, *, reset: bool) -> None:
        self.database = database
        self.active_origins: set[str] = set()
        database.executescript(_PRAGMAS)
        if reset:
            for (table_name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                database.execute(f"DELETE FROM {table_name}")
        database.executescript(_SCHEMA)

    def begin_round(self) -> None:
        """Queue all pages and sitemaps. If the last round was interrupted, queue its unfinished URLs instead."""
        if self.database.execute(f"SELECT 1 FROM urls WHERE state != {IDLE}").fetchone():
            condition = f"state = {IN_PROGRESS} OR status = {FetchStatus.TRANSIENT_FAILURE}"
        else:
            condition = f"resource_type != {ResourceType.IMAGE}"
        self.database.execute(f"UPDATE urls SET state = {QUEUED}, status = NULL WHERE {condition}")
        rows = self.database.execute(f"SELECT origin FROM urls WHERE state = {QUEUED}")
        self.active_origins = {origin for (origin,) in rows}

    def end_round(self, max_empty_url_count: int) -> None:
        """Reset the state of every URL, and lower each section's count of empty URLs to `max_empty_url_count`."""
        self.database.execute(f"DELETE FROM urls WHERE status = {FetchStatus.PRUNED}")
        self.database.execute(f"UPDATE urls SET state = {IDLE}, status = NULL")
        self.database.execute("UPDATE sections SET empty_url_count = min(empty_url_count, ?)", (max_empty_url_count,))

    def add_urls(
        self,
        resource_type: ResourceType,
        urls: Iterable[str],
        depth: int = 0,
        empty_page_count: int = 0,
        *,
        origin: str = "",
        section: str = "",
    ) -> None:
        """Queue those of `urls` that this round has not reached. The other parameters are their columns.

        A known URL keeps the lowest `depth` and `empty_page_count` of its link paths. `origin` defaults to its own.
        """
        rows = [(url, resource_type.value, origin or get_origin(url), depth, empty_page_count, section) for url in urls]
        self.active_origins.update(row[2] for row in rows)
        self.database.executemany(
            f"""INSERT INTO urls (url, resource_type, origin, depth, empty_page_count, section, state)
            VALUES (?, ?, ?, ?, ?, ?, {QUEUED})
            ON CONFLICT DO UPDATE SET
                depth = min(depth, excluded.depth),
                empty_page_count = min(empty_page_count, excluded.empty_page_count),
                state = iif(state = {IDLE} OR status = {FetchStatus.PRUNED}, {QUEUED}, state)
            WHERE state = {IDLE} OR excluded.depth < depth OR excluded.empty_page_count < empty_page_count""",
            rows,
        )

    def set_sitemap_images(self, page_url: str, images: Sequence[ImageReference], sitemap_url: str) -> None:
        """Record the `images` that `sitemap_url` lists for `page_url`. If they changed, the page is fetched again.

        An empty list clears only what the same sitemap listed, so a plain sitemap does not undo an image sitemap.
        """
        self.database.execute(
            f"""UPDATE urls
            SET sitemap_images = ?1, sitemap_url = ?2, validators = NULL, state = iif(state = {DONE}, {QUEUED}, state)
            WHERE resource_type = {ResourceType.PAGE} AND url = ?3
                AND sitemap_images IS NOT ?1 AND (?1 NOT NULL OR sitemap_url = ?2)""",
            (_encode_images(images), sitemap_url, page_url),
        )

    def is_page_queued(self, page_url: str) -> bool:
        """Return whether `page_url` is waiting to be fetched."""
        query = f"SELECT 1 FROM urls WHERE {_MATCH_PAGE} AND state = {QUEUED}"
        return bool(self.database.execute(query, (page_url,)).fetchone())

    def take_tasks(self, origin: str, max_count: int, *, max_pages: int, sitemaps_first: bool) -> list[CrawlTask]:
        """Mark the next tasks of `origin` as in progress, and return them: one sitemap, or images and then pages.

        Args:
            origin: The key of the queue.
            max_count: The maximum number of tasks.
            max_pages: The maximum number of pages among them.
            sitemaps_first: If false, a sitemap waits until `max_pages` is positive and no page or image is queued.
        """

        def select_queued(resource_type: ResourceType, limit: int) -> list[Any]:
            return self.database.execute(
                f"""SELECT rowid, url, resource_type, depth, empty_page_count, validators, sitemap_images, is_new
                FROM urls INDEXED BY queued_urls
                WHERE state = {QUEUED} AND origin = ? AND resource_type = {resource_type} ORDER BY rowid LIMIT ?""",
                (origin, limit),
            ).fetchall()

        sitemap_rows = select_queued(ResourceType.SITEMAP, 1)
        if sitemaps_first and sitemap_rows:
            rows = sitemap_rows
        else:
            rows = select_queued(ResourceType.IMAGE, max_count)
            rows += select_queued(ResourceType.PAGE, min(max_pages, max_count - len(rows)))
        if not rows and max_pages:
            rows = sitemap_rows
        if not (rows or sitemap_rows or select_queued(ResourceType.PAGE, 1)):
            self.active_origins.discard(origin)
        self.database.executemany(f"UPDATE urls SET state = {IN_PROGRESS} WHERE rowid = ?", [row[:1] for row in rows])
        return [
            CrawlTask(
                url,
                ResourceType(resource_type),
                origin,
                depth,
                empty_page_count,
                validators and CacheValidators(*decode_json(validators)),
                _decode_images(sitemap_images),
                is_new,
            )
            for _, url, resource_type, depth, empty_page_count, validators, sitemap_images, is_new in rows
        ]

    def finish_task(self, result: FetchResult) -> None:
        """Record `result`. A page whose sitemap images changed while it was in progress is queued again."""
        task = result.task
        validators = result.validators if result.status <= FetchStatus.NOINDEX else task.validators
        self.database.execute(
            f"""UPDATE urls SET
                state = iif(sitemap_images IS ?1, {DONE}, {QUEUED}),
                status = ?2,
                validators = iif(sitemap_images IS ?1, ?3, NULL),
                is_new = is_new AND ?2 > {FetchStatus.NOINDEX}
            WHERE resource_type = ?4 AND url = ?5""",
            (
                _encode_images(task.sitemap_images),
                result.status.value,
                validators and encode_json(tuple(validators)),
                task.resource_type.value,
                task.url,
            ),
        )
        self.active_origins.add(task.origin)

    def set_start_redirect(self, start_url: str, redirect_url: str) -> None:
        """Record that `start_url` redirects to `redirect_url`."""
        self.database.execute(f"UPDATE urls SET redirect_url = ? WHERE {_MATCH_PAGE}", (redirect_url, start_url))

    def get_start_redirects(self) -> list[tuple[str, str]]:
        """Return each start URL that redirects, with its final URL."""
        return self.database.execute("SELECT url, redirect_url FROM urls WHERE redirect_url NOT NULL").fetchall()

    def count_queued_urls(self) -> int:
        """Return the number of URLs that are waiting to be fetched."""
        return int(self.database.execute(f"SELECT count(*) FROM urls WHERE state = {QUEUED}").fetchone()[0])

    def count_fetched_urls(self, resource_type: ResourceType) -> Counter[str]:
        """Return, for each origin, the number of URLs of `resource_type` that this round has fetched."""
        query = f"""SELECT origin, count(*) FROM urls
            WHERE resource_type = {resource_type} AND status IN ({FetchStatus.FETCHED}, {FetchStatus.NOINDEX})
            GROUP BY origin"""
        return Counter(dict(self.database.execute(query)))

    def get_page_origins(self) -> list[str]:
        """Return the distinct origins of the pages."""
        query = f"SELECT DISTINCT origin FROM urls WHERE resource_type = {ResourceType.PAGE}"
        return [origin for (origin,) in self.database.execute(query)]

    def get_empty_url_count(self, section: str) -> int:
        """Return the number of new URLs in `section` that were fetched since the last one that gave a new image."""
        row = self.database.execute("SELECT empty_url_count FROM sections WHERE name = ?", (section,)).fetchone()
        return int(row[0]) if row else 0

    def update_empty_url_count(self, section: str, *, has_new_images: bool) -> None:
        """Count a new URL of `section`: reset the count if it `has_new_images`, and increment it otherwise."""
        if has_new_images:
            query = "DELETE FROM sections WHERE name = ?"
        else:
            query = "INSERT INTO sections VALUES (?, 1) ON CONFLICT DO UPDATE SET empty_url_count = empty_url_count + 1"
        self.database.execute(query, (section,))


def _encode_images(images: Sequence[ImageReference]) -> bytes | None:
    return encode_json([image.to_json() for image in images]) if images else None


def _decode_images(data: bytes | None) -> tuple[ImageReference, ...]:
    return tuple(map(ImageReference.from_json, decode_json(data))) if data else ()
