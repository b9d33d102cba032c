import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from es_acg.errors import InvalidInputError, SkipReason
from es_acg.sources.csv_file import write_csv
from es_acg.sources.reader import read_documents
from es_acg.sources.validation import InvalidRow

TABLE = [
    ["id", "image", "title", "tags", "year"],
    ["007", "a.jpg", 'A "cat", asleep\non a sofa', "cat; sofa", "2019"],
    ["8", "b.jpg", "Café", "", "2020"],
]
EXPECTED_ROWS = [
    {"id": "007", "image": "a.jpg", "title": 'A "cat", asleep\non a sofa', "tags": ["cat", "sofa"], "year": 2019},
    {"id": "8", "image": "b.jpg", "title": "Café", "year": 2020},
]


def format_table(table=TABLE, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(table)
    return stream.getvalue()


def format_column(cells, **dialect):
    return format_table([["image", "x"], *[["a.jpg", cell] for cell in cells]], **dialect)


def export_rows(rows):
    stream = io.StringIO()
    write_csv(lambda: iter(rows), stream)
    return stream.getvalue()


@pytest.fixture(scope="module")
def parse_csv(tmp_path_factory):
    """A function that returns the fields of each row of a CSV text, or the name and reason of an invalid row."""
    path = tmp_path_factory.mktemp("csv") / "rows.csv"

    def parse_text(text, vectors=None):
        path.write_bytes(text.encode())
        source = read_documents(path, vectors)
        rows = list(source.read_rows())
        assert source.count_rows() == len(rows)
        return [(row.name, row.error.reason) if isinstance(row, InvalidRow) else row.fields for row in rows]

    return parse_text


DIALECT_SAMPLES = {
    "commas": format_table(),
    "semicolons": format_table(delimiter=";"),
    "tabs": format_table(delimiter="\t"),
    "pipes": format_table(delimiter="|"),
    "declared delimiter": "\ufeffsep=:\r\n" + format_table(delimiter=":"),
    "all quoted": "\ufeff" + format_table(quoting=csv.QUOTE_ALL),
    "title": "Photos, 2024, all of them, as they are, by year, A to Z\nImage\n\n;;;;\n" + format_table(delimiter=";"),
    "blank rows": format_table([[], TABLE[0], [""] * 5, TABLE[1], [" "], TABLE[2], []]),
    "letter case": format_table([["ID", " Image", "TITLE ", "Tags", "year"], *TABLE[1:]]),
    "empty columns": format_table([["", *row, "", ""] for row in TABLE]),
    "concatenated files": format_table(TABLE[:2]) + "\ufeff" + format_table(TABLE[::2]),
    "irregular spacing": 'id, image, title, tags, year\r007, a.jpg, "A ""cat"", asleep\non a sofa", cat; sofa, 2019\r'
    '8, b.jpg, "Café" , , 2020',
}


@pytest.mark.parametrize("dialect", DIALECT_SAMPLES)
def test_csv_reader_with_any_dialect_returns_same_documents(parse_csv, dialect):
    assert parse_csv(DIALECT_SAMPLES[dialect]) == EXPECTED_ROWS


@pytest.mark.parametrize("text", ["Pictures\nimage\na.jpg\n", "image,title\na.jpg"])
def test_csv_reader_with_one_column_or_short_row_returns_document(parse_csv, text):
    assert parse_csv(text) == [{"image": "a.jpg"}]


def test_csv_reader_with_image_as_cell_value_does_not_use_row_as_header(parse_csv):
    with pytest.raises(InvalidInputError, match=r"no 'image' column \(found 'file', 'type'\)"):
        parse_csv("file,type\na.jpg,image\nb.jpg,image\n")
    rows = parse_csv("sku,type\n1,image\n2,text\n", np.eye(2))
    assert rows == [{"sku": 1, "type": "image"}, {"sku": 2, "type": "text"}]


@pytest.mark.parametrize(
    ("cells", "expected_values"),
    [
        (["1", "", "-20", "0"], [1, None, -20, 0]),
        (["10", "9.99", "1e-05"], [10.0, 9.99, 0.00001]),
        (["9,99", "1.234,5", "7"], [9.99, 1234.5, 7.0]),
        (["1,234.50", "2,000"], [1234.5, 2000.0]),
        (["5", "n/a", "NaN", "#DIV/0!"], [5, None, None, None]),
        (["TRUE", "false"], [True, False]),
    ],
)
def test_csv_reader_with_uniform_column_infers_type(parse_csv, cells, expected_values):
    rows = parse_csv(format_column(cells, delimiter=";"))
    assert repr([row.get("x") for row in rows]) == repr(expected_values)  # repr distinguishes 10 from 10.0.


@pytest.mark.parametrize(
    "cells",
    [
        ["NA", "NA"],
        ["00123", "456"],
        ["+4412345", "12"],
        ["12E3", "12"],
        ["12345678901234567890", "1"],
        ["1", "two"],
        ["[1]", "see above"],
    ],
)
def test_csv_reader_with_mixed_column_keeps_text(parse_csv, cells):
    assert [row["x"] for row in parse_csv(format_column(cells, delimiter=";"))] == cells


@pytest.mark.parametrize(
    ("cells", "expected_warning"),
    [(["1,234", "5"], "thousands or decimals"), (["38,40"], "one number or two"), (["1"] * 10 + ["ca. 5"], "line 12")],
)
def test_csv_reader_with_ambiguous_numbers_keeps_text_and_logs_cause(parse_csv, caplog, cells, expected_warning):
    assert [row["x"] for row in parse_csv(format_column(cells))] == cells
    assert expected_warning in caplog.text


def test_csv_reader_with_units_row_keeps_column_numeric(parse_csv):
    assert parse_csv("image,price\n,EUR\na.jpg,12.5\n") == [
        ("rows.csv:2", SkipReason.EMPTY_ROW),
        {"image": "a.jpg", "price": 12.5},
    ]


def test_csv_reader_with_invalid_rows_names_their_lines(parse_csv):
    assert parse_csv('id,image,title,n\n1,a.jpg,"two\nlines",1\n2,b.jpg,cat, asleep,2\nTotal,,,3\n') == [
        {"id": "1", "image": "a.jpg", "title": "two\nlines", "n": 1},
        ("rows.csv:4", SkipReason.TOO_MANY_CELLS),
        ("rows.csv:5", SkipReason.EMPTY_ROW),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('image,title\na.jpg,"cat\nb.jpg,dog\n', "line 2: a quote is not closed"),
        ('image,title\na.jpg,"cat\nb.jpg,"dog"\n', "line 2: a quote is not closed"),
        ("image,title,Title\n", "two columns named 'title'"),
        (",,\n,,\n", "no header"),
        ("image," + ",".join(map(str, range(1000))), "over 1000 columns"),
        ("image\na.jpg\n" + "x" * 8_000_000, "line 3: over 8 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_csv_reader_with_unparseable_file_raises_with_cause(parse_csv, text, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_csv(text)


def test_csv_reader_with_cell_over_default_field_size_limit_reads_it(parse_csv):
    (row,) = parse_csv("image,text\na.jpg," + "x" * 500_000)
    assert len(row["text"]) == 500_000


def test_write_csv_writes_plain_cells_that_round_trip(parse_csv):
    rows = [
        {"price": -1.5, "id": "1", "image": "a.jpg", "tags": ["dog", "red panda"], "color": "red", "new": True},
        {"id": "2", "tags": ["Paris, France"], "color": ["red", "blue"], "size": {"w": 2}, "acg": {"n": [1]}},
        {"id": "3", "image": "c.jpg", "price": 1e16},
    ]
    header, first_line, _, last_line = export_rows(rows).splitlines()
    assert header == "id,image,tags,acg,color,new,price,size"
    assert first_line == "1,a.jpg,dog; red panda,,red,true,-1.5,"
    assert last_line == "3,c.jpg,,,,,1e+16,"
    assert parse_csv(export_rows(rows)) == rows


@pytest.mark.parametrize("text", ["=1+1", "+49 30", "-dog", "@SUM(A1)", "\t=1", "\r=1", " =1", "'=1", "''=1"])
def test_write_csv_with_formula_text_escapes_it(parse_csv, text):
    row = {"id": text, "image": "a.jpg", "title": text, "tags": [text.strip(), "b"], text: text}
    cells = [cell for record in csv.reader(io.StringIO(export_rows([row]), newline="")) for cell in record]
    assert not [cell for cell in cells if cell.lstrip()[0] in "=+-@" or cell[0] in "\t\r"]
    assert parse_csv(export_rows([row])) == [row]


TEXTS = st.text("a1 ,;|'\"=-[]\r\n\t熊", min_size=1, max_size=6).map(str.strip).filter(bool)
ROWS = st.fixed_dictionaries(
    {"id": TEXTS, "image": TEXTS, "title": TEXTS, "tags": st.lists(TEXTS, min_size=1, max_size=3)},
    optional={"n": st.floats(-1e30, 1e30)},
)


@given(st.lists(ROWS, max_size=4))
def test_write_csv_with_arbitrary_rows_round_trips(parse_csv, rows):
    assert parse_csv(export_rows(rows)) == rows
