"""Table 1 and Figures 2b and 3 of Qiu, Wang and Tang (2013) on flickr, with low-level and with SigLIP features.

Features and graphs are cached on disk, so a second run is fast. An optional argument is the file for the figures.
"""

import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import ttest_rel

from benchmarks import print_table
from benchmarks.ranking.datasets import CACHE_DIRECTORY, Dataset, JudgedQuery, Measures, load_flickr
from benchmarks.ranking.features import build_adaptive_distance, build_spm_sift_distance, load_concatenated_features
from es_acg.evaluation.ranking import MEASURE_NAMES
from es_acg.linalg import Vector
from es_acg.ranking.context import ScoringContext
from es_acg.ranking.distances import (
    DistanceFunction,
    build_manhattan_distance,
    build_text_distance,
    build_visual_distance,
)
from es_acg.ranking.features import extract_candidate_features
from es_acg.ranking.graph.concept_graph import ConceptGraph
from es_acg.ranking.graph.svm import build_paper_graph, select_anchor_terms
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.rankers.base import RANKERS
from es_acg.ranking.rankers.baselines import score_query_relative
from es_acg.ranking.rankers.kernel import build_core_kernel
from es_acg.ranking.scoring import DEFAULT_WEIGHTS
from es_acg.ranking.terms import TermMatrix
from es_acg.ranking.types import QueryVectors, RankingInput

PAPER_RANKERS = ("rwalk", "kernel-topn", "kernel-bvls")
PLOTTED_RANKERS = ("rwalk", "kernel-topn")
DAMPING_VALUES = (0.1, 0.3, 0.5, 0.7, 0.9)
ANCHOR_COUNTS = (5, 10, 15, 25, 35)
NDCG_CUTOFFS = (10, 50, 100)
TEXT_DISTANCE_WEIGHTS = (0.25, 0.5, 0.75)

# Returns a distance between the hits in the query's window.
type DistanceBuilder = Callable[[JudgedQuery], DistanceFunction]
# The curves of one plot: by label, the y value at each x value.
type Curves = dict[str, dict[float, float]]


@dataclass(frozen=True)
class Experiment:
    """One column of Table 1: a `dataset` whose vectors are low-level features if `is_low_level`, or else SigLIP's."""

    name: str
    dataset: Dataset
    is_low_level: bool

    def evaluate_kernel_ranker(self, ranker: str, build_distance: DistanceBuilder) -> Measures:
        """Return the measures of the kernel ranker named `ranker`, on the distance from `build_distance`."""

        def score_window(query: JudgedQuery) -> Vector:
            kernel = build_core_kernel(build_distance(query), len(query.window_rows))
            return RANKERS[ranker].ranker.compute_scores(kernel)

        return self.dataset.evaluate_scorer(score_window)

    def evaluate_text_order(self) -> Measures:
        """Return the measures of the text order."""
        return self.dataset.evaluate_scorer(partial(self.dataset.score_window, options=RankingOptions("text")))

    def evaluate_query_relative(self) -> Measures:
        """Return the measures of `qrel`, with the mean of all of the dataset's vectors as its thresholds."""
        image_pca = replace(self.dataset.statistics.image_pca, mean=self.dataset.vectors.mean(axis=0))
        dataset = replace(self.dataset, statistics=replace(self.dataset.statistics, image_pca=image_pca))

        def score_window(query: JudgedQuery) -> Vector:
            inputs = dataset.build_ranking_input(query)
            context = ScoringContext(inputs, RankingOptions("qrel"), QueryVectors(), None, None, DEFAULT_WEIGHTS)
            return score_query_relative(context)

        return dataset.evaluate_scorer(score_window)

    def build_original_distance(self, query: JudgedQuery) -> DistanceFunction:
        """Return the visual distance for `query` that the ACG distance is compared with."""
        if self.is_low_level:
            return build_spm_sift_distance(query.window_rows)
        return build_visual_distance(self.dataset.vectors[query.window_rows])

    def build_tf_idf_distance(self, query: JudgedQuery) -> DistanceFunction:
        """Return the `text` distance for `query`."""
        token_strings = self.dataset.select_candidates(query.window_rows).token_strings
        return build_text_distance(TermMatrix.from_token_strings(token_strings, self.dataset.analyzer))

    def build_combined_distance(self, query: JudgedQuery, text_weight: float) -> DistanceFunction:
        """Return the mean of the original and the `text` distance for `query`, with `text_weight` on the latter."""
        visual_distance = self.build_original_distance(query)
        text_distance = self.build_tf_idf_distance(query)
        return lambda rows: (1 - text_weight) * visual_distance(rows) + text_weight * text_distance(rows)

    def build_acg_distance(self, query: JudgedQuery, anchor_count: int = 25, damping: float = 0.5) -> DistanceFunction:
        """Return the ACG distance for `query` and `damping`, on the paper's graph of up to `anchor_count` concepts."""
        cache_path = CACHE_DIRECTORY / f"graph {self.name} {query.query_id} {anchor_count}.pickle"
        if not cache_path.exists():
            cache_path.write_bytes(pickle.dumps(self._build_graph(query, anchor_count)))
        graph = pickle.loads(cache_path.read_bytes())
        return build_manhattan_distance(graph.compute_diffused_points(damping))

    def _build_graph(self, query: JudgedQuery, anchor_count: int) -> ConceptGraph:
        # The input has no statistics and no model name, because both describe SigLIP's vectors.
        inputs = RankingInput(query.text, self.dataset.select_candidates(query.window_rows), self.dataset.analyzer)
        features = extract_candidate_features(inputs)
        anchor_hits = {}
        for term in select_anchor_terms(features, anchor_count):
            rows = self.dataset.search_rows(query.text, term.word)[: term.max_hit_count]
            anchor_hits[term] = self.dataset.select_candidates(rows)
        return build_paper_graph(inputs, features, anchor_hits)


