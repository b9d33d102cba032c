"""Parses the clauses that are evaluated on a document's source, and validates the parts of any clause."""

import operator
from collections.abc import Callable
from typing import Any

from es_acg.document import Json, get_field_values
from es_acg.errors import InvalidRequestError

_RANGE_OPERATORS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}

type Predicate = Callable[[Any], bool]


def build_unsupported_error(description: str) -> InvalidRequestError:
    """Return the error for the unsupported part of a request that `description` names."""
    return InvalidRequestError(
        f"The embedded index does not support {description}. It accepts match, multi_match, bool, constant_score, "
        "term, terms, range, exists, ids, match_all and match_none. Use Elasticsearch or OpenSearch for more."
    )


def build_field_predicate(field: str, matches_value: Predicate) -> Predicate:
    """Return a predicate on a source, which is true if any value of its `field` satisfies `matches_value`."""
    path = field.removesuffix(".keyword")
    return lambda source: any(map(matches_value, get_field_values(source, path)))


def combine_predicates(required: list[Predicate], excluded: list[Predicate]) -> Predicate:
    """Return a predicate that is true if all of `required` are, and none of `excluded`."""
    if len(required) == 1 and not excluded:
        return required[0]
    expectations = [(predicate, True) for predicate in required] + [(predicate, False) for predicate in excluded]
    return lambda source: all(predicate(source) is expected for predicate, expected in expectations)


def parse_terms(clause_type: str, operand: Any) -> list[str | float]:
    """Return the values in `operand`, the entry for the field of a `term` or `terms` clause (`clause_type`)."""
    if clause_type == "term":
        operand = [validate_options(operand, "term", {"value"}).get("value") if isinstance(operand, dict) else operand]
    if not isinstance(operand, list) or not all(isinstance(term, str | int | float) for term in operand):
        raise build_unsupported_error(f"[{clause_type}] with anything but scalar values")
    return operand


def build_terms_predicate(terms: list[str | float]) -> Predicate:
    """Return a predicate on a value, which is true if it equals one of `terms`. A string may spell a number."""
    keywords = set(map(format_keyword, terms))
    numbers = set(map(parse_number, terms)) - {None}
    return lambda value: value in numbers if type(value) in (int, float) else format_keyword(value) in keywords


def parse_range(body: Any) -> Predicate:
    """Return a predicate on a value, which is true if it is within the bounds in `body`.

    Numbers are compared as numbers, and all other values as strings, which is correct for ISO dates.
    """
    bounds = []
    for name, bound in validate_options(body, "range", set(_RANGE_OPERATORS)).items():
        if bound is None:
            continue
        if not isinstance(bound, str | int | float) or str(bound).startswith("now") or "||" in str(bound):
            raise build_unsupported_error(f"[range] with the bound [{bound}]")
        bounds.append((_RANGE_OPERATORS[name], format_keyword(bound), parse_number(bound)))

    def is_in_range(value: Any) -> bool:
        if type(value) in (int, float):
            return all(number is not None and compare(value, number) for compare, _, number in bounds)
        return all(compare(format_keyword(value), keyword) for compare, keyword, _ in bounds)

    return is_in_range


def format_keyword(value: Any) -> str:
    """Return `value` as an engine stores it in a `keyword` field."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_number(value: Any) -> float | None:
    """Return the number that `value` is or spells, or None."""
    try:
        return value if isinstance(value, int) else float(value)
    except TypeError, ValueError:
        return None


def get_single_entry(node: Any, description: str) -> tuple[str, Any]:
    """Return the only key of `node` and its value. An error names `node` by `description`."""
    if not isinstance(node, dict) or len(node) != 1:
        actual_keys = f", not [{', '.join(node)}]" if isinstance(node, dict) else ""
        raise InvalidRequestError(f"{description} must be an object with one key{actual_keys}.")
    return next(iter(node.items()))


def validate_options(node: Any, clause_type: str, supported_keys: set[str]) -> Json:
    """Return `node`, the body of a clause of `clause_type`, if it is an object with only `supported_keys`."""
    if not isinstance(node, dict):
        raise build_unsupported_error(f"[{clause_type}] that is not an object")
    if unsupported_keys := node.keys() - supported_keys:
        raise build_unsupported_error(f"[{min(unsupported_keys)}] in [{clause_type}]")
    return node
