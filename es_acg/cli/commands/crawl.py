"""The `es-acg crawl` command."""

import argparse
import json
import os
import random
import sys
from contextlib import suppress

from es_acg.api import open_index
from es_acg.cli.console import show_progress
from es_acg.cli.options import add_slice_option, build_number_parser
from es_acg.utils.concurrency import CPU_COUNT  # Not lazy: the CPUs must be counted before `_pin_to_one_cpu` runs.
lazy from es_acg.jobs.crawl.job import crawl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_argument = parser.add_argument
    add_argument("urls", metavar="URL", nargs="+", help="a page or a sitemap to start from")
    add_argument("--max-pages", metavar="N", type=build_number_parser(int, 1), help="stop after N pages")
    add_argument(
        "--delay",
        metavar="SECONDS",
        type=build_number_parser(float, 0, 3600),
        default=1,
        help="the delay between two requests to one host (default: %(default)s)",
    )
    add_argument("--include", metavar="GLOB", action="append", default=[], help="also crawl the matching page URLs")
    add_argument("--exclude", metavar="GLOB", action="append", default=[], help="skip the matching page and image URLs")
    add_argument("--save-images", metavar="DIRECTORY", help="save each image in this directory")
    add_argument(
        "--max-depth",
        metavar="N",
        type=build_number_parser(int, 0),
        default=1000,
        help="follow at most N links from a start URL (default: %(default)s)",
    )
    add_argument(
        "--timeout",
        metavar="SECONDS",
        type=build_number_parser(float, 0.1, 86_400),
        default=60,
        help="the timeout for one whole response (default: %(default)s)",
    )
    add_argument("--model", metavar="NAME", help="the embedding model")
    add_argument(
        "--language",
        metavar="CODE",
        dest="languages",
        nargs="+",
        action="extend",
        help="the languages of a new index (default: en)",
    )
    add_argument("--no-vectors", dest="vectors", action="store_false", help="leave embedding to a later run")
    add_slice_option(parser)
    add_argument("--json", action="store_true", help="print the final counts as JSON")


def run_command(arguments: argparse.Namespace) -> None:
    """Crawl as `arguments` specify, and print the counts."""
    with open_index(arguments.index) as index, show_progress("Crawling") as report:
        crawl(
            arguments.urls,
            index,
            max_pages=arguments.max_pages,
            delay=arguments.delay,
            include=arguments.include,
            exclude=arguments.exclude,
            save_images=arguments.save_images,
            vectors=arguments.vectors,
            slice=arguments.slice,
            max_depth=arguments.max_depth,
            timeout=arguments.timeout,
            model=arguments.model,
            languages=arguments.languages,
            worker_cpus=[] if arguments.vectors else _pin_to_one_cpu(),
            report=report,
        )
    counts = {"index": index.name, "done": report.done, "skipped": report.skipped}
    print(json.dumps(counts) if arguments.json else f"{index.name}: {report}.")


def _pin_to_one_cpu() -> list[int]:
    """Restrict this thread and its future threads to one CPU, on Linux. Return the CPUs that were allowed before.

    Without vectors, the crawl's threads take turns holding the GIL. If they are not pinned, each wakes on another CPU
    with cold caches. The CPU is random, so that concurrent crawls tend to use different ones.
    """
    cpus: list[int] = []
    if sys.platform == "linux" and CPU_COUNT > 1:
        cpus = list(os.sched_getaffinity(0))
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(0, [random.choice(cpus)])
    return cpus
