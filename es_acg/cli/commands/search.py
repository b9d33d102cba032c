"""`es-acg search`"""

import argparse
import re
import signal
import sys
from collections.abc import Sequence

lazy from rich.table import Table
lazy from rich.text import Text

from es_acg.api import open_index
from es_acg.cli.options import build_number_parser
from es_acg.document import Json, get_field_strings
from es_acg.ranking.options import DISTANCE_NAMES
from es_acg.ranking.rankers.base import RANKERS
from es_acg.search.request import DEFAULT_WINDOW_SIZE, RETRIEVAL_MODES
from es_acg.search.reranker import Page, Reranker
from es_acg.storage.base import DocumentFilter, DocumentStore, Projection, Slice, Storage
from es_acg.storage.features import Feature
from es_acg.storage.metadata import FORMAT_VERSION, FieldMapping
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW
from es_acg.utils.serialization import encode_json
lazy from es_acg.cli.console import ResultConsole, sanitize_text

# The approximate number of documents that are checked for missing tags after a search without hits.
_UNTAGGED_SAMPLE_SIZE = 5000
# An argument that starts with an exclusion. `-h`, and an option that lacks a hyphen, such as `-json`, are not one.
_EXCLUSION_ARGUMENT = re.compile(
    r"-(?!(?:h|help|index|image|like|retrieval|filter|size|from|window|ranker|distance|concept|explain|json)(?:=|$))"
    r'(?:[^\W\d_]|["“])'
)
# What the shell leaves of -"two words".
_UNQUOTED_PHRASE = re.compile(r'-[^\s"“”]+(?:\s+[^\s"“”-][^\s"“”]*)+')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parse_count = build_number_parser(int, 0, MAX_RESULT_WINDOW)
    parser.add_argument("query", metavar="QUERY", nargs="*", action="extend", help="words; -WORD excludes a word")
    parser.add_argument("--query", nargs="+", action="extend", help=argparse.SUPPRESS)  # See `escape_exclusions`.
    parser.add_argument("--image", metavar="FILE_OR_URL", help="search by this image, alone or with QUERY")
    parser.add_argument("--like", metavar="ID", help="search by the image of this document, alone or with QUERY")
    parser.add_argument(
        "--retrieval", choices=RETRIEVAL_MODES, help="find hits by text, by meaning or by both (default: hybrid)"
    )
    parser.add_argument(
        "--filter", action="append", metavar="FIELD=VALUE", help="also FIELD>=VALUE or FIELD<=VALUE; repeatable"
    )
    parser.add_argument("--size", type=parse_count, default=10, metavar="N", help="hits to show (default: 10)")
    parser.add_argument("--from", type=parse_count, default=0, metavar="N", dest="start", help="hits to skip")
    parser.add_argument(
        "--window",
        type=build_number_parser(int, 1, MAX_RESULT_WINDOW),
        metavar="N",
        help=f"text hits to re-rank (default: {DEFAULT_WINDOW_SIZE})",
    )
    parser.add_argument("--ranker", choices=RANKERS)
    parser.add_argument("--distance", choices=DISTANCE_NAMES)
    parser.add_argument("--concept", metavar="WORD", help="narrow the query to one sense")
    parser.add_argument("--explain", action="store_true", help="explain each hit's score")
    parser.add_argument("--json", action="store_true", help="print the response in the service's format")


def escape_exclusions(argv: Sequence[str]) -> list[str]:
    """Return `argv` with each `-word` as a value of `--query`, because argparse would read it as an option."""
    end = argv.index("--") if "--" in argv else len(argv)
    escaped = []
    for argument in argv[:end]:
        # With a leading space, the argument does not look like an option.
        escaped += ["--query", f" {argument}"] if _EXCLUSION_ARGUMENT.match(argument) else [argument]
    return [*escaped, *argv[end:]]


def run_command(arguments: argparse.Namespace) -> None:
    """Search the index with `arguments`, and print the page."""
    if not arguments.query and arguments.image is None and arguments.like is None and not arguments.filter:
        arguments.usage_error("pass a QUERY, --image, --like or --filter")
    # KeyboardInterrupt would wait for the encoder's thread, which may be downloading the model.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open_index(arguments.index) as index:
        page = Reranker(index).search(
            _build_query_text(arguments),
            image=arguments.image,
            like=arguments.like,
            retrieval=arguments.retrieval,
            filter=arguments.filter,
            size=arguments.size,
            start=arguments.start,
            window=arguments.window,
            ranker=arguments.ranker,
            distance=arguments.distance,
            concept=arguments.concept,
            explain=arguments.explain,
        )
        if arguments.json:
            sys.stdout.buffer.write(encode_json(page.response) + b"\n")
        else:
            print_page(page, index.storage.get_metadata().fields, arguments.start)
        if hint := _select_hint(page, index.storage, arguments):
            print(sanitize_text(hint), file=sys.stderr)


