"""`es-acg delete`."""

import argparse

from es_acg.api import open_index
from es_acg.cli.console import show_progress
from es_acg.jobs.delete import delete, delete_site


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("ids", metavar="ID", nargs="*", help="the ids of the documents to delete")
    parser.add_argument("--site", metavar="HOST", help="delete the images and text that were found on this host")


def run_command(arguments: argparse.Namespace) -> None:
    """Delete the documents that `arguments` selects, and print the counts."""
    if bool(arguments.ids) == (arguments.site is not None):
        arguments.usage_error("pass either document ids or --site")
    with open_index(arguments.index) as index, show_progress("Deleting") as report:
        if arguments.ids:
            delete(index, arguments.ids, report=report)
        else:
            delete_site(index, arguments.site, report=report)
    print(f"{index.name}: {report}.")
