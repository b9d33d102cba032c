"""The annotation model: fitting by cross-validation, and prediction."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from es_acg.annotation.calibration import MIN_POSITIVE_COUNT, LogisticCalibrator
from es_acg.annotation.dataset import FOLD_COUNT, NO_FOLD, Dataset, normalize_to_fixed_point
from es_acg.annotation.graph import WordCooccurrence, build_word_edges, compute_ala_similarity
from es_acg.annotation.methods.rwr import RwrTagger
from es_acg.annotation.methods.weighted_walk import (
    FEATURE_NAMES,
    VISUAL_FEATURE_NAMES,
    WeightedWalkTagger,
    WhiteningTransform,
)
from es_acg.annotation.methods.zero_shot import (
    ZERO_SHOT_OUTLIER_THRESHOLD,
    ZERO_SHOT_THRESHOLD,
    WordEmbeddings,
    ZeroShotTagger,
)
from es_acg.annotation.options import ModelOptions
from es_acg.annotation.selection import (
    MAX_THRESHOLDED_TAGS,
    CandidateGenerator,
    TagCandidates,
    TagSelector,
    concatenate_candidates,
    fit_global_threshold,
    fit_outlier_thresholds,
    fit_tag_thresholds,
)
from es_acg.linalg import Indices, Matrix, QuantizedMatrix

# The number of held-out examples that is enough to fit a calibrator, and to fit only a threshold.
_CALIBRATION_SAMPLE_SIZE = 10_000
_THRESHOLD_SAMPLE_SIZE = 400
# The threshold of the default method on a dataset that is too small to fit one.
_PRIOR_THRESHOLD = 0.25


@dataclass(frozen=True)
class AnnotationModel:
    """All the data that prediction needs.

    Attributes:
        options: The hyperparameters.
        dataset: The examples. It is empty in a zero-shot model.
        selector: The thresholds.
        word_embeddings: Set for the default method, if there is a text encoder.
        cooccurrence: Set for `rwr-ngd`.
        whitening: Set for the default method with examples.
        calibrator: Set for the default method with examples.
    """

    options: ModelOptions
    dataset: Dataset
    selector: TagSelector
    word_embeddings: WordEmbeddings | None = None
    cooccurrence: WordCooccurrence | None = None
    whitening: WhiteningTransform | None = None
    calibrator: LogisticCalibrator | None = None

    def build_generator(self, held_out_fold: int | None = None) -> CandidateGenerator | None:
        """Build the method's graph from the examples outside `held_out_fold`. Return None if there are none."""
        dataset = self.dataset
        if not len(dataset) and self.word_embeddings:
            return ZeroShotTagger(self.word_embeddings)
        if held_out_fold is not None:
            dataset = dataset[dataset.folds != held_out_fold]
        if not len(dataset):
            return None
        if self.whitening:
            return WeightedWalkTagger(dataset, self.options, self.whitening, self.word_embeddings)
        k = self.options.effective_neighbor_count
        word_edges = None
        if self.cooccurrence:
            word_edges = build_word_edges(np.exp(-self.cooccurrence.compute_distances(held_out_fold)), k)
        elif self.options.method == "rwr-ala":
            word_edges = build_word_edges(compute_ala_similarity(dataset.tags), k)
        return RwrTagger(dataset, self.options, word_edges)

    def score_candidates(self, candidates: TagCandidates) -> Matrix:
        """Return the scores of `candidates`, in the shape (image_count, candidate_count)."""
        if self.calibrator:
            return self.calibrator.predict_probabilities(candidates.features)
        return candidates.features[..., 0]


class TagPredictor:
    """Predicts tags with `model`. It caches the graph of all examples, and that of the latest held-out fold."""

    def __init__(self, model: AnnotationModel) -> None:
        self._model = model
        self._get_full_generator = lru_cache(1)(model.build_generator)
        self._get_fold_generator = lru_cache(1)(model.build_generator)

    def predict(self, quantized_vectors: QuantizedMatrix, top: int | None, folds: Indices) -> tuple[Indices, Matrix]:
        """Return each image's words, in order of decreasing score and padded with -1, and their scores.

        Args:
            quantized_vectors: Shape (image_count, dimensions).
            top: The number of tags for each image. None applies the thresholds.
            folds: Shape (image_count,). An example is tagged from a graph without its fold, so prediction is fastest in
                fold order. Any other image has `NO_FOLD`.
        """
        words = np.full((len(folds), top or MAX_THRESHOLDED_TAGS), -1)
        scores = np.zeros(words.shape)
        for fold in np.unique(folds).tolist():
            generator = self._get_full_generator() if fold == NO_FOLD else self._get_fold_generator(fold)
            if generator:
                rows = folds == fold
                vectors = normalize_to_fixed_point(quantized_vectors[rows])
                candidates = generator.generate_candidates(vectors, max(top or 0, MAX_THRESHOLDED_TAGS))
                candidate_scores = self._model.score_candidates(candidates)
                fold_words, fold_scores = self._model.selector.select_tags(candidates, candidate_scores, top)
                words[rows, : fold_words.shape[1]] = fold_words
                scores[rows, : fold_words.shape[1]] = fold_scores
        return words, scores


