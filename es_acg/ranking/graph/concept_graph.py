"""The Anchor Concept Graph of a query's candidates (Qiu, Wang and Tang 2013)."""

from dataclasses import dataclass

import numpy as np

from es_acg.linalg import Matrix, Vector, normalize_rows
from es_acg.ranking.terms import TermMatrix
from es_acg.ranking.types import Concept, ConceptEdge

# The number of each concept's strongest edges that a response lists. The diffusion uses all edges.
_EDGES_PER_CONCEPT = 2

# An incidence matrix of shape (passage_count, term_count), and the idf of each of its terms.
type PassageTerms = tuple[Matrix, Vector]


@dataclass(frozen=True)
class Anchor:
    """A node of the graph.

    Attributes:
        word: The word or phrase.
        label: The word combined with the query.
        term_ids: The terms of `word`.
    """

    word: str
    label: str
    term_ids: list[int]


@dataclass(frozen=True, eq=False)
class ConceptGraph:
    """Anchor concepts, their correlations, and each candidate's projection onto them.

    Attributes:
        anchors: The concepts.
        membership: Shape (candidate_count, concept_count), 1 where the candidate has the concept's word.
        correlation: Symmetric, of shape (concept_count, concept_count), with a diagonal of ones.
        projections: Shape (candidate_count, concept_count). One minus a row's sum is the probability that the image
            shows none of the concepts.
    """

    anchors: list[Anchor]
    membership: Matrix
    correlation: Matrix
    projections: Matrix

    def compute_diffused_points(self, damping: float) -> Matrix:
        """Return a point for each candidate, such that the L1 distance is the ACG distance (eq. 2) for `damping`.

        The shape is (candidate_count, concept_count + 1). The last column is a node without edges, for "no concept".
        """
        no_concept = np.maximum(1 - self.projections.sum(axis=1), 0) / (1 - damping)
        diffused = diffuse_projections(self.projections, self.correlation, damping)
        return np.column_stack([diffused, no_concept]).astype(np.float32)

    def build_concepts(self, pseudo_relevance: Vector) -> list[Concept]:
        """Return the concepts. Each example is the member that maximizes its projection times `pseudo_relevance`."""
        member_counts = self.membership.sum(axis=0).astype(int).tolist()
        example_scores = self.projections * pseudo_relevance[:, None] + 3 * self.membership
        concepts = []
        for column, anchor in enumerate(self.anchors):
            row = int(example_scores[:, column].argmax())
            # The image is reused only for a concept that has no other member left.
            example_scores[row] = 3 * self.membership[row] - 1
            concepts.append(Concept(anchor.word, anchor.label, member_counts[column], row))
        return concepts

    def select_edges(self) -> list[ConceptEdge]:
        """Return each concept's strongest edges of positive weight, without duplicates."""
        off_diagonal = self.correlation - np.eye(len(self.anchors))
        neighbors = np.argsort(-off_diagonal, axis=1, kind="stable")[:, :_EDGES_PER_CONCEPT].tolist()
        weights = off_diagonal.tolist()
        pairs = {(min(i, j), max(i, j)) for i, columns in enumerate(neighbors) for j in columns if weights[i][j] > 0}
        return [ConceptEdge(self.anchors[i].word, self.anchors[j].word, weights[i][j]) for i, j in sorted(pairs)]


def extract_passage_terms(passages: TermMatrix, vocabulary_size: int) -> PassageTerms:
    """Return the incidence and the idf of the `vocabulary_size` most frequent terms that recur in `passages`."""
    term_ids = passages.get_top_terms(vocabulary_size, passages.document_frequencies > 1)
    idf = np.log(passages.row_count / passages.document_frequencies[term_ids])
    return passages.build_incidence_matrix(term_ids), idf


def compute_correlation(membership: Matrix, passage_terms: PassageTerms) -> Matrix:
    """Return the cosines between the tf-idf vectors of the concepts' passages (section 2.2).

    Args:
        membership: Shape (passage_count, concept_count), 1 where the passage belongs to the concept.
        passage_terms: From `extract_passage_terms`.
    """
    incidence, idf = passage_terms
    tf_idf = normalize_rows(membership.T @ incidence * idf)
    correlation: Matrix = np.minimum(tf_idf @ tf_idf.T, 1)
    np.fill_diagonal(correlation, 1)
    return correlation


def diffuse_projections(projections: Matrix, correlation: Matrix, damping: float) -> Matrix:
    """Propagate each image's concept weights along the graph (eq. 1).

    Args:
        projections: Shape (image_count, concept_count).
        correlation: Symmetric, of shape (concept_count, concept_count).
        damping: The diffusion rate alpha, in [0, 1).
    """
    transition = correlation / correlation.sum(axis=0)
    return projections @ np.linalg.inv(np.eye(len(transition)) - damping * transition).T
