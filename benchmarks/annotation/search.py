"""The effect of `annotate --all --top 5` on search in flickr. The judgments include images without a text match."""

import numpy as np

import es_acg
from benchmarks import get_data_directory
from benchmarks.annotation import splits
from es_acg.api import ImageIndex
from es_acg.evaluation.ranking import collect_runs, compare_runs
from es_acg.evaluation.trec import read_qrels, read_queries


def print_search_quality(label: str, index: ImageIndex) -> None:
    qrels = read_qrels(get_data_directory() / "flickr/qrels-all.txt")
    runs = collect_runs(index, read_queries(get_data_directory() / "flickr/queries.tsv", qrels), depth=1000)
    recalls = []
    for query_id, grades in qrels.items():
        relevant_ids = {document_id for document_id, grade in grades.items() if grade > 0}
        recalls.append(len(relevant_ids.intersection(runs["default"].rankings[query_id])) / len(relevant_ids))
    results = compare_runs(runs, qrels)["rankers"]
    print(
        f"| {label} | {np.mean(recalls):.3f} | {results['text']['ndcg@10']:.3f} | {results['default']['ndcg@10']:.3f} |"
    )


def main() -> None:
    rows, vectors, _ = splits.load_flickr()
    print("| | recall at 1000 | NDCG@10, text order | NDCG@10, re-ranked |")
    with splits.create_temporary_index(rows, vectors, is_test=np.zeros(len(rows), bool)) as index:
        print_search_quality("user tags only", index)
        es_acg.annotate(index, all=True, top=5)
        print_search_quality("after annotate --all --top 5", index)


if __name__ == "__main__":
    main()
