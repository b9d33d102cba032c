"""Vocabularies for zero-shot tagging: the built-in list, a user's file, and the text embeddings of their words."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import numpy as np

from es_acg.annotation.methods.zero_shot import WordEmbeddings
from es_acg.encoders.base import DEFAULT_MODEL, TextEncoder
from es_acg.errors import InvalidInputError
from es_acg.jobs.lexicon import MAX_WORD_CHARACTERS
from es_acg.linalg import QuantizedMatrix, quantize_rows
from es_acg.settings import read_settings
from es_acg.sources.csv_dialect import detect_delimiter, split_cells
from es_acg.sources.files import PADDING_CHARACTERS, format_path, open_text_file
from es_acg.utils.serialization import compute_digest

logger = logging.getLogger(__name__)

MAX_VOCABULARY_WORDS = 50_000
# The default model's embeddings of the built-in vocabulary.
BUILT_IN_EMBEDDINGS_FILE = files("es_acg.annotation") / "vocabulary.npz"

_MAX_FILE_CHARACTERS = 5_000_000
_HEADER = re.compile(r"(?:key ?)?words?|terms?|vocabulary|tags|labels|subjects|categories|classes", re.IGNORECASE)
# These may also be entries. They are headers only in the first row, or in a row with more cells than the first.
_AMBIGUOUS_HEADER = re.compile(r"tag|label|name|subject|category|class", re.IGNORECASE)
_MAX_TITLE_ROWS = 3
_LIST_MARKUP = re.compile(r"^(?:[-*•]|\d+[.)])\s+|[\"“”\[\]{}]")
_FORMAT_REMEDY = "Put one word or phrase on each line."

# The path of a file, or the words.
type VocabularySource = str | os.PathLike[str] | Iterable[str]


def read_built_in_vocabulary() -> list[str]:
    """Return the built-in words, in the order of the rows of `BUILT_IN_EMBEDDINGS_FILE`."""
    lines = files("es_acg.annotation").joinpath("vocabulary.txt").read_text(encoding="utf-8").splitlines()
    return [word.strip() for line in lines if not line.startswith("#") for word in line.split(",") if word.strip()]


def read_vocabulary(vocabulary: VocabularySource) -> list[str]:
    """Return the distinct words of `vocabulary` in their first spelling. They are sorted, so input order has no effect.

    Raises:
        InvalidInputError: The file is unreadable or ambiguous, or the words exceed a limit, or there are none.
    """
    if isinstance(vocabulary, str | os.PathLike):
        name = format_path(vocabulary)
        entries = _read_entries(Path(vocabulary).expanduser())
    else:
        name = "vocabulary"
        entries = [" ".join(word.split()) for word in vocabulary]
    words = {word.casefold(): word for word in reversed(entries) if word}
    if not words:
        raise InvalidInputError(f"{name} has no words. {_FORMAT_REMEDY}")
    if len(words) > MAX_VOCABULARY_WORDS:
        raise InvalidInputError(f"{name} has over {MAX_VOCABULARY_WORDS:,} words. Keep those that users search for.")
    for word in words.values():
        if len(word) > MAX_WORD_CHARACTERS:
            raise InvalidInputError(
                f"{name} has an entry of over {MAX_WORD_CHARACTERS} characters ({word[:30]}...). {_FORMAT_REMEDY}"
            )
    return [words[key] for key in sorted(words)]


def _read_entries(path: Path) -> list[str]:
    """Return the column under a header such as `word`, or without a header every cell that is not a number."""
    rows = _read_rows(path)
    for row_index, row in enumerate(rows[:-1][: _MAX_TITLE_ROWS + 1]):
        headers = [cell for cell in row if _HEADER.fullmatch(cell.rstrip(":"))]
        if not headers and (row_index == 0 or sum(map(bool, row)) > sum(map(bool, rows[0]))):
            headers = list(filter(_AMBIGUOUS_HEADER.fullmatch, row))
        if headers:
            logger.info("%s: reading the words from the column %r.", format_path(path), headers[0])
            column = row.index(headers[0])
            return [data_row[column] for data_row in rows[row_index + 1 :] if column < len(data_row)]
    rows = [[cell for cell in row if not re.fullmatch(r"[\d.,%\s]*", cell)] for row in rows]
    cell_counts = set(map(len, rows))
    if len(rows) > 2 and len(cell_counts) == 1 and cell_counts != {1}:
        raise InvalidInputError(
            f"{format_path(path)} has several columns of text. Put the header `word` above the vocabulary's column."
        )
    return [cell for row in rows for cell in row]


def _read_rows(path: Path) -> list[list[str]]:
    """Return the rows that are not empty, without comments, Excel's `sep=` line, list markup and padding."""
    with open_text_file(path) as stream:
        text = stream.read(_MAX_FILE_CHARACTERS + 1)
    if len(text) > _MAX_FILE_CHARACTERS or "\0" in text:
        raise InvalidInputError(
            f"{format_path(path)} is not a list of words. Use a UTF-8 text file of under 5 MB. {_FORMAT_REMEDY}"
        )
    lines = [line for line in text.splitlines() if not re.match(r"\s*(?:#(?:\s|#|$)|sep=.$)", line)]

    def is_delimiter_used(delimiter: str) -> bool:
        return delimiter == "," or any(delimiter in line.strip() for line in lines)

    delimiter = detect_delimiter("\t;|,", is_delimiter_used)
    rows = (
        [
            " ".join(_LIST_MARKUP.sub("", cell.strip(PADDING_CHARACTERS)).split())
            for cell in split_cells(line, delimiter)
        ]
        for line in lines
    )
    return list(filter(any, rows))


def encode_word(word: str, encoder: TextEncoder) -> QuantizedMatrix:
    """Embed `word` with `encoder` in a batch of one, so that the result is independent of other cache misses."""
    return quantize_rows(encoder.encode_texts([encoder.spec.build_label_prompt(word)])[0])


def load_word_embeddings(words: Sequence[str], encoder: TextEncoder, dimensions: int) -> WordEmbeddings:
    """Return the embeddings of `words`, each of length `dimensions`. `encoder` is slow, so they are cached on disk."""
    keys = [word.casefold() for word in words]
    vectors = _load_built_in_embeddings() if encoder.spec.name == DEFAULT_MODEL else {}
    cache_directory = read_settings().cache_directory / "words" / compute_digest(encoder.spec.name)
    for key in keys - vectors.keys():
        with suppress(OSError):
            vector = np.fromfile(cache_directory / compute_digest(key), np.int8)
            if len(vector) == dimensions:  # A killed process may have left a truncated file.
                vectors[key] = vector
    missing_keys = [key for key in keys if key not in vectors]
    if len(missing_keys) > 100:
        logger.info("Encoding %s new words. The results are cached.", f"{len(missing_keys):,}")
    for key in missing_keys:
        vectors[key] = encode_word(key, encoder)
        with suppress(OSError):
            cache_directory.mkdir(parents=True, exist_ok=True)
            vectors[key].tofile(cache_directory / compute_digest(key))
    return WordEmbeddings(np.array([vectors[key] for key in keys]), encoder.spec.logit_scale)


def _load_built_in_embeddings() -> dict[str, QuantizedMatrix]:
    with BUILT_IN_EMBEDDINGS_FILE.open("rb") as stream, np.load(stream) as arrays:
        return dict(zip(map(str.casefold, read_built_in_vocabulary()), arrays["codes"], strict=True))
