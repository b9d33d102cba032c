"""Migrate an index to the current stored format."""

import logging

from es_acg.report import Outcome, Report
from es_acg.storage.base import IndexHandle

logger = logging.getLogger(__name__)


def upgrade(index: IndexHandle, *, dry_run: bool = False, report: Report | None = None) -> Report:
    """Make the stored vectors of `index` searchable, and switch it to the current format. Nothing is embedded.

    It resumes after an interruption, and other jobs may write meanwhile. A current or attached index is not changed.

    Args:
        index: The result of `open_index`.
        dry_run: Only count the documents that would change.
        report: A report to update while the job runs.

    Raises:
        IndexMismatchError: `index` is an alias of both attached indexes and indexes that es-acg created.
    """
    storage = index.storage
    report = report or Report()
    storage.get_metadata()  # Raises if the index does not exist, or is in a newer format.
    if storage.load_attachment():
        logger.info("%s is an attached index, which needs no upgrade. It is searched by text.", storage.name)
        return report
    report.total = storage.count_unsearchable_vectors()
    if dry_run:
        report.done.update({Outcome.WOULD_UPGRADE: report.total} if report.total else {})
        return report
    storage.upgrade_format(report)
    if blocker := storage.get_vector_search_blocker():
        logger.warning("%s is searched by text only. %s", storage.name, blocker)
    return report
