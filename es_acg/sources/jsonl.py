"""A reader for JSON Lines, which has one object on each line."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import override

from es_acg.document import Document
from es_acg.errors import InvalidInputError, ItemError
from es_acg.sources.files import (
    PADDING_CHARACTERS,
    RowReader,
    build_missing_image_error,
    format_path,
    open_text_file,
    read_bounded_lines,
)
from es_acg.sources.validation import (
    FEATURES_COLUMN,
    InvalidRow,
    build_document,
    build_row_size_error,
    normalize_column_name,
    parse_json,
)

# A row has an image if it has a location, or the features that `export` wrote.
_IMAGE_COLUMNS = frozenset({"image", FEATURES_COLUMN})


class JsonLinesReader(RowReader):
    """Reads a JSON Lines file.

    Args:
        path: The file. Relative image paths are resolved against its directory.
        requires_image: Whether at least one row must have an image.
    """

    def __init__(self, path: Path, *, requires_image: bool) -> None:
        self._path = path
        self._row_count = sum(1 for _ in self._read_lines())
        columns = self._detect_columns()
        if columns is None:
            raise InvalidInputError(
                f"{format_path(path)} is not JSON Lines: no line is a complete JSON object. "
                "Write one object on each line (from an array: jq -c '.[]')."
            )
        if requires_image and _IMAGE_COLUMNS.isdisjoint(columns):
            raise build_missing_image_error(path, columns)

    @override
    def count_rows(self) -> int:
        return self._row_count

    @override
    def read_rows(self) -> Iterator[Document | InvalidRow]:
        base_directory = self._path.parent
        file_name = format_path(self._path.name)
        for line_number, line in self._read_lines():
            row_name = f"{file_name}:{line_number}"
            try:
                if line is None:
                    raise build_row_size_error()
                yield build_document(parse_json(line), base_directory, row_name)
            except ItemError as error:
                yield InvalidRow(row_name, error)

    def _read_lines(self) -> Iterator[tuple[int, str | None]]:
        """Yield each non-blank line with its number. A line that is too long is None."""
        with open_text_file(self._path) as stream:
            for line_number, line in enumerate(read_bounded_lines(stream), 1):
                if line is None or (line := line.strip(PADDING_CHARACTERS)):
                    yield line_number, line

    def _detect_columns(self) -> list[str] | None:
        """Return the keys of the first object that has an image, or else of the first object, or else None."""
        first_columns = None
        for position, (_, line) in enumerate(self._read_lines()):
            if not line:
                continue
            if position == 0 and (line == "{" or line.startswith("[")):
                return None  # The file is one JSON value, although some of its lines may parse as objects.
            with suppress(ItemError):
                row = parse_json(line)
                if isinstance(row, dict):
                    columns = [normalize_column_name(key) for key in row]
                    if _IMAGE_COLUMNS.intersection(columns):
                        return columns
                    first_columns = first_columns or columns
        return first_columns
