"""The quality of es-acg's default search: by text, by a copy of an image, and for what a collection lacks."""

import io
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from benchmarks import print_table
from benchmarks.retrieval.datasets import DATASETS, DEPTH, index_dataset
from benchmarks.retrieval.peers import PeerResult, evaluate_peers, search_text
from es_acg import Reranker

# Model-written queries for things that `shop` does not sell.
ABSENT_QUERIES = ("refrigerator", "bicycle", "giraffe", "lawn mower", "piano", "pizza", "helicopter", "sofa")
UNKNOWN_IDENTIFIERS = ("ZX9981723", "QQ0000001", "978-3-16-148410-0", "A1B2-C3D4", "IMG_20931", "xkqzvbn")
# A crop removes this fraction of the width or the height at each edge.
CROP_FRACTION = 0.05


def print_map_tables(dataset_names: Sequence[str], engine_url: str | None, *, with_peers: bool) -> None:
    """Print the MAP@1000 of es-acg on `dataset_names`, and with `with_peers` that of the peers, and their prompts."""
    results: dict[str, dict[str, PeerResult]] = defaultdict(dict)
    for dataset_name in dataset_names:
        dataset = DATASETS[dataset_name]
        with index_dataset(dataset, engine_url) as index:
            dataset_results = evaluate_peers(dataset, index) if with_peers else {}
            reranker = Reranker(index)
            rankings = {
                query_id: [hit["_id"] for hit in reranker.search(text, size=DEPTH).hits]
                for query_id, text in dataset.queries.items()
            }
        dataset_results["es-acg"] = PeerResult(dataset.score_rankings(rankings))
        for system, result in dataset_results.items():
            results[system][dataset_name] = result

    rows = ([system, *(result.scores["mean"] for result in row.values())] for system, row in results.items())
    print_table(["MAP@1000", *dataset_names], rows)
    if "shop" in dataset_names:
        rows = ([system, *row["shop"].scores.values()] for system, row in results.items())
        print_table(["shop", *results["es-acg"]["shop"].scores], rows)
    if with_peers:
        rows = (
            [system, *(f"`{result.prompt_template}`" for result in row.values())]
            for system, row in results.items()
            if all(result.prompt_template for result in row.values())
        )
        print_table(["Best prompt", *dataset_names], rows)


def encode_jpeg(image: Image.Image, quality: int = 90) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=quality)
    return stream.getvalue()


def crop_image(image: Image.Image) -> Image.Image:
    x_margin, y_margin = (round(CROP_FRACTION * side) for side in image.size)
    return image.crop((x_margin, y_margin, image.width - x_margin, image.height - y_margin))


COPY_FUNCTIONS: dict[str, Callable[[Image.Image], bytes]] = {
    "resized to 60%": lambda image: encode_jpeg(image.resize([round(0.6 * side) for side in image.size])),
    "recompressed at JPEG quality 40": lambda image: encode_jpeg(image, 40),
    f"cropped by {CROP_FRACTION:.0%} at each edge": lambda image: encode_jpeg(crop_image(image)),
}


def print_copy_table(dataset_name: str, engine_url: str | None, image_count: int) -> None:
    """Print how often each kind of copy of `image_count` random images of `dataset_name` finds its original first."""
    dataset = DATASETS[dataset_name]
    sample = [dataset.rows[row] for row in np.random.default_rng(0).permutation(len(dataset.rows))[:image_count]]
    ranks_by_copy = defaultdict(list)
    with index_dataset(dataset, engine_url) as index:
        reranker = Reranker(index)
        for row in sample:
            with Image.open(dataset.directory / row["image"]) as original:
                image = original.convert("RGB")
            for name, create_copy in COPY_FUNCTIONS.items():
                hit_ids = [hit["_id"] for hit in reranker.search(image=create_copy(image)).hits]
                ranks_by_copy[name].append(hit_ids.index(row["id"]) + 1 if row["id"] in hit_ids else np.inf)
    rows = ([name, ranks.count(1), sum(rank <= 10 for rank in ranks)] for name, ranks in ranks_by_copy.items())
    print_table([f"{len(sample)} images of {dataset_name}", "original first", "in the top 10"], rows)


def print_hit_count_table(engine_url: str | None) -> None:
    """Print the hit counts on `shop` of queries that should have no vector hits. Plain kNN always returns k hits."""
    dataset = DATASETS["shop"]
    queries_by_kind = {
        "absent things": ABSENT_QUERIES,
        "unknown identifiers": UNKNOWN_IDENTIFIERS,
        "the shop's SKUs": [text for query_id, text in dataset.queries.items() if query_id.startswith("sku-")],
    }
    rows = []
    with index_dataset(dataset, engine_url) as index:
        reranker = Reranker(index)
        for kind, queries in queries_by_kind.items():
            text_counts = {text: len(search_text(index, text)) for text in queries}
            added_counts = {text: reranker.search(text).total - count for text, count in text_counts.items()}
            widened = ", ".join(f"{text} ({count})" for text, count in added_counts.items() if count)
            rows.append([kind, len(queries), sum(text_counts.values()), sum(added_counts.values()), widened or "none"])
    print_table(["shop", "queries", "text hits", "hits found by meaning", "queries with such hits"], rows)
