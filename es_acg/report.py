"""The counters that a job updates as it runs."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from es_acg.errors import ItemError, Label

logger = logging.getLogger(__name__)


class Outcome(Label):
    """What a job did with an item that it did not skip."""

    ADDED = "added"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    DELETED_CONCURRENTLY = "deleted meanwhile"

    # index and delete
    DELETED = "deleted"
    DUPLICATE = "copies"
    KEPT_FOR_OTHER_SOURCES = "kept for other sources"
    PRUNED = "pruned"

    # attach
    ATTACHED = "attached"
    RESTORED = "restored"
    WOULD_ATTACH = "to attach"
    WOULD_RESTORE = "to restore"
    WOULD_UPDATE = "to update"

    # upgrade
    UPGRADED = "upgraded"
    WOULD_UPGRADE = "to upgrade"

    # annotate
    ALREADY_TAGGED = "with tags already"
    ANNOTATED = "annotated"
    CLEARED = "cleared"
    NO_LIKELY_TAG = "with no likely tag"
    TRAINING_EXAMPLE = "examples in the model"
    WOULD_ANNOTATE = "would be annotated"
    WOULD_CLEAR = "would be cleared"

    # crawl
    INDEX_WAIT = "waits for the index"
    PAGE_READ = "pages"
    REMOVED = "removed"

    # snippets and evaluate
    PAIR_SEARCHED = "pairs"
    QUERY_EVALUATED = "queries"
    WORD_SEARCHED = "words"


@dataclass
class Report:
    """Item counts of a job. Another thread may read them while the job runs, to show progress.

    Attributes:
        done: Counts by `Outcome`.
        skipped: Counts by `ItemError.label`.
        total: The expected number of items, once it is known.
    """

    done: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    total: int | None = None

    @property
    def processed_count(self) -> int:
        """The number of items that are done or skipped."""
        return self.done.copy().total() + self.skipped.copy().total()

    def skip_item(self, name: str, error: ItemError) -> None:
        """Log that the item called `name` was skipped, and count it under the label of `error`."""
        logger.warning("Skipped %s: %s", name, error)
        self.skipped[error.label] += 1

    def __str__(self) -> str:
        counts = [f"{count:,} {outcome}" for outcome, count in self.done.copy().items() if count]
        counts += [f"{count:,} skipped ({reason})" for reason, count in self.skipped.copy().items()]
        return ", ".join(counts) or "nothing to do"
