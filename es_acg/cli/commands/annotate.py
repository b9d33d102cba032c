"""`es-acg annotate`: predict tags for the documents of an index."""

import argparse
from pathlib import Path

from es_acg.annotation.options import (
    DEFAULT_RESTART_PROBABILITY,
    MAX_NEIGHBOR_COUNT,
    MAX_TAG_COUNT,
    METHODS,
    RESTART_PROBABILITY_RANGE,
    SOURCES,
    ModelOptions,
)
from es_acg.cli.options import add_bulk_options, build_number_parser
from es_acg.utils.process import limit_blas_threads, reduce_gc_frequency
lazy from es_acg.api import open_index
lazy from es_acg.cli.console import sanitize_text, show_progress
lazy from es_acg.jobs.annotate.job import AnnotateOptions, run_annotate_job
lazy from es_acg.storage.base import DocumentFilter, Slice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument("--method", choices=METHODS, default="default")
    parser.add_argument(
        "--top",
        type=build_number_parser(int, 1, MAX_TAG_COUNT),
        metavar="N",
        help="write exactly N tags (default: those above a fitted threshold)",
    )
    parser.add_argument("--all", action="store_true", help="also annotate the documents that have tags")
    parser.add_argument("--vocabulary", metavar="FILE", type=Path, help="the words to predict, one on each line")
    add_walk_options(parser)
    parser.add_argument("--learn-from", choices=SOURCES, help="default: the first source that has enough examples")
    parser.add_argument("--fitted", metavar="FILE", type=Path, help="use the model in FILE, or fit one and save it")
    parser.add_argument("--fit-only", action="store_true", help="create the file of --fitted, and annotate nothing")
    parser.add_argument("--redo", action="store_true", help="also redo documents annotated before the examples changed")
    add_bulk_options(parser)


def add_walk_options(parser: argparse.ArgumentParser) -> None:
    """Add `--restart` and `--neighbours` to `parser`. `evaluate --annotation` has them too."""
    parser.add_argument(
        "--restart",
        type=build_number_parser(float, *RESTART_PROBABILITY_RANGE),
        default=DEFAULT_RESTART_PROBABILITY,
        metavar="P",
        help="the restart probability of the random walk (default: %(default)s)",
    )
    parser.add_argument(
        "--neighbours",
        type=build_number_parser(int, 1, MAX_NEIGHBOR_COUNT),
        metavar="K",
        help="nearest neighbors per image (default: 32, and 3 in the paper's methods)",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Run the job with the parsed `arguments`, and print its report."""
    options = AnnotateOptions(
        model=ModelOptions(arguments.method, arguments.restart, arguments.neighbours),
        top=arguments.top,
        include_tagged=arguments.all,
        vocabulary=arguments.vocabulary,
        learn_from=arguments.learn_from,
        model_path=arguments.fitted,
        fit_only=arguments.fit_only,
        redo=arguments.redo,
        dry_run=arguments.dry_run,
        undo=arguments.undo,
        document_filter=DocumentFilter(arguments.query, Slice.parse(arguments.slice)),
        max_rate=arguments.max_rate,
        show=_print_tags,
        # The fit uses all BLAS threads. After it, idle ones would spin on the cores that reading and writing need.
        on_model_ready=limit_blas_threads,
    )
    reduce_gc_frequency()
    with open_index(arguments.index) as index, show_progress("Annotating") as report:
        run_annotate_job(index.storage, options, report)
    print(f"{index.name}: {report}.")


def _print_tags(document_id: str, tags: list[str]) -> None:
    print(sanitize_text(document_id), sanitize_text("; ".join(tags)), sep="\t")
