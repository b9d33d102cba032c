"""Readers for relevance judgments (qrels), queries and a request template. They accept spreadsheet output too."""

import json
import logging
import re
from collections.abc import Collection
from pathlib import Path

from es_acg.document import Json
from es_acg.errors import InvalidInputError
from es_acg.sources.csv_dialect import detect_delimiter, split_trimmed_cells
from es_acg.sources.files import PADDING_CHARACTERS, format_path, open_text_file

# Relevance grades by lowercase query id, and then by document id.
type Qrels = dict[str, dict[str, int]]

QUERY_PLACEHOLDER = "{query}"
MAX_TABLE_BYTES = 250_000_000
MAX_REQUEST_BYTES = 10_000_000

_DELIMITERS = "\t;,| "
# The format of a qrels file is detected from this many lines.
_QRELS_SAMPLE_LINES = 200
# The header names of the query id, document id and grade columns.
_QRELS_HEADER_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in ("query|qid|topic", "doc|corpus|image|picture", "rel|grade|score|label|rating")
]
_QUERY_TEXT_HEADERS = ("query", "text", "query text", "query_text", "title")

logger = logging.getLogger(__name__)


def read_qrels(path: Path) -> Qrels:
    """Read the judgments in `path`: TREC's `query 0 document grade`, or the same without the second column.

    A header may name the columns in another order.

    Raises:
        InvalidInputError: A line is not a judgment, or a document has two grades for one query.
    """
    lines = _read_lines(path)

    def detect_column_count(delimiter: str) -> tuple[int, int]:
        """Return the highest number of judgments under `delimiter`, and the column count that gives it."""
        rows = (split_trimmed_cells(line, delimiter) for _, line in lines[:_QRELS_SAMPLE_LINES])
        lengths = [len(row) for row in rows if row and _parse_grade(row[-1]) is not None]
        return max((lengths.count(length), length) for length in (3, 4))

    delimiter = detect_delimiter(_DELIMITERS, lambda delimiter: detect_column_count(delimiter)[0])
    _, column_count = detect_column_count(delimiter)
    columns = [0, column_count - 2, column_count - 1]
    qrels: Qrels = {}
    for line_number, line in lines:
        location = f"{format_path(path)}, line {line_number}"
        row = split_trimmed_cells(line, delimiter)
        query_id, document_id, grade_text = (_get_cell(row, column) for column in columns)
        grade = _parse_grade(grade_text)
        if len(row) == column_count and query_id and document_id and grade is not None:
            if qrels.setdefault(query_id.lower(), {}).setdefault(document_id, grade) != grade:
                raise InvalidInputError(
                    f"{location}: document {document_id!r} has two different grades for query {query_id!r}. Keep one."
                )
        # A title or a header precedes all judgments, and lacks TREC's iteration column.
        elif qrels or _get_cell(row, 1).lower() in ("0", "q0"):
            raise _build_judgment_error(location, line)
        else:
            matches = [
                [column for column, cell in enumerate(row) if pattern.match(cell)] for pattern in _QRELS_HEADER_PATTERNS
            ]
            if all(matches):
                columns = [matching_columns[0] for matching_columns in matches]
                column_count = len(row)
    if not qrels:
        raise _build_judgment_error(format_path(path), lines[0][1] if lines else "")
    return qrels


