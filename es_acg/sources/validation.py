"""Validation and normalization of one row, from a file or from Python, into a `Document`."""

import ast
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID
lazy from urllib.request import url2pathname

import numpy as np

from es_acg.document import TEXT_FIELDS, Document, Json
from es_acg.errors import ItemError, SkipReason
from es_acg.utils.serialization import encode_json

MAX_ID_BYTES = 512
MAX_ROW_BYTES = 8_000_000
MAX_NESTING_DEPTH = 16

# The column in which `export` writes the features of a document. The readers do not interpret its content.
FEATURES_COLUMN = "acg"
TAG_COLUMNS = ("tags", "predicted_tags")
STANDARD_COLUMNS = ("id", "image", "page_url", *TEXT_FIELDS, *TAG_COLUMNS, FEATURES_COLUMN)
# A row with none of these columns, such as a spreadsheet's totals or units, is a document only if it has a vector.
CONTENT_COLUMNS = frozenset(STANDARD_COLUMNS) - {"id"}

_SURROGATE = re.compile("[\ud800-\udfff]")
_URL_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://|data:", re.IGNORECASE)
_PYTHON_STRING_LIST = re.compile(r"""\[(\s*('[^'\\\n]*'|"[^"\\\n]*")\s*(,|(?=\]))){1,1000}\]""")


@dataclass(frozen=True)
class InvalidRow:
    """A row, a file or a subdirectory that yields no document.

    Attributes:
        name: Its name in log messages, such as `photos.csv:12`.
        error: The reason.
    """

    name: str
    error: ItemError


def build_document(row: Mapping[Any, Any], base_directory: Path, name: str) -> Document:
    """Validate `row`, normalize its column names and values, and drop its empty cells.

    Args:
        row: The values by column name.
        base_directory: The directory against which a relative `image` path is resolved.
        name: The name of the row in log messages.

    Raises:
        ItemError: The row is invalid.
    """
    if not isinstance(row, Mapping):
        raise ItemError(SkipReason.ROW_NOT_OBJECT, f"found {type(row).__name__}")
    fields: Json = {}
    for key, cell in row.items():
        column = normalize_column_name(str(key))
        value = _coerce_field(column, _normalize_value(cell, MAX_NESTING_DEPTH))
        if value is not None and fields.setdefault(column, value) != value:
            raise ItemError(SkipReason.DUPLICATE_COLUMN, column)
    if len(encode_json(fields)) > MAX_ROW_BYTES:
        raise build_row_size_error()
    location = _resolve_location(fields["image"], base_directory) if "image" in fields else None
    return Document(fields, location, name=name)


def build_row_size_error() -> ItemError:
    """Return the error for a row that is larger than `MAX_ROW_BYTES`."""
    return ItemError(SkipReason.ROW_TOO_LARGE, f"over {MAX_ROW_BYTES // 10**6} MB")


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return the standard column for a `name` such as `Page URL`. Any other name keeps its spelling."""
    normalized_name = re.sub(r"[\s-]", "_", name.strip().lower())
    return normalized_name if normalized_name in STANDARD_COLUMNS else _replace_surrogates(name)


def parse_json(text: str) -> Any:
    """Parse `text` with the standard library, which accepts the NaN that pandas writes and keeps long integers exact.

    Raises:
        ItemError: `text` is not valid JSON, or is nested too deeply to parse.
    """
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise _build_depth_error() from None
    except ValueError as error:
        raise ItemError(SkipReason.INVALID_JSON, getattr(error, "msg", "a number is too long")) from None


def format_json(value: Any) -> str:
    """Return `value` as JSON text. A float from 1e16 up has a signed exponent, as in `1e+16`.

    The text of a number is stored in text fields and hashed, and a CSV cell is a number only with the sign.
    """
    if isinstance(value, float) and abs(value) >= 1e16:
        return repr(value)
    return encode_json(value).decode()


def parse_tags(value: Any) -> list[str]:
    """Return the non-empty tags in `value`, which is a list or a scalar.

    A string is a JSON or Python list, or else is split on the first of `;`, `|`, newline and `,` that it contains.

    Raises:
        ItemError: A tag is an object.
    """
    if isinstance(value, str):
        value = _split_tags(value.strip())
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict) for item in items):
        raise ItemError(SkipReason.INVALID_TAGS)
    return [tag for tag in map(str.strip, _flatten_to_strings(items)) if tag]


def _split_tags(text: str) -> Any:
    if text.startswith("["):
        with suppress(ItemError):
            return _normalize_value(parse_json(text), MAX_NESTING_DEPTH)
        if _PYTHON_STRING_LIST.fullmatch(text) and "\0" not in text:  # pandas writes a list to CSV in this form.
            return ast.literal_eval(text)
    return text.split(next((separator for separator in ";|\n" if separator in text), ","))


def _coerce_field(column: str, value: Any) -> Any:
    """Convert `value` to the type of `column`. An empty value gives None."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if column not in STANDARD_COLUMNS:
        return value
    if column in TAG_COLUMNS:
        return parse_tags(value) or None
    if column == "id":
        return _coerce_document_id(value)
    if column == FEATURES_COLUMN:
        if not isinstance(value, dict):
            raise ItemError(SkipReason.ACG_NOT_OBJECT, "the name is reserved for exported features; rename the column")
        return value
    if isinstance(value, str):
        return value
    if column == "image":
        raise ItemError(SkipReason.INVALID_IMAGE_LOCATION)
    return "\n".join(_flatten_to_strings(value)) or None


