"""Statistics of a whole collection, and an image similarity that is whitened by them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from es_acg.analysis import Analyzer
from es_acg.document import Json
from es_acg.errors import IndexMismatchError
from es_acg.linalg import Matrix, PcaModel, Vector, normalize_rows
from es_acg.ranking.coherence import compute_coherence, reduce_dimensions
from es_acg.ranking.terms import TermMatrix
from es_acg.utils.serialization import decode_base64, encode_base64

PCA_COMPONENT_COUNT = 48
# Soft whitening adds this multiple of the mean variance to the variance of each component.
SHRINKAGE = 10

_FORMAT_VERSION = 1
# A small sample gets fewer components, because further ones would describe single images.
_IMAGES_PER_COMPONENT = 10
# Only frequent terms are tested for being non-visual.
_MAX_FREQUENT_TERMS = 400
_MIN_DOCUMENT_FREQUENCY = 30
# A term is non-visual if its coherence is below both this fraction of the frequent terms' 90th percentile and the cap.
_NON_VISUAL_COHERENCE_RATIO = 0.15
_MAX_NON_VISUAL_COHERENCE = 0.05


@dataclass(frozen=True, eq=False)
class ReferencePca(PcaModel):
    """The PCA of the reference prompts' embeddings.

    Attributes:
        random_text_direction: The unit vector from `mean` to the mean embedding of random strings. Statistics that an
            earlier release stored lack it.
    """

    random_text_direction: Vector | None = None

    @classmethod
    def from_embeddings(cls, subject_vectors: Matrix, random_text_vectors: Matrix) -> Self:
        """Fit the PCA to `subject_vectors`, and the direction to `random_text_vectors`."""
        pca = cls.fit(subject_vectors, PCA_COMPONENT_COUNT)
        return replace(pca, random_text_direction=normalize_rows(random_text_vectors.mean(axis=0) - pca.mean))

    def to_json(self) -> Json:
        """Return the stored form."""
        direction = self.random_text_direction
        return _serialize_pca(self) | ({} if direction is None else {"random_text_direction": _encode_array(direction)})

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Read the PCA from `stored`, which `to_json` wrote."""
        direction = _decode_array(stored["random_text_direction"]) if "random_text_direction" in stored else None
        return cls(**vars(_deserialize_pca(stored)), random_text_direction=direction)


