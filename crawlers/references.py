"""Which page references which image, and which documents remain to be written, stored in the frontier's file."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple
from zlib import crc32

from es_acg.crawlers.downloader import CrawlTask, FetchStatus, ResourceType
from es_acg.crawlers.extractors.items import ImageReference
from es_acg.crawlers.frontier import DONE, QUEUED, Frontier
from es_acg.document import Json
from es_acg.utils.serialization import decode_json, encode_json

# The values of `documents.state`. A deferred document is written at the end of the round.
WRITTEN, DEFERRED, AWAITING_IMAGE = range(3)

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS image_references (
    page_url TEXT,
    position INTEGER,
    image_url TEXT,
    fallback_url TEXT,
    label TEXT,               -- The alt text and the caption.
    page_fingerprint INTEGER,
    stored_fields BLOB,
    PRIMARY KEY (page_url, position));
CREATE INDEX IF NOT EXISTS references_by_image ON image_references (image_url, page_url);
CREATE TABLE IF NOT EXISTS documents (document_id TEXT PRIMARY KEY, state INTEGER, outcome TEXT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS deferred_documents ON documents (document_id) WHERE state = {DEFERRED};
CREATE TABLE IF NOT EXISTS site_wide_images (
    document_id TEXT, origin TEXT, label TEXT, PRIMARY KEY (document_id, origin, label)) WITHOUT ROWID;
"""
# In SQLite, CROSS JOIN fixes the join order.
_REFERENCES_WITH_URLS = f"""urls image INDEXED BY urls_by_document
    CROSS JOIN image_references ON image.resource_type = {ResourceType.IMAGE} AND image.url = image_url
    CROSS JOIN urls page ON page.resource_type = {ResourceType.PAGE} AND page.url = page_url"""
_IMAGES_OF_PAGE = f"""image_references
    CROSS JOIN urls ON resource_type = {ResourceType.IMAGE} AND url = image_url WHERE page_url = ?"""
_MATCH_IMAGE = f"resource_type = {ResourceType.IMAGE} AND url = ?"
_MATCH_IDS = "document_id IN (SELECT value FROM json_each(?))"

# An image is site-wide, like a banner, if it has the same label on at least 3 pages and on 75% of the origin's pages
# with images. Below 10 pages, the origin must also have over 2 images, and the image must be on half of all its pages,
# or on all of them if there are only 3.
_SELECT_SITE_WIDE_IMAGES = f"""
WITH occurrences AS MATERIALIZED (
    SELECT image.document_id, page.origin, label, page_fingerprint FROM {_REFERENCES_WITH_URLS}
    WHERE image.document_id NOT NULL),
origin_counts AS (
    SELECT origin, count(DISTINCT page_fingerprint) AS illustrated_count, count(DISTINCT document_id) AS image_count
    FROM occurrences GROUP BY origin),
page_counts AS (
    SELECT origin, count(*) AS page_count FROM urls
    WHERE resource_type = {ResourceType.PAGE} AND status = {FetchStatus.FETCHED} GROUP BY origin),
frequencies AS (
    SELECT document_id, origin, label, count(DISTINCT page_fingerprint) AS frequency FROM occurrences
    GROUP BY document_id, origin, label HAVING frequency >= 3)
SELECT document_id, origin, label FROM frequencies
JOIN origin_counts USING (origin) LEFT JOIN page_counts USING (origin)
WHERE frequency >= 0.75 * illustrated_count
    AND (frequency >= 10 OR (image_count > 2 AND frequency >= iif(frequency > 3, 0.5, 1) * coalesce(page_count, 0)))
"""
_EMPTY_LABEL = "\n"


class DocumentState(NamedTuple):
    """What the current round knows about a document.

    Attributes:
        page_entries: One entry for each reference to its image, in the form that an index stores.
        is_site_wide: Whether the image is site-wide on some origin, whose references are then omitted.
        outcome: The key that this run has counted the document under, if any.
    """

    page_entries: list[Json]
    is_site_wide: bool
    outcome: str | None


