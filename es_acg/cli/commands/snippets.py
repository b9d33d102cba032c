"""The `es-acg snippets` command."""

import argparse

from es_acg.api import open_index
from es_acg.cli.console import show_progress
from es_acg.cli.options import build_number_parser
lazy from es_acg.jobs.snippets import add_snippets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "--mediawiki",
        metavar="API_URL",
        required=True,
        help="such as https://en.wikipedia.org/w/api.php; the index's frequent words are sent to it",
    )
    for name in ("words", "pairs"):
        parser.add_argument(
            f"--{name}",
            metavar="N",
            type=build_number_parser(int, 0, 5000),
            default=300,
            help=f"the number of {name} to search for (default: %(default)s)",
        )
    parser.add_argument(
        "--delay",
        metavar="SECONDS",
        type=build_number_parser(float, 0, 3600),
        default=0.2,
        help="the delay between two requests (default: %(default)s)",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Add snippets as `arguments` specify, and print the counts."""
    with open_index(arguments.index) as index, show_progress("Searching the wiki") as report:
        add_snippets(
            index,
            arguments.mediawiki,
            words=arguments.words,
            pairs=arguments.pairs,
            delay=arguments.delay,
            report=report,
        )
    print(f"{index.name}: {report}.")
