"""Everything that a ranker can read. Each derived value is computed on first use, so a ranker pays only for its own."""

from dataclasses import dataclass
from functools import cached_property

from es_acg.ranking.distances import (
    DistanceFunction,
    average_distances,
    build_manhattan_distance,
    build_text_distance,
    build_visual_distance,
)
from es_acg.ranking.features import CandidateFeatures, extract_candidate_features
from es_acg.ranking.graph.centroid import build_window_graph
from es_acg.ranking.graph.concept_graph import ConceptGraph
from es_acg.ranking.graph.svm import AnchorHits, build_paper_graph
from es_acg.ranking.initial_scores import InitialScores, ScoreWeights, compute_initial_scores
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.types import QueryVectors, RankingInput


@dataclass(frozen=True, eq=False)
class ScoringContext:
    """The arguments of `scoring.rank_candidates`, and the values that are derived from them.

    Attributes:
        inputs: The query and its candidates.
        options: The caller's options.
        query_vectors: The embeddings of the query.
        extracted_features: The candidates' features, if the caller has extracted them already.
        anchor_hits: The second-round hits for the paper's graph. None selects the window graph.
        weights: The weights of the default ranker's score parts.
    """

    inputs: RankingInput
    options: RankingOptions
    query_vectors: QueryVectors
    extracted_features: CandidateFeatures | None
    anchor_hits: AnchorHits | None
    weights: ScoreWeights

    @cached_property
    def features(self) -> CandidateFeatures:
        """The candidates' visual and textual features."""
        return self.extracted_features or extract_candidate_features(self.inputs)

    @cached_property
    def initial_scores(self) -> InitialScores:
        """The scores that precede the concept graph."""
        return compute_initial_scores(self.inputs, self.features, self.query_vectors, self.weights)

    @cached_property
    def graph(self) -> ConceptGraph:
        """The concept graph of the candidates."""
        if self.anchor_hits is None:
            return build_window_graph(self.features, self.initial_scores.pseudo_relevance, self.options.anchors)
        return build_paper_graph(self.inputs, self.features, self.anchor_hits)

    @cached_property
    def distance(self) -> DistanceFunction:
        """The distance that `options.distance` names."""
        name = self.options.distance
        # A graph with fewer than two concepts cannot separate images, so the visual distance replaces `acg` there.
        if name == "acg" and len(self.graph.anchors) > 1:
            return build_manhattan_distance(self.graph.compute_diffused_points(self.options.damping))
        if name == "text":
            return build_text_distance(self.features.terms)
        visual_distance = build_visual_distance(self.features.vectors)
        if name == "visual+text":
            return average_distances(visual_distance, build_text_distance(self.features.terms))
        return visual_distance
