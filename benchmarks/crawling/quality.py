"""Compares MAP on a crawled site with MAP on the same images, indexed from their JSON Lines file and vectors."""

import argparse
import json
import tempfile
from pathlib import Path

import ir_measures
import numpy as np

import es_acg
from benchmarks import describe_cpu, get_data_directory, read_flickr_queries
from benchmarks.crawling.site import read_image_rows, serve_site
from es_acg.encoders.registry import DEFAULT_MODEL


def compute_mean_average_precision(index, image_ids: set[str]) -> dict[str, float]:
    """Return each ranker's MAP, with the judgments of `image_ids` only. A hit's id is the stem of its file name."""
    all_qrels = ir_measures.read_trec_qrels(str(get_data_directory() / "flickr" / "qrels.txt"))
    qrels = [qrel for qrel in all_qrels if qrel.doc_id in image_ids]
    reranker = es_acg.Reranker(index)
    scores = {}
    for ranker in ("text", "default"):
        run = {}
        for query_id, query in read_flickr_queries().items():
            hits = reranker.search(query, size=500, ranker=ranker, retrieval="text").hits
            run[query_id] = {Path(hit["_source"]["image"]).stem: -float(rank) for rank, hit in enumerate(hits)}
        scores[ranker] = round(ir_measures.calc_aggregate([ir_measures.AP], qrels, run)[ir_measures.AP], 4)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000, help="the number of images")
    parser.add_argument("--keep", type=Path, help="a directory for the crawled index, which a later run reuses")
    arguments = parser.parse_args()
    rows = read_image_rows(arguments.images)
    image_ids = {row["id"] for row in rows}
    vectors = np.load(get_data_directory() / "flickr" / "vectors.npy")
    with tempfile.TemporaryDirectory() as temporary_directory, serve_site(len(rows)) as url:
        crawled_path = Path(arguments.keep or temporary_directory, "crawled.db")
        crawled_index = es_acg.open_index(crawled_path)
        if not crawled_path.exists():
            print(es_acg.crawl(url, crawled_index, delay=0))
        reference_index = es_acg.open_index(Path(temporary_directory, "reference.db"))
        documents = (es_acg.Document(row, vector=vector) for row, vector in zip(rows, vectors, strict=False))
        reference_index.add(documents, model=DEFAULT_MODEL)
        for name, index in (("crawled", crawled_index), ("from the file", reference_index)):
            print(name, json.dumps(compute_mean_average_precision(index, image_ids)))
    print(describe_cpu())


if __name__ == "__main__":
    main()
