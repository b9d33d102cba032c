"""Writes the results of a crawl: documents to the index, and image files to a directory."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from es_acg.crawlers.downloader import DownloadedImage
from es_acg.crawlers.references import DocumentState, ImageReferenceStore
from es_acg.document import Json
from es_acg.encoders.base import ImageEncoder
from es_acg.encoders.pipeline import encode_in_parallel
from es_acg.errors import IndexUnavailableError, InvalidInputError, SkipReason
from es_acg.jobs.crawl.merge import get_page_entries, merge_pages
from es_acg.report import Outcome, Report
from es_acg.storage.base import DeleteAction, IndexAction, Projection, Storage, StoredDocument, WriteAction
from es_acg.storage.features import DocumentFeatures, add_derived_features, pack_vector
from es_acg.storage.metadata import register_embedding_model
from es_acg.storage.updates import DocumentUpdate, apply_updates
from es_acg.utils.filesystem import open_atomic
from es_acg.utils.retry import RetryPolicy

logger = logging.getLogger(__name__)

# How long a crawl waits for an unavailable index. It retries once a second.
INDEX_RETRY_TIMEOUT_SECONDS = 3600
# An index operation that takes longer is counted under `Outcome.INDEX_WAIT`.
SLOW_OPERATION_SECONDS = 3.0

_FILE_EXTENSIONS = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "GIF": "gif",
    "AVIF": "avif",
    "HEIF": "heic",
    "TIFF": "tif",
    "BMP": "bmp",
}

# The documents to write, by id. An image is None if the server did not send its bytes.
type DocumentBatch = dict[str, DownloadedImage | None]


class ImageDirectory:
    """The directory at `path`, which it creates, with one image file for each document. It is thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        path.mkdir(parents=True, exist_ok=True)

    def save_image(self, document_id: str, image_format: str, data: bytes) -> None:
        """Write `data` to the file of `document_id` unless it exists. `image_format` is Pillow's name for it."""
        path = self._path / f"{document_id}.{_FILE_EXTENSIONS.get(image_format, 'jpg')}"
        with self._lock:
            if path.exists():
                return
            try:
                with open_atomic(path) as stream:
                    stream.write(data)
            except OSError as error:
                raise InvalidInputError(
                    f"Cannot write to save_images (--save-images) {self._path}: {error.strerror}. "
                    "Check its disk space and permissions, and run again."
                ) from error

    def has_image(self, document_id: str) -> bool:
        """Return whether `document_id` has a file."""
        return any(path.exists() for path in self._build_paths(document_id))

    def remove_image(self, document_id: str) -> None:
        """Remove the file of `document_id`, if it has one."""
        for path in self._build_paths(document_id):
            path.unlink(missing_ok=True)

    def _build_paths(self, document_id: str) -> list[Path]:
        if len(document_id) != 32 or not document_id.isalnum():  # An id that the user chose must not be used as a path.
            return []
        return [self._path / f"{document_id}.{extension}" for extension in _FILE_EXTENSIONS.values()]


