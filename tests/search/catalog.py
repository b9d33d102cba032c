"""A synthetic catalog, and a model whose text encoder knows its subjects and their synonyms."""

import re
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import es_acg
from es_acg.encoders.base import ModelSpec, TextEncoder
from es_acg.encoders.registry import register_model
from es_acg.linalg import normalize_rows
from tests.support.engines import Engine
from tests.support.fake_encoder import FakeImageEncoder, generate_random_array
from tests.support.samples import add_rows

MODEL_SPEC = ModelSpec("test/subject-model")
SUBJECTS = ["car", "dog", "tree", "boat"]
SYNONYMS = {"automobile": "car", "hound": "dog"}
DIMENSIONS = 128


def embed_word(word):
    return normalize_rows(generate_random_array(SYNONYMS.get(word, word).encode(), DIMENSIONS))


class SubjectTextEncoder(TextEncoder):
    """The sum of a random vector for each word after the prompt's template."""

    spec = MODEL_SPEC

    def encode_texts(self, texts):
        subjects = [re.sub(r"^a photo of (a )?|\.$", "", text) for text in texts]
        return normalize_rows(np.array([sum(map(embed_word, subject.split())) for subject in subjects], np.float32))


class SubjectImageEncoder(FakeImageEncoder):
    """Every image shows a boat."""

    spec = MODEL_SPEC

    def encode_images(self, batch):
        return np.array([embed_word("boat") for _ in batch])


def generate_catalog():
    """Return 240 rows and their vectors. Half of each subject's titles name it, and their lengths differ."""
    random = np.random.default_rng(0)
    rows, vectors = [], []
    for position in range(240):
        subject = SUBJECTS[position % 4]
        title = f"{subject if position // 4 % 2 else 'item'} {'new ' * (position % 7)}".strip()
        row = {
            "id": f"p{position}",
            "title": title,
            "subject": subject,
            "price": position,
            "group": f"g{position % 44}",
        }
        row |= {
            "shop": "north" if position % 3 else "south",
            "tags": ["summer sale" if position % 5 == 0 else "sale ended"],
        }
        rows.append(row | {"taken_at": f"2024-05-{1 + position % 9:02}T10:00:00"})
        vectors.append(embed_word(subject) + 0.5 * normalize_rows(random.normal(size=DIMENSIONS)))
    return rows, np.array(vectors, np.float32)


ROWS, VECTORS = generate_catalog()


def select_ids(condition=lambda _: True, **values):
    """Return the ids of the rows that have `values` and meet `condition`."""
    return {row["id"] for row in ROWS if values.items() <= row.items() and condition(row)}


@contextmanager
def create_catalog_index(kind, directory):
    """Yield an open index of `kind` that holds the catalog."""
    register_model(SubjectImageEncoder(), SubjectTextEncoder())
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        target = str(directory / "catalog.db")
        if kind != "embedded":
            engine = stack.enter_context(Engine(kind).activate(monkeypatch))
            target = f"{engine.url}/{engine.create_index_name()}"
        with es_acg.open_index(target) as index:
            add_rows(index, ROWS, VECTORS, model=MODEL_SPEC.name)
            yield index
