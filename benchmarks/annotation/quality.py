"""The quality of each method, run as `annotate --top 5` on an index whose test images have no tags."""

import argparse
from itertools import compress

import es_acg
from benchmarks.annotation import splits
from es_acg.annotation.metrics import compute_tagging_metrics
from es_acg.annotation.options import METHODS
from es_acg.storage.base import Projection

DATASET_LOADERS = {"corel5k": splits.load_corel5k, "flickr": splits.load_flickr}


def evaluate_methods(dataset_name: str, methods: list[str]) -> None:
    rows, vectors, is_test = DATASET_LOADERS[dataset_name]()
    words = splits.collect_words(rows)
    test_rows = list(compress(rows, is_test))
    test_ids = [row["id"] for row in test_rows]
    expected = splits.build_tag_matrix([row["tags"] for row in test_rows], words)
    runs = {method: {"method": method, "top": 5} for method in methods}
    runs["default, by threshold"] = {}
    runs["zero-shot"] = {"vocabulary": splits.collect_words(compress(rows, ~is_test)), "top": 5}
    print(f"\n| {dataset_name} | F1 | precision | recall | tags right | words recalled | tags per image |")
    with splits.create_temporary_index(rows, vectors, is_test) as index:
        for run_name, options in runs.items():
            es_acg.annotate(index, **options)
            documents = index.storage.get_documents(test_ids, Projection(["predicted_tags"]))
            tag_lists = [documents[document_id].fields.get("predicted_tags", []) for document_id in test_ids]
            predicted = splits.build_tag_matrix(tag_lists, words)
            metrics = compute_tagging_metrics(predicted, expected)
            fractions = (metrics.f1, metrics.precision, metrics.recall, metrics.micro_precision)
            percentages = " | ".join(f"{100 * fraction:.1f}" for fraction in fractions)
            tags_per_image = predicted.nnz / len(test_ids)
            print(f"| {run_name} | {percentages} | {metrics.recalled_word_count} | {tags_per_image:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    for dataset_name in DATASET_LOADERS:
        evaluate_methods(dataset_name, arguments.method)


if __name__ == "__main__":
    main()
