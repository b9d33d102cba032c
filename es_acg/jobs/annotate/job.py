"""Writes `predicted_tags` to the documents of an index, and removes them again."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock

from es_acg.annotation.options import DEFAULT_RESTART_PROBABILITY, ModelOptions, validate_tag_count
from es_acg.document import Json, get_field_strings
from es_acg.errors import IndexMismatchError, InvalidInputError, SkipReason
from es_acg.jobs.annotate.tagger import ScoredTags, Tagger
from es_acg.jobs.annotate.training_data import TrainingSet, get_index_dimensions, get_int8_vector, read_training_set
from es_acg.jobs.annotate.vocabulary import VocabularySource, read_vocabulary
from es_acg.jobs.lexicon import extract_tag_terms
from es_acg.jobs.provenance import (
    PREDICTED_TAGS_FIELD,
    AnnotationProvenance,
    compute_input_hash,
    compute_tags_hash,
    remove_predicted_tags,
)
from es_acg.report import Outcome, Report
from es_acg.storage.base import (
    DocumentFilter,
    IndexAction,
    IndexHandle,
    Projection,
    Slice,
    Storage,
    StoredDocument,
    UpdateAction,
)
from es_acg.storage.features import Feature
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.updates import DocumentUpdate, apply_updates
from es_acg.utils.iterators import batch_items, limit_rate, prefetch_items
from es_acg.utils.serialization import compute_digest

logger = logging.getLogger(__name__)

# Updates that conflict stay in memory until they are retried, which happens after this many.
_UPDATES_PER_RETRY_ROUND = 20_000

# A document that needs tags, and its int8 vector.
type _PendingDocument = tuple[StoredDocument, bytes]


@dataclass(frozen=True, kw_only=True)
class AnnotateOptions:
    """The options of one run. Most are the parameters of `annotate` with the same name.

    Attributes:
        model: `method`, `restart` and `neighbours`.
        include_tagged: `all`.
        model_path: `fitted`.
        document_filter: `query` and `slice`.
        batch_size: The number of documents in each prediction batch.
        on_model_ready: Is called after the model is fitted, and before reading, prediction and writing start to
            overlap. An entry point tunes its process there.
    """

    model: ModelOptions
    top: int | None = None
    include_tagged: bool = False
    vocabulary: VocabularySource | None = None
    learn_from: str | None = None
    model_path: str | os.PathLike[str] | None = None
    fit_only: bool = False
    redo: bool = False
    dry_run: bool = False
    undo: bool = False
    document_filter: DocumentFilter = DocumentFilter()  # noqa: RUF009 (it is immutable)
    max_rate: float | None = None
    show: Callable[[str, list[str]], None] | None = None
    batch_size: int = 4000
    on_model_ready: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        validate_tag_count(self.top)
        if self.fit_only and (self.model_path is None or self.dry_run or self.undo):
            raise InvalidInputError(
                "fit_only=True (--fit-only) saves a model. Set fitted (--fitted FILE), "
                "and omit dry_run (--dry-run) and undo (--undo)."
            )


def annotate(  # noqa: PLR0913 (each keyword mirrors a flag)
    index: IndexHandle,
    *,
    method: str = "default",
    top: int | None = None,
    all: bool = False,  # noqa: A002
    vocabulary: VocabularySource | None = None,
    restart: float = DEFAULT_RESTART_PROBABILITY,
    neighbours: int | None = None,
    learn_from: str | None = None,
    fitted: str | os.PathLike[str] | None = None,
    fit_only: bool = False,
    redo: bool = False,
    dry_run: bool = False,
    undo: bool = False,
    query: Json | None = None,
    slice: Slice | tuple[int, int] = (1, 1),  # noqa: A002
    max_rate: float | None = None,
    show: Callable[[str, list[str]], None] | None = None,
    report: Report | None = None,
) -> Report:
    """Predict tags for the documents that have none, as `es-acg annotate` does.

    Args:
        index: The index to learn from and write to.
        method: `default`, `rwr`, `rwr-ala`, `rwr-ngd` or `first-passage`.
        top: The number of tags for each document. None writes those that reach the fitted thresholds.
        all: Also annotate the documents that have tags.
        vocabulary: The words to predict, or the path of a file that lists them.
        restart: The restart probability of the random walk.
        neighbours: The number of nearest neighbors that an image is linked to. None is the method's default.
        learn_from: `tags`, `text` or `vocabulary`. None selects the first that has enough examples.
        fitted: The path of a saved model. If the file does not exist, a model is fitted and saved there.
        fit_only: Create the file `fitted`, and annotate nothing.
        redo: Also annotate the documents that were annotated before the examples changed.
        dry_run: Write nothing.
        undo: Remove what `annotate` wrote.
        query: Write only to the documents that match this query DSL clause.
        slice: (I, N) writes only to partition I of N.
        max_rate: The maximum number of documents to write per second.
        show: In a dry run, is called with each document id and the tags that would be written or removed.
        report: Receives the counts while the job runs. It is also the return value.
    """
    options = AnnotateOptions(
        model=ModelOptions(method, restart, neighbours),
        top=top,
        include_tagged=all,
        vocabulary=vocabulary,
        learn_from=learn_from,
        model_path=fitted,
        fit_only=fit_only,
        redo=redo,
        dry_run=dry_run,
        undo=undo,
        document_filter=DocumentFilter(query, Slice.parse(slice)),
        max_rate=max_rate,
        show=show,
    )
    report = report or Report()
    run_annotate_job(index.storage, options, report)
    return report


def run_annotate_job(storage: Storage, options: AnnotateOptions, report: Report) -> None:
    """Annotate `storage` according to `options`, and count the results in `report`."""
    if options.undo:
        _write_updates(storage, _plan_removals(storage, options.document_filter), options, report)
        return

    words = None if options.vocabulary is None else read_vocabulary(options.vocabulary)
    if options.model_path is None or (options.dry_run and not Path(options.model_path).exists()):
        training_set = read_training_set(storage, options.learn_from, words)
        # The fit is deferred, so that a run with no pending document skips it.
        get_tagger = cache(partial(Tagger.from_training_set, storage, training_set, options.model))
    else:
        tagger = _load_or_fit_tagger(storage, Path(options.model_path), options, words)
        training_set = tagger.training_set
        get_tagger = cache(lambda: tagger)
    logger.info("Using %s.", training_set)
    if options.fit_only:
        report.done[Outcome.TRAINING_EXAMPLE] = len(training_set.dataset)
        return

    metadata = storage.get_metadata()
    document_filter = options.document_filter
    # In the user's own mapping, an engine cannot distinguish an empty string from a tag.
    if not (options.include_tagged or metadata.is_attached):
        document_filter = replace(document_filter, has_tags=False)
    if not options.dry_run:
        storage.prepare_predicted_tags()
    storage.refresh_index()
    report.total = storage.count_documents(document_filter)
    field_names = list(filter(None, [PREDICTED_TAGS_FIELD, metadata.fields.tags]))
    projection = Projection(field_names, [Feature.VECTOR, Feature.ANNOTATION_PROVENANCE])
    config_hash = _compute_config_hash(options, training_set.source, words)
    planner = _AnnotationPlanner(options, metadata, training_set, get_tagger, config_hash, report)
    _write_updates(storage, planner.plan_updates(storage.scan_documents(document_filter, projection)), options, report)
    if planner.outdated_count:
        logger.info(
            "%s documents were annotated before the examples changed. Set redo (--redo) to annotate them again.",
            f"{planner.outdated_count:,}",
        )


def _compute_config_hash(options: AnnotateOptions, source: str, vocabulary: list[str] | None) -> str:
    """Hash the options that determine the tags. A change to this list makes every annotated document pending."""
    model = options.model
    restart_probability = float(model.restart_probability)
    return compute_digest(
        [model.method, restart_probability, model.effective_neighbor_count, options.top, source, vocabulary]
    )


def _load_or_fit_tagger(storage: Storage, path: Path, options: AnnotateOptions, words: list[str] | None) -> Tagger:
    """Load the tagger at `path`. The first process to find the file missing fits it, while any others wait."""
    if not path.exists():
        with FileLock(f"{path}.lock"):
            if not path.exists():
                training_set = read_training_set(storage, options.learn_from, words)
                Tagger.from_training_set(storage, training_set, options.model).save(path)
    tagger = Tagger.load(path)
    training_set = tagger.training_set
    dimensions = get_index_dimensions(storage)
    if tagger.embedding_model != storage.get_metadata().model or training_set.dimensions != dimensions:
        raise IndexMismatchError(
            f"{path} was fitted on vectors of another model than those of {storage.name}. "
            "Set fitted (--fitted) to a new file."
        )
    saved_options = tagger.model.options
    has_other_words = words and set(map(str.casefold, training_set.words)) - set(map(str.casefold, words))
    if saved_options != options.model or options.learn_from not in (None, training_set.source) or has_other_words:
        raise InvalidInputError(
            f"{path} was fitted with method={saved_options.method!r}, restart={saved_options.restart_probability} and "
            f"neighbours={saved_options.effective_neighbor_count}, on {training_set}. "
            "Use the same options, or set fitted (--fitted) to a new file."
        )
    return tagger


@dataclass
class _AnnotationPlanner:
    """Finds the documents that need tags, and plans their updates."""

    options: AnnotateOptions
    metadata: IndexMetadata
    training_set: TrainingSet
    get_tagger: Callable[[], Tagger]
    config_hash: str
    report: Report
    # The number of unchanged documents that were annotated with another training set.
    outdated_count: int = 0

    def plan_updates(self, documents: Iterable[StoredDocument]) -> Iterator[DocumentUpdate]:
        """Yield an update for each pending one of `documents`. Reading and prediction each run on their own thread."""
        batches = prefetch_items(map(self._select_pending, batch_items(documents, self.options.batch_size)))
        pending_batches = filter(None, batches)
        if first_batch := next(pending_batches, None):
            # The first batch fits the model, so it runs on the caller's thread, which Ctrl-C can interrupt.
            yield from self._plan_batch(first_batch)
            self.options.on_model_ready()
            yield from chain.from_iterable(prefetch_items(map(self._plan_batch, pending_batches)))

    def _select_pending(self, documents: list[StoredDocument]) -> list[_PendingDocument]:
        """Return the `documents` that need tags, with their vectors. Count each other one under its reason."""
        pending = []
        for document in documents:
            provenance = AnnotationProvenance.from_document(document)
            vector = get_int8_vector(document, self.training_set.dimensions)
            if not self.options.include_tagged and extract_tag_terms(document.fields, self.metadata):
                self.report.done[Outcome.ALREADY_TAGGED] += 1
            elif not vector:
                self.report.skipped[SkipReason.NO_VECTOR] += 1
            elif document.fields.get(PREDICTED_TAGS_FIELD) and not provenance.matches_tags(document):
                self.report.skipped[SkipReason.FOREIGN_PREDICTED_TAGS] += 1
            elif self._is_up_to_date(document, provenance, vector):
                self.outdated_count += provenance.training_set_hash != self.training_set.digest
                self.report.done[Outcome.UNCHANGED] += 1
            else:
                pending.append((document, vector))
        return pending

    def _is_up_to_date(self, document: StoredDocument, provenance: AnnotationProvenance, vector: bytes) -> bool:
        if not provenance.input_hash or (
            self.options.redo and provenance.training_set_hash != self.training_set.digest
        ):
            return False
        has_same_input = provenance.input_hash == compute_input_hash(self.config_hash, vector)
        return has_same_input and provenance.matches_tags(document)

    def _plan_batch(self, pending: list[_PendingDocument]) -> list[DocumentUpdate]:
        updates = []
        for (document, vector), tags in zip(pending, self._predict_tags(pending), strict=True):
            plan_action = partial(self._plan_action, document, vector, tags)
            updates.append(DocumentUpdate(document.document_id, document, plan_action, document.document_id))
        return updates

    def _predict_tags(self, pending: list[_PendingDocument]) -> list[ScoredTags]:
        vectors = np.frombuffer(b"".join(vector for _, vector in pending), np.int8).reshape(len(pending), -1)
        return self.get_tagger().predict(vectors, self.options.top, [document.document_id for document, _ in pending])

    def _plan_action(
        self, scanned: StoredDocument, vector: bytes, tags: ScoredTags, latest: StoredDocument | None
    ) -> tuple[UpdateAction, Outcome] | None:
        """Plan the write of `tags`, which were predicted for `scanned`. After a conflict, `latest` is a newer state."""
        if latest is None:
            self.report.done[Outcome.DELETED_CONCURRENTLY] += 1
            return None
        if latest is not scanned:
            pending = self._select_pending([latest])
            if not pending:
                return None
            _, latest_vector = pending[0]
            if latest_vector != vector:
                vector = latest_vector
                tags = self._predict_tags(pending)[0]
        words = list(tags)
        input_hash = compute_input_hash(self.config_hash, vector)
        provenance = AnnotationProvenance(input_hash, self.training_set.digest, compute_tags_hash(words))
        features = {Feature.TAG_SCORES: list(tags.values()), Feature.ANNOTATION_PROVENANCE: provenance.to_string()}
        action = UpdateAction(latest, {PREDICTED_TAGS_FIELD: words}, features)
        return action, Outcome.ANNOTATED if tags else Outcome.NO_LIKELY_TAG


def _plan_removals(storage: Storage, document_filter: DocumentFilter) -> Iterator[DocumentUpdate]:
    def plan_action(document: StoredDocument | None) -> tuple[IndexAction, Outcome] | None:
        if document is None or not AnnotationProvenance.from_document(document).input_hash:
            return None
        features = msgspec.structs.replace(document.features, tag_scores=None, annotation_provenance=None)
        return IndexAction(document.document_id, remove_predicted_tags(document), features, document), Outcome.CLEARED

    storage.get_metadata()  # Raises if the index does not exist, or es-acg has not prepared it.
    storage.refresh_index()
    for document in storage.scan_documents(document_filter):
        yield DocumentUpdate(document.document_id, document, plan_action, document.document_id)


def _write_updates(
    storage: Storage, updates: Iterable[DocumentUpdate], options: AnnotateOptions, report: Report
) -> None:
    """Apply `updates` at the rate that `options` allows. A dry run shows and counts them instead."""
    limited_updates = limit_rate(updates, options.max_rate)
    for update in limited_updates:
        if not options.dry_run:
            apply_updates(storage, chain([update], islice(limited_updates, _UPDATES_PER_RETRY_ROUND)), report)
        elif update.document and (plan := update.plan_action(update.document)):
            action, _ = plan
            fields = action.fields if isinstance(action, UpdateAction) else update.document.fields
            if options.show:
                options.show(update.document_id, get_field_strings(fields, PREDICTED_TAGS_FIELD))
            report.done[Outcome.WOULD_CLEAR if options.undo else Outcome.WOULD_ANNOTATE] += 1
    storage.refresh_index()
