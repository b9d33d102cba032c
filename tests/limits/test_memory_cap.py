"""Input over a limit is rejected with a clear message, by a process whose memory cap is too small to load it."""

import resource
import struct
import zlib

import numpy as np
import pytest

import es_acg
from tests.support.samples import add_rows, create_populated_index, generate_dataset
from tests.support.websites import Response, build_endless_route

MEMORY_CAP_BYTES = 700 * 2**20
EVALUATE_OPTIONS = "--queries", "queries.tsv", "--qrels", "qrels"


@pytest.fixture
def run_capped_cli(run_cli, tmp_path, monkeypatch):
    """A function that runs a command with the memory cap and 60 s of CPU time, and returns its stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("ES_ACG_CACHE", str(tmp_path))

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    return lambda *arguments, exit_code: run_cli(*arguments, exit_code=exit_code, preexec_fn=set_resource_limits).stderr


def write_sparse_file(path, prefix, size=MEMORY_CAP_BYTES):
    with path.open("wb") as file:
        file.write(prefix)
        file.truncate(size)


def build_pixel_bomb():
    def build_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + build_chunk(header) + build_chunk(b"IDAT" + zlib.compress(bytes(10**6)))


@pytest.mark.parametrize(
    ("prefix", "arguments", "exit_code", "expected_message"),
    [
        (b'{"image": "a.jpg"}\n{"text": "', ["index", "huge"], 0, "row too large: over 8 MB"),
        (b"image,text\na.jpg,", ["index", "huge"], 1, "line 2: over 8 MB"),
        (b"dog\n", ["annotate", "--vocabulary", "huge"], 1, "under 5 MB"),
        (b"1\tdog", ["evaluate", *EVALUATE_OPTIONS, "--queries", "huge"], 1, "huge is larger than 250 MB"),
        (b"1 0 p0 1", ["evaluate", *EVALUATE_OPTIONS, "--qrels", "huge"], 1, "huge is larger than 250 MB"),
        (b'{"query"', ["evaluate", *EVALUATE_OPTIONS, "--request", "huge"], 1, "huge is larger than 10 MB"),
    ],
)
def test_oversized_text_file_is_rejected(run_capped_cli, tmp_path, prefix, arguments, exit_code, expected_message):
    write_sparse_file(tmp_path / "huge", prefix)
    (tmp_path / "queries.tsv").write_text("1\tdog\n")
    (tmp_path / "qrels").write_text("1 0 p0 1\n")
    with create_populated_index("embedded", tmp_path, size=30) as target:
        assert expected_message in run_capped_cli(
            *arguments, "--index", "new.db" if "index" in arguments else target, exit_code=exit_code
        )


def test_index_skips_oversized_files_in_a_directory(run_capped_cli, tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    (directory / "bomb.png").write_bytes(build_pixel_bomb())
    write_sparse_file(directory / "huge.jpg", b"\xff\xd8\xff", 3 * 2**30)
    write_sparse_file(directory / "huge.txt", b"A caption")
    np.save("vectors.npy", np.eye(2))
    stderr = run_capped_cli("index", directory, "--vectors", "vectors.npy", exit_code=0)
    assert "too many pixels" in stderr
    assert "huge.txt: file too large: over 4 MB" in stderr


def test_crawl_skips_oversized_responses(run_capped_cli, website):
    compressor = zlib.compressobj(1, wbits=31)
    gzip_bomb = b"".join(compressor.compress(bytes(2**20)) for _ in range(MEMORY_CAP_BYTES >> 20)) + compressor.flush()
    website.add_page("/", "packed", "bomb", "endless", links=["/tags"])
    website.routes["/packed.jpg"] = Response(200, {"Content-Encoding": "gzip"}, gzip_bomb)
    website.routes |= {
        "/bomb.jpg": build_pixel_bomb(),
        "/endless.jpg": build_endless_route(bytes(2**16)),
        "/tags": "<b>" * 3_000_000,
    }
    stderr = run_capped_cli("crawl", website.url, "--no-vectors", "--delay", 0, exit_code=0)
    assert (stderr.count("too large"), stderr.count("too many pixels")) == (3, 1)


def test_index_accepts_max_dimensions_and_rejects_more(run_capped_cli, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "dog"}\n' * 300)
    for dimensions in 16_385, 16_384:
        np.save(f"{dimensions}.npy", np.random.default_rng(0).normal(size=(300, dimensions)))
    assert "the limit is 16,384" in run_capped_cli("index", "rows.jsonl", "--vectors", "16385.npy", exit_code=1)
    assert not run_capped_cli("index", "rows.jsonl", "--vectors", "16384.npy", exit_code=0)
    with es_acg.open_index(tmp_path / "other.db") as index:
        assert add_rows(index, *generate_dataset(3, 16_385)).skipped == {"vector too wide": 3}
