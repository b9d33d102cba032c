"""Hybrid search beside its peers. Each subcommand prints Markdown tables: python -m benchmarks.retrieval --help"""

import argparse

from benchmarks.retrieval.datasets import DATASETS
from benchmarks.retrieval.quality import print_copy_table, print_hit_count_table, print_map_tables
lazy from benchmarks.retrieval.latency import print_latency_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)

    quality = subparsers.add_parser("quality", help="MAP@1000 beside BM25, kNN, RRF and a linear blend")
    quality.add_argument("--collections", choices=DATASETS, nargs="+", default=list(DATASETS))
    quality.add_argument("--no-peers", action="store_true", help="score only es-acg")
    copies = subparsers.add_parser("copies", help="how often an altered copy of an image finds its original first")
    copies.add_argument("--collection", choices=DATASETS, default="captions")
    copies.add_argument("--images", type=int, default=100, metavar="N", help="each gets three copies")
    absent = subparsers.add_parser("absent", help="hit counts for absent things and for identifiers")
    for subparser in quality, copies, absent:
        subparser.add_argument("engine_url", nargs="?", help="default: an embedded index")

    latency = subparsers.add_parser("latency", help="a new hybrid query beside the client-side recipe")
    latency.add_argument("engine_url")
    latency.add_argument("--queries", type=int, default=40, metavar="N", help="of the 121 of shop")
    latency.add_argument("--rounds", type=int, default=3, help="the number of passes over the queries")
    latency.add_argument("--warm-up", type=int, default=2000, metavar="N", help="queries sent to the engine first")

    arguments = parser.parse_args()
    match arguments.command:
        case "quality":
            print_map_tables(arguments.collections, arguments.engine_url, with_peers=not arguments.no_peers)
        case "copies":
            print_copy_table(arguments.collection, arguments.engine_url, arguments.images)
        case "absent":
            print_hit_count_table(arguments.engine_url)
        case "latency":
            print_latency_table(arguments.engine_url, arguments.queries, arguments.rounds, arguments.warm_up)


if __name__ == "__main__":
    main()
