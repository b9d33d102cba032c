"""The RWR paper's experiment on corel5k: its three runs with paired t-tests, and a sweep of the restart probability.

It runs on region features, as the paper did, and on one SigLIP embedding for each image. Region features are cached.
"""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from zlib import crc32

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import spearmanr, ttest_rel

from benchmarks import get_data_directory
from benchmarks.annotation import regions, splits
from es_acg.annotation.dataset import build_incidence_matrix, select_top_k
from es_acg.annotation.graph import (
    ImageGraph,
    WordCooccurrence,
    build_image_graph,
    build_word_edges,
    compute_ala_similarity,
)
from es_acg.annotation.methods.rwr import FirstPassageScorer, RwrScorer
from es_acg.annotation.metrics import compute_image_scores, compute_tagging_metrics
from es_acg.annotation.neighbors import StandardizedNeighborIndex
from es_acg.annotation.options import DEFAULT_RESTART_PROBABILITY
from es_acg.settings import read_settings

NEIGHBOR_COUNT = 3
TAG_COUNT = 5
RESTART_PROBABILITIES = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)


def load_region_features(rows: list[dict]) -> tuple[np.ndarray, np.ndarray]:
    """Return the feature vector of each region, and the index of its image."""
    code_checksum = crc32(Path(regions.__file__).read_bytes())
    cache_path = read_settings().cache_directory / f"corel5k-regions-{code_checksum:x}.npz"
    if not cache_path.exists():
        image_paths = [get_data_directory() / "corel5k" / row["image"] for row in rows]
        with ProcessPoolExecutor() as executor:
            features = list(executor.map(regions.extract_region_features, image_paths, chunksize=50))
        feature_images = np.arange(len(rows)).repeat(list(map(len, features)))
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache_path, vectors=np.vstack(features), feature_images=feature_images)
    with np.load(cache_path) as arrays:
        return arrays["vectors"], arrays["feature_images"]


class Experiment:
    """The training graph and the test images' neighbors, for one kind of feature. The test images must come last."""

    def __init__(self, vectors: np.ndarray, feature_images: np.ndarray, tags: csr_array, is_test: np.ndarray) -> None:
        self.training_tags = tags[~is_test]
        self.test_tags = tags[is_test]
        is_test_feature = is_test[feature_images]
        self._neighbor_index = StandardizedNeighborIndex(vectors[~is_test_feature], NEIGHBOR_COUNT)
        self._feature_images = feature_images[~is_test_feature]
        offsets = np.cumsum(np.bincount(feature_images)[is_test])[:-1]
        self._test_neighbors = np.split(self._neighbor_index.find_neighbors(vectors[is_test_feature]), offsets)

    def build_graph(self, word_similarity: np.ndarray | None = None) -> ImageGraph:
        word_edges = None if word_similarity is None else build_word_edges(word_similarity, NEIGHBOR_COUNT)
        return build_image_graph(self._neighbor_index.knn_graph, self._feature_images, self.training_tags, word_edges)

    def predict_tags(self, scorer: RwrScorer | FirstPassageScorer) -> csr_array:
        words = [select_top_k(scorer.score_words(neighbors[None]), TAG_COUNT)[0] for neighbors in self._test_neighbors]
        return build_incidence_matrix(words, self.test_tags.shape[1])


def compare_methods(experiment: Experiment, words: list[str]) -> None:
    tags = experiment.training_tags
    cooccurrence = WordCooccurrence(tags, np.zeros(tags.shape[0], int), np.empty((0, 2), int), np.empty(0))
    ngd_similarity = np.exp(-cooccurrence.compute_distances(None))
    scorers = {
        "RWR": RwrScorer(experiment.build_graph(), DEFAULT_RESTART_PROBABILITY),
        "RWR+ALA": RwrScorer(experiment.build_graph(compute_ala_similarity(tags)), DEFAULT_RESTART_PROBABILITY),
        "RWR+NGD": RwrScorer(experiment.build_graph(ngd_similarity), DEFAULT_RESTART_PROBABILITY),
        "first passage": FirstPassageScorer(experiment.build_graph()),
    }
    predictions = {name: experiment.predict_tags(scorer) for name, scorer in scorers.items()}
    baseline_scores = compute_image_scores(predictions["RWR"], experiment.test_tags)
    print("| run | accuracy | p | normalized score | p | precision | recall | F1 | words recalled |")
    for name, predicted in predictions.items():
        cells = [name]
        for scores, baseline in zip(
            compute_image_scores(predicted, experiment.test_tags), baseline_scores, strict=True
        ):
            p_value = ttest_rel(scores, baseline).pvalue
            cells += [f"{scores.mean():.4f}", "" if np.isnan(p_value) else f"{p_value:.2g}"]
        metrics = compute_tagging_metrics(predicted, experiment.test_tags)
        cells += [f"{value:.3f}" for value in (metrics.precision, metrics.recall, metrics.f1)]
        print(f"| {' | '.join(cells)} | {metrics.recalled_word_count} |")
    print_frequency_bias(experiment, predictions["RWR"], words)


def print_frequency_bias(experiment: Experiment, predicted: csr_array, words: list[str]) -> None:
    frequencies = experiment.training_tags.sum(axis=0)
    predicted_counts = predicted.sum(axis=0)
    support = experiment.test_tags.sum(axis=0)
    true_positives = (predicted * experiment.test_tags).sum(axis=0)
    for word in ("water", "jet"):
        index = words.index(word)
        precision = true_positives[index] / max(predicted_counts[index], 1)
        recall = true_positives[index] / support[index]
        print(f"{word}, on {frequencies[index]:.0f} training images: precision {precision:.2f}, recall {recall:.2f}")
    top_words = np.argsort(-frequencies)[:10]
    print(
        f"The ten most frequent words are {predicted_counts[top_words].sum() / predicted_counts.sum():.0%} of RWR's "
        f"tags, and {support[top_words].sum() / support.sum():.0%} of the true ones."
    )


def sweep_restart_probability(experiment: Experiment) -> None:
    graph = experiment.build_graph()
    recalled_counts = []
    for restart_probability in RESTART_PROBABILITIES:
        predicted = experiment.predict_tags(RwrScorer(graph, restart_probability, tolerance=1e-3))
        recalled_counts.append(compute_tagging_metrics(predicted, experiment.test_tags).recalled_word_count)
    print(f"| restart | {' | '.join(map(str, RESTART_PROBABILITIES))} |")
    print(f"| words recalled | {' | '.join(map(str, recalled_counts))} |")
    print(f"Rank correlation: {spearmanr(RESTART_PROBABILITIES, recalled_counts).statistic:.2f}", flush=True)


def main() -> None:
    rows, embeddings, is_test = splits.load_corel5k()
    words = splits.collect_words(rows)
    tags = splits.build_tag_matrix([row["tags"] for row in rows], words)
    feature_sets = {"Regions": load_region_features(rows), "SigLIP": (embeddings, np.arange(len(rows)))}
    for name, (vectors, feature_images) in feature_sets.items():
        print(f"\n{name}: {len(vectors) / len(rows):.1f} feature nodes per image")
        experiment = Experiment(vectors, feature_images, tags, is_test)
        compare_methods(experiment, words)
        sweep_restart_probability(experiment)


if __name__ == "__main__":
    main()
