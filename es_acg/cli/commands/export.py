"""`es-acg export`."""

import argparse
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from es_acg.api import open_index
from es_acg.document import Json
from es_acg.jobs.export import export, export_with_vectors
from es_acg.sources.csv_file import write_csv
from es_acg.storage.features import FEATURES_FIELD
from es_acg.utils.serialization import encode_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("--vectors", metavar="FILE.npy", type=Path, help="also write one vector for each row")
    parser.add_argument("--csv", action="store_true", help="write CSV without features, instead of JSON Lines")


def run_command(arguments: argparse.Namespace) -> None:
    """Write the documents of the index that `arguments` names to stdout."""
    with open_index(arguments.index) as index:

        def read_rows() -> Iterator[Json]:
            rows = export_with_vectors(index, arguments.vectors) if arguments.vectors else export(index)
            for row in rows:
                if arguments.csv:
                    del row[FEATURES_FIELD]
                yield row

        if arguments.csv:
            stream = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8", newline="")
            write_csv(read_rows, stream)
            stream.detach()
        else:
            sys.stdout.buffer.writelines(encode_json(row) + b"\n" for row in read_rows())
