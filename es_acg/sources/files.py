"""The reader interface, and the text file handling that all readers share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TextIO

from es_acg.document import Document
from es_acg.errors import InvalidInputError
from es_acg.sources.validation import MAX_ROW_BYTES, InvalidRow

# What is stripped from a line or a cell: whitespace, and the byte order mark and end-of-file character, which also
# occur in the middle of concatenated files.
PADDING_CHARACTERS = " \t\r\n\xa0\u200b\ufeff\x1a"


class RowReader(Protocol):
    """A reader of one source format. Its constructor raises `InvalidInputError` if the whole source is unusable."""

    def count_rows(self) -> int:
        """Return the number of items that `read_rows` yields."""

    def read_rows(self) -> Iterator[Document | InvalidRow]:
        """Yield every row in order, including the invalid ones."""


def format_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as text that can be stored and printed. Bytes that are not UTF-8 become backslash escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")


@contextmanager
def open_text_file(path: Path, max_bytes: int | None = None) -> Iterator[TextIO]:
    """Open `path` as UTF-8 text with an optional byte order mark, without translating newlines.

    Raises:
        InvalidInputError: The file is unreadable, is not UTF-8, or is larger than `max_bytes`.
    """
    try:
        if max_bytes and path.stat().st_size > max_bytes:
            raise InvalidInputError(f"{format_path(path)} is larger than {max_bytes // 10**6} MB. Check the path.")
        with path.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{format_path(path)} is not UTF-8 text ({error.reason}). Save it as UTF-8 (in Excel: CSV UTF-8)."
        ) from None
    except OSError as error:
        raise build_read_error(path, error) from None


def read_bounded_lines(stream: TextIO) -> Iterator[str | None]:
    """Yield each line of `stream`, or None in place of a line of `MAX_ROW_BYTES` characters or more."""
    while line := stream.readline(MAX_ROW_BYTES):
        if len(line) < MAX_ROW_BYTES:
            yield line
            continue
        while line and line[-1] not in "\r\n":
            line = stream.readline(MAX_ROW_BYTES)
        yield None


def build_read_error(path: Path, error: OSError) -> InvalidInputError:
    """Return the error for a `path` that could not be read because of `error`."""
    return InvalidInputError(
        f"Cannot read {format_path(path)}: {error.strerror or error}. Check the path and its permissions."
    )


def build_missing_image_error(path: Path, columns: list[str]) -> InvalidInputError:
    """Return the error for a table at `path` whose `columns` do not include `image`."""
    column_list = ", ".join(repr(column[:40]) for column in columns[:8])
    return InvalidInputError(
        f"{format_path(path)} has no 'image' column (found {column_list or 'none'}). "
        "Name the column of image paths or URLs 'image', or set vectors (--vectors)."
    )
