"""Delete documents by id, or by the site on which their images were found."""

from collections.abc import Iterable, Iterator

from es_acg.errors import InvalidInputError, ItemError, SkipReason
from es_acg.jobs.statistics import fit_collection_statistics
from es_acg.net.urls import get_host
from es_acg.report import Outcome, Report
from es_acg.storage.base import (
    DeleteAction,
    DocumentFilter,
    IndexAction,
    IndexHandle,
    Projection,
    Storage,
    StoredDocument,
    WriteAction,
)
from es_acg.storage.features import add_derived_features
from es_acg.storage.updates import DocumentUpdate, apply_updates
from es_acg.utils.iterators import batch_items
lazy from es_acg.jobs.crawl.merge import remove_site_pages

_READ_BATCH_SIZE = 500


def delete(index: IndexHandle, ids: Iterable[str], *, report: Report | None = None) -> Report:
    """Delete the documents of `index` that have `ids`, and return the counts in `report` or in a new report.

    An id that no document has is counted as skipped.
    """
    storage = index.storage
    report = report or Report()
    document_ids = dict.fromkeys([ids] if isinstance(ids, str) else ids)

    def build_updates() -> Iterator[DocumentUpdate]:
        for batch in batch_items(document_ids, _READ_BATCH_SIZE):
            documents = storage.get_documents(batch, Projection())
            for document_id in batch:
                if document_id in documents:
                    yield DocumentUpdate(document_id, documents[document_id], _plan_deletion, document_id)
                else:
                    report.skip_item(document_id, ItemError(SkipReason.DOCUMENT_NOT_FOUND))

    storage.get_metadata()  # Raises if the index does not exist.
    apply_updates(storage, build_updates(), report)
    fit_collection_statistics(storage)
    return report


def delete_site(index: IndexHandle, site: str, *, report: Report | None = None) -> Report:
    """Remove what was found on `site`, a host or a URL, from `index`. Return the counts in `report` or in a new report.

    Raises:
        InvalidInputError: `site` has no host, or `index` is attached.
    """
    storage = index.storage
    report = report or Report()
    if storage.get_metadata().is_attached:
        raise InvalidInputError(f"{storage.name} is an attached index, which has no crawled documents. Delete by id.")
    host = get_host(site if "://" in site else f"http://{site}")
    if not host:
        raise InvalidInputError(f"site={site!r} is not a host. Set site (--site) to a name such as example.org.")
    delete_host_documents(storage, host, report)
    fit_collection_statistics(storage)
    return report


def delete_host_documents(storage: Storage, host: str, report: Report) -> None:
    """Delete the documents of `storage` that were found on `host`, which may have a port, and count them in `report`.

    A document whose image is on other hosts too loses only the pages of `host` and their text.
    """
    metadata = storage.get_metadata()

    def plan_action(stored: StoredDocument | None) -> tuple[WriteAction, Outcome] | None:
        if stored and stored.features.pages and (remainder := remove_site_pages(stored, host)):
            fields, features = remainder
            features = add_derived_features(stored.document_id, fields, features, metadata)
            return IndexAction(stored.document_id, fields, features, stored), Outcome.KEPT_FOR_OTHER_SOURCES
        return _plan_deletion(stored)

    storage.refresh_index()
    documents = storage.scan_documents(DocumentFilter(site=host))
    updates = (DocumentUpdate(stored.document_id, stored, plan_action, stored.document_id) for stored in documents)
    apply_updates(storage, updates, report)


def _plan_deletion(stored: StoredDocument | None) -> tuple[WriteAction, Outcome] | None:
    return (DeleteAction(stored), Outcome.DELETED) if stored else None
