"""Delimiter detection and cell splitting for every delimited file: documents, qrels, queries and vocabularies.

`csv.Sniffer` is not used, because it does not find a header below a title.
"""

import csv
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from es_acg.sources.files import PADDING_CHARACTERS
from es_acg.sources.validation import MAX_ROW_BYTES

if TYPE_CHECKING:
    from _csv import Reader

type DelimiterScore = int | tuple[int, ...]


def detect_delimiter(delimiters: str, score_delimiter: Callable[[str], DelimiterScore]) -> str:
    """Return the character of `delimiters` with the highest `score_delimiter`. Among equal scores, the first wins."""
    return max(delimiters, key=score_delimiter)


def create_csv_reader(
    lines: Iterable[str], delimiter: str, *, strict: bool = False, merge_spaces: bool = False
) -> Reader:
    """Return a `csv.reader` that ignores the spaces after a delimiter, and accepts cells of up to `MAX_ROW_BYTES`.

    The `csv` module has one field size limit for the whole process, 128 KiB by default, and none for a single reader.
    This function raises that limit and never lowers it. It is the only process-wide state that the readers change.

    Args:
        lines: The lines to parse. A quoted cell may span several.
        delimiter: The character between cells.
        strict: Raise `csv.Error` for a quote that is not closed, or is followed by text.
        merge_spaces: If `delimiter` is a space, treat consecutive spaces as one delimiter.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=merge_spaces or delimiter != " ", strict=strict)


def split_cells(line: str, delimiter: str) -> list[str]:
    """Parse `line` as one CSV record whose cells are separated by `delimiter`. Misplaced quotes are tolerated."""
    return next(create_csv_reader([line], delimiter), [])


def split_trimmed_cells(line: str, delimiter: str) -> list[str]:
    """Split a `line` whose quotes may be literal text, as in a query. Padding and trailing empty cells are removed.

    A `delimiter` of one space stands for any whitespace. With tabs or spaces, quotes are CSV quoting only where a
    spreadsheet program could have added them.
    """
    cells = line.split(None if delimiter == " " else delimiter)
    if '"' in line and (line.startswith('"') or '""' in line or "," in line or delimiter in ";,|"):
        with suppress(csv.Error):
            cells = next(create_csv_reader([line], delimiter, strict=True, merge_spaces=True))
    cells = [cell.strip(PADDING_CHARACTERS) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
