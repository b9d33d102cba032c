"""The specs and shared encoders of models, by name. A model is loaded when its encoder is first used."""

import threading

from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC, ImageEncoder, ModelSpec, TextEncoder
lazy from es_acg.encoders import huggingface
lazy from es_acg.encoders.hub import ModelFiles
lazy from es_acg.encoders.siglip_openvino.encoder import SiglipImageEncoder, SiglipTextEncoder

__all__ = [
    "DEFAULT_MODEL",
    "check_model_runtime",
    "get_image_encoder",
    "get_model_spec",
    "get_text_encoder",
    "register_model",
]

_lock = threading.Lock()
_specs = {DEFAULT_MODEL: DEFAULT_SPEC}
_image_encoders: dict[str, ImageEncoder] = {}
_text_encoders: dict[str, TextEncoder | None] = {}


def register_model(image_encoder: ImageEncoder, text_encoder: TextEncoder | None = None) -> None:
    """Use `image_encoder` and `text_encoder` for the model that `image_encoder.spec` names."""
    model_name = image_encoder.spec.name
    _specs[model_name] = image_encoder.spec
    _image_encoders[model_name] = image_encoder
    _text_encoders[model_name] = text_encoder


def get_model_spec(model_name: str | None) -> ModelSpec:
    """Return the spec of `model_name`. An unregistered name, or None, gets the default prompts and logit scale."""
    model_name = model_name or ""
    return _specs.get(model_name) or ModelSpec(model_name)


def get_image_encoder(model_name: str) -> ImageEncoder:
    """Return the shared image encoder of `model_name`: a registered model, a Hugging Face repository or a directory.

    A model that is unavailable raises on the first use of its encoder, so a job without images does not need it.
    """
    with _lock:
        if model_name not in _image_encoders:
            files = ModelFiles(get_model_spec(model_name))
            encoder_type = SiglipImageEncoder if files.has_default_weights() else huggingface.HuggingFaceImageEncoder
            _image_encoders[model_name] = encoder_type(files)
        return _image_encoders[model_name]


def get_text_encoder(model_name: str | None) -> TextEncoder | None:
    """Return the shared text encoder of `model_name`, or None if it has none that can run in this installation."""
    if not model_name:
        return None
    with _lock:
        if model_name not in _text_encoders:
            files = ModelFiles(get_model_spec(model_name))
            create_encoder = SiglipTextEncoder if files.has_default_weights() else huggingface.create_text_encoder
            _text_encoders[model_name] = create_encoder(files)
        return _text_encoders[model_name]


def check_model_runtime(model_name: str) -> None:
    """Raise `ModelUnavailableError` if `model_name` needs the `torch` extra and it is missing. Nothing is loaded."""
    if isinstance(get_image_encoder(model_name), huggingface.HuggingFaceImageEncoder):
        huggingface.require_torch(model_name)
