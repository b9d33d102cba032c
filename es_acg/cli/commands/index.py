"""`es-acg index`."""

import argparse

from es_acg.api import open_index
from es_acg.cli.console import show_progress
from es_acg.sources.reader import read_documents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("source", metavar="SOURCE", help="a directory of images, a JSON Lines file or a CSV file")
    parser.add_argument("--vectors", metavar="FILE.npy", help="precomputed embeddings, one for each row")
    parser.add_argument("--model", metavar="NAME", help="the model to embed with, or the one that computed --vectors")
    parser.add_argument("--language", metavar="CODE", nargs="+", action="extend", help="for a new index (default: en)")
    parser.add_argument("--prune", action="store_true", help="delete documents from SOURCE that are no longer in it")


def run_command(arguments: argparse.Namespace) -> None:
    """Index the source that `arguments` names, and print the counts."""
    documents = read_documents(arguments.source, arguments.vectors)
    with open_index(arguments.index) as index, show_progress("Indexing") as report:
        index.add(documents, model=arguments.model, languages=arguments.language, prune=arguments.prune, report=report)
    print(f"{index.name}: {report}.")
