"""Probability calibration: from the features of a candidate tag to the probability that a person would assign it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from es_acg.annotation.methods.weighted_walk import FEATURE_NAMES
from es_acg.linalg import Mask, Matrix, Vector

# With fewer correct candidates than this, nothing is fitted.
MIN_POSITIVE_COUNT = 30

# The prior log-odds are linear in the features. The fitted model adds to them, so a small collection keeps the prior.
_PRIOR_BIAS = -1.2
_PRIOR_WEIGHTS_BY_FEATURE = {
    "ridge_visits": 3.0,
    "log_vote_visits": 0.4,
    "nearest_similarity": 0,
    "centroid_similarity": 2.0,
    "log_frequency": 0,
    "word_coherence": 0,
    "text_similarity": 0,
    "text_log_probability": 0.2,
    "text_z_score": 0,
    "text_reliability": 0,
}
# There is no default weight: a misspelled feature name raises KeyError on import.
_PRIOR_WEIGHTS = np.array([_PRIOR_WEIGHTS_BY_FEATURE[name] for name in FEATURE_NAMES])
_L2_PENALTY = 10


@dataclass(frozen=True)
class LogisticCalibrator:
    """Logistic regression on the standardized features and their pairwise products.

    Attributes:
        minimum: Shape (feature_count,). Inputs are clipped to the training range, as a quadratic extrapolates badly.
        maximum: Shape (feature_count,).
        mean: Shape (feature_count,).
        std: Shape (feature_count,).
        weights: Upper triangular, of shape (feature_count + 1, feature_count + 1). Index 0 is the constant term.
    """

    minimum: Vector
    maximum: Vector
    mean: Vector
    std: Vector
    weights: Matrix

    @classmethod
    def create_prior(cls, feature_count: int) -> LogisticCalibrator:
        """Return a calibrator for the first `feature_count` features that predicts the prior."""
        infinity = np.full(feature_count, np.inf)
        weights = np.zeros((feature_count + 1, feature_count + 1))
        return cls(-infinity, infinity, np.zeros(feature_count), np.ones(feature_count), weights)

    @classmethod
    def fit(cls, features: Matrix, labels: Mask) -> LogisticCalibrator:
        """Fit to held-out `features`, of shape (candidate_count, feature_count), and their `labels`."""
        features = features.astype(np.float64)
        weights = np.zeros((features.shape[1] + 1, features.shape[1] + 1))
        calibrator = cls(features.min(0), features.max(0), features.mean(0), features.std(0) + 1e-3, weights)
        design = calibrator._build_design_matrix(features).astype(np.float32)
        rows, columns = np.triu_indices_from(weights)
        products = design[:, rows] * design[:, columns]
        weights[rows, columns] = _fit_logistic_regression(products, _compute_prior_logits(features), labels)
        return calibrator

    def predict_probabilities(self, features: Matrix) -> Matrix:
        """Return a probability for each row of `features`, whose last axis has the length feature_count."""
        clipped = features.reshape(-1, len(self.mean)).clip(self.minimum, self.maximum)
        design = self._build_design_matrix(clipped)
        logits = _compute_prior_logits(clipped) + np.einsum("ij,ij->i", design @ self.weights, design)
        probabilities: Matrix = expit(logits)
        return probabilities.reshape(features.shape[:-1])

    def _build_design_matrix(self, features: Matrix) -> Matrix:
        return np.column_stack([np.ones(len(features)), (features - self.mean) / self.std])


def _compute_prior_logits(features: Matrix) -> Vector:
    logits: Vector = _PRIOR_BIAS + features @ _PRIOR_WEIGHTS[: features.shape[1]]
    return logits


def _fit_logistic_regression(design: Matrix, offsets: Vector, labels: Mask) -> Vector:
    """Return L2-regularized weights, by Newton's method with step halving. `offsets` are added to the logits."""

    def compute_loss(weights: Vector) -> float:
        logits = offsets + design @ weights
        return float(np.logaddexp(0, np.where(labels, -logits, logits)).sum() + _L2_PENALTY / 2 * weights @ weights)

    weights = np.zeros(design.shape[1], np.float32)
    previous_loss = compute_loss(weights)
    for _ in range(30):
        probabilities = expit(offsets + design @ weights).astype(np.float32)
        weighted_design = design * np.sqrt(probabilities * (1 - probabilities))[:, None]
        hessian = weighted_design.T @ weighted_design + _L2_PENALTY * np.eye(len(weights))
        gradient = (probabilities - labels) @ design + _L2_PENALTY * weights
        step = np.linalg.solve(hessian, gradient).astype(np.float32)
        while (loss := compute_loss(weights - step)) > previous_loss:
            step /= 2
        weights = weights - step
        if previous_loss - loss < 1e-4 * previous_loss:
            break
        previous_loss = loss
    return weights
