"""SigLIP's towers as OpenVINO graphs. Each takes one image or text, and returns an embedding of shape (1, 1, 768)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from es_acg.encoders.siglip_openvino.layers import (
    HEAD_COUNT,
    HEAD_SIZE,
    Node,
    build_attention,
    build_cached_attention,
    build_constant,
    build_dynamic_int8_linear,
    build_float_linear,
    build_layer_norm,
    build_static_int8_linear,
    ops,
)
from es_acg.encoders.siglip_openvino.runtime import ov
from es_acg.encoders.siglip_openvino.tokenizer import MAX_SUBJECT_TOKENS, SEQUENCE_LENGTH, SUBJECT_SLICE
from es_acg.encoders.siglip_openvino.weights import HIDDEN_SIZE, LinearLayer, ShortTowerWeights, TowerWeights
from es_acg.linalg import Matrix

_BLOCK_COUNT = 12
_GELU_MINIMUM = -0.171


def build_image_tower(weights: TowerWeights) -> Any:
    """Build the image tower from `weights`. Its input is uint8 of shape (1, 196, 768), with a row for each patch."""
    patches = ops.parameter([1, 196, HIDDEN_SIZE], np.uint8)
    kernel, bias = weights.load_layer("embeddings.patch_embedding")
    patch_embedding = LinearLayer(kernel.transpose(0, 2, 3, 1).reshape(HIDDEN_SIZE, -1) / 127.5, bias)
    centered_patches = ops.subtract(ops.convert(patches, "f32"), build_constant(127.5))
    embeddings = build_float_linear(centered_patches, weights.rotate_outputs(patch_embedding))
    hidden_states = _add_position_embeddings(embeddings, weights)
    for block_index in range(_BLOCK_COUNT):
        # Quantizing the first block would cause more error than quantizing all the others.
        block = _TransformerBlock(weights, block_index, is_quantized=block_index > 0)
        hidden_states = block(hidden_states, hidden_states)
    return ov.Model([_build_pooling_head(hidden_states, weights)], [patches])


def build_text_tower(weights: TowerWeights) -> Any:
    """Build the full text tower from `weights`. Its input is the rotated token embeddings, of shape (1, 64, 768)."""
    token_embeddings = ops.parameter([1, SEQUENCE_LENGTH, HIDDEN_SIZE], np.float32)
    hidden_states = _add_position_embeddings(token_embeddings, weights)
    for block_index in range(_BLOCK_COUNT - 1):
        hidden_states = _TransformerBlock(weights, block_index)(hidden_states, hidden_states)
    last_token = _TransformerBlock(weights, _BLOCK_COUNT - 1)(_select_last_token(hidden_states), hidden_states)
    return ov.Model([_build_text_head(last_token, weights)], [token_embeddings])


def build_short_tower(weights: ShortTowerWeights) -> Any:
    """Build the short tower from `weights`.

    Its inputs are the rotated token embeddings in `SUBJECT_SLICE`, and the position of the first EOS token.

    The model's first block copies a short subject into a few padding positions, and nearly all later computation on it
    happens there. Only those positions are computed. The others issue no queries, and have fixed keys and values.
    """
    subject_embeddings = ops.parameter([1, MAX_SUBJECT_TOKENS, HIDDEN_SIZE], np.float32)
    eos_position = ops.parameter([1], np.int32)

    def select_by_length(table: Matrix) -> Node:
        return ops.gather(build_constant(table), ops.subtract(eos_position, np.int32(SUBJECT_SLICE.start + 1)), 0)

    hidden_states = select_by_length(weights.rotate_rows(weights.initial_states))
    context = _add_position_embeddings(subject_embeddings, weights, SUBJECT_SLICE)
    for block_index, static_kv_cache in enumerate(weights.static_kv_cache):
        key_count = SEQUENCE_LENGTH + context.get_output_shape(0)[1]
        attention_bias = select_by_length(weights.attention_bias[:, block_index, ..., :key_count])
        attention = partial(build_cached_attention, static_kv_cache, attention_bias)
        if block_index == _BLOCK_COUNT - 1:
            hidden_states = _select_last_token(hidden_states)
        context = hidden_states = _TransformerBlock(weights, block_index, attention=attention)(hidden_states, context)
    return ov.Model([_build_text_head(hidden_states, weights)], [subject_embeddings, eos_position])


@dataclass
class _TransformerBlock:
    weights: TowerWeights
    block_index: int
    is_quantized: bool = True
    attention: Callable[..., Node] = build_attention

    def __call__(self, hidden_states: Node, context: Node) -> Node:
        """Return the block's output for `hidden_states`, which attend to `context`."""
        normalized_context = build_layer_norm(context)
        normalized_states = normalized_context if hidden_states is context else build_layer_norm(hidden_states)
        queries = self._project_input(normalized_states, "self_attn.q_proj", "layer_norm1")
        keys = self._project_input(normalized_context, "self_attn.k_proj", "layer_norm1")
        values = self._project_input(normalized_context, "self_attn.v_proj", "layer_norm1")
        attention_output = self._project_output(self.attention(queries, keys, values), "self_attn.out_proj")
        hidden_states = ops.add(hidden_states, attention_output)
        activations = self._project_input(build_layer_norm(hidden_states), "mlp.fc1", "layer_norm2", gelu=True)
        return ops.add(hidden_states, self._project_output(activations, "mlp.fc2", _GELU_MINIMUM))

    def _project_input(self, inputs: Node, layer_name: str, norm_name: str, *, gelu: bool = False) -> Node:
        """Apply a layer that reads from the residual stream."""
        prefix = f"encoder.layers.{self.block_index}."
        layer = self.weights.rotate_inputs(self.weights.load_layer(prefix + layer_name), prefix + norm_name)
        build_linear = build_static_int8_linear if self.is_quantized else build_float_linear
        return build_linear(inputs, layer, gelu=gelu)

    def _project_output(self, inputs: Node, layer_name: str, min_input: float | None = None) -> Node:
        """Apply a layer that writes to the residual stream."""
        layer = self.weights.rotate_outputs(self.weights.load_layer(f"encoder.layers.{self.block_index}.{layer_name}"))
        if self.is_quantized:
            return build_dynamic_int8_linear(inputs, layer, min_input)
        return build_float_linear(inputs, layer)


