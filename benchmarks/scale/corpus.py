"""Synthetic collections. Words follow Zipf's law, and a document's vector is near the centroid of its first word."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from es_acg.utils.serialization import encode_json

WORDS = np.array(["".join(letters) for letters in product("bdfgklmnprtvz", "aiou", "bdgkmprt", "aiou", "kmnptx")])
# Each query matches 5% to 20% of the short documents, and most of the long ones.
QUERIES = [str(word) for word in WORDS[2:9]]

_BATCH_SIZE = 1000


class CorpusSpec(NamedTuple):
    document_count: int
    dimensions: int
    has_long_text: bool

    def __str__(self) -> str:
        text_length = "long" if self.has_long_text else "short"
        return f"{self.document_count:,} {text_length} documents, {self.dimensions:,} dimensions"


def write_corpus(directory: Path, spec: CorpusSpec) -> tuple[Path, Path]:
    """Write the rows and the vectors, and return their paths. Every document has text, and one in ten has tags."""
    random = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, len(WORDS) + 1)
    centroids = random.standard_normal((len(WORDS), spec.dimensions), np.float32)
    word_count, separator = (150, " ") if spec.has_long_text else (6, ", ")
    rows_path, vectors_path = directory / "rows.jsonl", directory / "vectors.npy"
    vectors = np.lib.format.open_memmap(vectors_path, "w+", np.float16, (spec.document_count, spec.dimensions))
    with rows_path.open("wb") as stream:
        for start in range(0, spec.document_count, _BATCH_SIZE):
            word_indices = random.choice(len(WORDS), (_BATCH_SIZE, word_count), p=frequencies / frequencies.sum())
            noise = random.standard_normal((_BATCH_SIZE, spec.dimensions), np.float32)
            vectors[start : start + _BATCH_SIZE] = centroids[word_indices[:, 0]] + noise
            for position, words in enumerate(WORDS[word_indices].tolist(), start):
                row = {"id": f"d{position}", "text": separator.join(words), "shop": position % 7}
                if position % 10 == 0:
                    row["tags"] = words[:3]
                stream.write(encode_json(row) + b"\n")
    vectors.flush()
    return rows_path, vectors_path
