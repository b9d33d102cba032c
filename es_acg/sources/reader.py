"""`read_documents`, which detects the format of a source and streams its documents."""

import logging
import os
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from es_acg.document import Document
from es_acg.errors import InvalidInputError, ItemError, SkipReason
from es_acg.images.formats import IMAGE_SUFFIXES
from es_acg.linalg import Matrix
from es_acg.sources.csv_file import CsvReader
from es_acg.sources.directory import DirectoryReader
from es_acg.sources.files import PADDING_CHARACTERS, RowReader, build_read_error, format_path, open_text_file
from es_acg.sources.jsonl import JsonLinesReader
from es_acg.sources.validation import CONTENT_COLUMNS, InvalidRow
from es_acg.sources.vectors import open_vectors, read_vector

# The format of a file is detected from this many characters at its start.
_SAMPLE_CHARACTERS = 65536

logger = logging.getLogger(__name__)


class DocumentSource:
    """A lazy, repeatable iterable of documents. Iteration logs and skips invalid rows.

    Args:
        origin: The absolute path of the source, with symbolic links resolved.
        reader: The reader for the source's format.
        vectors: Precomputed embeddings, of shape (row_count, dimensions).

    Attributes:
        origin: As above. It is stored with each document, for `prune`.
        dimensions: The dimensions of `vectors`, or None without them.
    """

    def __init__(self, origin: str, reader: RowReader, vectors: Matrix | None) -> None:
        self.origin = origin
        self.dimensions: int | None = None if vectors is None else vectors.shape[1] or None
        self._reader = reader
        self._vectors = vectors

    def count_rows(self) -> int:
        """Return the number of items that `read_rows` yields."""
        return self._reader.count_rows()

    def read_rows(self) -> Iterator[Document | InvalidRow]:
        """Yield every row in order, including the invalid ones.

        Raises:
            InvalidInputError: The row count has changed, and differs from the number of vectors.
        """
        if self._vectors is None:
            yield from map(_reject_empty_row, self._reader.read_rows())
            return
        row_index = -1
        for row_index, row in enumerate(self._reader.read_rows()):
            if row_index == len(self._vectors):
                break
            yield row if isinstance(row, InvalidRow) else replace(row, vector=read_vector(self._vectors, row_index))
        if row_index + 1 != len(self._vectors):
            raise InvalidInputError(
                f"{self.origin} has changed, and no longer has one row for each vector. Run the command again."
            )

    def __iter__(self) -> Iterator[Document]:
        for row in self.read_rows():
            if isinstance(row, InvalidRow):
                logger.warning("Skipped %s: %s", row.name, row.error)
            else:
                yield row


def read_documents(
    source: str | os.PathLike[str], vectors: str | os.PathLike[str] | np.ndarray | None = None
) -> DocumentSource:
    """Open a source of documents, for `index.add` or for iteration.

    Args:
        source: The path of a directory of images, a single image, a JSON Lines file or a CSV file.
        vectors: Precomputed embeddings with one row for each row of `source`, as an array or a .npy file.

    Raises:
        InvalidInputError: `source` or `vectors` is unusable as a whole. This is raised before any row is yielded.
    """
    if not os.fspath(source):
        raise InvalidInputError("source is an empty string. Pass a directory, a JSON Lines file or a CSV file.")
    path = Path(source).expanduser()
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise build_read_error(path, error) from None
    if stat.S_ISDIR(mode):
        reader: RowReader = DirectoryReader(path.resolve())
    elif stat.S_ISREG(mode):
        # Image paths in a symlinked file are relative to the link, because git-annex and DVC store its target in a
        # cache directory.
        reader = _create_file_reader(path.parent.resolve() / path.name, requires_image=vectors is None)
    else:
        raise InvalidInputError(
            f"{format_path(path)} is a pipe or a device, which cannot be read twice. Save its content to a file."
        )
    matrix = None if vectors is None else open_vectors(vectors, reader.count_rows())
    return DocumentSource(format_path(path.resolve()), reader, matrix)


def _reject_empty_row(row: Document | InvalidRow) -> Document | InvalidRow:
    if isinstance(row, Document) and CONTENT_COLUMNS.isdisjoint(row.fields):
        return InvalidRow(row.name, ItemError(SkipReason.EMPTY_ROW))
    return row


def _create_file_reader(path: Path, *, requires_image: bool) -> RowReader:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return DirectoryReader(path.parent, file_name=path.name)
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InvalidInputError(f"{format_path(path)} is a workbook. Save its sheet as CSV UTF-8.")
    with open_text_file(path) as stream:
        sample = stream.read(_SAMPLE_CHARACTERS)
    if "\0" in sample[:4]:
        raise InvalidInputError(f"{format_path(path)} is not UTF-8 text. Save it as UTF-8.")
    if len(sample) < _SAMPLE_CHARACTERS and not sample.strip(PADDING_CHARACTERS):
        raise InvalidInputError(f"{format_path(path)} is empty. Check the command or the export that wrote it.")
    if suffix in (".jsonl", ".ndjson", ".json") or sample.lstrip(PADDING_CHARACTERS).startswith("{"):
        return JsonLinesReader(path, requires_image=requires_image)
    return CsvReader(path, requires_image=requires_image)
