"""The `es-acg attach` command."""

import argparse
import signal

from es_acg.api import open_index
from es_acg.cli.console import sanitize_text, show_progress
from es_acg.cli.options import add_bulk_options
lazy from es_acg.jobs.attach.job import attach


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.epilog = "A field is a name or a dotted path. The index records the fields, so later runs need no options."
    parser.add_argument("--image-field", metavar="F", help="the field with each image's URL or path")
    parser.add_argument(
        "--text-field", metavar="F", nargs="+", action="extend", default=[], help="the fields that describe the image"
    )
    parser.add_argument("--tags-field", metavar="F", help="the field with the image's tags")
    parser.add_argument("--vector-field", metavar="F", help="the field with a precomputed embedding of the image")
    parser.add_argument("--model", metavar="NAME", help="the model to embed with, or the one that produced the vectors")
    parser.add_argument(
        "--image-base",
        metavar="URL_OR_DIRECTORY",
        help="the base of relative image locations; no file or private host outside it is read",
    )
    parser.add_argument(
        "--language", metavar="CODE", nargs="+", action="extend", help="the languages of the text (default: en)"
    )
    parser.add_argument("--follow", action="store_true", help="keep running, and process new writes")
    add_bulk_options(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Run `attach` with the parsed `arguments`, and print its report."""
    if arguments.follow and (arguments.undo or arguments.dry_run):
        arguments.usage_error("--follow cannot be combined with --dry-run or --undo")
    if arguments.follow:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_index(arguments.index) as index, show_progress("Restoring" if arguments.undo else "Attaching") as report:
        try:
            report = attach(
                index,
                image_field=arguments.image_field,
                text_fields=arguments.text_field,
                tags_field=arguments.tags_field,
                vector_field=arguments.vector_field,
                model=arguments.model,
                image_base=arguments.image_base,
                languages=arguments.language,
                query=arguments.query,
                slice=arguments.slice,
                max_rate=arguments.max_rate,
                follow=arguments.follow,
                dry_run=arguments.dry_run,
                undo=arguments.undo,
                report=report,
            )
        except KeyboardInterrupt:
            if not arguments.follow:  # A signal is the normal way to stop --follow.
                raise
    for line in f"{index.name}: {report}".splitlines():
        print(sanitize_text(line if arguments.dry_run else f"{line}."))