def evaluate_methods(experiment: Experiment) -> dict[str, Measures]:
    """Return the measures of each method of Table 1 in `experiment`, by row label."""
    results = {"text order": experiment.evaluate_text_order(), "`qrel`": experiment.evaluate_query_relative()}
    for ranker in "ib", "bayesian":
        results[f"`{ranker}`"] = experiment.evaluate_kernel_ranker(ranker, experiment.build_original_distance)
    for ranker in PAPER_RANKERS:
        results[f"`{ranker}`, original"] = experiment.evaluate_kernel_ranker(ranker, experiment.build_original_distance)
        results[f"`{ranker}`, ACG"] = experiment.evaluate_kernel_ranker(ranker, experiment.build_acg_distance)
    return results


def print_method_tables(experiments: list[Experiment]) -> None:
    """Print Table 1 of `experiments` for each measure, and paired t-tests of the ACG against the original distance."""
    column_names = [experiment.name for experiment in experiments]
    columns = [evaluate_methods(experiment) for experiment in experiments]
    for measure in MEASURE_NAMES:
        rows = [[method, *(float(column[method][measure].mean()) for column in columns)] for method in columns[0]]
        print_table([f"Table 1: {measure.upper()}", *column_names], rows)

    rows = []
    for ranker in PAPER_RANKERS:
        t_tests = [
            ttest_rel(column[f"`{ranker}`, ACG"]["map"], column[f"`{ranker}`, original"]["map"]) for column in columns
        ]
        rows.append([ranker, *(float(t_test.pvalue) for t_test in t_tests)])
    print_table(["ACG against original, by AP: p", *column_names], rows)


def sweep_graph_parameter(experiment: Experiment, parameter: str, values: tuple[float, ...]) -> Curves:
    """Return Figure 2b for `experiment`: NDCG@50 at each of `values` of `build_acg_distance`'s `parameter`."""
    curves: Curves = {ranker: {} for ranker in PLOTTED_RANKERS}
    for ranker, curve in curves.items():
        for value in values:
            build_distance = partial(experiment.build_acg_distance, **{parameter: value})
            curve[value] = float(experiment.evaluate_kernel_ranker(ranker, build_distance)["ndcg@50"].mean())
    return curves


def compare_distances(experiment: Experiment, ranker: str) -> Curves:
    """Return a plot of Figure 3 for `experiment`: the NDCG of `ranker` by cutoff, for each distance.

    As in the paper, the weight of the combined distance is the best one on the test queries themselves.
    """
    evaluate_distance = partial(experiment.evaluate_kernel_ranker, ranker)
    visual_name = "spm-sift" if experiment.is_low_level else "visual"
    results = {
        visual_name: evaluate_distance(experiment.build_original_distance),
        "text": evaluate_distance(experiment.build_tf_idf_distance),
    }
    if experiment.is_low_level:
        results["adaptive"] = evaluate_distance(lambda query: build_adaptive_distance(query.window_rows))
    combined_results = [
        evaluate_distance(partial(experiment.build_combined_distance, text_weight=text_weight))
        for text_weight in TEXT_DISTANCE_WEIGHTS
    ]
    results[f"{visual_name}+text"] = max(combined_results, key=lambda measures: measures["ndcg@50"].mean())
    results["acg"] = evaluate_distance(experiment.build_acg_distance)
    return {
        name: {cutoff: float(measures[f"ndcg@{cutoff}"].mean()) for cutoff in NDCG_CUTOFFS}
        for name, measures in results.items()
    }


def report_curves(title: str, curves: Curves, axes: Axes) -> None:
    """Print `curves` as a table under `title`, and plot them on `axes`."""
    x_values = list(next(iter(curves.values())))
    print_table([title, *map(str, x_values)], ([label, *curve.values()] for label, curve in curves.items()))
    for label, curve in curves.items():
        axes.plot(x_values, list(curve.values()), marker="o", label=label)
    axes.set_title(title, fontsize=10)
    axes.legend(fontsize=8)


def build_experiments() -> list[Experiment]:
    """Return an experiment for each kind of features, with clean and with noisy text."""
    vectors_by_kind = {"low-level": load_concatenated_features(), "SigLIP": load_flickr(noisy=False).vectors}
    experiments = []
    for kind, vectors in vectors_by_kind.items():
        for noisy in False, True:
            name = f"{kind}, noisy" if noisy else kind
            dataset = replace(load_flickr(noisy=noisy), vectors=vectors)
            experiments.append(Experiment(name, dataset, is_low_level=kind == "low-level"))
    return experiments


def main() -> None:
    """Print the tables, and save the figures if a file name is given."""
    experiments = build_experiments()
    print_method_tables(experiments)
    figure = Figure(figsize=(16, 12), layout="constrained")
    for experiment, axes_row in zip(experiments, figure.subplots(len(experiments), 4), strict=True):
        plots = {
            "2b: NDCG@50 by damping": sweep_graph_parameter(experiment, "damping", DAMPING_VALUES),
            "2b: NDCG@50 by anchors": sweep_graph_parameter(experiment, "anchor_count", ANCHOR_COUNTS),
        }
        for ranker in PLOTTED_RANKERS:
            plots[f"3: NDCG by cutoff, {ranker}"] = compare_distances(experiment, ranker)
        for (title, curves), axes in zip(plots.items(), axes_row, strict=True):
            report_curves(f"Figure {title} ({experiment.name})", curves, axes)
    if sys.argv[1:]:
        figure.savefig(sys.argv[1])


if __name__ == "__main__":
    main()
