"""The default model's image and text encoders. Each tower is converted and compiled when it is first used."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import override

lazy import numpy as np
lazy from PIL import Image

from es_acg.encoders.base import ImageEncoder, ModelInput, TextEncoder
from es_acg.encoders.hub import WEIGHTS_FILE_NAME, ModelFiles, ensure_cache_entry
from es_acg.utils.concurrency import CPU_COUNT, load_once
lazy from es_acg.encoders.siglip_openvino.graph import build_image_tower, build_short_tower, build_text_tower
lazy from es_acg.encoders.siglip_openvino.runtime import InferenceSession, save_graph
lazy from es_acg.encoders.siglip_openvino.tokenizer import EOS_TOKEN_ID, SUBJECT_SLICE, Tokenizer, is_short_prompt
lazy from es_acg.encoders.siglip_openvino.weights import ShortTowerWeights, TowerWeights
lazy from es_acg.linalg import Matrix, Vector, normalize_rows

# The names of the towers in the model cache. A change to an entry's content needs a new name.
IMAGE_TOWER_ENTRY = "pictures-3"
TEXT_TOWER_ENTRY = "text-3"
SHORT_TOWER_ENTRY = "short-3"

_SHORT_TOWER_PROPERTIES = {
    "INFERENCE_NUM_THREADS": max(CPU_COUNT - 1, 1),  # One core is left for the concurrent retrieval of candidates.
    "INFERENCE_PRECISION_HINT": "f32",  # It has few float operations, and is validated only in this precision.
}


class SiglipImageEncoder(ImageEncoder):
    """The image tower of the model in `files`, which must have the default weights."""

    def __init__(self, files: ModelFiles) -> None:
        self.spec = files.spec
        self._files = files
        self._get_session = load_once(
            lambda: InferenceSession(ensure_cache_entry(IMAGE_TOWER_ENTRY, self._convert_tower), "THROUGHPUT")
        )

    @override
    def preprocess_image(self, image: Image.Image) -> ModelInput:
        pixels = np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC))
        # Each of the 14 x 14 patches becomes a row of 16 x 16 x 3 bytes.
        return pixels.reshape(14, 16, 14, 48).swapaxes(1, 2).reshape(196, 768)

    @override
    def encode_images(self, batch: Sequence[ModelInput]) -> Matrix:
        session = self._get_session()
        return _stack_embeddings([session.run_inference(patches) for patches in batch])

    def _convert_tower(self, output_directory: Path) -> None:
        weights = TowerWeights(self._files.fetch_file(WEIGHTS_FILE_NAME), "vision_model")
        save_graph(build_image_tower(weights), output_directory)


class SiglipTextEncoder(TextEncoder):
    """The full text tower of the model in `files`, and the distilled short tower for short queries."""

    def __init__(self, files: ModelFiles) -> None:
        self.spec = files.spec
        self._files = files
        self._get_full_directory = load_once(lambda: ensure_cache_entry(TEXT_TOWER_ENTRY, self._convert_full_tower))
        self._get_short_directory = load_once(lambda: ensure_cache_entry(SHORT_TOWER_ENTRY, self._convert_short_tower))
        self._get_vocabulary = load_once(self._load_vocabulary)
        self._get_full_session = load_once(lambda: InferenceSession(self._get_full_directory(), "LATENCY"))
        self._get_short_session = load_once(
            lambda: InferenceSession(self._get_short_directory(), "LATENCY", **_SHORT_TOWER_PROPERTIES)
        )

    @override
    def encode_texts(self, texts: Sequence[str]) -> Matrix:
        return self._encode_with_tower(texts, self._run_full_tower)

    @override
    def encode_queries(self, prompts: Sequence[str]) -> Matrix:
        self._get_short_directory()  # Any query converts both towers, so that no later one needs the download.
        return self._encode_with_tower(prompts, self._run_fastest_tower)

    def _encode_with_tower(self, texts: Sequence[str], run_tower: Callable[[list[int], Matrix], Vector]) -> Matrix:
        tokenizer, embedding_table = self._get_vocabulary()
        return _stack_embeddings([run_tower(tokenizer.tokenize_text(text), embedding_table) for text in texts])

    def _run_full_tower(self, token_ids: list[int], embedding_table: Matrix) -> Vector:
        return self._get_full_session().run_inference(embedding_table[token_ids].astype(np.float32))

    def _run_fastest_tower(self, token_ids: list[int], embedding_table: Matrix) -> Vector:
        if not is_short_prompt(token_ids):
            return self._run_full_tower(token_ids, embedding_table)
        subject_embeddings = embedding_table[token_ids[SUBJECT_SLICE]].astype(np.float32)
        eos_position = np.array(token_ids.index(EOS_TOKEN_ID), np.int32)
        return self._get_short_session().run_inference(subject_embeddings, eos_position)

    def _load_vocabulary(self) -> tuple[Tokenizer, Matrix]:
        directory = self._get_full_directory()
        return Tokenizer(directory / "spiece.model"), np.load(directory / "embeddings.npy", mmap_mode="r")

    def _convert_full_tower(self, output_directory: Path) -> None:
        shutil.copyfile(self._files.fetch_file("spiece.model"), output_directory / "spiece.model")
        weights = TowerWeights(self._files.fetch_file(WEIGHTS_FILE_NAME), "text_model")
        embedding_table = weights.rotate_rows(weights["embeddings.token_embedding.weight"])
        np.save(output_directory / "embeddings.npy", embedding_table.astype(np.float16))
        save_graph(build_text_tower(weights), output_directory)

    def _convert_short_tower(self, output_directory: Path) -> None:
        weights = ShortTowerWeights(self._files.fetch_file(WEIGHTS_FILE_NAME))
        save_graph(build_short_tower(weights), output_directory)


def _stack_embeddings(vectors: list[Vector]) -> Matrix:
    return normalize_rows(np.array(vectors, np.float32).reshape(-1, 768))
