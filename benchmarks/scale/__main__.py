"""Times each feature against its lower bound: python -m benchmarks.scale ENGINE_URL"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import es_acg
from benchmarks import describe_cpu
from benchmarks.scale.baselines import measure_baselines, measure_seconds
from benchmarks.scale.corpus import QUERIES, CorpusSpec, write_corpus
from benchmarks.service import create_temporary_index
from es_acg.storage.engine.transport import connect_engine
from tests.support.service import run_service

CORPUS_SPECS = [
    CorpusSpec(1000, 768, has_long_text=False),
    CorpusSpec(10_000, 1536, has_long_text=True),
    CorpusSpec(100_000, 768, has_long_text=False),
    CorpusSpec(1_000_000, 384, has_long_text=False),
]


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def print_row(feature: str, interface: str, seconds: float, baseline_seconds: float, peak_memory: str = "") -> None:
    durations = f"{format_duration(seconds)} | {format_duration(baseline_seconds)}"
    print(f"| {feature} | {interface} | {durations} | {seconds / baseline_seconds:.1f} | {peak_memory} |", flush=True)


def benchmark_command(command: str, get_baseline: Callable[[], float], target: str, *arguments: object) -> None:
    """Peak memory excludes the pages of a memory-mapped file, such as `--vectors`, which the system can reclaim."""
    command_line = [sys.executable, "-m", "es_acg", command, "--index", target, *map(str, arguments)]
    peak_megabytes = 0

    def run_command():
        nonlocal peak_megabytes
        process = subprocess.Popen(command_line, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            if anonymous_memory := Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]:
                peak_megabytes = max(peak_megabytes, int(anonymous_memory.split()[0]) // 1024)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        assert process.returncode == 0

    seconds = measure_seconds(run_command)
    print_row(command, "command", seconds, get_baseline(), f"{peak_megabytes} MB")


def measure_median_latency(search: Callable[[str], object]) -> float:
    search(QUERIES[0])
    return statistics.median(measure_seconds(partial(search, text)) for text in QUERIES)


def measure_startup_seconds() -> float:
    return measure_seconds(partial(subprocess.run, [sys.executable, "-c", "import numpy"], check=True))


def build_request(text: str, filters=()) -> dict:
    return {"query": {"bool": {"must": {"match": {"text": text}}, "filter": list(filters)}}, "size": 20}


def benchmark_searches(index, target: str, directory: Path) -> None:
    """The baseline is the store's own search for the ids of as many hits as the window has."""

    def measure_baseline(window, filters=()):
        ids_only = {"size": window, "_source": False}
        return measure_median_latency(lambda text: index.storage.search(build_request(text, filters) | ids_only))

    reranker = es_acg.Reranker(index, cache_bytes=0)
    for window in 50, 500, 5000:
        seconds = measure_median_latency(lambda text, size=window: reranker.search(build_request(text), window=size))
        print_row(f"search, window {window:,}", "Python", seconds, measure_baseline(window))
    shop_filter = [{"term": {"shop": 3}}]
    seconds = measure_median_latency(lambda text: reranker.search(build_request(text, shop_filter)))
    print_row("search, filtered", "Python", seconds, measure_baseline(500, shop_filter))
    with run_service(target, "--cache-mb", 0) as service:
        search = partial(connect_engine(service.url).client.search, index=index.name, rescore={"acg": {}})
        seconds = measure_median_latency(lambda text: search(**build_request(text)))
        query_baseline = measure_baseline(500)
        print_row("search", "HTTP", seconds, query_baseline)
    benchmark_command("search", lambda: query_baseline + measure_startup_seconds(), target, QUERIES[0])
    queries_path, qrels_path = directory / "queries.tsv", directory / "qrels"
    queries_path.write_text("".join(f"{text}\t{text}\n" for text in QUERIES))
    qrels_path.write_text("".join(f"{text} 0 d{position} 1\n" for text in QUERIES for position in range(0, 1000, 2)))
    evaluation_baseline = 2 * len(QUERIES) * query_baseline + measure_startup_seconds()
    benchmark_command("evaluate", lambda: evaluation_baseline, target, "--queries", queries_path, "--qrels", qrels_path)


def benchmark_corpus(spec: CorpusSpec, target: str, rows_path: Path, vectors_path: Path) -> None:
    directory, document_count = rows_path.parent, spec.document_count
    with es_acg.open_index(target) as index:
        print(f"\n{spec}, {'on the engine' if index.storage.engine_url else 'embedded'}:\n")
        print("| Feature | Interface | Time | Lower bound | Ratio | Peak memory |\n|---|---|---|---|---|---|")
        get_baselines = cache(partial(measure_baselines, index.storage, directory))  # It needs the indexed documents.
        source_arguments = rows_path, "--vectors", vectors_path
        benchmark_command("index", lambda: get_baselines().write * document_count, target, *source_arguments)
        read_baseline, update_baseline = get_baselines().read * document_count, get_baselines().update * document_count
        seconds = measure_seconds(lambda: index.add(es_acg.read_documents(rows_path, vectors_path)))
        print_row("index again, unchanged", "Python", seconds, read_baseline)
        benchmark_command("export", lambda: read_baseline, target)
        benchmark_searches(index, target, directory)
        benchmark_command("annotate", lambda: update_baseline, target, "--top", 3)
        deleted_ids = [f"d{position}" for position in range(0, document_count, 10)]
        seconds = measure_seconds(lambda: es_acg.delete(index, deleted_ids))
        print_row("delete a tenth", "Python", seconds, update_baseline / 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine_url")
    parser.add_argument("--documents", type=int, nargs="+", default=[spec.document_count for spec in CORPUS_SPECS])
    arguments = parser.parse_args()
    print(describe_cpu())
    for spec in CORPUS_SPECS:
        if spec.document_count not in arguments.documents:
            continue
        with tempfile.TemporaryDirectory() as directory, create_temporary_index(arguments.engine_url) as index_name:
            paths = write_corpus(Path(directory), spec)
            benchmark_corpus(spec, f"{directory}/images.db", *paths)
            benchmark_corpus(spec, f"{arguments.engine_url}/{index_name}", *paths)


if __name__ == "__main__":
    main()
