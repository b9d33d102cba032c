"""Text-image similarity, normalized against reference prompts for everyday subjects.

Some images are close to every text and some to none, so the raw cosine is a weak relevance signal.
"""

import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from es_acg.linalg import Matrix, PcaModel, Vector, normalize_rows
from es_acg.ranking.collection_stats import CollectionStatistics, ReferencePca, estimate_projection_deviation
from es_acg.ranking.normalization import compute_z_scores

# The encoder confidence is estimated from the mean score of this fraction of the candidates, the best ones.
_TOP_FRACTION = 0.05
# The margins of those candidates over the collection at which the confidence is 0, and 1.
_CONFIDENCE_MARGINS = (1.9, 3.2)
# The best of a few candidates scores lower than the top fraction of many, by up to this much.
_SMALL_SAMPLE_CORRECTION = 1.0
# The cap on the collection's own score. Above it, the whole collection is about the query.
_MAX_COLLECTION_SCORE = 2

# The reference prompts include this many random words, and as many random part numbers.
_RANDOM_TEXT_COUNT = 24
# A prompt counts as random text if its centered embedding has at least this cosine to that of random strings.
_MIN_RANDOM_TEXT_COSINE = 0.37

_PACKAGE_FILES = files("es_acg.ranking")


def load_reference_subjects() -> list[str]:
    """Return the subjects of the reference prompts. The reference PCA is fitted to those prompts' embeddings."""
    return (_PACKAGE_FILES / "reference_subjects.txt").read_text(encoding="utf-8").split()


def fit_reference_pca(embed_queries: Callable[[list[str]], Matrix]) -> ReferencePca:
    """Fit a model's reference PCA. `embed_queries` returns its embeddings of the query prompts for some subjects."""
    generator = random.Random(0)

    def generate_text(alphabet: str, min_length: int, max_length: int) -> str:
        return "".join(generator.choices(alphabet, k=generator.randint(min_length, max_length)))

    letters = string.ascii_lowercase
    random_texts = [generate_text(letters, 4, 9) for _ in range(_RANDOM_TEXT_COUNT)]
    random_texts += [generate_text(letters, 1, 3) + generate_text(string.digits, 3, 7) for _ in random_texts]
    return ReferencePca.from_embeddings(embed_queries(load_reference_subjects()), embed_queries(random_texts))


def get_reference_pca(statistics: CollectionStatistics | None, model_name: str | None) -> ReferencePca | None:
    """Return the reference PCA in `statistics`, or else the bundled one for `model_name`."""
    return (statistics and statistics.reference_pca) or load_bundled_reference_pca(model_name)


def is_random_text(prompt_vector: Vector, reference_pca: ReferencePca | None) -> bool:
    """Return whether `prompt_vector` resembles the embeddings of random strings, according to `reference_pca`."""
    if reference_pca is None or reference_pca.random_text_direction is None:
        return False
    cosine = normalize_rows(prompt_vector - reference_pca.mean) @ reference_pca.random_text_direction
    return bool(cosine >= _MIN_RANDOM_TEXT_COSINE)


@cache
def load_bundled_reference_pca(model_name: str | None) -> ReferencePca | None:
    """Return the reference PCA that the package bundles, if it was fitted for `model_name`."""
    stored = json.loads((_PACKAGE_FILES / "reference_pca.json").read_bytes())
    return ReferencePca.from_json(stored) if stored["model"] == model_name else None


@dataclass(frozen=True, eq=False)
class PromptScores:
    """How well the candidates match one prompt.

    Attributes:
        scores: For each image, the z-score of its similarity to the prompt among its similarities to the references.
        collection_z_scores: `scores` in standard deviations from their mean over the collection.
        encoder_confidence: In [0, 1]. It is low if no image stands out, as for a name, a part number or a word that
            the text encoder does not know.
    """

    scores: Vector
    collection_z_scores: Vector
    encoder_confidence: float


class QueryScoreNormalizer:
    """Scores images against prompts.

    Args:
        image_vectors: Shape (candidate_count, dimensions), of unit norm.
        reference_pca: The PCA of the reference prompts. Without it, the scores are cosines and the confidence is 1.
        image_pca: The PCA of the collection. Without it, the images stand in for the collection.
    """

    def __init__(self, image_vectors: Matrix, reference_pca: ReferencePca | None, image_pca: PcaModel | None) -> None:
        self._image_vectors = image_vectors
        self._reference_pca = reference_pca
        self._image_pca = image_pca
        self._deviations: Vector = np.ones(1, np.float32)
        if reference_pca:
            variances = np.square(image_vectors @ reference_pca.components.T) @ reference_pca.variances
            self._deviations = np.sqrt(variances) + 1e-9

    def score_prompt(self, prompt_vector: Vector) -> PromptScores:
        """Score each image against the text embedding `prompt_vector`."""
        centered_prompt = prompt_vector - self._reference_pca.mean if self._reference_pca else prompt_vector
        scores = self._image_vectors @ centered_prompt / self._deviations
        if self._image_pca:
            mean_deviation = float(self._deviations.mean())
            collection_score = float(centered_prompt @ self._image_pca.mean) / mean_deviation
            collection_deviation = estimate_projection_deviation(self._image_pca, centered_prompt) / mean_deviation
            z_scores: Vector = (scores - collection_score) / collection_deviation
        else:
            collection_score = 0
            z_scores = compute_z_scores(scores)
        if self._reference_pca is None:
            return PromptScores(scores, z_scores, 1)
        if is_random_text(prompt_vector, self._reference_pca):
            return PromptScores(scores, z_scores, 0)

        top_count = len(scores) * _TOP_FRACTION
        margin = np.sort(scores)[-max(round(top_count), 1) :].mean() + _SMALL_SAMPLE_CORRECTION / (1 + top_count)
        margin -= min(collection_score, _MAX_COLLECTION_SCORE)
        return PromptScores(scores, z_scores, float(np.interp(margin, _CONFIDENCE_MARGINS, (0, 1))))
