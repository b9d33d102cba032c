"""The paper's graph (Qiu, Wang and Tang 2013): Algorithm 1, a second-round search for each concept, and an SVM."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.sparse import csc_array
lazy from scipy.special import expit
lazy from sklearn.svm import SVC

from es_acg.linalg import Indices, Mask, Matrix, Vector, normalize_rows
from es_acg.ranking.distances import MAX_CORE_SIZE
from es_acg.ranking.features import CandidateFeatures
from es_acg.ranking.graph.concept_graph import Anchor, ConceptGraph, compute_correlation, extract_passage_terms
from es_acg.ranking.terms import TermMatrix
from es_acg.ranking.types import CandidateSet, RankingInput

# The paper's K, T and N.
_NEIGHBOR_COUNT = 15
_TOP_TERM_COUNT = 3
_SECOND_ROUND_SIZE = 300
# The SVM's kernel matrix is quadratic in this. With more than 25 anchors, each gets fewer samples.
_MAX_SAMPLE_COUNT = 25 * _SECOND_ROUND_SIZE
_PASSAGE_VOCABULARY_SIZE = 2000

_FOLD_COUNT = 5
# A held-out sample gets a negligible weight, because removing it would copy the kernel matrix for each fold.
_HELD_OUT_WEIGHT = 1e-7
# The rows predicted at once. Each row has a decision value for every pair of classes.
_BLOCK_ROW_COUNT = 128
_NEWTON_STEP_COUNT = 15
# The L2 penalty on a sigmoid's parameters. It keeps them bounded if a pair's decision values are constant.
_SIGMOID_PENALTY = 1e-4


@dataclass(frozen=True)
class AnchorTerm:
    """A second-round search: up to `max_hit_count` hits of the query that have `word`, whose term is `term_id`."""

    term_id: int
    word: str
    max_hit_count: int


type AnchorHits = dict[AnchorTerm, CandidateSet]


def select_anchor_terms(features: CandidateFeatures, max_count: int) -> list[AnchorTerm]:
    """Run Algorithm 1 on `features`, and return up to `max_count` terms, best first.

    Each candidate votes for the most frequent terms of its visual neighbors. The algorithm's `i` starts at 0 here,
    because the last of those terms would otherwise get no vote.
    """
    terms = features.terms
    vectors = features.vectors[:MAX_CORE_SIZE]
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    neighbors = np.argsort(-similarity, axis=1, kind="stable")[:, : min(_NEIGHBOR_COUNT, len(vectors) - 1)]

    is_eligible = ~np.isin(terms.token_terms, features.query_term_ids)
    row_ends = np.searchsorted(terms.token_rows[is_eligible], np.arange(1, len(vectors) + 1))
    terms_by_row = np.split(terms.token_terms[is_eligible], row_ends)
    votes = np.zeros(len(terms.term_ids))
    for rows in neighbors:
        term_ids, counts = np.unique(np.concatenate([terms_by_row[row] for row in rows]), return_counts=True)
        top_term_ids = term_ids[np.argsort(-counts, kind="stable")[:_TOP_TERM_COUNT]]
        votes[top_term_ids] += _TOP_TERM_COUNT - np.arange(len(top_term_ids))

    anchor_ids = np.argsort(-votes, kind="stable")[: min(max_count, np.count_nonzero(votes))].tolist()
    max_hit_count = min(_SECOND_ROUND_SIZE, _MAX_SAMPLE_COUNT // max(len(anchor_ids), 1))
    return [AnchorTerm(term_id, terms.get_surface_form(term_id), max_hit_count) for term_id in anchor_ids]


def select_anchor_hits_in_window(candidates: CandidateSet, features: CandidateFeatures, max_count: int) -> AnchorHits:
    """Replace the second round where there is no index: take the hits of up to `max_count` terms from `candidates`."""
    rows, term_ids = features.terms.postings
    return {
        term: candidates.select_rows(rows[term_ids == term.term_id][: term.max_hit_count])
        for term in select_anchor_terms(features, max_count)
    }


def build_paper_graph(inputs: RankingInput, features: CandidateFeatures, anchor_hits: AnchorHits) -> ConceptGraph:
    """Build the graph for `inputs` and their `features`. Each term that has `anchor_hits` becomes a concept."""
    anchor_hits = {term: hits for term, hits in anchor_hits.items() if len(hits)}
    anchors = [Anchor(term.word, f"{term.word} {inputs.query}".strip(), [term.term_id]) for term in anchor_hits]
    membership = features.terms.build_incidence_matrix([term.term_id for term in anchor_hits])
    labels = np.repeat(np.arange(len(anchors)), [len(hits) for hits in anchor_hits.values()])

    token_strings = [passage for hits in anchor_hits.values() for passage in hits.get_passages()]
    passages = TermMatrix.from_token_strings(token_strings, inputs.analyzer)
    passage_terms = extract_passage_terms(passages, _PASSAGE_VOCABULARY_SIZE)
    correlation = compute_correlation(np.eye(len(anchors), dtype=np.float32)[labels], passage_terms)

    projections: Matrix = np.ones(membership.shape)
    if len(anchors) > 1:
        samples = normalize_rows(np.concatenate([hits.vectors for hits in anchor_hits.values()], dtype=np.float32))
        projections = predict_class_probabilities(samples, labels, features.vectors)
    return ConceptGraph(anchors, membership, correlation, projections)


def predict_class_probabilities(samples: Matrix, labels: Indices, vectors: Matrix) -> Matrix:
    """Return the class probabilities of one-against-one linear SVMs (section 3.1), as LIBSVM defines them.

    Each pair of classes has an SVM, and a sigmoid that is fitted to its cross-validated decision values.

    Args:
        samples: The training vectors, of shape (sample_count, dimensions).
        labels: The class of each sample, from 0, in ascending order. There are at least two classes.
        vectors: The vectors to classify. The result has the shape (len(vectors), class_count).
    """
    class_count = labels[-1] + 1
    # scikit-learn warns if there are fewer than two samples for each class. Two copies at half the cost are equivalent.
    copy_count = 2 if len(labels) < 2 * class_count else 1
    folds = np.repeat(np.arange(len(labels)) % _FOLD_COUNT, copy_count)
    labels = np.repeat(labels, copy_count)
    mean = samples.mean(axis=0)
    scale = 1 / (np.sqrt(samples.var(axis=0).sum()) + 1e-6)
    samples = np.repeat((samples - mean) * scale, copy_count, axis=0).astype(np.float64)
    kernel = samples @ samples.T
    svm = SVC(C=1 / copy_count, kernel="precomputed", decision_function_shape="ovo", random_state=0)

    slopes, intercepts = _calibrate_pairs(svm, kernel, labels, folds)
    svm.fit(kernel, labels)
    probabilities = []
    for block in np.array_split((vectors - mean) * scale, 1 + len(vectors) // _BLOCK_ROW_COUNT):
        decisions = svm.decision_function(block @ samples.T).reshape(len(block), -1)
        probabilities.append(couple_probabilities(expit(slopes * decisions + intercepts), class_count))
    return np.concatenate(probabilities)


def fit_sigmoids(groups: Indices, decisions: Vector, is_positive: Mask) -> tuple[Vector, Vector]:
    """Fit P(positive) = expit(slope * decision + intercept) in each group, by Newton's method (Platt 2000).

    Args:
        groups: The group of each observation, from 0.
        decisions: The decision value of each observation.
        is_positive: Whether each observation is of its group's positive class.

    Returns:
        The slopes and the intercepts, each of shape (group_count,).
    """
    positive_counts = np.bincount(groups, is_positive)[groups]
    negative_counts = np.bincount(groups, ~is_positive)[groups]
    targets = np.where(is_positive, (positive_counts + 1) / (positive_counts + 2), 1 / (negative_counts + 2))
    slopes, intercepts = np.zeros((2, groups.max() + 1))
    for _ in range(_NEWTON_STEP_COUNT):
        predictions = expit(slopes[groups] * decisions + intercepts[groups])
        residuals = predictions - targets
        slope_gradient = np.bincount(groups, residuals * decisions) + _SIGMOID_PENALTY * slopes
        intercept_gradient = np.bincount(groups, residuals) + _SIGMOID_PENALTY * intercepts
        curvatures = predictions * (1 - predictions)
        slope_hessian = np.bincount(groups, curvatures * decisions**2) + _SIGMOID_PENALTY
        intercept_hessian = np.bincount(groups, curvatures) + _SIGMOID_PENALTY
        mixed_hessian = np.bincount(groups, curvatures * decisions)
        determinants = slope_hessian * intercept_hessian - mixed_hessian**2
        slopes -= (intercept_hessian * slope_gradient - mixed_hessian * intercept_gradient) / determinants
        intercepts -= (slope_hessian * intercept_gradient - mixed_hessian * slope_gradient) / determinants
    return slopes, intercepts


def couple_probabilities(pair_probabilities: Matrix, class_count: int) -> Matrix:
    """Combine pairwise into class probabilities, by the second method of Wu, Lin and Weng (2004).

    Args:
        pair_probabilities: Shape (row_count, pair_count): P(i | i or j) for each i < j, in the order of `triu_indices`.
        class_count: The number of classes. The result has the shape (row_count, class_count).
    """
    first_classes, second_classes = np.triu_indices(class_count, 1)
    pairwise = np.zeros((len(pair_probabilities), class_count, class_count))
    pairwise[:, first_classes, second_classes] = pair_probabilities
    pairwise[:, second_classes, first_classes] = 1 - pair_probabilities
    quadratic_form = np.eye(class_count) * np.square(pairwise).sum(axis=1, keepdims=True) - pairwise * pairwise.mT
    # Adding 1 to each entry makes the form positive definite, and does not move its minimum under sum(p) = 1.
    solutions = np.maximum(np.linalg.solve(quadratic_form + 1, np.ones(class_count)), 0)
    probabilities: Matrix = solutions / solutions.sum(axis=1, keepdims=True)
    return probabilities


def _calibrate_pairs(svm: SVC, kernel: Matrix, labels: Indices, folds: Indices) -> tuple[Vector, Vector]:
    """Cross-validate `svm` on `folds`, and return the slope and the intercept of each class pair's sigmoid."""
    class_pairs = np.column_stack(np.triu_indices(labels[-1] + 1, 1))
    pairs_by_class = np.array([np.nonzero(class_pairs == label)[0] for label in np.unique(labels)])
    sample_pairs = pairs_by_class[labels]
    decisions = np.empty(sample_pairs.shape)
    for fold in np.unique(folds):
        svm.fit(kernel, labels, sample_weight=np.where(folds == fold, _HELD_OUT_WEIGHT, 1))
        # `decision_function` evaluates every pair. A sample needs only the pairs of its own class.
        indices = np.repeat(svm.support_, len(svm.dual_coef_)), sample_pairs[svm.support_].ravel()
        coefficients = csc_array((svm.dual_coef_.T.ravel(), indices), shape=(len(labels), len(class_pairs)))
        for label, pairs in enumerate(pairs_by_class):
            is_held_out = (folds == fold) & (labels == label)
            decisions[is_held_out] = kernel[is_held_out] @ coefficients[:, pairs] + svm.intercept_[pairs]
    is_first_class = class_pairs[sample_pairs, 0] == labels[:, None]
    return fit_sigmoids(sample_pairs.ravel(), decisions.ravel(), is_first_class.ravel())