def _add_position_embeddings(embeddings: Node, weights: TowerWeights, positions: slice = np.s_[:]) -> Node:
    position_embeddings = weights["embeddings.position_embedding.weight"][positions]
    return ops.add(embeddings, build_constant(weights.rotate_rows(position_embeddings)))


def _select_last_token(hidden_states: Node) -> Node:
    return ops.gather(hidden_states, [hidden_states.get_output_shape(0)[1] - 1], 1)


def _build_text_head(last_token: Node, weights: TowerWeights) -> Node:
    layer = weights.rotate_inputs(weights.load_layer("head"), "final_layer_norm")
    return build_float_linear(build_layer_norm(last_token), layer)


def _build_pooling_head(hidden_states: Node, weights: TowerWeights) -> Node:
    """Build the attention pooling head. Its one query is constant, so the tokens are averaged before the projection."""
    projection_weights = np.split(weights["head.attention.in_proj_weight"], 3)
    projection_biases = np.split(weights["head.attention.in_proj_bias"], 3)
    query_layer, key_layer, value_layer = map(LinearLayer, projection_weights, projection_biases, strict=True)
    key_layer = weights.rotate_inputs(key_layer, "post_layernorm")
    value_layer = weights.rotate_inputs(value_layer, "post_layernorm")
    head_mask = np.repeat(np.eye(HEAD_COUNT), HEAD_SIZE, axis=1)
    query = (query_layer.weight @ weights["head.probe"].ravel() + query_layer.bias) / np.sqrt(HEAD_SIZE)

    normalized_states = build_layer_norm(hidden_states)
    scores = ops.matmul(build_constant([head_mask * query @ key_layer.weight]), normalized_states, False, True)
    head_averages = ops.matmul(ops.softmax(scores, 2), normalized_states, False, False)
    head_values = ops.multiply(build_float_linear(head_averages, value_layer), build_constant(head_mask))
    pooled = build_float_linear(ops.reduce_sum(head_values, [1], True), weights.load_layer("head.attention.out_proj"))

    mlp_input_layer = weights.fold_layer_norm(weights.load_layer("head.mlp.fc1"), "head.layernorm")
    activations = build_float_linear(build_layer_norm(pooled), mlp_input_layer, gelu=True)
    return ops.add(pooled, build_float_linear(activations, weights.load_layer("head.mlp.fc2")))
