"""Terminal output: results, progress bars and log messages."""

import logging
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import override

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from es_acg.report import Report

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_text(value: object) -> Text:
    """Return `value` as text in which neither Rich markup nor terminal escape sequences take effect."""
    return Text(_CONTROL_CHARACTERS.sub(" ", str(value)))


class ResultConsole(Console):
    """The console for results, on stdout. In a file or a pipe, it is wide enough that tables do not wrap."""

    def __init__(self) -> None:
        super().__init__(highlight=False)
        if not self.is_terminal:
            self.width = 200

    @override
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with code 1, but a pipe that `head` closed is not a failure.


class _ReportProgress(Progress):
    """A progress bar that polls a `Report`."""

    def __init__(self, label: str, report: Report) -> None:
        self.report = report
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        super().__init__(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self.disable = not sys.stderr.isatty()
        self.add_task(label)

    @override
    def get_renderables(self) -> Iterable[RenderableType]:
        for task_id in self.task_ids:
            self.update(task_id, total=self.report.total, completed=self.report.processed_count)
        yield from super().get_renderables()
        yield sanitize_text(self.report)


class _SanitizingHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        print(sanitize_text(record.getMessage()), file=sys.stderr)
        if record.exc_info:
            traceback.print_exception(record.exc_info[1])


def configure_logging() -> None:
    """Send the package's log messages of level INFO and above to stderr."""
    logger = logging.getLogger("es_acg")
    logger.handlers = [_SanitizingHandler()]
    logger.setLevel(logging.INFO)


@contextmanager
def show_progress(label: str) -> Iterator[Report]:
    """Yield a report for a job to update, and show it under `label` while stderr is a terminal."""
    configure_logging()
    report = Report()
    with _ReportProgress(label, report):
        yield report
