"""The description of an embedding model, and the interfaces of its encoders. Importing this loads no runtime."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

lazy from numpy.typing import NDArray
lazy from PIL.Image import Image

lazy from es_acg.linalg import Matrix

type ModelInput = NDArray[Any]

DEFAULT_MODEL = "google/siglip-base-patch16-224"
# A text is truncated to this length before tokenization, to bound the time that it takes.
MAX_TEXT_CHARACTERS = 10_000


@dataclass(frozen=True)
class ModelSpec:
    """The properties of an embedding model that are independent of the runtime.

    Attributes:
        name: A Hugging Face repository or a directory. An index records it as the identity of its vectors.
        revision: The commit to download, or None for the latest.
        query_template: The prompt for a query or a concept.
        label_template: The prompt for a tag, and for the query of the zero-shot rankers.
        logit_scale: The factor that converts a text-image cosine similarity to a softmax logit.
        max_batch_size: The maximum number of inputs in one forward pass.
    """

    name: str
    revision: str | None = None
    query_template: str = "a photo of a {}."
    label_template: str = "a photo of {}."
    logit_scale: float = 80
    max_batch_size: int = 32

    def build_query_prompt(self, subject: str) -> str:
        """Insert `subject` in `query_template`, without its leading article, because the template has one."""
        return self.query_template.format(re.sub(r"(?i)^(an?|the) ", "", subject.strip()))

    def build_label_prompt(self, label: str) -> str:
        """Insert `label` in `label_template`."""
        return self.label_template.format(label)


DEFAULT_SPEC = ModelSpec(DEFAULT_MODEL, revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed")


class ImageEncoder(Protocol):
    """Converts images to embeddings. It is thread-safe, and loads its model on first use.

    Any method raises `ModelUnavailableError` if the model cannot be loaded.
    """

    spec: ModelSpec

    def preprocess_image(self, image: Image) -> ModelInput:
        """Convert the RGB `image` to the model's input size and layout."""

    def encode_images(self, batch: Sequence[ModelInput]) -> Matrix:
        """Return a float32 row of unit norm for each preprocessed image in `batch`, independent of the other rows."""

    def warm_up(self) -> None:
        """Download and load the model on the calling thread."""
        self.encode_images([])


class TextEncoder(Protocol):
    """Converts texts to embeddings in the space of the model's images. It is thread-safe, and loads on first use.

    Any method raises `ModelUnavailableError` if the model cannot be loaded.
    """

    spec: ModelSpec

    def encode_texts(self, texts: Sequence[str]) -> Matrix:
        """Return a float32 row of unit norm for each of `texts`. A long text is truncated."""

    def encode_queries(self, prompts: Sequence[str]) -> Matrix:
        """Encode `prompts` like `encode_texts`, or approximately so where that has a lower latency."""
        return self.encode_texts(prompts)

    def warm_up(self) -> None:
        """Load everything that `encode_queries` uses, for queries of any length."""
        self.encode_queries([self.spec.build_query_prompt(subject) for subject in ("cat", "long query " * 10)])