class CrawlWriter:
    """Adds, updates and deletes documents so that the index matches the crawl's image references.

    Args:
        storage: The index.
        encoder: Embeds the images. With None, no vectors are written.
        image_directory: Holds the saved image files, if the crawl saves them.
        references: Gives each document's pages, and records its write state.
        report: Receives one count for each document.
    """

    def __init__(
        self,
        storage: Storage,
        encoder: ImageEncoder | None,
        image_directory: ImageDirectory | None,
        references: ImageReferenceStore,
        report: Report,
    ) -> None:
        self._storage = storage
        self._metadata = storage.get_metadata()
        self._encoder = encoder
        self._image_directory = image_directory
        self._references = references
        self._report = report
        self._refetched_ids: set[str] = set()

    def write_batch(self, batch: DocumentBatch, *, allow_delete: bool = False) -> None:
        """Write the documents in `batch`.

        A document without pages is deleted if `allow_delete` is set. Otherwise it is deferred to the end of the round,
        because its image may still be found on another page.
        """
        states = self._references.load_document_states(list(batch))
        documents = self._call_and_count_wait(lambda: self._storage.get_documents(list(batch)))
        images = [image for document_id, image in batch.items() if image and states[document_id].page_entries]
        vectors = self._embed_images(images, documents)
        outcomes: dict[str, str | None] = {}
        planned_ids: set[str] = set()

        def plan_action(document_id: str, document: StoredDocument | None) -> tuple[WriteAction, str] | None:
            planned_ids.discard(document_id)
            state = states[document_id]
            merged = merge_pages(document, self._collect_page_entries(document, state))
            action: WriteAction
            if merged:
                fields, features = merged
                fields = {"id": document_id, **fields}
                features = _add_image_features(features, batch[document_id], vectors.get(document_id))
                if state.page_entries and self._defer_until_downloaded(document_id, features):
                    return None
                features = add_derived_features(document_id, fields, features, self._metadata)
                if document and (document.fields, document.features) == (fields, features):
                    # After a retry, the document may be unchanged because this run's first attempt succeeded.
                    outcomes.setdefault(document_id, Outcome.UNCHANGED)
                    return None
                outcomes[document_id] = Outcome.UPDATED if document else Outcome.ADDED
                action = IndexAction(document_id, fields, features, document)
            elif allow_delete:
                if self._image_directory:
                    self._image_directory.remove_image(document_id)
                if state.is_site_wide:
                    outcomes[document_id] = SkipReason.SITE_WIDE_IMAGE
                else:
                    outcomes[document_id] = Outcome.REMOVED if document else outcomes.get(document_id)
                if not document:
                    return None
                action = DeleteAction(document)
            else:
                self._references.defer_documents([document_id])
                return None
            planned_ids.add(document_id)
            return action, document_id  # With the id as its key, the report below shows which writes succeeded.

        def send_updates() -> Report:
            write_report = Report()
            updates = [
                DocumentUpdate(document_id, documents.get(document_id), partial(plan_action, document_id), document_id)
                for document_id in batch
            ]
            apply_updates(self._storage, updates, write_report)
            return write_report

        write_report = self._call_and_count_wait(send_updates)
        self._report.skipped.update(write_report.skipped)
        outcomes |= dict.fromkeys(planned_ids - set(write_report.done))
        for document_id, outcome in outcomes.items():
            outcomes[document_id] = self._count_outcome(states[document_id].outcome, outcome)
        self._references.mark_written(outcomes)

    def call_with_retry[T](self, function: Callable[[], T]) -> T:
        """Call `function`, and retry it while the index is unavailable.

        Raises:
            IndexUnavailableError: The timeout expired, or the index is readable but not writable, as on a full disk.
        """
        deadline = time.monotonic() + INDEX_RETRY_TIMEOUT_SECONDS
        was_readable = False

        def should_retry(outcome: object) -> bool:
            nonlocal was_readable
            if not isinstance(outcome, IndexUnavailableError):
                return False
            is_readable = self._is_index_readable()
            if (is_readable and was_readable) or time.monotonic() > deadline:
                return False
            if not is_readable:
                logger.warning("Waiting for the index: %s", outcome)
            was_readable = is_readable
            return True

        return RetryPolicy([1] * INDEX_RETRY_TIMEOUT_SECONDS, should_retry).call(function)

    def _is_index_readable(self) -> bool:
        try:
            self._storage.get_documents(["any"], Projection())
        except IndexUnavailableError:
            return False
        return True

    def _call_and_count_wait[T](self, function: Callable[[], T]) -> T:
        """Detect a wait by its duration, because the engine client retries a short outage without raising."""
        start_time = time.monotonic()
        result = self.call_with_retry(function)
        if time.monotonic() - start_time > SLOW_OPERATION_SECONDS:
            self._report.done[Outcome.INDEX_WAIT] += 1
        return result

    def _collect_page_entries(self, document: StoredDocument | None, state: DocumentState) -> list[Json]:
        """Return this round's entries, and the stored entries that it does not supersede."""
        page_urls = {entry["url"] for entry in state.page_entries}
        return state.page_entries + [
            entry
            for entry in get_page_entries(document)
            if entry["url"] not in page_urls and not self._references.is_reference_stale(entry)
        ]

    def _embed_images(self, images: list[DownloadedImage], documents: dict[str, StoredDocument]) -> dict[str, bytes]:
        """Return the packed vector, by document id, of each of `images` that has none in `documents`."""
        if not self._encoder:
            return {}
        embedded_ids = {document_id for document_id, document in documents.items() if document.features.vector}
        inputs = {image.document_id: image.model_input for image in images if image.document_id not in embedded_ids}
        vectors = encode_in_parallel(inputs.values(), self._encoder)
        if vectors and self._metadata.dimensions is None:
            register = partial(register_embedding_model, self._storage, self._metadata.model, len(vectors[0]))
            self._metadata = self.call_with_retry(register)
        return dict(zip(inputs, map(pack_vector, vectors), strict=True))

    def _defer_until_downloaded(self, document_id: str, features: DocumentFeatures) -> bool:
        """Request the image again, once, if its bytes are needed. Return whether the document cannot be written yet."""
        is_vector_missing = self._encoder and not features.vector
        is_file_missing = self._image_directory and not self._image_directory.has_image(document_id)
        if features.thumbnail and not is_vector_missing and not is_file_missing:
            return False
        if document_id not in self._refetched_ids and self._references.request_image(document_id):
            self._refetched_ids.add(document_id)
            return True
        return not features.thumbnail and features.document_id is None

    def _count_outcome(self, previous: str | None, outcome: str | None) -> str | None:
        """Count a document once, by the net effect of its `previous` write in this run and this one. Return the key."""
        if previous and outcome in (None, Outcome.UNCHANGED):
            return previous
        if previous == Outcome.ADDED:
            if outcome == Outcome.UPDATED:
                return previous
            if outcome == Outcome.REMOVED:
                outcome = None
        for key, delta in ((previous, -1), (outcome, 1)):
            if key:
                counter = self._report.skipped if key == SkipReason.SITE_WIDE_IMAGE else self._report.done
                counter[key] += delta
        return outcome


def _add_image_features(
    features: DocumentFeatures, image: DownloadedImage | None, vector: bytes | None
) -> DocumentFeatures:
    if not image:
        return features
    thumbnail = features.thumbnail or image.thumbnail
    return replace(features, image_hash=image.document_id, thumbnail=thumbnail, vector=features.vector or vector)
