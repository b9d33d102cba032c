"""The benchmark datasets, with their standard train and test splits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.sparse import csr_array

import es_acg
from benchmarks import get_data_directory, read_rows
from es_acg.annotation.dataset import build_incidence_matrix
from es_acg.api import ImageIndex
from es_acg.encoders.registry import DEFAULT_MODEL

# The rows, their vectors, and a mask of the test rows.
type SplitDataset = tuple[list[dict], np.ndarray, np.ndarray]


def load_vectors(name: str) -> np.ndarray:
    return np.load(get_data_directory() / name).astype(np.float32)


def load_corel5k() -> SplitDataset:
    training_rows = read_rows("corel5k/train.jsonl")
    rows = training_rows + read_rows("corel5k/test.jsonl")
    vectors = np.vstack([load_vectors("corel5k/train.npy"), load_vectors("corel5k/test.npy")])
    return rows, vectors, np.arange(len(rows)) >= len(training_rows)


def load_flickr() -> SplitDataset:
    """Every fifth tagged image is a test image."""
    rows = read_rows("flickr/images.jsonl")
    has_tags = np.array([bool(row["tags"]) for row in rows])
    return rows, load_vectors("flickr/vectors.npy"), has_tags & (np.cumsum(has_tags) % 5 == 0)


def collect_words(rows: Iterable[dict]) -> list[str]:
    return sorted({tag for row in rows for tag in row["tags"]})


def build_tag_matrix(tag_lists: list[list[str]], words: list[str]) -> csr_array:
    """Return a binary matrix of shape (len(tag_lists), len(words))."""
    word_indices = {word: index for index, word in enumerate(words)}
    return build_incidence_matrix([{word_indices[tag] for tag in tags} for tags in tag_lists], len(words))


@contextmanager
def create_temporary_index(rows: list[dict], vectors: np.ndarray, is_test: np.ndarray) -> Iterator[ImageIndex]:
    """Yield an embedded index of `rows`, in which the test images have no tags."""
    documents = (
        es_acg.Document({"id": row["id"], "tags": [] if is_test_row else row["tags"]}, vector=vector)
        for row, vector, is_test_row in zip(rows, vectors, is_test, strict=True)
    )
    with TemporaryDirectory() as directory, es_acg.open_index(Path(directory, "images.db")) as index:
        index.add(documents, model=DEFAULT_MODEL)
        yield index