def fit_model(
    dataset: Dataset,
    options: ModelOptions,
    word_embeddings: WordEmbeddings | None = None,
    cooccurrence: WordCooccurrence | None = None,
) -> AnnotationModel:
    """Fit a model. The calibrator and the thresholds are fitted on held-out folds.

    Args:
        dataset: The examples. If it is empty, the model is zero-shot, and `word_embeddings` is required.
        options: The hyperparameters.
        word_embeddings: The text embeddings of the vocabulary, for the default method.
        cooccurrence: The word statistics for `rwr-ngd`.
    """
    word_count = dataset.tags.shape[1]
    selector = TagSelector(np.zeros(word_count), np.ones(word_count), 1e-9, np.full(2, -1.0))
    model = AnnotationModel(options, dataset, selector, word_embeddings, cooccurrence)
    if not len(dataset):
        outlier_thresholds = np.full(2, ZERO_SHOT_OUTLIER_THRESHOLD)
        selector = replace(selector, global_threshold=ZERO_SHOT_THRESHOLD, outlier_thresholds=outlier_thresholds)
        return replace(model, selector=selector)
    if options.method == "default":
        model = replace(
            model,
            whitening=WhiteningTransform.fit(dataset.sample_examples(10_000).vectors),
            calibrator=LogisticCalibrator.create_prior(len(FEATURE_NAMES if word_embeddings else VISUAL_FEATURE_NAMES)),
            selector=replace(selector, global_threshold=_PRIOR_THRESHOLD),
        )
    if len(np.unique(dataset.folds)) == 1:
        return model
    return _fit_on_held_out_folds(model)


def _generate_held_out_candidates(model: AnnotationModel) -> tuple[Dataset, TagCandidates]:
    """Hold out one fold after another until the sample is large enough. Return its examples and their candidates."""
    sample_size = _CALIBRATION_SAMPLE_SIZE if model.calibrator else _THRESHOLD_SAMPLE_SIZE
    held_out_rows: list[int] = []
    batches = []
    for fold in range(FOLD_COUNT):
        rows = np.flatnonzero(model.dataset.folds == fold)[:_CALIBRATION_SAMPLE_SIZE]
        if len(rows) and len(held_out_rows) < sample_size and (generator := model.build_generator(fold)):
            held_out_rows += rows.tolist()
            batches.append(generator.generate_candidates(model.dataset[rows].vectors, MAX_THRESHOLDED_TAGS))
    return model.dataset[np.array(held_out_rows)], concatenate_candidates(batches)


def _fit_on_held_out_folds(model: AnnotationModel) -> AnnotationModel:
    held_out, candidates = _generate_held_out_candidates(model)
    words = candidates.words[candidates.is_valid]
    labels = held_out.tags[np.nonzero(candidates.is_valid)[0], words] > 0
    outlier_thresholds = fit_outlier_thresholds(candidates.nearest_similarities, held_out.sample_examples(500).vectors)
    selector = replace(model.selector, outlier_thresholds=outlier_thresholds)
    if labels.sum() < MIN_POSITIVE_COUNT:
        return replace(model, selector=selector)
    if model.calibrator:
        model = replace(model, calibrator=LogisticCalibrator.fit(candidates.features[candidates.is_valid], labels))
    scores = model.score_candidates(candidates)[candidates.is_valid]
    if model.calibrator:
        frequencies = model.dataset.word_frequencies
        tag_thresholds = fit_tag_thresholds(words, scores, frequencies * len(held_out) / len(model.dataset))
        selector = replace(selector, tag_thresholds=tag_thresholds, rarity_weights=(frequencies + 1.0) ** -0.5)
    selector = replace(selector, global_threshold=fit_global_threshold(scores, labels, held_out.tags.nnz))
    return replace(model, selector=selector)