def _coerce_document_id(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ItemError(SkipReason.INVALID_ID)
    if isinstance(value, float) and value.is_integer():  # pandas converts 7 to 7.0 in a column with missing values.
        value = int(value)
    document_id = str(value)
    if len(document_id.encode()) > MAX_ID_BYTES:
        raise ItemError(SkipReason.ID_TOO_LONG, f"over {MAX_ID_BYTES} bytes")
    return document_id


def _flatten_to_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flatten_to_strings(item)
    elif value is not None:
        yield format_json(value)


def _normalize_value(value: Any, remaining_depth: int) -> Any:
    """Convert `value` to types and ranges that JSON, SQLite and an engine can all store."""
    if isinstance(value, str):
        return _replace_surrogates(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else str(Decimal(value))
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple | Mapping):
        if remaining_depth == 0:
            raise _build_depth_error()
        if isinstance(value, Mapping):
            return {
                _replace_surrogates(str(key)): _normalize_value(item, remaining_depth - 1)
                for key, item in value.items()
            }
        return [_normalize_value(item, remaining_depth - 1) for item in value]
    return _normalize_value(_convert_to_builtin(value), remaining_depth)


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):  # The missing values of pandas.
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, os.PathLike | UUID):
        return str(value)
    raise ItemError(SkipReason.UNSERIALIZABLE_VALUE, f"JSON has no {type(value).__name__}")


def _build_depth_error() -> ItemError:
    return ItemError(SkipReason.ROW_TOO_DEEP, f"over {MAX_NESTING_DEPTH} levels")


def _replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, which remains where text was truncated inside an emoji, with U+FFFD."""
    return str(text) if text.isascii() else _SURROGATE.sub("\ufffd", str(text))


def _resolve_location(image: str, base_directory: Path) -> str:
    """Return `image` as an absolute path, or as a URL with a lowercase scheme."""
    path = image.strip()
    if scheme := _URL_SCHEME.match(path):
        if scheme[0].lower() != "file://":
            return scheme[0].lower() + path[scheme.end() :]
        with suppress(ValueError):
            path = url2pathname(urlsplit(path).path)
    if "\0" in path:
        raise ItemError(SkipReason.INVALID_IMAGE_LOCATION, "it contains a NUL character")
    # os.path is used because pathlib would take longer than the rest of the row's validation.
    if "\\" in path and not os.path.lexists(os.path.join(base_directory, path)):  # noqa: PTH118
        path = path.replace("\\", "/")
    if path.startswith("~/"):
        path = os.path.expanduser(path)  # noqa: PTH111
    return os.path.abspath(os.path.join(base_directory, path))  # noqa: PTH100, PTH118
