"""Measurements beside a peer. Run each from the repository's root as `python -m benchmarks.NAME`."""

import json
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

# Makes any query too long for the short text tower.
LONG_QUERY_SUFFIX = " seen from far away on a bright day"


def get_data_directory() -> Path:
    if "ES_ACG_DATA" not in os.environ:
        raise SystemExit("Set ES_ACG_DATA to the directory that holds the benchmark collections.")
    return Path(os.environ["ES_ACG_DATA"])


def read_rows(relative_path: str) -> list[dict]:
    return [json.loads(line) for line in (get_data_directory() / relative_path).read_bytes().splitlines()]


def read_flickr_queries() -> dict[str, str]:
    """Return the text of each query, by its id."""
    return dict(line.split("\t") for line in (get_data_directory() / "flickr/queries.tsv").read_text().splitlines())


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function`, and its duration in seconds."""
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows` as a Markdown table, with three decimals for floats."""
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        cells = [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)


def describe_cpu() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    match = re.search(r"model name\s*: (.*)", cpu_info)
    features = [flag for flag in ("amx_bf16", "avx512_bf16", "avx2") if flag in cpu_info]
    return ", ".join([match[1] if match else platform.processor(), *features[:1], f"{os.cpu_count()} cores"])
