"""The default ranker against the baselines and its own ablations, and `concept` against a longer text query."""

import codecs
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import get_data_directory, print_table
from benchmarks.ranking.datasets import Dataset, load_corel, load_flickr
from es_acg.evaluation.trec import read_qrels
from es_acg.ranking.normalization import compute_ranks
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.scoring import DEFAULT_WEIGHTS

# By table row, the ranker and the overrides for `Dataset.score_window`.
VARIANTS = {
    "`text`": ("text", {}),
    "`rrf`": ("rrf", {}),
    "`zero-shot`": ("zero-shot", {}),
    "`default`": ("default", {}),
    "without the graph": ("default", {"weights": replace(DEFAULT_WEIGHTS, graph=0, anchors=0)}),
    "without the text encoder": ("default", {"use_text_encoder": False}),
    "without collection statistics": ("default", {"use_statistics": False}),
    "without encoder and statistics": ("default", {"use_text_encoder": False, "use_statistics": False}),
}
QUERY_CONCEPT_PAIRS = [("animal", "dog"), ("animal", "bird"), ("sky", "clouds"), ("sky", "sunset"), ("sky", "tree")]
# A query counts as a regression if its AP is lower than that of the text order by more than this.
REGRESSION_THRESHOLD = 0.02


def compute_map(dataset: Dataset, ranker: str) -> float:
    """Return the mean average precision of `ranker` on `dataset`."""
    return float(dataset.compute_average_precisions(RankingOptions(ranker)).mean())


def print_ablation_table() -> None:
    """Print the MAP of each of `VARIANTS` on each dataset."""
    datasets_by_column = {
        "flickr": [load_flickr(noisy=False)],
        "flickr, noisy": [load_flickr(noisy=True)],
        "corel, light noise": [load_corel(0.4)],
        "corel, noisy": [load_corel(2)],
        "400 images": [load_flickr(noisy=False).sample_subset(400, seed) for seed in range(10, 20)],
        "400, noisy": [load_flickr(noisy=True).sample_subset(400, seed) for seed in range(10, 20)],
    }
    precisions_by_variant = {}
    for variant, (ranker, overrides) in VARIANTS.items():
        options = RankingOptions(ranker)
        precisions_by_variant[variant] = [
            np.concatenate([dataset.compute_average_precisions(options, **overrides) for dataset in datasets])
            for datasets in datasets_by_column.values()
        ]
    rows = [
        [variant, *(float(precisions.mean()) for precisions in columns)]
        for variant, columns in precisions_by_variant.items()
    ]
    column_pairs = zip(precisions_by_variant["`default`"], precisions_by_variant["`text`"], strict=True)
    differences = [default_precisions - text_precisions for default_precisions, text_precisions in column_pairs]
    regression_counts = [int((column < -REGRESSION_THRESHOLD).sum()) for column in differences]
    rows.append(["queries", *map(len, differences)])
    rows.append([f"`default` over {REGRESSION_THRESHOLD} below `text`", *regression_counts])
    print_table(["MAP", *datasets_by_column], rows)


def print_subset_gain_table() -> None:
    """Print the range of the default ranker's MAP gain over `zero-shot` on random halves of flickr."""
    rows = []
    for noisy in False, True:
        subsets = [load_flickr(noisy=noisy).sample_subset(6250, seed) for seed in range(4)]
        gains = [compute_map(subset, "default") - compute_map(subset, "zero-shot") for subset in subsets]
        rows.append(["noisy" if noisy else "clean", min(gains), max(gains)])
    print_table(["MAP gain over `zero-shot` on four random halves of flickr", "minimum", "maximum"], rows)


def print_unknown_word_table() -> None:
    """Print the MAP for the same hits with each query in ROT13, which simulates a name unknown to the text encoder."""
    datasets = []
    for noisy in False, True:
        dataset = load_flickr(noisy=noisy)
        queries = [replace(query, text=codecs.encode(query.text, "rot13")) for query in dataset.queries]
        datasets.append(replace(dataset, queries=queries))
    rows = [
        [f"`{ranker}`", *(compute_map(dataset, ranker) for dataset in datasets)] for ranker in ("zero-shot", "default")
    ]
    print_table(["MAP, unknown words", "flickr", "flickr, noisy"], rows)


def evaluate_concept(dataset: Dataset, query_text: str, concept: str) -> list[float | str]:
    """Return the cells of the concept table for narrowing `query_text` to `concept` in `dataset`.

    AP is computed among the query's own hits. A hit is relevant if it is judged relevant to both words.
    """
    qrels = read_qrels(get_data_directory() / "flickr/qrels-all.txt")
    query = next(query for query in dataset.queries if query.text == query_text)
    hit_ids = {dataset.document_ids[row] for row in query.hit_rows}
    relevant_ids = qrels[query_text].keys() & qrels[concept].keys() & hit_ids
    dataset = replace(dataset, queries=[query], qrels={query.query_id: dict.fromkeys(relevant_ids, 1)})

    expanded_rows = dataset.search_rows(f"{query_text} {concept}")
    expanded_scores = np.zeros(len(dataset.document_ids))
    expanded_scores[expanded_rows] = len(expanded_rows) - np.arange(len(expanded_rows))
    score_with_concept = partial(dataset.score_window, options=RankingOptions(concept=concept))
    scorers = [
        lambda query: expanded_scores[query.window_rows],
        score_with_concept,
        partial(score_with_concept, use_text_encoder=False),
    ]
    precisions = [float(dataset.evaluate_scorer(scorer)["map"][0]) for scorer in scorers]

    has_word = np.isin(query.window_rows, dataset.search_rows(query_text, concept))
    is_top_ranked = compute_ranks(score_with_concept(query)) < len(relevant_ids)
    rows_without_word = query.window_rows[is_top_ranked & ~has_word]
    recovered_count = sum(dataset.document_ids[row] in relevant_ids for row in rows_without_word)
    return [*precisions, f"{recovered_count} of {len(relevant_ids)}"]


def print_concept_table() -> None:
    """Print the AP of the `concept` option, and of adding the word to the query, for `QUERY_CONCEPT_PAIRS`."""
    dataset = load_flickr(noisy=False)
    header = ["AP", "word added to the query", "`concept`", "`concept`, no encoder", "relevant, without the word"]
    rows = (
        [f"{query_text}: {concept}", *evaluate_concept(dataset, query_text, concept)]
        for query_text, concept in QUERY_CONCEPT_PAIRS
    )
    print_table(header, rows)


if __name__ == "__main__":
    print_ablation_table()
    print_subset_gain_table()
    print_unknown_word_table()
    print_concept_table()
