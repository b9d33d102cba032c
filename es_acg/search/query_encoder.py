"""The embeddings of a request: those of its texts, and that of its image or of its `like` document."""

from collections.abc import Callable

from es_acg.encoders.registry import get_image_encoder, get_model_spec, get_text_encoder
from es_acg.errors import InvalidRequestError
from es_acg.linalg import Matrix, Vector
from es_acg.ranking.prompts import build_prompts
from es_acg.ranking.types import QueryVectors
from es_acg.search.cache import SearchCache
from es_acg.search.query_image import decode_query_image
from es_acg.search.request import SearchRequest
from es_acg.storage.base import SearchableIndex
from es_acg.storage.query_conditions import build_document_request
from es_acg.utils.serialization import compute_digest

# The number of documents with one id that are read. Each index behind an alias may have one.
_MAX_LIKE_DOCUMENT_COUNT = 10


def load_like_vector(index: SearchableIndex, request: SearchRequest) -> Vector | None:
    """Return the vector of the document that `request.like_id` names in `index`, or None if it names none.

    Raises:
        InvalidRequestError: The caller can read no such document with a vector. The error does not say which.
    """
    if request.like_id is None:
        return None
    body = build_document_request(request.body, request.like_id)
    documents = index.search_candidates(body, _MAX_LIKE_DOCUMENT_COUNT, prefetch_features=True, exact_ids=True)
    vectors = index.load_features(documents).vectors
    if not len(vectors):
        raise InvalidRequestError(
            f"[like] names [{request.like_id[:100]}], but no document with that id and a vector was found. "
            "Check the id."
        )
    vector: Vector = vectors[0]
    return vector


def encode_query(
    request: SearchRequest, model_name: str | None, cache: SearchCache, like_vector: Vector | None, *, needs_probe: bool
) -> QueryVectors:
    """Return the embeddings of `request`.

    Args:
        request: The search request.
        model_name: The model of the index.
        cache: Holds the embeddings of earlier queries.
        like_vector: The result of `load_like_vector`.
        needs_probe: Whether a vector search will run.

    Raises:
        InvalidRequestError: The request's image is invalid.
    """

    def encode_once(content: object, encode: Callable[[], Matrix | None]) -> Matrix | None:
        cache_key = compute_digest([model_name, content])
        embeddings = cache.embeddings.get_value(cache_key)
        if embeddings is None and (embeddings := encode()) is not None:
            cache.embeddings.set_value(cache_key, embeddings)
        return embeddings

    example = like_vector
    if (image := request.image) is not None:
        embeddings = encode_once(compute_digest(image), lambda: _encode_image(image, model_name))
        example = None if embeddings is None else embeddings[0]
    spec = get_model_spec(model_name)
    prompts = build_prompts(spec, request.query_text, request.options, request.negative_texts, needs_probe=needs_probe)
    return prompts.build_vectors(encode_once(prompts.texts, lambda: encode_prompts(prompts.texts, model_name)), example)


def encode_prompts(prompts: list[str], model_name: str | None) -> Matrix | None:
    """Return the embeddings of `prompts`, or None if there are no prompts or `model_name` has no text encoder."""
    encoder = get_text_encoder(model_name) if prompts else None
    return encoder.encode_queries(prompts) if encoder else None


def _encode_image(data: bytes, model_name: str | None) -> Matrix | None:
    image = decode_query_image(data)  # An invalid image fails before the model is loaded.
    encoder = get_image_encoder(model_name) if model_name else None
    return encoder.encode_images([encoder.preprocess_image(image)]) if encoder else None
