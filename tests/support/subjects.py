"""Image vectors that the fake model's text encoder finds by meaning."""

import numpy as np

from es_acg.linalg import normalize_rows
from tests.support.fake_encoder import FAKE_DIMENSIONS, FakeTextEncoder


def generate_subject_vectors(subjects):
    """Return a vector for each of `subjects`: near the embedding of that query, or random for None."""
    encoder = FakeTextEncoder()
    vectors = normalize_rows(np.random.default_rng(0).standard_normal((len(subjects), FAKE_DIMENSIONS), np.float32))
    for row, subject in enumerate(subjects):
        if subject:
            vectors[row] += 3 * encoder.encode_texts([encoder.spec.build_query_prompt(subject)])[0]
    return normalize_rows(vectors)
