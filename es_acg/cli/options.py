"""Argument types and options that several commands share."""

import argparse
import json
import math
from collections.abc import Callable

from es_acg.document import Json


def build_number_parser[Number: (int, float)](
    number_type: type[Number], minimum: float, maximum: float = math.inf
) -> Callable[[str], Number]:
    """Return an argparse type that accepts a `number_type` from `minimum` to `maximum`, inclusive."""

    def parse_number(text: str) -> Number:
        value = number_type(text)
        if not minimum <= value <= maximum:
            allowed_range = f"from {minimum} to {maximum}" if maximum < math.inf else f"{minimum} or more"
            raise argparse.ArgumentTypeError(f"must be {allowed_range} (got {text})")
        return value

    parse_number.__name__ = "number"  # argparse prints "invalid number value".
    return parse_number


def add_slice_option(parser: argparse.ArgumentParser) -> None:
    """Add `--slice` to `parser`."""
    parser.add_argument(
        "--slice", type=_parse_slice, default=(1, 1), metavar="I/N", help="process partition I of N (I from 1)"
    )


def add_bulk_options(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the options of a job that scans and updates a live index."""
    parser.add_argument("--query", type=_parse_query, metavar="JSON", help="only the documents that match this query")
    parser.add_argument(
        "--max-rate", type=build_number_parser(float, 0.01), metavar="N", help="at most N documents a second"
    )
    parser.add_argument("--dry-run", action="store_true", help="report what would be written, and write nothing")
    parser.add_argument("--undo", action="store_true", help="remove what this command wrote")
    add_slice_option(parser)


def _parse_slice(text: str) -> tuple[int, int]:
    part, _, count = text.partition("/")
    if not (part.isdecimal() and count.isdecimal() and 1 <= int(part) <= int(count)):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 1 to N, such as 2/4 (got {text})")
    return int(part), int(count)


def _parse_query(text: str) -> Json:
    """Accept a query, or a request body that has one under `query`."""
    try:
        body = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise argparse.ArgumentTypeError('must be an object, such as {"term": {"site": "example.org"}}')
    query: Json = body.get("query", body)
    return query
