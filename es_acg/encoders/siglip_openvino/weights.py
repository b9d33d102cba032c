"""A SigLIP tower's weights, transformed so that the same function suits 8-bit arithmetic.

A few outlier channels of a transformer's hidden states are far larger than the rest, and would use up the range of
int8. So the residual stream is kept in a rotated basis, where all channels have similar magnitudes (QuaRot, Ashkboos et
al. 2024). A layer norm's output then has a fixed range, and no calibration images are needed to find it.
"""

from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
from safetensors import SafetensorError, safe_open

from es_acg.errors import ModelUnavailableError, format_exception
from es_acg.linalg import Matrix, Vector

HIDDEN_SIZE = 768
# `benchmarks.artifacts.short_tower.fit` writes this file.
SHORT_TOWER_PARAMETERS_PATH = Path(__file__).with_name("short_tower.npz")


class LinearLayer(NamedTuple):
    """The function `x @ weight.T + bias`."""

    weight: Matrix
    bias: Vector


class TowerWeights:
    """The tensors whose names start with `tower_name` in the safetensors file at `path`."""

    def __init__(self, path: Path, tower_name: str) -> None:
        try:
            self._tensors: Any = safe_open(path, "np")
        except SafetensorError as error:
            raise ModelUnavailableError(
                f"{path.resolve()} is corrupt ({format_exception(error)}). Delete it, and it will be downloaded again."
            ) from error
        self._tower_name = tower_name
        self._rotation = _build_rotation()

    def __getitem__(self, tensor_name: str) -> Matrix:
        tensor: Matrix = self._tensors.get_tensor(f"{self._tower_name}.{tensor_name}")
        return tensor

    def load_layer(self, layer_name: str) -> LinearLayer:
        """Return the weight and bias of `layer_name`, a linear layer or a layer norm."""
        return LinearLayer(self[f"{layer_name}.weight"], self[f"{layer_name}.bias"])

    def rotate_rows(self, rows: Matrix) -> Matrix:
        """Express `rows`, whose last axis has `HIDDEN_SIZE` elements, in the rotated basis."""
        return rows @ self._rotation

    def fold_layer_norm(self, layer: LinearLayer, norm_name: str) -> LinearLayer:
        """Fold the gain and shift of the preceding layer norm, `norm_name`, into `layer`."""
        gain, shift = self.load_layer(norm_name)
        return LinearLayer(layer.weight * gain, layer.bias + layer.weight @ shift)

    def rotate_inputs(self, layer: LinearLayer, norm_name: str) -> LinearLayer:
        """Adapt `layer`, with the layer norm `norm_name` folded in, to read from the rotated residual stream."""
        weight, bias = self.fold_layer_norm(layer, norm_name)
        return LinearLayer(self.rotate_rows(weight), bias)

    def rotate_outputs(self, layer: LinearLayer) -> LinearLayer:
        """Adapt `layer` to write to the rotated residual stream."""
        return LinearLayer(self.rotate_rows(layer.weight.T).T, self.rotate_rows(layer.bias))


class ShortTowerWeights(TowerWeights):
    """The text tower's weights at `path`, with the short tower's low-rank (LoRA) updates merged in.

    Attributes:
        static_kv_cache: The fixed keys and values. Shape (block_count, 2, sequence_length, hidden_size).
        initial_states: The input embeddings of the computed positions, by the subject's token count.
        attention_bias: The bias of the attention scores, by the subject's token count and the block.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "text_model")
        with np.load(SHORT_TOWER_PARAMETERS_PATH) as archive:
            self._parameters: dict[str, Matrix] = {name: archive[name].astype(np.float32) for name in archive}
        self.static_kv_cache = self._parameters["memory"]
        self.initial_states = self._parameters["starts"]
        self.attention_bias = self._parameters["leanings"]

    @override
    def load_layer(self, layer_name: str) -> LinearLayer:
        layer = super().load_layer(layer_name)
        if f"{layer_name}.up" not in self._parameters:  # A layer norm has no update.
            return layer
        down, up, shift = (self._parameters[f"{layer_name}.{part}"] for part in ("down", "up", "shift"))
        return LinearLayer(layer.weight + up @ down, layer.bias + shift)


def _build_rotation() -> Matrix:
    """Return a seeded random rotation that fixes the all-ones vector, so it preserves a row's mean and variance."""
    random_matrices = np.random.default_rng(0).standard_normal((2, HIDDEN_SIZE, HIDDEN_SIZE))
    random_matrices[:, :, 0] = 1
    first_basis, second_basis = np.linalg.qr(random_matrices).Q
    rotation: Matrix = (first_basis @ second_basis.T).astype(np.float32)
    return rotation