def _build_query_text(arguments: argparse.Namespace) -> str | None:
    """Join the query's words, and restore the quotes of -"two words". Return None if there are no words."""
    words = [word.strip() for word in arguments.query or ()]
    # An argument that is all there is to search by, such as "-people beach", is a quoted query and not a phrase.
    if len(words) > 1 or arguments.image is not None or arguments.like is not None:
        words = [f'-"{word[1:]}"' if _UNQUOTED_PHRASE.fullmatch(word) else word for word in words]
    return " ".join(words).encode(errors="replace").decode() if words else None


def _select_hint(page: Page, storage: Storage, arguments: argparse.Namespace) -> str | None:
    """Return why `page` has another retrieval mode than the user may expect, or how to get hits if it has none."""
    summary = page.response["acg"]
    metadata = storage.get_metadata()
    is_upgradable = metadata.format_version < FORMAT_VERSION and not metadata.is_attached
    if "retrieval_reason" in summary and (is_upgradable or arguments.retrieval):
        return f"Used {summary['retrieval']} retrieval: {summary['retrieval_reason']}"
    # Vector search has already considered the untagged images, and a filter may be what left no hits.
    is_text_search = summary["retrieval"] == "text" and arguments.query and not arguments.filter
    if not page.total and is_text_search and _has_untagged_images(storage):
        return "Some images have no tags. Run `es-acg annotate` so that text search can find them."
    return None


def print_page(page: Page, fields: FieldMapping, start: int = 0) -> None:
    """Print `page` as a table. `fields` names its documents' fields, and `start` hits precede it."""
    console = ResultConsole()
    summary = page.response["acg"]
    if not page.hits:
        console.print(f"No hits past the first {page.total:,}." if page.total else "No hits.")
        return
    if summary["status"] == "skipped":
        console.print(sanitize_text(f"In text order ({summary['reason']})."))
    if page.concepts:
        concepts = ", ".join(f"{concept['word']} ({concept['count']})" for concept in page.concepts)
        console.print(Text("Concepts: ", style="bold").append(sanitize_text(concepts)), end="\n\n")

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in "Rank", "Was", "":
        table.add_column(header, justify="right", no_wrap=True)
    table.add_column("Id", no_wrap=True)
    table.add_column("Image", overflow="fold", max_width=60)
    table.add_column("Text", max_width=90)
    ranks = range(start + 1, start + 1 + len(page.hits))
    for rank, text_rank, hit in zip(ranks, summary.get("text_ranks", ranks), page.hits, strict=True):
        rank_gain = 0 if text_rank is None else text_rank - rank
        change = Text(f"{rank_gain:+}" if rank_gain else "", style="green" if rank_gain > 0 else "red")
        image = sanitize_text(", ".join(get_field_strings(hit["_source"], fields.image))[:200])
        origin = Text("meaning", style="cyan") if text_rank is None else str(text_rank)
        table.add_row(str(rank), origin, change, sanitize_text(hit["_id"]), image, _format_text(hit, fields))
    console.print(table)
    console.print(f"\n{start + 1} to {ranks[-1]} of {page.total:,} hits.")


def _format_text(hit: Json, fields: FieldMapping) -> Text:
    values = list(dict.fromkeys(get_field_strings(hit["_source"], *fields.text, fields.tags)))
    predicted_tags = ", ".join(get_field_strings(hit["_source"], "predicted_tags"))
    if predicted_tags:
        values.append(f"predicted: {predicted_tags}")
    text = sanitize_text(", ".join(values))
    text.truncate(80, overflow="ellipsis")
    if "_explanation" in hit:
        text.append("\n").append(sanitize_text(hit["_explanation"]["description"]).plain, style="italic")
    return text


def _has_untagged_images(store: DocumentStore) -> bool:
    """Return whether a sample of `store` has an image without tags that `annotate` has not processed."""
    sample = Slice(1, store.count_documents(DocumentFilter()) // _UNTAGGED_SAMPLE_SIZE + 1)
    untagged = DocumentFilter(slice=sample, has_vector=True, has_tags=False, has_predicted_tags=False)
    documents = store.scan_documents(untagged, Projection(features=[Feature.ANNOTATION_PROVENANCE]))
    return any(document.features.annotation_provenance is None for document in documents)
