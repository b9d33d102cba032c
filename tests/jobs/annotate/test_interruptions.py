"""A run that is killed, runs concurrently with another, or cannot write, loses no data."""

import multiprocessing
import random
import resource
import time
import weakref

import pytest

import es_acg
from es_acg.annotation.options import ModelOptions
from es_acg.cli.main import main
from es_acg.errors import IndexUnavailableError
from es_acg.jobs.annotate.job import AnnotateOptions, run_annotate_job
from es_acg.report import Report
from tests.support.engines import parametrize_engines
from tests.support.predictions import read_predicted_tags, read_sources
from tests.support.samples import add_rows, generate_dataset

DOCUMENT_COUNT = 2200
TAGGED_COUNT = 60
PRELOADED_MODULES = [
    "pytest",
    "es_acg.api",
    "es_acg.cli.console",
    "es_acg.cli.main",
    "es_acg.jobs.annotate.job",
    "es_acg.storage.engine.index",
    "es_acg.storage.engine.transport",
    "es_acg.storage.sqlite.index",
]
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def start_command(index_target):
    """Start `es-acg annotate` in a process with preloaded modules, so that a kill interrupts the job itself."""
    process = PROCESS_CONTEXT.Process(target=main, args=[["annotate", "--index", index_target]])
    process.start()
    return process


def populate_index(index, document_count=DOCUMENT_COUNT):
    rows, vectors = generate_dataset(document_count, 8)
    add_rows(index, rows[:TAGGED_COUNT] + [{"id": row["id"]} for row in rows[TAGGED_COUNT:]], vectors)


@pytest.fixture(scope="module")
def expected_sources(tmp_path_factory):
    """The documents after one uninterrupted run."""
    with es_acg.open_index(tmp_path_factory.mktemp("reference") / "photos.db") as index:
        populate_index(index)
        es_acg.annotate(index)
        return read_sources(index)


@pytest.mark.parametrize("index_target", ["embedded", "os3"], indirect=True)
def test_annotate_after_twenty_kills_matches_uninterrupted_run(index_target, expected_sources):
    with es_acg.open_index(index_target) as index:
        start_command(index_target + "-missing").join()  # Starts the fork server before a run is timed.
        populate_index(index)
        start_time = time.monotonic()
        start_command(index_target).join()
        run_seconds = time.monotonic() - start_time
        assert es_acg.annotate(index, undo=True).done == {"cleared": DOCUMENT_COUNT - TAGGED_COUNT}
        generator = random.Random(1)
        for kill_delay in sorted(generator.uniform(0, 0.9) * run_seconds for _ in range(20)):
            process = start_command(index_target)
            process.join(kill_delay)
            process.kill()
            process.join()
        start_command(index_target).join()
        assert read_sources(index) == expected_sources


@pytest.mark.parametrize("index_target", ["embedded", "os3"], indirect=True)
def test_two_concurrent_runs_match_single_run(index_target, expected_sources):
    with es_acg.open_index(index_target) as index:
        populate_index(index)
        for process in [start_command(index_target), start_command(index_target)]:
            process.join()
        assert read_sources(index) == expected_sources
        assert not es_acg.annotate(index).done["annotated"]


@parametrize_engines("es9", "os3")
@pytest.mark.parametrize("block", ["write", "read_only_allow_delete"])
def test_annotate_on_blocked_index_names_cause_and_resumes(engine, block, disable_retry_delays):
    index_name = engine.create_index_name()
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        populate_index(index, 100)
        sources_before = read_sources(index)
        engine.send_request("PUT", f"{index_name}/_settings", {f"index.blocks.{block}": True})
        with pytest.raises(IndexUnavailableError, match="is blocked"):
            es_acg.annotate(index)
        assert read_sources(index) == sources_before
        engine.send_request("PUT", f"{index_name}/_settings", {f"index.blocks.{block}": False})
        es_acg.annotate(index)
        assert len(read_predicted_tags(index)) == 40


def test_annotate_on_full_disk_names_cause_and_resumes(empty_index, tmp_path, run_cli, expected_sources):
    populate_index(empty_index)
    path = tmp_path / "photos.db"
    max_file_bytes = path.stat().st_size

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    assert "disk space" in run_cli("annotate", "--index", path, exit_code=1, preexec_fn=limit_file_size).stderr
    es_acg.annotate(empty_index)
    assert read_sources(empty_index) == expected_sources


def test_annotate_keeps_bounded_number_of_documents_in_memory(empty_index, monkeypatch):
    populate_index(empty_index, 8000)
    scan_documents = empty_index.storage.scan_documents
    live_documents = weakref.WeakValueDictionary()
    live_counts = []

    def scan_and_track_documents(*arguments):
        for document in scan_documents(*arguments):
            live_documents[document.document_id] = document
            live_counts.append(len(live_documents))
            yield document

    monkeypatch.setattr(empty_index.storage, "scan_documents", scan_and_track_documents)
    report = Report()
    run_annotate_job(empty_index.storage, AnnotateOptions(model=ModelOptions("rwr"), batch_size=250), report)
    assert report.done.total() == 7940
    assert max(live_counts) < 5500  # Two of the storage's write batches of 2,000, and the job's prefetched batches.
