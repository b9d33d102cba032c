"""Crawl throughput in images a second.

By default it compares `crawl --no-vectors` with Scrapy, from process start to exit. With --vectors it compares a crawl
with embedding alone.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import es_acg
from benchmarks import describe_cpu, get_data_directory
from benchmarks.crawling.site import read_image_rows, serve_site
from es_acg.encoders.pipeline import embed_images
from es_acg.encoders.registry import DEFAULT_MODEL, get_image_encoder

# A few images of the collection are duplicates, which a crawl merges.
MIN_ADDED_FRACTION = 0.99


class ProcessTiming(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    stdout: bytes

    def format_rate(self, image_count: int) -> str:
        return f"{image_count / self.wall_seconds:.0f}/s ({self.cpu_seconds:.1f} s CPU)"


def get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_module(module_name: str, *arguments: object) -> ProcessTiming:
    """Run `module_name` with `arguments` in a subprocess."""
    command = [sys.executable, "-m", module_name, *map(str, arguments)]
    start_time = time.perf_counter()
    start_cpu_seconds = get_children_cpu_seconds()
    stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return ProcessTiming(time.perf_counter() - start_time, get_children_cpu_seconds() - start_cpu_seconds, stdout)


def compare_with_scrapy(url: str, image_count: int, directory: Path, index_target: str | Path) -> float:
    """Return the crawl's throughput as a multiple of Scrapy's."""
    os.environ["ES_ACG_CACHE"] = str(directory)
    scrapy_timing = time_module("benchmarks.crawling.scrapy_peer", url, directory / "scrapy")
    assert len(list((directory / "scrapy" / "full").iterdir())) == image_count
    crawl_timing = time_module("es_acg", "crawl", url, "--no-vectors", "--delay", 0, "--json", "--index", index_target)
    assert json.loads(crawl_timing.stdout)["done"]["added"] > MIN_ADDED_FRACTION * image_count
    print(f"es-acg {crawl_timing.format_rate(image_count)}, Scrapy {scrapy_timing.format_rate(image_count)}")
    return scrapy_timing.wall_seconds / crawl_timing.wall_seconds


def time_embedding(paths: list[Path]) -> float:
    encoder = get_image_encoder(DEFAULT_MODEL)
    start_time = time.perf_counter()
    list(embed_images(paths, encoder, has_image=lambda _: True, read_image=Path.read_bytes))
    return time.perf_counter() - start_time


def compare_with_embedding(url: str, image_count: int, index_target: str | Path) -> float:
    """Return the crawl's throughput as a fraction of that of embedding alone."""
    paths = [get_data_directory() / "flickr" / row["image"] for row in read_image_rows(image_count)]
    time_embedding(paths[:8])  # Warm-up.
    embedding_seconds = time_embedding(paths)
    start_time = time.perf_counter()
    with es_acg.open_index(index_target) as index:
        assert es_acg.crawl(url, index, delay=0).done["added"] > MIN_ADDED_FRACTION * image_count
    crawl_seconds = time.perf_counter() - start_time
    print(f"crawl {image_count / crawl_seconds:.1f}/s, embedding alone {image_count / embedding_seconds:.1f}/s")
    return embedding_seconds / crawl_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000, help="the number of images")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vectors", action="store_true")
    parser.add_argument("--index", help="an index that does not exist yet, for one round (default: a new file)")
    arguments = parser.parse_args()
    ratios = []
    with serve_site(arguments.images) as url:
        for _ in range(1 if arguments.index else arguments.rounds):
            with tempfile.TemporaryDirectory() as directory:
                index_target = arguments.index or Path(directory, "crawled.db")
                if arguments.vectors:
                    ratios.append(compare_with_embedding(url, arguments.images, index_target))
                else:
                    ratios.append(compare_with_scrapy(url, arguments.images, Path(directory), index_target))
    print(f"Median ratio {statistics.median(ratios):.2f} on {describe_cpu()}")


if __name__ == "__main__":
    main()
