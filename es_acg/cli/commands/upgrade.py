"""`es-acg upgrade`."""

import argparse

from es_acg.api import open_index
from es_acg.cli.console import show_progress
from es_acg.jobs.upgrade import upgrade
from es_acg.storage.metadata import FORMAT_VERSION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("--dry-run", action="store_true", help="count the documents that would change; write nothing")


def run_command(arguments: argparse.Namespace) -> None:
    """Upgrade the index that `arguments` names, and print the counts and its format."""
    with open_index(arguments.index) as index, show_progress("Upgrading") as report:
        previous_version = index.storage.get_metadata().format_version
        upgrade(index, dry_run=arguments.dry_run, report=report)
        is_attached = index.storage.get_metadata().is_attached
    if is_attached or previous_version == FORMAT_VERSION:
        print(f"{index.name}: {report}.")
    else:
        verb = "would change" if arguments.dry_run else "changed"
        counts = f" ({report})" if report.processed_count else ""
        print(f"{index.name}: {verb} from format {previous_version} to {FORMAT_VERSION}{counts}.")
