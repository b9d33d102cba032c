"""An interrupted `es-acg index` loses no data, and the next run completes it."""

import random
import resource
import subprocess
import sys
import time
from typing import NamedTuple

import pytest

import es_acg
from tests.support.samples import generate_dataset, write_dataset


class ReferenceRun(NamedTuple):
    snapshot: tuple
    duration_seconds: float


def start_indexing(target, source_arguments):
    command = [sys.executable, "-m", "es_acg", "index", "--index", target, *source_arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def read_snapshot(target):
    with es_acg.open_index(target) as index:
        return list(es_acg.export(index)), index.storage.get_metadata(), es_acg.Reranker(index).search("dog").total


@pytest.fixture(scope="module")
def source_arguments(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("source"), *generate_dataset(4000, 8))


@pytest.fixture(scope="module")
def reference_run(source_arguments, tmp_path_factory):
    """The result and duration of an uninterrupted run."""
    target = tmp_path_factory.mktemp("reference") / "reference.db"
    start_time = time.monotonic()
    assert start_indexing(target, source_arguments).wait() == 0
    duration_seconds = time.monotonic() - start_time
    return ReferenceRun(read_snapshot(target), duration_seconds)


def test_index_after_twenty_kills_matches_reference(index_target, source_arguments, reference_run):
    generator = random.Random(1)
    for fraction in sorted(generator.uniform(0.2, 1.1) for _ in range(20)):
        process = start_indexing(index_target, source_arguments)
        time.sleep(fraction * reference_run.duration_seconds)
        process.kill()
        process.wait()
    assert start_indexing(index_target, source_arguments).wait() == 0
    assert read_snapshot(index_target) == reference_run.snapshot


def test_index_with_two_concurrent_writers_matches_reference(index_target, source_arguments, reference_run):
    processes = [start_indexing(index_target, source_arguments) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_snapshot(index_target) == reference_run.snapshot


def test_index_after_full_disk_resumes_and_matches_reference(tmp_path, source_arguments, reference_run, run_cli):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    target = tmp_path / "photos.db"
    arguments = "index", "--index", target, *source_arguments
    assert "disk space" in run_cli(*arguments, exit_code=1, preexec_fn=limit_file_size).stderr
    assert "unchanged" in run_cli(*arguments).stdout
    assert read_snapshot(target) == reference_run.snapshot
