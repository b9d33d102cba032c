"""`Tagger`: an annotation model with its vocabulary, which is fitted on an index and can be saved to a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from es_acg.annotation.dataset import NO_FOLD
from es_acg.annotation.model import AnnotationModel, TagPredictor, fit_model
from es_acg.annotation.options import DEFAULT_RESTART_PROBABILITY, ModelOptions, validate_tag_count
from es_acg.annotation.serialization import deserialize_model, serialize_model
from es_acg.encoders.registry import get_image_encoder, get_model_spec, get_text_encoder
from es_acg.errors import InvalidInputError, ItemError, format_exception
from es_acg.jobs.annotate.training_data import TrainingSet, read_cooccurrence, read_training_set
from es_acg.jobs.annotate.vocabulary import VocabularySource, load_word_embeddings, read_vocabulary
from es_acg.linalg import QuantizedMatrix, Vector, quantize_rows
from es_acg.storage.base import IndexHandle, Storage
from es_acg.storage.features import hash_document_id
from es_acg.utils.filesystem import open_atomic
from es_acg.utils.serialization import decode_json, encode_json
lazy from es_acg.encoders.pipeline import embed_image
lazy from es_acg.images.loader import read_image_bytes

_FILE_FORMAT_VERSION = 1

# The score of each word, in order of decreasing score.
type ScoredTags = dict[str, float]


class Tagger:
    """Predicts the tags of images. Create one with `fit` or `load`.

    Attributes:
        training_set: The vocabulary and the examples.
        model: The fitted model.
        embedding_model: The name of the model that embedded the examples, or None if it is unknown.
    """

    def __init__(self, training_set: TrainingSet, model: AnnotationModel, embedding_model: str | None) -> None:
        self.training_set = training_set
        self.model = model
        self.embedding_model = embedding_model
        self._predictor = TagPredictor(model)

    @classmethod
    def fit(
        cls,
        index: IndexHandle,
        *,
        method: str = "default",
        restart: float = DEFAULT_RESTART_PROBABILITY,
        neighbours: int | None = None,
        vocabulary: VocabularySource | None = None,
        learn_from: str | None = None,
    ) -> Self:
        """Fit a tagger on `index`, without writing to it.

        `method`, `restart`, `neighbours`, `vocabulary` and `learn_from` are as in `es_acg.annotate`.
        """
        storage = index.storage
        options = ModelOptions(method, restart, neighbours)
        words = None if vocabulary is None else read_vocabulary(vocabulary)
        return cls.from_training_set(storage, read_training_set(storage, learn_from, words), options)

    @classmethod
    def from_training_set(
        cls,
        storage: Storage,
        training_set: TrainingSet,
        options: ModelOptions,
        excluded_id_hashes: frozenset[int] = frozenset(),
    ) -> Self:
        """Fit a tagger on `training_set`.

        Args:
            storage: The index that `training_set` was read from.
            training_set: The vocabulary and the examples.
            options: The hyperparameters.
            excluded_id_hashes: Test documents, whose text must not count toward word co-occurrence.
        """
        model_name = storage.get_metadata().model
        word_embeddings = cooccurrence = None
        if options.method == "default" and (encoder := get_text_encoder(model_name)):
            word_embeddings = load_word_embeddings(training_set.words, encoder, training_set.dimensions)
        elif training_set.source == "vocabulary":
            raise InvalidInputError(
                f"method={options.method!r} needs images with tags or text. Use the default method for a vocabulary."
            )
        elif options.method == "rwr-ngd":
            cooccurrence = read_cooccurrence(storage, training_set, excluded_id_hashes)
        return cls(training_set, fit_model(training_set.dataset, options, word_embeddings, cooccurrence), model_name)

    def tag(self, image: str | os.PathLike[str] | bytes | ArrayLike, *, top: int | None = None) -> ScoredTags:
        """Return the tags of one image with their scores, best first.

        Args:
            image: The image's path, URL, bytes or embedding.
            top: The number of tags. None returns those that reach the fitted thresholds.
        """
        validate_tag_count(top)
        embedding = self._embed_file(image) if isinstance(image, str | os.PathLike | bytes) else image
        vector = np.asarray(embedding, np.float32)
        dimensions = self.training_set.dimensions
        if vector.shape != (dimensions,) or not (np.isfinite(vector).all() and vector.any()):
            raise InvalidInputError(
                f"The vector of shape {vector.shape} is invalid. Pass a path, a URL, an image's bytes, "
                f"or {dimensions} finite numbers that are not all zero."
            )
        return self.predict(quantize_rows(vector[None]), top)[0]

    def predict(
        self, quantized_vectors: QuantizedMatrix, top: int | None, document_ids: Sequence[str] | None = None
    ) -> list[ScoredTags]:
        """Return the tags of each image.

        Args:
            quantized_vectors: Shape (image_count, dimensions).
            top: As in `tag`.
            document_ids: If set, an image that is an example is tagged from a graph without its fold.
        """
        if document_ids is None:
            folds = np.full(len(quantized_vectors), NO_FOLD)
        else:
            folds = self.training_set.find_folds(list(map(hash_document_id, document_ids)))
        word_indices, scores = self._predictor.predict(quantized_vectors, top, folds)
        words = self.training_set.words
        return [
            {words[index]: score for index, score in zip(index_row, score_row, strict=True) if index >= 0}
            for index_row, score_row in zip(word_indices.tolist(), scores.round(5).tolist(), strict=True)
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tagger to `path` atomically, as a NumPy archive without pickle."""
        options = self.model.options
        header = {  # These keys are the file format, like those of `serialize_model`.
            "format": _FILE_FORMAT_VERSION,
            "settings": {
                "method": options.method,
                "restart": options.restart_probability,
                "neighbours": options.neighbor_count,
            },
            "vector_model": self.embedding_model,
            "source": self.training_set.source,
            "words": self.training_set.words,
        }
        arrays = {"about": np.frombuffer(encode_json(header), np.uint8), "slots": self.training_set.id_hashes}
        with open_atomic(Path(path)) as stream:
            np.savez(stream, allow_pickle=False, **arrays, **serialize_model(self.model))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the tagger that `save` wrote to `path`.

        Raises:
            InvalidInputError: The file is truncated, is not a tagger, or has another format version.
        """
        try:
            with Path(path).open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
                header = decode_json(arrays["about"].tobytes())
                if header["format"] != _FILE_FORMAT_VERSION:
                    raise ValueError(f"format {header['format']} is not supported")
                settings = header["settings"]
                options = ModelOptions(settings["method"], settings["restart"], settings["neighbours"])
                model = deserialize_model(arrays, options, get_model_spec(header["vector_model"]).logit_scale)
                training_set = TrainingSet(header["source"], header["words"], model.dataset, arrays["slots"])
                return cls(training_set, model, header["vector_model"])
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise InvalidInputError(
                f"{path} is not a complete model file for this version of es-acg ({format_exception(error)}). "
                "Fit a model under a new name."
            ) from error

    def _embed_file(self, image: str | os.PathLike[str] | bytes) -> Vector | None:
        if self.embedding_model is None:
            raise InvalidInputError("The index's vectors are of unknown origin. Pass the image's vector, not its file.")
        try:
            data = image if isinstance(image, bytes) else read_image_bytes(os.fspath(image))
            return embed_image(data, get_image_encoder(self.embedding_model)).vector
        except ItemError as error:
            raise InvalidInputError(f"Cannot tag the image ({error}). Check the file.") from None
