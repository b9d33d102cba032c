import csv

import pytest

from es_acg.sources.csv_dialect import detect_delimiter, split_cells, split_trimmed_cells


@pytest.mark.parametrize(("line", "expected"), [("a;b;c,d", ";"), ("a;b,c", ","), ("a", ",")])
def test_detect_delimiter_returns_first_with_highest_score(line, expected):
    assert detect_delimiter(",;\t", line.count) == expected


@pytest.mark.parametrize(
    ("line", "expected"), [('a, "b, c"', ["a", "b, c"]), ('"a" b,"c', ["a b", "c"]), ("a,,", ["a", "", ""]), ("", [])]
)
def test_split_cells_tolerates_spaces_and_misplaced_quotes(line, expected):
    assert split_cells(line, ",") == expected


@pytest.mark.parametrize(
    ("line", "delimiter", "expected"),
    [
        ("q1  0\ta", " ", ["q1", "0", "a"]),
        ('"q 1"   0', " ", ["q 1", "0"]),
        ('q1\t"red car"', "\t", ["q1", '"red car"']),
        ('q1\t"red, white"\t\t', "\t", ["q1", "red, white"]),
        ('q1;"red" car', ";", ["q1", '"red" car']),
    ],
)
def test_split_trimmed_cells_keeps_literal_quotes(line, delimiter, expected):
    assert split_trimmed_cells(line, delimiter) == expected


def test_split_cells_raises_field_size_limit_and_never_lowers_it():
    original_limit = csv.field_size_limit(1000)
    try:
        assert split_cells("x" * 200_000, ",") == ["x" * 200_000]
        csv.field_size_limit(2**30)
        split_cells("a", ",")
        assert csv.field_size_limit() == 2**30
    finally:
        csv.field_size_limit(original_limit)
