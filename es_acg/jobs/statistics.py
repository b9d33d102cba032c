"""Fits the collection statistics that ranking uses, and stores them in the index's metadata."""

from dataclasses import replace
from itertools import islice

from es_acg.encoders.registry import get_text_encoder
from es_acg.ranking.collection_stats import CollectionStatistics, ReferencePca
from es_acg.ranking.query_similarity import fit_reference_pca, load_bundled_reference_pca
from es_acg.storage.base import DocumentFilter, Projection, Storage
from es_acg.storage.features import Feature, get_vector_dimensions, unpack_vectors
from es_acg.storage.metadata import IndexMetadata
from es_acg.utils.serialization import compute_digest

MAX_SAMPLE_SIZE = 5000


def fit_collection_statistics(storage: Storage) -> None:
    """Refresh `storage`, and fit its statistics unless their sample is unchanged.

    The sample is the first `MAX_SAMPLE_SIZE` documents with vectors in id hash order, so the statistics depend only
    on the documents in the index, and not on the order in which they were written.
    """
    storage.refresh_index()
    metadata = storage.get_metadata()
    if metadata.dimensions is None:
        return
    projection = Projection(features=[Feature.VECTOR, Feature.WORDS])
    documents = islice(storage.scan_documents(DocumentFilter(has_vector=True), projection), MAX_SAMPLE_SIZE)
    sample = [(document.features.vector or b"", document.features.words or b"") for document in documents]
    sample_digest = compute_digest(sample)
    if metadata.fitted.get("background_sample") == sample_digest:
        return

    sample = [(vector, words) for vector, words in sample if get_vector_dimensions(vector) == metadata.dimensions]
    statistics = None
    if sample:
        vectors = unpack_vectors([vector for vector, _ in sample], metadata.dimensions)
        token_strings = [words.decode() for _, words in sample]
        reference_pca = _get_reference_pca(metadata)
        statistics = CollectionStatistics.fit(vectors, token_strings, metadata.analyzer, reference_pca).to_json()
    metadata = storage.get_metadata()  # Another job may have changed it during the fit.
    fitted = {**metadata.fitted, "background": statistics, "background_sample": sample_digest}
    storage.save_metadata(replace(metadata, fitted=fitted))


def _get_reference_pca(metadata: IndexMetadata) -> ReferencePca | None:
    """Return the PCA of the reference prompts, unless the package bundles it. An index fits it only once."""
    stored_statistics = metadata.fitted.get("background")
    reference_pca = CollectionStatistics.from_json(stored_statistics).reference_pca if stored_statistics else None
    if reference_pca and reference_pca.random_text_direction is not None:
        return reference_pca
    encoder = None if load_bundled_reference_pca(metadata.model) else get_text_encoder(metadata.model)
    if encoder is None:
        return reference_pca
    return fit_reference_pca(
        lambda subjects: encoder.encode_texts(list(map(encoder.spec.build_query_prompt, subjects)))
    )
