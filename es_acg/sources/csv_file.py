"""A reader for CSV as spreadsheet programs and people write it, and a writer whose output reads back unchanged."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any, TextIO, override

from es_acg.document import Document, Json
from es_acg.errors import InvalidInputError, ItemError, SkipReason
from es_acg.sources.csv_dialect import create_csv_reader, detect_delimiter, split_cells
from es_acg.sources.csv_types import ColumnParser, format_cell, trim_cell
from es_acg.sources.files import (
    PADDING_CHARACTERS,
    RowReader,
    build_missing_image_error,
    format_path,
    open_text_file,
    read_bounded_lines,
)
from es_acg.sources.validation import (
    CONTENT_COLUMNS,
    FEATURES_COLUMN,
    MAX_ROW_BYTES,
    STANDARD_COLUMNS,
    InvalidRow,
    build_document,
    normalize_column_name,
)

MAX_COLUMNS = 1000
# The header must be among this many non-blank lines at the start of the file.
MAX_HEADER_SEARCH_LINES = 50

# Excel's way to declare the delimiter on the first line.
_DELIMITER_DECLARATION = re.compile(r'"?sep=([^"\r\n])', re.IGNORECASE)
_IMAGE_LOCATION = re.compile(r"://|\.(jpe?g|png|gif|webp|tiff?|heic|avif|bmp)$", re.IGNORECASE)

logger = logging.getLogger(__name__)


def write_csv(read_rows: Callable[[], Iterable[Json]], stream: TextIO) -> None:
    """Write rows to `stream` as CSV. `read_rows` is called twice: to collect the columns, and to write the rows."""
    field_names = {"id", "image"}
    for row in read_rows():
        field_names.update(row)
    columns = [column for column in STANDARD_COLUMNS if column in field_names]
    columns += sorted(field_names.difference(STANDARD_COLUMNS))
    writer = csv.writer(stream)
    writer.writerow(format_cell("", column) for column in columns)
    writer.writerows([format_cell(column, row.get(column)) for column in columns] for row in read_rows())


@dataclass(frozen=True)
class CsvHeader:
    """A record that may be the header of a CSV file.

    Attributes:
        delimiter: The delimiter with which the record was parsed.
        columns: The normalized column names. An unnamed column has an empty string.
        cells: The column names as they are written.
        last_line_number: The line on which the record ends, from 1.
    """

    delimiter: str
    columns: list[str]
    cells: list[str]
    last_line_number: int


class CsvReader(RowReader):
    """Reads a CSV file. The constructor detects the header, and infers the column types from all rows.

    Args:
        path: The file. Relative image paths are resolved against its directory.
        requires_image: Whether the file must have an `image` column.
    """

    def __init__(self, path: Path, *, requires_image: bool) -> None:
        self._path = path
        self._header = self._read_header()
        self._columns = [name or f"column_{position}" for position, name in enumerate(self._header.columns, 1)]
        if requires_image and "image" not in self._columns:
            raise build_missing_image_error(path, self._columns)
        for name, count in Counter(self._columns).items():
            if count > 1:
                raise InvalidInputError(f"{format_path(path)} has two columns named {name!r}. Rename one.")
        self._content_mask = [not requires_image or name in CONTENT_COLUMNS for name in self._columns]
        self._row_count, self._cell_parsers = self._infer_column_types()

    @override
    def count_rows(self) -> int:
        return self._row_count

    @override
    def read_rows(self) -> Iterator[Document | InvalidRow]:
        base_directory = self._path.parent
        file_name = format_path(self._path.name)
        for line_number, record in self._read_records():
            row_name = f"{file_name}:{line_number}"
            try:
                yield build_document(self._parse_record(record), base_directory, row_name)
            except ItemError as error:
                yield InvalidRow(row_name, error)

    def _parse_record(self, record: list[str]) -> Json:
        if any(record[len(self._columns) :]):
            raise ItemError(SkipReason.TOO_MANY_CELLS, f"quote each cell that contains {self._header.delimiter!r}")
        if not any(compress(record, self._content_mask)):
            return {}
        cells = zip(self._columns, self._cell_parsers, record, strict=False)
        try:
            return {column: parse_cell(cell) for column, parse_cell, cell in cells if cell}
        except ValueError as error:
            raise InvalidInputError(
                f"{format_path(self._path)} changed while it was read ({error}). Run the command again."
            ) from None

    def _read_header(self) -> CsvHeader:
        first_lines = []
        non_blank_count = 0
        for line in islice(self._read_lines(), 100 * MAX_HEADER_SEARCH_LINES):
            first_lines.append(line[:100_000])
            non_blank_count += bool(line.strip(PADDING_CHARACTERS + ",;"))
            if non_blank_count == MAX_HEADER_SEARCH_LINES:
                break
        header = _detect_header(first_lines)
        if not header:
            raise InvalidInputError(f"{format_path(self._path)} has no header. Name the columns in its first row.")
        if sum(map(bool, header.columns)) > MAX_COLUMNS:
            raise InvalidInputError(f"{format_path(self._path)} has over {MAX_COLUMNS} columns. Remove unused ones.")
        return header

    def _infer_column_types(self) -> tuple[int, list[Callable[[str], Any]]]:
        """Read the whole file. Return the row count, and the function that parses the cells of each column."""
        parsers = {
            position: ColumnParser()
            for position, name in enumerate(self._columns)
            if name not in STANDARD_COLUMNS or name == FEATURES_COLUMN
        }
        row_count = 0
        for line_number, record in self._read_records():
            row_count += 1
            if any(compress(record, self._content_mask)) and not any(record[len(self._columns) :]):
                for position, cell in enumerate(record):
                    if cell and position in parsers:
                        parsers[position].observe_cell(cell, line_number)
        cell_parsers: list[Callable[[str], Any]] = [str] * len(self._columns)
        for position, parser in parsers.items():
            ambiguity = parser.resolve_type(self._header.delimiter)
            if ambiguity:
                file_name = format_path(self._path.name)
                logger.warning("%s: column %r is read as text: %s.", file_name, self._columns[position], ambiguity)
            cell_parsers[position] = parser.parse_cell
        return row_count, cell_parsers

    def _read_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each record below the header with its first line's number, except blank ones and repeated headers."""
        lines = islice(self._read_lines(), self._header.last_line_number, None)
        for line_number, cells in self._split_records(lines):
            record = [trim_cell(cell) for cell in cells]
            if any(record) and record != self._header.cells:
                yield line_number, record

    def _split_records(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        last_line = ""
        record_length = 0

        def track_lines() -> Iterator[str]:
            nonlocal last_line, record_length
            for last_line in lines:
                record_length += len(last_line)
                if record_length > MAX_ROW_BYTES:
                    raise self._build_unclosed_quote_error(line_number)
                yield last_line

        reader = create_csv_reader(track_lines(), self._header.delimiter, strict=True)
        while True:
            line_number = self._header.last_line_number + reader.line_num + 1
            record_length = 0
            try:
                yield line_number, next(reader)
            except StopIteration:
                return
            except csv.Error:
                if record_length > len(last_line) or last_line.count('"') % 2:
                    raise self._build_unclosed_quote_error(line_number) from None
                # The record is one line with balanced quotes, in which text or a space follows a closing quote.
                yield line_number, split_cells(last_line, self._header.delimiter)

    def _build_unclosed_quote_error(self, line_number: int) -> InvalidInputError:
        return InvalidInputError(
            f"{format_path(self._path)}, line {line_number}: a quote is not closed, so the following rows cannot be "
            'parsed. Close it, and write a quote inside a quoted cell as "".'
        )

    def _read_lines(self) -> Iterator[str]:
        with open_text_file(self._path) as stream:
            for line_number, line in enumerate(read_bounded_lines(stream), 1):
                if line is None:
                    raise InvalidInputError(
                        f"{format_path(self._path)}, line {line_number}: over {MAX_ROW_BYTES // 10**6} MB. Shorten it."
                    )
                yield line


def _detect_header(lines: list[str]) -> CsvHeader | None:
    """Return the record of `lines` that is most likely the header, under the most likely delimiter."""
    delimiters = ",;\t|"
    if lines and (declaration := _DELIMITER_DECLARATION.match(lines[0])):
        delimiters = declaration[1]
        lines = ["\n", *lines[1:]]

    def score_delimiter(delimiter: str) -> tuple[int, ...]:
        return max(map(_score_header, _read_header_candidates(lines, delimiter)), default=())

    candidates = _read_header_candidates(lines, detect_delimiter(delimiters, score_delimiter))
    return max(candidates, key=_score_header, default=None)


def _read_header_candidates(lines: list[str], delimiter: str) -> Iterator[CsvHeader]:
    reader = create_csv_reader(lines, delimiter)
    with suppress(csv.Error):
        for record in reader:
            cells = [trim_cell(cell) for cell in record]
            if any(cell.strip(",;|") for cell in cells):
                yield CsvHeader(delimiter, [normalize_column_name(cell) for cell in cells], cells, reader.line_num)


def _score_header(header: CsvHeader) -> tuple[int, ...]:
    """Prefer a record without image locations, then more standard columns, then more columns, then an earlier line."""
    names = [column for column in header.columns if column]
    has_image_location = any(_IMAGE_LOCATION.search(name[-2000:]) for name in names)
    standard_count = len(set(names).intersection(STANDARD_COLUMNS))
    # A record such as `17,image` is more likely a data row, in which `image` is the value of a type column.
    has_integer = any(name.isdigit() for name in names)
    return not has_image_location, max(0, standard_count - has_integer), len(names), -header.last_line_number