class ImageReferenceStore:
    """The references from pages to images, and the write state of each document, in the database of `frontier`."""

    def __init__(self, frontier: Frontier) -> None:
        self.frontier = frontier
        self._database = frontier.database
        self._database.executescript(_SCHEMA)
        self._get_unresolved_keys = cache(self._load_unresolved_keys)

    def begin_round(self) -> None:
        """Defer the documents that an interrupted run wrote, because the index may have changed since."""
        self._database.execute(f"UPDATE documents SET state = {DEFERRED}, outcome = NULL")

    def end_round(self) -> None:
        """Delete the write states, and the image URLs that no page references."""
        self._database.execute("DELETE FROM documents")
        self._database.execute(
            f"""DELETE FROM urls
            WHERE resource_type = {ResourceType.IMAGE} AND url NOT IN (SELECT image_url FROM image_references)"""
        )

    def reconcile_document(self, document_id: str, page_urls: Iterable[str]) -> None:
        """Queue those of `page_urls`, which the index lists for `document_id`, that have no known reference to it."""
        query = """SELECT 1 FROM urls INDEXED BY urls_by_document CROSS JOIN image_references ON url = image_url
            WHERE document_id = ? AND page_url = ?"""
        for page_url in page_urls:
            if not self._database.execute(query, (document_id, page_url)).fetchone():
                self.frontier.add_urls(ResourceType.PAGE, [page_url], depth=1)
                self.defer_documents([document_id])

    def record_page(self, page_url: str, images: Sequence[ImageReference] | None, section: str) -> None:
        """Replace the references of `page_url` with `images`, or keep them if it is None. Queue them in `section`."""
        if images is not None:
            fingerprint = _compute_page_fingerprint(page_url, images)
            rows = []
            for position, image in enumerate(images):
                fields = image.to_stored_fields()
                label = _build_label(fields)
                rows.append(
                    (page_url, position, image.url, image.fallback_url, label, fingerprint, encode_json(fields))
                )
            self._database.execute("DELETE FROM image_references WHERE page_url = ?", (page_url,))
            self._database.executemany("INSERT INTO image_references VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        query = f"SELECT url, document_id FROM {_IMAGES_OF_PAGE} AND state = {DONE}"
        for image_url, document_id in self._database.execute(query, (page_url,)).fetchall():
            if document_id:
                self.defer_documents([document_id])
            else:
                self._use_fallback_urls(image_url)
        query = "SELECT image_url FROM image_references WHERE page_url = ? ORDER BY position"
        self.frontier.add_urls(ResourceType.IMAGE, self._select_column(query, page_url), section=section)

    def has_specific_image(self, page_url: str) -> bool:
        """Return whether `page_url` references an image that at most two other pages reference."""
        query = """SELECT 1 FROM image_references WHERE page_url = ? AND NOT EXISTS (
            SELECT DISTINCT other.page_url FROM image_references other
            WHERE other.image_url = image_references.image_url LIMIT 1 OFFSET 3)"""
        return bool(self._database.execute(query, (page_url,)).fetchone())

    def record_image(self, task: CrawlTask, status: FetchStatus, document_id: str | None) -> str | None:
        """Record the `status` of an image's `task`, with its `document_id` if the server sent the bytes.

        Returns:
            The id of a document to write now. It is None if there is no document, or its write is deferred.
        """
        query = f"SELECT document_id, section FROM urls WHERE {_MATCH_IMAGE}"
        previous_id, section = self._database.execute(query, (task.url,)).fetchone()
        document_id = None if status in (FetchStatus.GONE, FetchStatus.NOINDEX) else document_id or previous_id
        if task.is_new and status <= FetchStatus.GONE:
            is_duplicate = self._database.execute("SELECT 1 FROM urls WHERE document_id = ?", (document_id,)).fetchone()
            self.frontier.update_empty_url_count(section, has_new_images=bool(document_id and not is_duplicate))
        if document_id != previous_id:
            self._database.execute(f"UPDATE urls SET document_id = ? WHERE {_MATCH_IMAGE}", (document_id, task.url))
            if previous_id:
                self.defer_documents([previous_id])
        if not document_id:
            self._use_fallback_urls(task.url)
            return None
        query = f"SELECT 1 FROM documents WHERE document_id = ? AND state != {AWAITING_IMAGE}"
        if self._database.execute(query, (document_id,)).fetchone():
            self.defer_documents([document_id])
            return None
        return document_id

    def load_document_states(self, document_ids: Sequence[str]) -> dict[str, DocumentState]:
        """Return the state of each of `document_ids`."""
        self._get_unresolved_keys.cache_clear()
        parameters = (encode_json(document_ids).decode(),)
        query = f"SELECT document_id, outcome FROM documents WHERE {_MATCH_IDS}"
        outcomes = dict(self._database.execute(query, parameters))
        site_wide_rows = set(self._database.execute(f"SELECT * FROM site_wide_images WHERE {_MATCH_IDS}", parameters))
        site_wide_ids = {row[0] for row in site_wide_rows}
        states = {
            document_id: DocumentState([], document_id in site_wide_ids, outcomes.get(document_id))
            for document_id in document_ids
        }
        query = f"""SELECT image.document_id, page.origin, label, page_url, image_url, stored_fields
            FROM {_REFERENCES_WITH_URLS} WHERE image.{_MATCH_IDS} AND page.status = {FetchStatus.FETCHED}
            ORDER BY page_url, position"""
        for document_id, origin, label, page_url, image_url, fields in self._database.execute(query, parameters):
            if (document_id, origin, label) not in site_wide_rows:
                states[document_id].page_entries.append({"url": page_url, "image": image_url, **decode_json(fields)})
        return states

    def is_reference_stale(self, page_entry: Json) -> bool:
        """Return whether this round supersedes `page_entry`, which the index stores for a document.

        It does not if the page has no conclusive status, or may reference the image at a URL that has none.
        """
        query = f"""SELECT 1 FROM urls
            WHERE resource_type = {ResourceType.PAGE} AND url = ? AND status <= {FetchStatus.NOINDEX}"""
        if not self._database.execute(query, (page_entry["url"],)).fetchone():
            return False
        unresolved_keys = self._get_unresolved_keys(page_entry["url"])
        label = _build_label(page_entry)
        has_unresolved_label = label != _EMPTY_LABEL and label in unresolved_keys
        return not has_unresolved_label and _strip_query(page_entry["image"]) not in unresolved_keys

    def mark_written(self, outcomes: dict[str, str | None]) -> None:
        """Record that the documents in `outcomes` are written, each with the key that it was counted under."""
        self._database.executemany(f"INSERT OR REPLACE INTO documents VALUES (?, {WRITTEN}, ?)", outcomes.items())

    def request_image(self, document_id: str) -> bool:
        """Queue an unconditional request for the image of `document_id`. Return False if it has no working URL."""
        query = f"""UPDATE urls SET state = {QUEUED}, validators = NULL
            WHERE rowid = (SELECT rowid FROM urls WHERE document_id = ? AND status = {FetchStatus.FETCHED})
            RETURNING origin"""
        origins = self._select_column(query, document_id)
        if origins:
            self.frontier.active_origins.update(origins)
            self._set_state([document_id], AWAITING_IMAGE)
        return bool(origins)

    def clear_validators(self, document_ids: Iterable[str]) -> None:
        """Make the next requests for the images of `document_ids` unconditional, as their bytes are needed."""
        self._database.executemany("UPDATE urls SET validators = NULL WHERE document_id = ?", zip(document_ids))

    def defer_documents(self, document_ids: Iterable[str]) -> None:
        """Schedule `document_ids` to be written at the end of the round."""
        self._set_state(document_ids, DEFERRED)

    def take_deferred_ids(self, max_count: int) -> list[str]:
        """Mark up to `max_count` deferred documents as written, and return their ids."""
        query = f"""UPDATE documents SET state = {WRITTEN}
            WHERE document_id IN (SELECT document_id FROM documents WHERE state = {DEFERRED} LIMIT ?)
            RETURNING document_id"""
        return self._select_column(query, max_count)

    def detect_site_wide_images(self) -> None:
        """Classify the images once all pages are fetched, and defer the documents whose classification changed."""
        previous_rows = set(self._database.execute("SELECT * FROM site_wide_images"))
        rows = set(self._database.execute(_SELECT_SITE_WIDE_IMAGES))
        self._database.execute("DELETE FROM site_wide_images")
        self._database.executemany("INSERT INTO site_wide_images VALUES (?, ?, ?)", rows)
        self.defer_documents(row[0] for row in previous_rows ^ rows)

    def _select_column(self, query: str, parameter: str | int) -> list[str]:
        return [value for (value,) in self._database.execute(query, (parameter,))]

    def _set_state(self, document_ids: Iterable[str], state: int) -> None:
        query = f"INSERT INTO documents VALUES (?, {state}, NULL) ON CONFLICT DO UPDATE SET state = {state}"
        self._database.executemany(query, zip(document_ids))

    def _load_unresolved_keys(self, page_url: str) -> set[str]:
        """Return the labels, and the URLs without their query, of the images of `page_url` whose bytes are unknown."""
        query = f"""SELECT image_url, label FROM {_IMAGES_OF_PAGE}
            AND document_id IS NULL AND (status IS NULL OR status > {FetchStatus.NOINDEX})"""
        rows = self._database.execute(query, (page_url,))
        return {key for image_url, label in rows for key in (_strip_query(image_url), label)}

    def _use_fallback_urls(self, image_url: str) -> None:
        """If `image_url` is gone or unusable, replace it in each reference with that reference's fallback URL."""
        query = f"""SELECT section FROM urls
            WHERE {_MATCH_IMAGE} AND status IN ({FetchStatus.GONE}, {FetchStatus.UNUSABLE})"""
        sections = self._select_column(query, image_url)
        if not sections:
            return
        query = """UPDATE image_references SET image_url = fallback_url, fallback_url = NULL
            WHERE image_url = ? AND fallback_url NOT NULL RETURNING image_url"""
        fallback_urls = self._select_column(query, image_url)
        self.frontier.add_urls(ResourceType.IMAGE, fallback_urls, section=sections[0] or "")
        query = f"SELECT document_id FROM urls WHERE {_MATCH_IMAGE} AND state = {DONE} AND document_id NOT NULL"
        for fallback_url in set(fallback_urls):
            self.defer_documents(self._select_column(query, fallback_url))


def _build_label(fields: Json) -> str:
    return f"{fields.get('alt', '')}\n{fields.get('caption', '')}"


def _strip_query(url: str) -> str:
    return url.partition("?")[0]


def _compute_page_fingerprint(page_url: str, images: Sequence[ImageReference]) -> int:
    """Return a hash that all the URLs of one page share, such as `/`, `/index.html` and `/?sort=date`."""
    canonical_url = re.sub(r"/(?:index\.\w+)?$", "", _strip_query(page_url))
    return crc32(" ".join([canonical_url, *sorted(image.url for image in images)]).encode())
