"""A model with instant, deterministic encoders. Run as a script, this is `es-acg` with the model registered."""

import hashlib
import sys

lazy import numpy as np
lazy from PIL import Image

from es_acg.encoders.base import ImageEncoder, ModelSpec, TextEncoder
from es_acg.encoders.registry import register_model
lazy from es_acg.cli.main import main
lazy from es_acg.linalg import normalize_rows

FAKE_MODEL = "test/fake-model"
FAKE_DIMENSIONS = 32
# An image is reduced to a square of this many pixels a side.
_INPUT_SIDE_PIXELS = 8


def generate_random_array(seed_bytes, shape=FAKE_DIMENSIONS):
    seed = int.from_bytes(hashlib.sha256(seed_bytes).digest())
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def stack_embeddings(vectors):
    return normalize_rows(np.array(vectors, np.float32).reshape(-1, FAKE_DIMENSIONS))


class FakeImageEncoder(ImageEncoder):
    """A random projection of the downscaled pixels, so that similar images get similar vectors.

    A smaller term that depends on the exact pixels separates images that are nearly equal.
    """

    spec = ModelSpec(FAKE_MODEL)

    def preprocess_image(self, image):
        return np.asarray(image.resize((_INPUT_SIDE_PIXELS, _INPUT_SIDE_PIXELS), Image.Resampling.BOX))

    def encode_images(self, batch):
        projection = generate_random_array(b"projection", (FAKE_DIMENSIONS, 3 * _INPUT_SIDE_PIXELS**2))
        vectors = []
        for pixels in batch:
            direction = normalize_rows(projection @ (pixels.ravel() - 127.5))
            vectors.append(direction + 0.01 * generate_random_array(pixels.tobytes()))
        return stack_embeddings(vectors)


class FakeTextEncoder(TextEncoder):
    """A random vector that is seeded by the text."""

    spec = ModelSpec(FAKE_MODEL)

    def encode_texts(self, texts):
        return stack_embeddings([generate_random_array(text.encode(errors="ignore")) for text in texts])


def register_fake_model():
    """Register the fake model in this process, and return its name."""
    register_model(FakeImageEncoder(), FakeTextEncoder())
    return FAKE_MODEL


if __name__ == "__main__":
    register_fake_model()
    sys.exit(main())
