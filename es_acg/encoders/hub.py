"""A model's files, from the Hugging Face Hub or a directory, and the cache of converted models."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import huggingface_hub.constants
lazy import huggingface_hub.errors
lazy from filelock import FileLock

from es_acg.encoders.base import DEFAULT_MODEL, ModelSpec
from es_acg.errors import ModelUnavailableError, format_exception
from es_acg.settings import read_settings
from es_acg.utils.filesystem import create_atomic

WEIGHTS_FILE_NAME = "model.safetensors"

# The size of the default model's weights and the SHA-256 of their last MiB, which identify a copy.
_DEFAULT_WEIGHTS_BYTES = 812_672_320
_DEFAULT_WEIGHTS_TAIL_SHA256 = "487295455012f5c627f66c15214d96165cd68a5ddb4fe8e262c60b6bc6718500"
# httpcore2 passes a connect timeout to `epoll`, which raises OverflowError above 2**31 milliseconds (24.8 days).
_MAX_HUB_TIMEOUT_SECONDS = 20 * 24 * 3600


class ModelFileNotFoundError(ModelUnavailableError):
    """The model does not exist, or lacks a file."""


@dataclass(frozen=True)
class ModelFiles:
    """The files of the model that `spec` describes."""

    spec: ModelSpec

    @property
    def directory(self) -> Path | None:
        """The directory that holds the model, or None if it is on the Hub."""
        directory = Path(self.spec.name).expanduser()
        return directory if self.spec.name != DEFAULT_MODEL and directory.is_dir() else None

    def has_default_weights(self) -> bool:
        """Return whether this is the default model or a copy. The OpenVINO backend is validated on no other."""
        if self.directory is None:
            return self.spec.name == DEFAULT_MODEL
        weights_path = self.directory / WEIGHTS_FILE_NAME
        if not weights_path.is_file() or weights_path.stat().st_size != _DEFAULT_WEIGHTS_BYTES:
            return False
        with weights_path.open("rb") as stream:
            stream.seek(-(2**20), os.SEEK_END)
            return hashlib.sha256(stream.read()).hexdigest() == _DEFAULT_WEIGHTS_TAIL_SHA256

    def fetch_file(self, file_name: str) -> Path:
        """Return the local path of `file_name`. The network is used only if the file has not been downloaded yet.

        Raises:
            ModelFileNotFoundError: The model or `file_name` does not exist, or access to it is denied.
            ModelUnavailableError: The download failed.
        """
        if self.directory is None:
            return self._download_file(file_name)
        path = self.directory / file_name
        if not path.is_file():
            raise ModelFileNotFoundError(f"{self.directory} has no {file_name}. Copy all of the model's files into it.")
        return path

    def read_config(self) -> Any:
        """Return the content of the model's `config.json`."""
        path = self.fetch_file("config.json")
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise ModelUnavailableError(
                f"{path} is not valid JSON ({format_exception(error)}). Download the model again."
            ) from error

    def _download_file(self, file_name: str) -> Path:
        configure_hub_client()
        model_name = self.spec.name
        try:
            path = huggingface_hub.try_to_load_from_cache(model_name, file_name, revision=self.spec.revision)
            if not isinstance(path, str):
                path = huggingface_hub.hf_hub_download(model_name, file_name, revision=self.spec.revision)
            return Path(path)
        except Exception as error:  # The Hub client propagates the exceptions of its HTTP library.
            # It wraps a failed metadata request in an exception with a generic message.
            cause = error.__cause__ or error
            status_code = getattr(getattr(cause, "response", None), "status_code", None)
            if isinstance(error, huggingface_hub.errors.HFValidationError) or status_code in (401, 403, 404):
                raise ModelFileNotFoundError(
                    f'model="{model_name}" is neither a directory nor a Hugging Face model with a readable {file_name} '
                    f"({format_exception(cause)}). Check the name, and set HF_TOKEN for a private model."
                ) from error
            raise ModelUnavailableError(
                f"Cannot download {file_name} of {model_name} ({format_exception(cause)}). Check the network and the "
                "free disk space and run again, or set model (--model) to a directory that holds the model."
            ) from error


def configure_hub_client() -> None:
    """Disable the Hub client's telemetry, and cap its timeouts at a value that its HTTP library can represent.

    These are module constants of `huggingface_hub`, because no argument has the same effect: `HF_HUB_ETAG_TIMEOUT`
    overrides `etag_timeout`, and `transformers` passes neither. The environment is not changed.
    """
    constants = huggingface_hub.constants
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)


def ensure_cache_entry(entry_name: str, build: Callable[[Path], None]) -> Path:
    """Return the directory `entry_name` in the model cache. If it is missing, one process creates it atomically.

    Args:
        entry_name: The directory's name. A change to its content needs a new name.
        build: Writes the entry's files into the directory that it is given.

    Raises:
        ModelUnavailableError: The entry is missing and cannot be written.
    """
    directory = read_settings().cache_directory / "models" / entry_name
    if directory.is_dir():
        return directory
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f"{entry_name}.lock")):
            if not directory.is_dir():
                with create_atomic(directory) as temporary_directory:
                    temporary_directory.mkdir()
                    build(temporary_directory)
                    for path in temporary_directory.iterdir():
                        with path.open("rb+") as stream:
                            os.fsync(stream.fileno())
    except OSError as error:
        raise ModelUnavailableError(
            f"Cannot write the converted model to {directory.parent} ({format_exception(error)}). "
            "Free disk space there, or set ES_ACG_CACHE to another directory."
        ) from error
    return directory
