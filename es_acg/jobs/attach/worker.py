"""Processes pending documents: reloads each one, embeds its image, and writes its features conditionally."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from cachetools import LRUCache

from es_acg.encoders.pipeline import ImageFeatures, embed_images
from es_acg.encoders.registry import get_image_encoder
from es_acg.errors import ItemError, SkipReason
from es_acg.jobs.attach.config import AttachConfig
from es_acg.jobs.attach.planner import (
    COMPARED_FEATURES,
    READ_BATCH_SIZE,
    DesiredState,
    PackedImageFeatures,
    build_desired_state,
    compute_feature_changes,
)
from es_acg.jobs.statistics import fit_collection_statistics
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, Projection, Storage, StoredDocument, UpdateAction
from es_acg.storage.features import ALL_FEATURES, get_vector_dimensions, pack_vector
from es_acg.storage.metadata import register_embedding_model
from es_acg.storage.updates import DocumentUpdate, apply_updates
from es_acg.utils.iterators import batch_items, limit_rate, prefetch_items

logger = logging.getLogger(__name__)

WRITE_BATCH_SIZE = 1000

# How often a document is processed if its image location or vector keeps changing before the write.
_MAX_PASSES = 4
# About 64 MiB of vectors and thumbnails.
_MAX_CACHED_IMAGES = 7800
# Documents with these reasons are common, so they are counted but not logged.
_UNLOGGED_REASONS = (SkipReason.NO_IMAGE, SkipReason.NO_VECTOR)
# The temporary outcome of a document that is written without a vector. `Report.skipped` already counts it.
_ALREADY_COUNTED = "already counted"


@dataclass
class ImageResult:
    """The `features` or the `error` of one image, shared by all the documents with its fingerprint.

    Both are None until the first of those documents has read the image. An error holds only in `retry_generation`.
    """

    retry_generation: int = 0
    features: PackedImageFeatures | None = None
    error: ItemError | None = None


@dataclass
class AttachTask:
    """One document on its way through the worker.

    Attributes:
        document: The document as it was reloaded.
        state: Its desired state.
        force_write: Whether searches find no features in this version of the document. It must then be written even
            if its source has features, so that they are indexed.
        image: The result of reading its image.
        reads_image: Whether this task reads the image, as opposed to sharing another task's result or needing none.
    """

    document: StoredDocument
    state: DesiredState
    force_write: bool
    image: ImageResult = field(default_factory=ImageResult)
    reads_image: bool = False

    @property
    def vector(self) -> bytes | None:
        """The packed vector to write, if there is one."""
        return self.state.vector or (self.image.features.vector if self.image.features else None)

    @property
    def error(self) -> ItemError | None:
        """Why the vector field or the image is unusable, if it is."""
        return self.state.error or self.image.error


class AttachWorker:
    """Brings documents of `storage` up to date under `config`, at most `max_rate` a second."""

    def __init__(self, storage: Storage, config: AttachConfig, max_rate: float | None) -> None:
        self.storage = storage
        self.config = config
        self._max_rate = max_rate
        # A writer that replaces a whole document removes its features, but usually keeps its image.
        self._image_cache: LRUCache[str | None, ImageResult] = LRUCache(_MAX_CACHED_IMAGES)
        self._retry_generation = 0

    def expire_image_errors(self) -> None:
        """Allow the images that could not be read to be tried again."""
        self._retry_generation += 1

    def process_documents(self, batches: Iterable[list[StoredDocument]], report: Report, *, is_new: bool) -> None:
        """Write the features of the documents in `batches`, and count them in `report`.

        `apply_updates` resolves a version conflict that leaves a document's image location and vector unchanged. If
        either changed, the document needs embedding again, so it is requeued for another pass.

        Args:
            batches: The ids and versions of the documents.
            report: Receives the counts.
            is_new: Whether a search found these versions without features.
        """
        for _ in range(_MAX_PASSES):
            requeued: list[StoredDocument] = []
            task_batches = batch_items(self.prepare_tasks(batches, report, is_new=is_new), WRITE_BATCH_SIZE)
            for tasks in task_batches if self._max_rate else prefetch_items(task_batches):
                self._write_tasks(tasks, report, requeued)
            if not requeued:
                return
            batches = batch_items(requeued, READ_BATCH_SIZE)
            is_new = False
        for document in requeued:
            report.skip_item(document.document_id, ItemError(SkipReason.VERSION_CONFLICT, "run again to include it"))

    def prepare_tasks(
        self, batches: Iterable[list[StoredDocument]], report: Report, *, is_new: bool = False
    ) -> Iterator[AttachTask]:
        """Reload the documents and embed their images, but write nothing. `process_documents` has the parameters."""
        model = self.config.metadata.model
        results = embed_images(
            limit_rate(self._plan_tasks(batches, report, is_new), self._max_rate),
            get_image_encoder(model) if model and not self.config.fields.vector else None,
            has_image=lambda task: task.reads_image,
            read_image=lambda task: self.config.image_loader.read_image(task.state.image_location or ""),
        )
        for task, result in results:
            if isinstance(result, ImageFeatures):
                vector = None if result.vector is None else pack_vector(result.vector)
                task.image.features = PackedImageFeatures(vector, result.thumbnail)
            elif result is not None:
                task.image.error = result
            yield task

    def update_metadata(self) -> None:
        """Record the vector dimensions if they are missing, and fit the collection statistics.

        They are missing if all the documents were copied, with their vectors, from another attached index.
        """
        self.storage.refresh_index()
        if self.storage.get_metadata().dimensions is None:
            projection = Projection(self.config.field_paths, COMPARED_FEATURES)
            for document in self.storage.scan_documents(DocumentFilter(has_vector=True), projection):
                state = build_desired_state(document, self.config)
                if state and state.matches_input(document):
                    self._register_model(document.features.vector)
                    break
        fit_collection_statistics(self.storage)

    def _register_model(self, packed_vector: bytes | None) -> None:
        register_embedding_model(self.storage, self.config.metadata.model, get_vector_dimensions(packed_vector))

    def _plan_tasks(
        self, batches: Iterable[list[StoredDocument]], report: Report, is_new: bool
    ) -> Iterator[AttachTask]:
        projection = Projection(self.config.field_paths, ALL_FEATURES)
        reloaded = (zip(batch, self.storage.reload_documents(batch, projection), strict=True) for batch in batches)
        for scanned_document, document in chain.from_iterable(prefetch_items(reloaded)):
            if document is None:
                report.done[Outcome.DELETED_CONCURRENTLY] += 1
            elif document.has_foreign_features_field:
                report.skip_item(document.document_id, ItemError(SkipReason.FOREIGN_ACG_FIELD))
            elif state := build_desired_state(document, self.config):
                task = AttachTask(document, state, force_write=is_new and document.version == scanned_document.version)
                if state.needs_image(document):
                    image = self._image_cache.get(state.fingerprint)
                    if not image or not (image.features or image.retry_generation == self._retry_generation):
                        image = self._image_cache[state.fingerprint] = ImageResult(self._retry_generation)
                        task.reads_image = True
                    task.image = image
                yield task

    def _write_tasks(self, tasks: list[AttachTask], report: Report, requeued: list[StoredDocument]) -> None:
        if first_vector := next((task.vector for task in tasks if task.vector), None):
            self._register_model(first_vector)
        batch_report = Report(skipped=report.skipped)
        updates = []
        for task in tasks:
            document_id = task.document.document_id
            if task.error and task.vector:
                logger.warning("Document %s has a vector, but no thumbnail: %s", document_id, task.error)
            elif task.error and task.error.reason in _UNLOGGED_REASONS:
                report.skipped[task.error.label] += 1
            elif task.error:
                report.skip_item(document_id, task.error)
            plan_action = partial(self._plan_action, task, batch_report, requeued)
            updates.append(DocumentUpdate(document_id, task.document, plan_action, name=document_id))
        apply_updates(self.storage, updates, batch_report, write=self.storage.write_features)
        del batch_report.done[_ALREADY_COUNTED]
        report.done.update(batch_report.done)

    def _plan_action(
        self, task: AttachTask, report: Report, requeued: list[StoredDocument], document: StoredDocument | None
    ) -> tuple[UpdateAction, str] | None:
        """Plan the write of `task` on `document`, which is its own or, after a conflict, the latest version."""
        is_skipped = task.error and not task.vector
        if document is None:
            report.done[_ALREADY_COUNTED if is_skipped else Outcome.DELETED_CONCURRENTLY] += 1
            return None
        is_first_attempt = document is task.document
        state = task.state if is_first_attempt else build_desired_state(document, self.config)
        if (
            state is None
            or state.fingerprint != task.state.fingerprint
            or (state.needs_image(document) and not (task.image.features or task.image.error))
            or document.has_foreign_features_field
        ):
            requeued.append(StoredDocument(document.document_id, document.version))
            return None

        outcome: str = Outcome.ATTACHED
        if is_skipped:
            outcome = _ALREADY_COUNTED
        elif task.document.features.vector and not task.force_write:
            outcome = Outcome.UPDATED
        changes = compute_feature_changes(document, state, task.image.features, self.config)
        if changes or (is_first_attempt and task.force_write):
            return UpdateAction(document, features=changes), outcome
        # No changes after a conflict means that the first write succeeded, and its response was lost.
        report.done[Outcome.UNCHANGED if is_first_attempt and not is_skipped else outcome] += 1
        return None
