"""A synthetic dataset with known relevance, which needs no model."""

import json
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import es_acg
from tests.support.engines import Engine

SUBJECTS = {
    "dog": ["puppy", "husky"],
    "cat": ["kitten", "tabby"],
    "car": ["racing", "vintage"],
    "tree": ["oak", "palm"],
    "boat": ["ferry", "yacht"],
    "bird": ["gull", "parrot"],
}


def generate_dataset(size=600, dimensions=32, seed=0):
    """Return rows and their vectors. A vector is near its subject and kind. One row in eight is mistagged `dog`."""
    random = np.random.default_rng(seed)
    words = [word for subject, kinds in SUBJECTS.items() for word in (subject, *kinds)]
    centroids = {word: random.normal(size=dimensions) for word in words}
    rows, vectors = [], []
    for position in range(size):
        subject = list(SUBJECTS)[position % len(SUBJECTS)]
        kind = SUBJECTS[subject][random.integers(2)]
        tags = [subject]
        if subject != "dog" and random.random() < 1 / 8:
            tags.append("dog")
        if random.random() < 0.7:
            tags.append(kind)
        shop = "north" if random.random() < 0.5 else "south"
        rows.append(
            {"id": f"p{position}", "tags": tags, "subject": subject, "kind": kind, "shop": shop, "price": position}
        )
        vectors.append(centroids[subject] + 0.6 * centroids[kind] + 0.6 * random.normal(size=dimensions))
    return rows, np.array(vectors, dtype=np.float32)


def add_rows(index, rows, vectors, **options):
    documents = [es_acg.Document(row, vector=vector) for row, vector in zip(rows, vectors, strict=True)]
    return index.add(documents, **options)


def write_dataset(directory, rows, vectors, name="images"):
    """Write `rows` and `vectors` to files, and return the arguments that make `es-acg index` read them."""
    rows_path, vectors_path = directory / f"{name}.jsonl", directory / f"{name}.npy"
    rows_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    np.save(vectors_path, vectors)
    return rows_path, "--vectors", vectors_path


@contextmanager
def create_populated_index(kind, directory, **options):
    """Yield the path or URL of an index that holds the dataset, for fixtures that outlive one test."""
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        target = str(directory / "photos.db")
        if kind != "embedded":
            engine = stack.enter_context(Engine(kind).activate(monkeypatch))
            target = f"{engine.url}/{engine.create_index_name()}"
        with es_acg.open_index(target) as index:
            add_rows(index, *generate_dataset(**options))
        yield target


def get_hit_ids(hits):
    return [hit["_id"] for hit in hits]


def search_vector_ids(index, vector, size, **request):
    return [document_id for _, document_id in index.storage.search_vectors(request, vector, size).keys]