def read_queries(path: Path, judged_query_ids: Collection[str]) -> dict[str, str]:
    """Return the text of each query in `path` that has judgments, by its id as it is written there.

    `judged_query_ids` are lowercase. The delimiter and the id column are those that give the most of these ids, so
    titles and headers need no detection.

    Raises:
        InvalidInputError: No query is judged, a query has no text, or an id is used for two queries.
    """
    lines = _read_lines(path)
    tables = {delimiter: [split_trimmed_cells(line, delimiter) for _, line in lines] for delimiter in _DELIMITERS}

    def detect_id_column(delimiter: str) -> tuple[int, int]:
        """Return the highest number of judged ids in one column, and that column, negated so that the first wins."""
        return max(
            (sum(_get_cell(row, column).lower() in judged_query_ids for row in tables[delimiter]), -column)
            for column in range(3)
        )

    delimiter = detect_delimiter(_DELIMITERS, detect_id_column)
    id_column = -detect_id_column(delimiter)[1]
    rows = tables[delimiter]
    has_texts = any(len(row) > 1 for row in rows if _get_cell(row, id_column).lower() in judged_query_ids)
    text_column: int | None = None
    queries: dict[str, tuple[str, str]] = {}
    for (line_number, line), row in zip(lines, rows, strict=True):
        location = f"{format_path(path)}, line {line_number}"
        query_id = _get_cell(row, id_column)
        headers = [cell.lower() if column != id_column else "" for column, cell in enumerate(row)]
        text_columns = [headers.index(header) for header in _QUERY_TEXT_HEADERS if header in headers]
        if query_id.lower() in judged_query_ids:
            text = _get_query_text(row, id_column, text_column, delimiter) or ("" if has_texts else query_id)
            if not text:
                raise InvalidInputError(
                    f"{location}: query {query_id!r} has no text. Write its id, a tab and its text."
                )
            if queries.setdefault(query_id.lower(), (query_id, text))[1] != text:
                raise InvalidInputError(
                    f"{location}: the id {query_id!r} is used for two queries. Make the ids unique."
                )
        elif text_columns and not queries:
            text_column = text_columns[0]
        else:
            logger.warning("Ignored %s, which has no judgments: %.60s", location, line)
    if not queries:
        raise InvalidInputError(
            f"No query in {format_path(path)} has an id that the judgments use, such as "
            f"{next(iter(judged_query_ids))!r}. Write each query as its id, a tab and its text."
        )
    missing_ids = [query_id for query_id in judged_query_ids if query_id not in queries]
    if missing_ids:
        logger.warning(
            "Ignored %d judged queries that are not in %s, such as %r.",
            len(missing_ids),
            format_path(path),
            missing_ids[0],
        )
    return dict(queries.values())


def read_request(path: Path) -> Json:
    """Read the search request in `path`, which has `QUERY_PLACEHOLDER` in place of the query text."""
    with open_text_file(path, MAX_REQUEST_BYTES) as stream:
        text = stream.read()
    try:
        request = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(
            f'{format_path(path)} is not JSON: {error}. Write the query text as "{QUERY_PLACEHOLDER}".'
        ) from None
    if not isinstance(request, dict) or QUERY_PLACEHOLDER not in text:
        raise InvalidInputError(
            f"{format_path(path)} must be a request body with {QUERY_PLACEHOLDER} in place of the query text."
        )
    return request


def _read_lines(path: Path) -> list[tuple[int, str]]:
    """Return each line of `path` with its number, except comments and empty rows."""
    padding = PADDING_CHARACTERS.replace("\t", "")
    with open_text_file(path, MAX_TABLE_BYTES) as stream:
        lines = enumerate((line.strip(padding) for line in stream), 1)
        return [
            (line_number, line) for line_number, line in lines if line.strip('\t;,|" ') and not line.startswith("# ")
        ]


def _get_cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _get_query_text(row: list[str], id_column: int, text_column: int | None, delimiter: str) -> str:
    """Without a `text_column`, return the next cell if `delimiter` is a tab. Any other may be part of the text."""
    if delimiter != " " and text_column is not None:
        return _get_cell(row, text_column)
    cells = list(filter(None, row[id_column + 1 :] or row[:id_column]))
    return f"{delimiter.strip()} ".join(cells[:1] if delimiter == "\t" else cells)


def _parse_grade(text: str) -> int | None:
    """Return the integer in `text`, which a spreadsheet program may have written as 1.0 or 1,0, or else None."""
    match = re.fullmatch(r"([+-]?\d{1,3})(?:[.,]0+)?", text)
    return int(match[1]) if match else None


def _build_judgment_error(location: str, line: str) -> InvalidInputError:
    return InvalidInputError(
        f"{location}: expected a query id, 0, a document id and an integer grade, such as `q1 0 im80 1`, "
        f"but found {line[:80]!r}. Separate them with tabs if an id contains a space."
    )
