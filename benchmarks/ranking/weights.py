"""A grid search for the default ranker's weights on flickr, with leave-one-query-out cross-validation."""

from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks import print_table
from benchmarks.ranking.datasets import load_flickr
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.scoring import DEFAULT_WEIGHTS

WEIGHT_GRID = [
    replace(DEFAULT_WEIGHTS, hits=hits, graph=graph, anchors=anchors)
    for hits, graph, anchors in product((0.25, 0.5, 1), (0, 0.1, 0.3), (0, 0.4, 0.8, 1.6))
]


def main() -> None:
    """Print the MAP on held-out queries, and that of the best, the worst and the default weights on all queries."""
    datasets = [load_flickr(noisy=False), load_flickr(noisy=True)]
    # Shape (grid_size, dataset_count, query_count).
    precisions = np.array(
        [
            [dataset.compute_average_precisions(RankingOptions(), weights=weights) for dataset in datasets]
            for weights in WEIGHT_GRID
        ]
    )
    query_precisions = precisions.mean(axis=1)
    training_sums = query_precisions.sum(axis=1, keepdims=True) - query_precisions
    selected_indices = training_sums.argmax(axis=0)
    held_out_maps = precisions[selected_indices, :, np.arange(len(selected_indices))].mean(axis=0)

    maps = precisions.mean(axis=2).tolist()
    best_index = query_precisions.mean(axis=1).argmax()
    worst_index = query_precisions.mean(axis=1).argmin()
    rows = [
        ["held-out queries", *held_out_maps.tolist()],
        [f"best on all queries: {WEIGHT_GRID[best_index]}", *maps[best_index]],
        ["worst on all queries", *maps[worst_index]],
        [f"default: {DEFAULT_WEIGHTS}", *maps[WEIGHT_GRID.index(DEFAULT_WEIGHTS)]],
    ]
    print_table(["MAP", "clean", "noisy"], rows)


if __name__ == "__main__":
    main()