@dataclass(frozen=True, eq=False)
class CollectionStatistics:
    """The statistics against which a query's candidates are contrasted.

    Attributes:
        sample_size: The number of images that they were fitted on.
        image_pca: The PCA of the image embeddings.
        non_visual_terms: Frequent stems whose images are not similar, such as camera names, credits and function words.
        reference_pca: The PCA of the reference prompts' embeddings, for a model for which the package bundles none.
    """

    sample_size: int
    image_pca: PcaModel
    non_visual_terms: frozenset[str] = frozenset()
    reference_pca: ReferencePca | None = None

    @classmethod
    def fit(
        cls,
        vectors: Matrix,
        token_strings: Sequence[str],
        analyzer: Analyzer,
        reference_pca: ReferencePca | None = None,
    ) -> Self:
        """Fit the statistics to a uniform sample of the collection.

        Args:
            vectors: Shape (sample_size, dimensions).
            token_strings: Each image's text, from `analyzer.build_token_string`.
            analyzer: The analyzer of the index.
            reference_pca: Stored unchanged.
        """
        vectors = normalize_rows(np.asarray(vectors, dtype=np.float32))
        image_pca = PcaModel.fit(vectors, min(PCA_COMPONENT_COUNT, 1 + len(vectors) // _IMAGES_PER_COMPONENT))
        non_visual_terms = _find_non_visual_terms(vectors, TermMatrix.from_token_strings(token_strings, analyzer))
        return cls(len(vectors), image_pca, non_visual_terms, reference_pca)

    def to_json(self) -> Json:
        """Return the form that is stored in the index metadata."""
        return {
            "version": _FORMAT_VERSION,
            "size": self.sample_size,
            **_serialize_pca(self.image_pca),
            "blank": sorted(self.non_visual_terms),
            "subjects": self.reference_pca and self.reference_pca.to_json(),
        }

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Read the statistics from `stored`, which `to_json` wrote.

        Raises:
            IndexMismatchError: A newer release wrote `stored`.
        """
        if stored["version"] > _FORMAT_VERSION:
            raise IndexMismatchError(
                f"The index's collection statistics have version {stored['version']}, and this es-acg reads up to "
                f"version {_FORMAT_VERSION}. Upgrade es-acg."
            )
        reference_pca = ReferencePca.from_json(stored["subjects"]) if stored["subjects"] else None
        return cls(stored["size"], _deserialize_pca(stored), frozenset(stored["blank"]), reference_pca)


class WhitenedSimilarity:
    """Inner products between candidates, centered on the collection's mean and softly whitened.

    The whitened vectors are never materialized.

    Args:
        vectors: Shape (candidate_count, dimensions), of unit norm.
        collection_pca: The PCA of the collection's image embeddings.
    """

    def __init__(self, vectors: Matrix, collection_pca: PcaModel) -> None:
        variances = collection_pca.variances
        regularized_variances = collection_pca.regularize_variances(SHRINKAGE)
        gains = regularized_variances[-1] / regularized_variances
        self._attenuation = 1 - gains
        self._components = collection_pca.components
        self._centered = vectors - collection_pca.mean
        self._coordinates = self._centered @ self._components.T

        squared_coordinates = np.square(self._coordinates)
        squared_norms = np.vecdot(self._centered, self._centered)
        self._self_products = squared_norms - squared_coordinates @ self._attenuation

        residual_variance = _get_residual_variance(collection_pca)
        squared_residuals = np.maximum(squared_norms - squared_coordinates.sum(axis=1), 0)
        principal_variances = squared_coordinates @ (np.square(gains) * variances)
        self._deviations = np.sqrt(principal_variances + squared_residuals * residual_variance) + 1e-4

    def compute_group_similarity(self, weights: Vector) -> Vector:
        """Return each candidate's mean inner product with the other candidates, weighted by `weights`.

        The unit is the standard deviation of that candidate's inner products with the collection's images.
        """
        weights = weights.astype(np.float32)
        group_sum = weights @ self._centered - (weights @ self._coordinates * self._attenuation) @ self._components
        other_weights = np.maximum(weights.sum() - weights, 1e-3)
        products = self._centered @ group_sum - weights * self._self_products
        similarity: Vector = products / (other_weights * self._deviations)
        return similarity


def estimate_projection_deviation(pca: PcaModel, direction: Vector) -> float:
    """Return the standard deviation of the inner products with `direction` of the vectors that `pca` describes."""
    squared_coordinates = np.square(pca.components @ direction)
    squared_residual = max(float(direction @ direction - squared_coordinates.sum()), 0)
    return float(np.sqrt(squared_coordinates @ pca.variances + squared_residual * _get_residual_variance(pca))) + 1e-4


def _get_residual_variance(pca: PcaModel) -> float:
    """Return the variance in each dimension outside the components of `pca`, where it is taken to be isotropic."""
    return max(pca.total_variance - float(pca.variances.sum()), 0) / max(len(pca.mean) - len(pca.variances), 1)


def _serialize_pca(pca: PcaModel) -> Json:
    """Return the stored form of `pca`, with its arrays as float16 in base64."""
    return {
        "total_variance": pca.total_variance,
        "mean": _encode_array(pca.mean),
        "axes": _encode_array(pca.components),
        "variances": _encode_array(pca.variances),
    }


def _deserialize_pca(stored: Json) -> PcaModel:
    """Read a PCA from `stored`, which `_serialize_pca` wrote."""
    mean = _decode_array(stored["mean"])
    components = _decode_array(stored["axes"]).reshape(-1, len(mean))
    return PcaModel(mean, components, _decode_array(stored["variances"]), stored["total_variance"])


def _find_non_visual_terms(vectors: Matrix, terms: TermMatrix) -> frozenset[str]:
    frequent_terms = terms.get_top_terms(_MAX_FREQUENT_TERMS, terms.document_frequencies >= _MIN_DOCUMENT_FREQUENCY)
    if not len(frequent_terms):
        return frozenset()
    membership = terms.build_incidence_matrix(frequent_terms)
    coherence, _ = compute_coherence(membership, reduce_dimensions(vectors), np.ones(len(vectors), np.float32))
    threshold = min(_NON_VISUAL_COHERENCE_RATIO * float(np.quantile(coherence, 0.9)), _MAX_NON_VISUAL_COHERENCE)
    stems = list(terms.term_ids)
    return frozenset(stems[term_id] for term_id in frequent_terms[coherence < threshold])


def _encode_array(array: Matrix) -> str:
    return encode_base64(array.astype("<f2").tobytes())


def _decode_array(text: str) -> Vector:
    return np.frombuffer(decode_base64(text), "<f2").astype(np.float32)
