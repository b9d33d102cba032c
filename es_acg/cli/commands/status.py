"""`es-acg status`."""

import argparse
import json
from dataclasses import asdict

from es_acg.api import open_index
from es_acg.cli.console import sanitize_text
from es_acg.jobs.status import get_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_command(arguments: argparse.Namespace) -> None:
    """Print the status of the index that `arguments` names."""
    with open_index(arguments.index) as index:
        status = get_status(index)
    if arguments.json:
        print(json.dumps(asdict(status)))
        return
    lines = {
        "Index": f"{status.index} (attached)" if status.attached else status.index,
        "Format": status.format,
        "Model": status.model or "unknown",
        "Revision": status.revision or "not pinned",
        "Dimensions": status.dimensions or "unknown",
        "Documents": f"{status.documents:,}",
        "With vectors": f"{status.with_vectors:,}",
        "Pending": f"{status.pending:,}",
        "Vector search": status.vector_search_blocker or "available",
        "Run next": status.next_command or "nothing",
    }
    for label, value in lines.items():
        print(f"{label:<15}{sanitize_text(value)}")
