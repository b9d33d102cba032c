"""The latency and peak memory of the rankers alone, by window size, dimensions and text length.

An optional argument limits the run to that many of the first workloads.
"""

import sys
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import describe_cpu, print_table
from benchmarks.ranking.datasets import encode_query, load_flickr
from es_acg.analysis import MAX_STORED_WORDS, get_analyzer
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.linalg import normalize_rows
from es_acg.ranking.collection_stats import PCA_COMPONENT_COUNT, CollectionStatistics, ReferencePca
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.query_similarity import load_bundled_reference_pca
from es_acg.ranking.scoring import rank_candidates
from es_acg.ranking.types import CandidateSet, QueryVectors, RankingInput

QUERY_TEXT = "sky"
MODEL_DIMENSIONS = 768
STATISTICS_SAMPLE_SIZE = 1000
SYNTHETIC_VOCABULARY_SIZE = 20_000
ROUND_COUNT = 7


class Workload(NamedTuple):
    """One table row. `text_kind` is `tags`, `noisy tags` or `paragraphs`. `ranker` and `graph` are ranking options."""

    window_size: int
    dimensions: int = MODEL_DIMENSIONS
    text_kind: str = "tags"
    ranker: str = "default"
    graph: str | None = None

    @property
    def repeat_count(self) -> int:
        """The number of timings in each round."""
        is_fast = self.window_size <= 1500 and self.text_kind != "paragraphs" and self.ranker == "default"
        return 8 if is_fast else 1


WORKLOADS = [
    *(Workload(window_size) for window_size in (50, 500, 1000, 1500, 5000, 10_000)),
    *(Workload(500, dimensions) for dimensions in (384, 1536)),
    Workload(500, text_kind="noisy tags"),
    *(Workload(window_size, text_kind="paragraphs") for window_size in (500, 5000)),
    Workload(500, ranker="kernel-topn"),
    *(Workload(window_size, ranker="rwalk", graph="window") for window_size in (1000, 10_000)),
]


def build_ranking_call(workload: Workload) -> Callable[[], object]:
    """Return a function that ranks the candidates of `workload`: the hits of `QUERY_TEXT`, padded with other images.

    For dimensions other than the model's, the vectors are a random linear projection of the real ones.
    """
    dataset = load_flickr(noisy=workload.text_kind == "noisy tags")
    analyzer = get_analyzer()
    hit_rows = dataset.search_rows(QUERY_TEXT)
    other_rows = np.setdiff1d(np.arange(len(dataset.document_ids)), hit_rows)
    rows = np.concatenate([hit_rows, other_rows])[: workload.window_size]

    rng = np.random.default_rng(0)
    if workload.dimensions == MODEL_DIMENSIONS:
        projection = np.eye(MODEL_DIMENSIONS, dtype=np.float32)
    else:
        projection = rng.standard_normal((MODEL_DIMENSIONS, workload.dimensions), np.float32)
    token_strings = [dataset.token_strings[row] for row in rows]
    if workload.text_kind == "paragraphs":
        token_strings = [analyzer.build_token_string([tags, generate_paragraph(rng)]) for tags in token_strings]
    candidates = CandidateSet(normalize_rows(dataset.vectors[rows] @ projection), token_strings, [""] * len(rows))

    sample_vectors = normalize_rows(dataset.vectors[:STATISTICS_SAMPLE_SIZE] @ projection)
    if workload.dimensions == MODEL_DIMENSIONS:
        reference_pca = load_bundled_reference_pca(DEFAULT_MODEL)
    else:
        reference_pca = ReferencePca.fit(sample_vectors, PCA_COMPONENT_COUNT)
    sample_token_strings = dataset.token_strings[:STATISTICS_SAMPLE_SIZE]
    statistics = CollectionStatistics.fit(sample_vectors, sample_token_strings, analyzer, reference_pca)

    inputs = RankingInput(QUERY_TEXT, candidates, analyzer, statistics)
    options = RankingOptions(workload.ranker, graph=workload.graph)
    return partial(
        rank_candidates, inputs, options, QueryVectors(encode_query(QUERY_TEXT, RankingOptions()).text @ projection)
    )


def generate_paragraph(rng: np.random.Generator) -> str:
    """Return `MAX_STORED_WORDS` synthetic words, which `rng` draws from a Zipf distribution."""
    word_ids = rng.zipf(1.2, MAX_STORED_WORDS) % SYNTHETIC_VOCABULARY_SIZE
    return " ".join(f"w{word_id}" for word_id in word_ids)


def measure_peak_megabytes(call: Callable[[], object]) -> int:
    """Return the peak memory that `call` allocates."""
    tracemalloc.start()
    call()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return round(peak_bytes / 1e6)


def main() -> None:
    """Time the workloads in interleaved rounds, so that a temporary slowdown of the machine affects all of them."""
    threadpool_limits(1)
    workloads = WORKLOADS[: int(sys.argv[1])] if sys.argv[1:] else WORKLOADS
    calls = {workload: build_ranking_call(workload) for workload in workloads}
    durations_seconds: dict[Workload, list[float]] = {workload: [] for workload in workloads}
    for _ in range(ROUND_COUNT):
        for workload, call in calls.items():
            durations_seconds[workload] += timeit.repeat(call, number=1, repeat=workload.repeat_count)

    rows = []
    for workload, call in calls.items():
        ranker = f"{workload.ranker}, {workload.graph} graph" if workload.graph else workload.ranker
        labels = [workload.window_size, workload.dimensions, workload.text_kind, ranker]
        best_ms, median_ms = 1000 * np.percentile(durations_seconds[workload], [0, 50])
        rows.append([*labels, f"{best_ms:.1f}", f"{median_ms:.1f}", measure_peak_megabytes(call)])
    print(f"{describe_cpu()}, one thread")
    print_table(["Window", "Dimensions", "Text", "Ranker", "Best ms", "Median ms", "MB"], rows)


if __name__ == "__main__":
    main()
