"""The `es-acg` entry point. It imports only the module of the requested command."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
lazy from importlib.metadata import version

from es_acg.errors import EsAcgError
from es_acg.utils.process import ignore_decoder_warnings
lazy from es_acg.cli.commands.search import escape_exclusions
lazy from es_acg.settings import read_settings

COMMAND_SUMMARIES = {
    "demo": "crawl, tag and search a few hundred openly licensed images",
    "index": "add a directory, a JSON Lines file or a CSV file to an index",
    "attach": "add image features to an existing index",
    "crawl": "index the images of a web site, with their text",
    "snippets": "add snippets and hit counts from a MediaWiki",
    "annotate": "predict tags for untagged images",
    "search": "search by text, by meaning or by an image",
    "serve": "serve Elasticsearch requests that have an acg rescore, and the search page",
    "evaluate": "score rankers or tagging methods against relevance judgments",
    "export": "write the documents to stdout",
    "delete": "remove documents",
    "status": "show an index's format, model and counts, and what to run next",
    "upgrade": "migrate an index to the current format",
}
_INDEX_HELP = "a file, or a URL such as http://localhost:9200/photos (default: $ES_ACG_INDEX, or images.db)"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else in `sys.argv`, and return the exit code."""
    if argv is None:
        argv = sys.argv[1:]
    # Garbage collection during imports, and of the imported modules later, is a fifth of a short command's time.
    gc.disable()
    parser = _build_parser(argv[0] if argv else None)
    gc.freeze()
    gc.enable()
    if argv and argv[0] == "search":
        argv = escape_exclusions(argv)
    arguments = parser.parse_args(argv)
    ignore_decoder_warnings()
    try:
        arguments.run_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Redirect stdout so that the flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (EsAcgError, OSError) as error:
        message = " ".join(str(error).split())
        print(f"es-acg: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("es-acg: Interrupted. Run the same command again to resume.", file=sys.stderr)
        return 130
    return 0


def _build_parser(requested_command: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="es-acg", description="Better image search on Elasticsearch.")
    # Reading the installed version is slow, so only an invocation without a command does it.
    if requested_command not in COMMAND_SUMMARIES:
        parser.add_argument("--version", action="version", version=f"es-acg {version('es-acg')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMAND_SUMMARIES.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == requested_command:
            module = import_module(f"es_acg.cli.commands.{name}")
            index_help = getattr(module, "INDEX_HELP", _INDEX_HELP)
            subparser.add_argument("--index", metavar="TARGET", default=read_settings().index, help=index_help)
            module.add_arguments(subparser)
            subparser.set_defaults(run_command=module.run_command, usage_error=subparser.error)
    return parser
