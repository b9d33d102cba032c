"""`es-acg demo`"""

import argparse
import shlex
import socket
import sys
from contextlib import suppress

from rich.console import Console
from rich.table import Table
from rich.text import Text

from es_acg.cli.console import sanitize_text, show_progress
from es_acg.encoders.base import DEFAULT_MODEL
from es_acg.service.config import ServiceConfig
lazy from es_acg.api import open_index
lazy from es_acg.demo import workflow
lazy from es_acg.demo.site import CREDIT, IMAGE_FILENAMES, IMAGES_PER_ROW
lazy from es_acg.demo.workflow import QUERY, DemoHit
lazy from es_acg.jobs.annotate.job import annotate
lazy from es_acg.service.server import run_server

INDEX_HELP = "a new file or URL for the demo's images (default: demo.db in the cache directory, never $ES_ACG_INDEX)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument("--model", metavar="NAME", default=DEFAULT_MODEL, help="a directory that holds the model")
    parser.add_argument("--no-page", action="store_true", help="exit at the end, instead of serving the search page")
    parser.set_defaults(index=None)


def run_command(arguments: argparse.Namespace) -> None:
    """Crawl, tag and search the demo site, with the options in `arguments`."""
    console = Console(highlight=False, soft_wrap=True)
    target = arguments.index or str(workflow.get_default_index_path())
    with open_index(target) as index, workflow.start_server(index) as server:
        console.print(f"A local site shows {len(IMAGE_FILENAMES)} drawings by {CREDIT}.")
        console.print(f"Each row of {IMAGES_PER_ROW} shares one caption, so a word also matches the adjacent images.\n")
        print("Loading the model. The first run downloads about 800 MB.", file=sys.stderr)
        workflow.load_model(arguments.model)

        with show_progress("Crawling") as report:
            workflow.crawl_site(index, server, arguments.model, report)
        console.print(sanitize_text(f"Crawled: {report}."))
        with show_progress("Tagging") as report:
            annotate(index, report=report)
        console.print(sanitize_text(f"Tagged: {report}."), end="\n\n")

        _print_comparison(console, *workflow.compare_orders(index))
        console.print(sanitize_text(f"Try your own: es-acg search panda --index {shlex.quote(target)}"))
        if sys.stdin.isatty() and sys.stdout.isatty() and not arguments.no_page:
            _serve_page(console, target)
        else:
            console.print(sanitize_text(f"See the page: es-acg serve --index {shlex.quote(target)}"))


def _print_comparison(
    console: Console, text_hits: list[DemoHit], reranked_hits: list[DemoHit], concepts: list[str]
) -> None:
    def format_hit(hit: DemoHit) -> Text:
        label = hit.emoji_name if console.options.ascii_only else f"{hit.emoji} {hit.emoji_name}"
        return Text(label, "green" if hit.is_relevant else "red", no_wrap=True, overflow="crop")

    table = Table("Rank", f'Text order for "{QUERY}"', "Re-ranked", "Was", box=None, pad_edge=False)
    table.columns[0].justify = table.columns[3].justify = "right"
    for rank, (text_hit, reranked_hit) in enumerate(zip(text_hits, reranked_hits, strict=True), 1):
        table.add_row(str(rank), format_hit(text_hit), format_hit(reranked_hit), str(reranked_hit.text_rank))
    console.print(table, soft_wrap=False)

    text_count = sum(hit.is_relevant for hit in text_hits)
    reranked_count = sum(hit.is_relevant for hit in reranked_hits)
    console.print(f'\nImages with "{QUERY}" in their own name: ', end="")
    console.print(f"{text_count} of {len(text_hits)} in text order, {reranked_count} re-ranked.", style="bold")
    console.print(sanitize_text(f"Concepts: {', '.join(concepts)}"), end="\n\n")


def _serve_page(console: Console, target: str) -> None:
    """Serve on the default port if it is free, and otherwise on any port."""

    def print_url(url: str) -> None:
        console.print(f"See the page: {url}/?q={QUERY}  (Ctrl-C stops it)", style="bold")

    port = 0
    with suppress(OSError), socket.create_server((ServiceConfig.host, ServiceConfig.port)):
        port = ServiceConfig.port
    run_server(ServiceConfig(target, port=port), print_url)
