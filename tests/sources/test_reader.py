import os
import tracemalloc

import numpy as np
import pytest

from es_acg.errors import InvalidInputError, SkipReason
from es_acg.sources.reader import read_documents
from es_acg.sources.validation import InvalidRow

JSON_LINES = '{"id": 1, "image": "a.jpg", "title": "Café\u2028bar"}\n{"id": 2, "image": "b.jpg"}\n'


@pytest.fixture
def write_source(tmp_path):
    def write_file(content, file_name="rows.jsonl"):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        JSON_LINES.rstrip(),
        "\ufeff" + JSON_LINES.replace("\n", "\r\n") + "\x1a",
        JSON_LINES.replace("\n", "\r"),
        "\n" + JSON_LINES.replace("\n", "\n \n\ufeff"),
        JSON_LINES.replace('"image"', '"Image"'),
    ],
)
@pytest.mark.parametrize("file_name", ["rows.jsonl", "rows.txt"])
def test_read_documents_with_json_lines_variants_returns_same_documents(write_source, content, file_name, tmp_path):
    source = read_documents(write_source(content, file_name))
    expected = [{"id": "1", "image": "a.jpg", "title": "Café\u2028bar"}, {"id": "2", "image": "b.jpg"}]
    for _ in range(2):
        assert [document.fields for document in source] == expected
    assert (source.count_rows(), source.dimensions, source.origin) == (2, None, str(tmp_path / file_name))


def test_read_documents_with_symlinked_file_resolves_images_against_link(write_source, tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/link.jsonl").symlink_to(write_source(JSON_LINES))
    monkeypatch.chdir(tmp_path)
    source = read_documents("set/link.jsonl")
    monkeypatch.chdir("/")
    assert source.origin == str(tmp_path / "rows.jsonl")
    assert next(iter(source)).location == str(tmp_path / "set/a.jpg")


def test_read_documents_with_invalid_rows_keeps_vectors_aligned(write_source, caplog):
    lines = [
        '{"id": 0}',
        "",
        '{"id": 1, "image": ',
        '"text"',
        '{"x": ' + "[" * 100_000,
        '{"text": "' + "x" * 17_000_000 + '"}',
        '{"x": ' + "9" * 5000 + "}",
        '{"id": 123456789012345678901234567890, "price": NaN}',
    ]
    source = read_documents(write_source("\n".join(lines)), np.eye(7))
    assert [(row.name, row.error.reason) for row in source.read_rows() if isinstance(row, InvalidRow)] == [
        ("rows.jsonl:3", SkipReason.INVALID_JSON),
        ("rows.jsonl:4", SkipReason.ROW_NOT_OBJECT),
        ("rows.jsonl:5", SkipReason.ROW_TOO_DEEP),
        ("rows.jsonl:6", SkipReason.ROW_TOO_LARGE),
        ("rows.jsonl:7", SkipReason.INVALID_JSON),
    ]
    valid_rows = [(document.fields, document.vector.argmax()) for document in source]
    assert valid_rows == [({"id": "0"}, 0), ({"id": "123456789012345678901234567890"}, 6)]
    assert "Skipped rows.jsonl:3: not valid JSON" in caplog.text


def test_read_documents_with_zero_or_non_finite_vector_returns_no_vector(write_source, tmp_path):
    np.save(tmp_path / "v.npy", np.array([[0, 0], [1, np.nan], [np.inf, 1], [3, 4]], np.float16))
    source = read_documents(write_source("Title\nid,text\n1,a\n\n2,b\n,\n3,c\n4,d\n", "rows.csv"), tmp_path / "v.npy")
    *first_documents, last_document = source
    assert [document.vector for document in first_documents] == [None] * 3
    assert (source.dimensions, last_document.vector.dtype, last_document.vector.tolist()) == (2, np.float32, [3, 4])


def test_read_documents_with_exported_row_requires_no_image(write_source):
    (document,) = read_documents(write_source('{"id": "a", "acg": {"n": 1}}'))
    assert document.fields == {"id": "a", "acg": {"n": 1}}


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.jsonl", (JSON_LINES * 5000).encode() + b'{"title": "Caf\xe9"}', "not UTF-8"),
        ("a.csv", b"image\n" + b"a.jpg\n" * 20000 + b"caf\xe9.jpg\n", "not UTF-8"),
        ("a.jsonl", JSON_LINES.encode("utf-16"), "not UTF-8"),
        ("a.csv", "image\na.jpg".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"url": "a.jpg"}', r"no 'image' column \(found 'url'\)"),
        ("a.json", '[\n{"image": "a.jpg"},\n{"image": "b.jpg"}\n]', "one object on each line"),
        ("a.json", '{\n"image": "a.jpg"\n}', "one object on each line"),
        ("a.jsonl", "\ufeff\n", "is empty"),
        ("a.xlsx", "PK", "Save its sheet as CSV"),
    ],
    ids=lambda value: value[:12],
)
def test_read_documents_with_unusable_file_raises_before_iteration(write_source, file_name, content, message):
    with pytest.raises(InvalidInputError, match=message):
        read_documents(write_source(content, file_name))


@pytest.mark.parametrize(
    ("source", "message"), [("missing.csv", "No such file"), ("fifo", "pipe"), ("", "empty string")]
)
def test_read_documents_without_regular_file_raises(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo")
    with pytest.raises(InvalidInputError, match=message):
        read_documents(source)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.ones((3, 4)), "has 3 rows, but the source has 2"),
        (np.ones(2), r"shape \(2,\)"),
        (np.ones((2, 0)), r"shape \(2, 0\)"),
        (np.ones((2, 16_385), np.int8), "16,385 dimensions"),
        (np.array([["a"], ["b"]]), "Pass numbers"),
        (np.array([[1], [2, 3]], object), "Pickled"),
    ],
)
def test_read_documents_with_invalid_vectors_raises(write_source, tmp_path, vectors, message):
    np.save(tmp_path / "v.npy", vectors)
    with pytest.raises(InvalidInputError, match=message):
        read_documents(write_source(JSON_LINES), tmp_path / "v.npy")


@pytest.mark.parametrize("file_size", [0, 20, 140])
def test_read_documents_with_truncated_vector_file_raises(write_source, tmp_path, file_size):
    np.save(tmp_path / "v.npy", np.ones((2, 4)))
    os.truncate(tmp_path / "v.npy", file_size)
    with pytest.raises(InvalidInputError, match="not a complete"):
        read_documents(write_source(JSON_LINES), tmp_path / "v.npy")


@pytest.mark.parametrize("new_content", [JSON_LINES * 2, JSON_LINES[:20]])
def test_source_iteration_after_row_count_changes_raises(write_source, new_content):
    source = read_documents(write_source(JSON_LINES), np.eye(2))
    write_source(new_content)
    with pytest.raises(InvalidInputError, match="has changed"):
        list(source)


@pytest.mark.parametrize(
    ("file_name", "header", "row_template"),
    [("a.jsonl", "", '{{"image": "a.jpg", "text": "{}"}}\n'), ("a.csv", "image,text\n", "a.jpg,{}\n")],
)
def test_source_iteration_streams_rows_and_vectors(write_source, tmp_path, file_name, header, row_template):
    path = write_source(header + row_template.format("x" * 4000) * 2000, file_name)
    np.save(tmp_path / "v.npy", np.ones((2000, 1000), np.float32))
    tracemalloc.start()
    row_count = sum(1 for _ in read_documents(path, tmp_path / "v.npy"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert row_count == 2000
    assert peak_bytes < 3_000_000  # Each file is 8 MB.
