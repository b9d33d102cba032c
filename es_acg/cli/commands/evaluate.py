"""`es-acg evaluate`, for rankers and, with `--annotation`, for tagging methods."""

import argparse
import json
import sys
from pathlib import Path

lazy from rich.table import Column, Table

from es_acg.annotation.options import MAX_TAG_COUNT, METHODS, ModelOptions
from es_acg.cli.commands.annotate import add_walk_options
from es_acg.cli.options import build_number_parser
from es_acg.document import Json
from es_acg.ranking.options import DISTANCE_NAMES
from es_acg.ranking.rankers.base import RANKERS
from es_acg.search.request import DEFAULT_WINDOW_SIZE, RETRIEVAL_MODES
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW
lazy from es_acg.api import open_index
lazy from es_acg.cli.console import ResultConsole, configure_logging, sanitize_text, show_progress
lazy from es_acg.evaluation.output import select_most_changed_queries, write_plot, write_runs
lazy from es_acg.evaluation.ranking import BASELINE_RANKER, MEASURE_NAMES, collect_runs, compare_runs
lazy from es_acg.evaluation.tagging import evaluate_annotation
lazy from es_acg.evaluation.trec import read_qrels, read_queries, read_request

MAX_PRINTED_QUERIES = 40

# The column header for each key of a tagging method's result.
_TAGGING_HEADERS = {
    "accuracy": "accuracy",
    "normalised_score": "normalised\nscore",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "tags_right": "tags\nright",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parse_hit_count = build_number_parser(int, 1, MAX_RESULT_WINDOW)
    add_argument = parser.add_argument
    add_argument("--queries", type=Path, metavar="FILE.tsv", help="on each line, a query id, a tab and the text")
    add_argument("--qrels", type=Path, metavar="FILE", help="TREC judgments: query, 0, document, grade")
    add_argument(
        "--window", type=parse_hit_count, metavar="N", help=f"hits to re-rank (default: {DEFAULT_WINDOW_SIZE})"
    )
    add_argument(
        "--depth",
        type=parse_hit_count,
        default=MAX_RESULT_WINDOW,
        metavar="N",
        help="hits to score (default: %(default)s)",
    )
    add_argument("--ranker", choices=RANKERS, nargs="+", action="extend", help="rankers to compare with the text order")
    add_argument(
        "--retrieval",
        choices=RETRIEVAL_MODES,
        nargs="+",
        action="extend",
        help="retrieval modes to run each ranker with (default: hybrid, or that of --request)",
    )
    add_argument("--distance", choices=DISTANCE_NAMES)
    add_argument("--request", type=Path, metavar="FILE.json", help="a request body with {query} in place of the text")
    add_argument("--run", type=_parse_output_path, metavar="FILE", help="write the rankings as a TREC run")
    add_argument("--plot", type=_parse_plot_path, metavar="FILE.svg", help="plot each query's AP, as SVG or PNG")
    add_argument("--json", action="store_true", help="print all results as JSON")
    add_argument("--annotation", action="store_true", help="evaluate tagging methods instead, on the tagged images")
    add_argument("--method", choices=METHODS, nargs="+", action="extend", help="with --annotation (default: all)")
    add_argument(
        "--top",
        type=build_number_parser(int, 0, MAX_TAG_COUNT),
        default=5,
        metavar="N",
        help="tags for each image (default: 5; 0: all likely tags)",
    )
    add_walk_options(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Run the evaluation that `arguments` selects, and print its results."""
    if arguments.annotation:
        for name in "queries", "qrels", "ranker", "retrieval", "run", "plot":
            if getattr(arguments, name):
                arguments.usage_error(f"--annotation cannot be combined with --{name}")
        _evaluate_tagging(arguments)
    elif arguments.queries and arguments.qrels and not arguments.method:
        _evaluate_rankers(arguments)
    else:
        arguments.usage_error("pass either --queries and --qrels, or --annotation (which --method requires)")


def _evaluate_rankers(arguments: argparse.Namespace) -> None:
    with show_progress("Searching") as report, open_index(arguments.index) as index:
        qrels = read_qrels(arguments.qrels)
        queries = read_queries(arguments.queries, qrels)
        runs = collect_runs(
            index,
            queries,
            arguments.ranker or (),
            retrieval_modes=arguments.retrieval or (),
            request=arguments.request and read_request(arguments.request),
            window=arguments.window,
            distance=arguments.distance,
            depth=arguments.depth,
            report=report,
        )
    results = compare_runs(runs, qrels)
    if arguments.run:
        run_paths = write_runs(arguments.run, runs)
        print(f"Wrote {', '.join(map(str, run_paths))}.", file=sys.stderr)
    if arguments.plot:
        write_plot(arguments.plot, results, queries)
    if arguments.json:
        print(json.dumps(results))
    else:
        ResultConsole().print(_build_query_table(results, queries), "", _build_summary_table(results))


def _build_query_table(results: Json, queries: dict[str, str]) -> Table:
    table = _create_table("AP by query", *results["rankers"])
    for query_id in select_most_changed_queries(results, MAX_PRINTED_QUERIES):
        baseline, *precisions = (result["per_query"][query_id]["map"] for result in results["rankers"].values())
        changes = (f"{precision:.3f} {precision - baseline:+.3f}" for precision in precisions)
        table.add_row(sanitize_text(queries[query_id][:40]), f"{baseline:.3f}", *changes)
    return table


def _build_summary_table(results: Json) -> Table:
    table = _create_table(
        f"{results['queries']:,} queries", *map(str.upper, MEASURE_NAMES), "wins", "losses", "p", "ms"
    )
    for ranker, result in results["rankers"].items():
        measures = (f"{result[name]:.3f}" for name in MEASURE_NAMES)
        counts = ("", "") if ranker == BASELINE_RANKER else (str(result["wins"]), str(result["losses"]))
        p_value = "" if result["p_value"] is None else f"{result['p_value']:.2g}"
        table.add_row(ranker, *measures, *counts, p_value, f"{result['latency_ms']['median']:.0f}")
    return table


def _create_table(label_header: str, *number_headers: str) -> Table:
    columns = (Column(header, justify="right") for header in number_headers)
    return Table(label_header, *columns, box=None, padding=(0, 2, 0, 0))


def _evaluate_tagging(arguments: argparse.Namespace) -> None:
    configure_logging()
    method_names = dict.fromkeys(arguments.method or METHODS)
    methods = [ModelOptions(name, arguments.restart, arguments.neighbours) for name in method_names]
    with open_index(arguments.index) as index:
        results = evaluate_annotation(index, methods, arguments.top or None)
    if arguments.json:
        print(json.dumps(results))
        return
    columns = (Column(header, justify="right") for header in (*_TAGGING_HEADERS.values(), "words\nrecalled"))
    table = Table(Column("method", no_wrap=True), *columns, box=None, padding=(0, 1, 0, 0))
    for name, scores in results["methods"].items():
        table.add_row(name, *(f"{scores[key]:.3f}" for key in _TAGGING_HEADERS), str(scores["words_recalled"]))
    print("{left_out:,} held-out images, {examples:,} training images, {words:,} words.".format(**results))
    ResultConsole().print(table)


def _parse_output_path(text: str) -> Path:
    """Validate the path now, because the file is written only after all searches."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must be a file in a directory that exists")
    return path


def _parse_plot_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .svg or .png")
    return _parse_output_path(text)
