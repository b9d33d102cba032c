"""Optimistic read-modify-write. An update that conflicts with another writer is planned again on the latest state."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from es_acg.errors import ItemError, SkipReason
from es_acg.report import Report
from es_acg.storage.base import DocumentStore, StoredDocument, WriteAction, WriteResult, WriteStatus
from es_acg.utils.iterators import batch_items

_MAX_CONFLICT_RETRIES = 5
_RELOAD_BATCH_SIZE = 500

type _WriteFunction = Callable[[Iterable[Any]], Iterator[WriteResult]]


class DocumentUpdate(NamedTuple):
    """A change to one document, which can be planned again after a version conflict.

    Attributes:
        document_id: The document's id.
        document: Its state when it was read, or None if it did not exist.
        plan_action: Takes the latest state. Returns an action and the key to count it under in `Report.done`, or None
            to leave the document unchanged. After a conflict it is called again, with the whole document.
        name: The document's name in log messages.
    """

    document_id: str
    document: StoredDocument | None
    plan_action: Callable[[StoredDocument | None], tuple[WriteAction, str] | None]
    name: str


def apply_updates(
    store: DocumentStore, updates: Iterable[DocumentUpdate], report: Report, write: _WriteFunction | None = None
) -> None:
    """Apply `updates` to `store` without overwriting a concurrent edit, and count each result in `report`.

    Args:
        store: Reloads the documents that conflict.
        updates: Consumed lazily.
        report: Receives the counts.
        write: Replaces `store.write_documents`. A job that sets features only passes a `FeatureStore.write_features`.
    """
    write = write or store.write_documents
    conflicts = _write_updates(write, updates, report)
    for _ in range(_MAX_CONFLICT_RETRIES):
        if conflicts:
            conflicts = _write_updates(write, _reload_updates(store, conflicts), report)
    for update in conflicts:
        report.skip_item(update.name, ItemError(SkipReason.VERSION_CONFLICT, "run again to include it"))


def _write_updates(write: _WriteFunction, updates: Iterable[DocumentUpdate], report: Report) -> list[DocumentUpdate]:
    """Return the updates that conflicted. Their documents keep only the id and version, to save memory."""
    in_flight: dict[int, tuple[DocumentUpdate, str]] = {}

    def plan_actions() -> Iterator[WriteAction]:
        for update in updates:
            if plan := update.plan_action(update.document):
                action, outcome = plan
                in_flight[id(action)] = update, outcome
                yield action

    conflicts = []
    for result in write(plan_actions()):
        update, outcome = in_flight.pop(id(result.action))
        if result.status is WriteStatus.SUCCEEDED:
            report.done[outcome] += 1
        elif result.status is WriteStatus.CONFLICT:
            version = update.document.version if update.document else None
            conflicts.append(update._replace(document=StoredDocument(update.document_id, version)))
        else:
            report.skip_item(update.name, ItemError(SkipReason.REJECTED_BY_INDEX, result.reason))
    return conflicts


def _reload_updates(store: DocumentStore, conflicts: list[DocumentUpdate]) -> Iterator[DocumentUpdate]:
    for batch in batch_items(conflicts, _RELOAD_BATCH_SIZE):
        documents = store.reload_documents([update.document for update in batch if update.document])
        for update, document in zip(batch, documents, strict=True):
            yield update._replace(document=document)
