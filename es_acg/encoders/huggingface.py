"""Any Hugging Face image model, through the `torch` extra: in float32, and on a GPU if there is one."""

import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import batched
from typing import Any, override

lazy import numpy as np
lazy import torch
lazy import transformers
lazy from PIL.Image import Image

from es_acg.encoders.base import DEFAULT_MODEL, MAX_TEXT_CHARACTERS, ImageEncoder, ModelInput, TextEncoder
from es_acg.encoders.hub import ModelFileNotFoundError, ModelFiles, configure_hub_client
from es_acg.errors import ModelUnavailableError, format_exception
from es_acg.utils.concurrency import load_once
lazy from es_acg.linalg import Matrix, normalize_rows

# transformers changes process-wide state while it imports its modules and loads a model.
_load_lock = threading.Lock()


class HuggingFaceImageEncoder(ImageEncoder):
    """The image tower of the model in `files`."""

    def __init__(self, files: ModelFiles) -> None:
        self.spec = files.spec
        self._get_components = load_once(lambda: _load_components(files, "AutoImageProcessor"))
        self._inference_lock = threading.Lock()  # One forward pass already uses every core.

    @override
    def preprocess_image(self, image: Image) -> ModelInput:
        processor, _ = self._get_components()
        return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0])

    @override
    def encode_images(self, batch: Sequence[ModelInput]) -> Matrix:
        _, model = self._get_components()
        forward = getattr(model, "get_image_features", model)
        with self._inference_lock:
            rows = [_compute_embeddings(model, forward, {"pixel_values": pixels[None]}) for pixels in batch]
        return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)


class HuggingFaceTextEncoder(TextEncoder):
    """The text tower of the model in `files`."""

    def __init__(self, files: ModelFiles) -> None:
        self.spec = files.spec
        self._get_components = load_once(lambda: _load_components(files, "AutoTokenizer"))
        self._inference_lock = threading.Lock()

    @override
    def encode_texts(self, texts: Sequence[str]) -> Matrix:
        tokenizer, model = self._get_components()
        max_length = min(tokenizer.model_max_length, model.config.text_config.max_position_embeddings)
        # The tokenizer rejects lone surrogates. Without any text, an empty one gives the result its dimensions.
        valid_texts = [text[:MAX_TEXT_CHARACTERS].encode(errors="ignore").decode() for text in texts] or [""]
        rows = []
        for batch in batched(valid_texts, self.spec.max_batch_size, strict=False):
            with self._inference_lock:
                inputs = tokenizer(list(batch), padding="max_length", truncation=True, max_length=max_length)
                rows.append(_compute_embeddings(model, model.get_text_features, inputs))
        return np.concatenate(rows)[: len(texts)]


def create_text_encoder(files: ModelFiles) -> TextEncoder | None:
    """Return the text encoder for `files`, or None if PyTorch, the model or its text tower is missing."""
    try:
        if is_torch_installed() and "text_config" in files.read_config():
            return HuggingFaceTextEncoder(files)
    except ModelFileNotFoundError:
        pass
    return None


def is_torch_installed() -> bool:
    """Return whether the packages of the `torch` extra are installed."""
    return all(find_spec(package) for package in ("torch", "torchvision", "transformers"))


def require_torch(model_name: str) -> None:
    """Raise `ModelUnavailableError` for `model_name` unless the `torch` extra is installed."""
    if not is_torch_installed():
        raise ModelUnavailableError(
            f"model=\"{model_name}\" needs PyTorch. Run: pip install 'es-acg[torch]', or use {DEFAULT_MODEL}."
        )


def _compute_embeddings(model: Any, forward: Any, inputs: Any) -> Matrix:
    """Call `forward` with `inputs` on the device of `model`, and return its pooled output as rows of unit norm."""
    with torch.inference_mode():
        output = forward(**{name: torch.as_tensor(values, device=model.device) for name, values in inputs.items()})
    if not torch.is_tensor(output):
        pooled_output = output.get("pooler_output")
        output = output.last_hidden_state[:, 0] if pooled_output is None else pooled_output
    return normalize_rows(output.flatten(1).float().cpu().numpy())


def _load_components(files: ModelFiles, processor_class_name: str) -> tuple[Any, Any]:
    """Return the image processor or tokenizer, and the model."""
    require_torch(files.spec.name)
    files.fetch_file("config.json")  # Its errors distinguish a wrong name from a network failure.
    with _load_lock:
        try:
            return _load_pretrained(files, processor_class_name), _load_model(files)
        except Exception as error:  # transformers has no base class for its exceptions.
            raise ModelUnavailableError(
                f'Cannot load model="{files.spec.name}" ({format_exception(error)}). '
                "Check the network, and that it is an image model for transformers."
            ) from error


@cache
def _load_model(files: ModelFiles) -> Any:
    model, loading_info = _load_pretrained(files, "AutoModel", output_loading_info=True)
    if any(key.startswith("pooler.") for key in loading_info["missing_keys"]):
        model.pooler = None  # A classifier's checkpoint has no pooler, so its weights would be random.
    device = "cpu"
    if torch.cuda.is_available():
        device = "cuda"
    elif torch.backends.mps.is_available():
        device = "mps"
    return model.to(device, torch.float32).eval()


def _load_pretrained(files: ModelFiles, class_name: str, **options: Any) -> Any:
    """Call `from_pretrained` of `class_name` on the local files, and use the network only if they are incomplete."""
    configure_hub_client()
    transformers.logging.set_verbosity_error()
    from_pretrained = getattr(transformers, class_name).from_pretrained
    location = str(files.directory or files.spec.name)
    try:
        return from_pretrained(location, local_files_only=True, trust_remote_code=False, **options)
    except OSError, TypeError, ValueError:
        return from_pretrained(location, trust_remote_code=False, **options)
