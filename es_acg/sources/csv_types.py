"""Type inference for CSV columns, and conversion between cells and values."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from es_acg.errors import ItemError
from es_acg.sources.files import PADDING_CHARACTERS
from es_acg.sources.validation import TAG_COLUMNS, format_json, parse_json, parse_tags

# The start of a cell that a spreadsheet program would evaluate, after any apostrophes that escape it.
_FORMULA_PREFIX = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r\n])")
_MISSING_VALUE = re.compile(r"nan|n/?a|null|none|-?inf|[-–—]|#n/a|#(?:div/0|value|ref|num)!|#name\?", re.IGNORECASE)
_INTEGER_PATTERN = re.compile("-?(?:0|[1-9][0-9]{0,18})")
# One other cell after this many numbers is probably a typing error, and is logged.
_MIN_NUMBERS_FOR_WARNING = 10


class CellType(NamedTuple):
    """A type that a column has if all of its cells match.

    Attributes:
        matches: Returns a true value if a cell is of this type.
        parse: Converts a matching cell to its value.
    """

    matches: Callable[[str], object]
    parse: Callable[[str], Any]


def _parse_json_container(cell: str) -> Any:
    """Return the JSON array or object in `cell`, or None if it contains neither."""
    with suppress(ItemError):
        if cell[0] in "[{":
            return parse_json(cell)
    return None


def _is_int64(cell: str) -> bool:
    return bool(_INTEGER_PATTERN.fullmatch(cell)) and abs(int(cell)) < 2**63


def _build_decimal_type(decimal_mark: str, thousands_separators: str) -> CellType:
    """Return a type that parses integers as floats too.

    An engine maps a field by its first value. If that were an integer, it would truncate the later fractions.
    """
    integer_part = r"0|[1-9][0-9]{0,17}"
    if thousands_separators:
        integer_part += rf"|[1-9][0-9]{{0,2}}(?:[{thousands_separators}][0-9]{{3}}){{1,4}}"
    pattern = re.compile(rf"-?(?:{integer_part})(?:[{decimal_mark}][0-9]+)?(?:[eE][-+][0-9]{{1,3}})?")
    translation = str.maketrans(decimal_mark, ".", thousands_separators)
    return CellType(pattern.fullmatch, lambda cell: float(cell.translate(translation)))


_INTEGER = CellType(_is_int64, int)
_DECIMAL = _build_decimal_type(".", "")
_BOOLEAN = CellType(lambda cell: cell.lower() in ("true", "false"), lambda cell: cell.lower() == "true")
_JSON_CONTAINER = CellType(lambda cell: _parse_json_container(cell) is not None, _parse_json_container)
_DECIMAL_COMMA = _build_decimal_type(",", ". \xa0\u202f")
_GROUPED_DECIMAL = _build_decimal_type(".", ",'’ \xa0\u202f")


class ColumnParser:
    """Infers the type of one column from all of its cells, and then parses them."""

    def __init__(self) -> None:
        # In order of precedence. A column for which none remains is text.
        self._candidate_types = [_INTEGER, _DECIMAL, _BOOLEAN, _JSON_CONTAINER, _DECIMAL_COMMA, _GROUPED_DECIMAL]
        self._value_count = 0
        self._ambiguity = ""

    def observe_cell(self, cell: str, line_number: int) -> None:
        """Discard the candidate types that `cell` does not match. `line_number` is used in the warning."""
        if self._candidate_types and not _MISSING_VALUE.fullmatch(cell):
            matching_types = [cell_type for cell_type in self._candidate_types if cell_type.matches(cell)]
            if (
                not matching_types
                and _DECIMAL in self._candidate_types
                and self._value_count >= _MIN_NUMBERS_FOR_WARNING
            ):
                self._ambiguity = f"line {line_number} has {cell[:40]!r} among its numbers"
            self._candidate_types = matching_types
            self._value_count += 1

    def resolve_type(self, delimiter: str) -> str:
        """Choose the type, given the file's `delimiter`. Return why a column of apparent numbers is text, or ""."""
        if self._candidate_types == [_DECIMAL_COMMA, _GROUPED_DECIMAL]:
            self._ambiguity = "a comma such as that in 1,234 may mark thousands or decimals"
        # In a comma-delimited file, 38,40 is a list of two sizes as often as it is one number.
        elif self._candidate_types == [_DECIMAL_COMMA] and delimiter == ",":
            self._ambiguity = "a cell such as 38,40 may be one number or two"
        if self._ambiguity or not self._value_count:
            self._candidate_types = []
        return self._ambiguity

    def parse_cell(self, cell: str) -> Any:
        """Convert a non-empty `cell` to the resolved type. In a typed column, a marker such as `n/a` gives None."""
        if self._candidate_types:
            return None if _MISSING_VALUE.fullmatch(cell) else self._candidate_types[0].parse(cell)
        # Some cells of a text column may have several values, as a JSON array of strings.
        return (cell.startswith('["') and _parse_json_container(cell)) or cell


def trim_cell(cell: str) -> str:
    """Remove the apostrophe with which `format_cell` escapes a formula from `cell`, or else its padding."""
    return cell[1:] if cell[:1] == "'" and _FORMULA_PREFIX.match(cell) else cell.strip(PADDING_CHARACTERS)


def format_cell(column: str, value: Any) -> str:
    """Return a cell of `column` that parses back to `value`, and that no spreadsheet program evaluates as a formula."""
    if value is None:
        return ""
    if column in TAG_COLUMNS and isinstance(value, list) and all(isinstance(tag, str) for tag in value):
        joined_tags = "; ".join(value)
        with suppress(ItemError):
            if parse_tags(joined_tags) == value:
                value = joined_tags
    if not isinstance(value, str):
        return format_json(value)
    return "'" + value if _FORMULA_PREFIX.match(value) else value
