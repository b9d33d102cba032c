"""The `Ranker` interface, and the registry of rankers with their requirements."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from es_acg.ranking.context import ScoringContext
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.rankers import baselines, kernel
from es_acg.ranking.rankers.default import DefaultRanker
from es_acg.ranking.types import ScoreParts


class Ranker(Protocol):
    """Scores the candidates of a query."""

    def score_candidates(self, context: ScoringContext) -> ScoreParts:
        """Return the finite score parts of the candidates in `context`, of which there are at least two."""


class PromptStyle(Enum):
    """Which of the model's prompt templates a ranker needs the query embedded with."""

    # `ModelSpec.query_template`, which the reference prompts use too.
    QUERY = auto()
    # `ModelSpec.label_template`.
    LABEL = auto()


@dataclass(frozen=True)
class RankerSpec:
    """A ranker and its requirements.

    Attributes:
        ranker: The implementation.
        prompt_style: The prompt for the query's text embedding, or None if the ranker uses none.
        needs_graph: Whether the ranker uses the concept graph or a distance.
        needs_second_round: Whether it is one of the paper's rankers, which default to the paper's graph.
        is_slow: Whether it may take seconds. The service gives those a separate queue and a longer time budget.
    """

    ranker: Ranker
    prompt_style: PromptStyle | None = None
    needs_graph: bool = False
    needs_second_round: bool = False
    is_slow: bool = False


def _describe_kernel_ranker(score: kernel.KernelScorer, needs_second_round: bool) -> RankerSpec:
    return RankerSpec(kernel.KernelRanker(score), needs_graph=True, needs_second_round=needs_second_round, is_slow=True)


RANKERS = {
    "default": RankerSpec(DefaultRanker(), PromptStyle.QUERY, needs_graph=True),
    "text": RankerSpec(baselines.BaselineRanker(baselines.score_text_order)),
    "zero-shot": RankerSpec(baselines.BaselineRanker(baselines.score_zero_shot), PromptStyle.LABEL),
    "rrf": RankerSpec(baselines.BaselineRanker(baselines.score_reciprocal_rank_fusion), PromptStyle.LABEL),
    "rwalk": _describe_kernel_ranker(kernel.score_random_walk, needs_second_round=True),
    "kernel-topn": _describe_kernel_ranker(kernel.score_kernel_top_n, needs_second_round=True),
    "kernel-bvls": _describe_kernel_ranker(kernel.score_kernel_bvls, needs_second_round=True),
    "ib": _describe_kernel_ranker(kernel.score_information_bottleneck, needs_second_round=False),
    "bayesian": _describe_kernel_ranker(kernel.score_bayesian, needs_second_round=False),
    "qrel": RankerSpec(baselines.BaselineRanker(baselines.score_query_relative), is_slow=True),
}


def uses_paper_graph(options: RankingOptions) -> bool:
    """Return whether `options` select the paper's graph, explicitly or by default."""
    if options.graph is None:
        return RANKERS[options.ranker].needs_second_round and options.distance == "acg"
    return options.graph == "paper"
