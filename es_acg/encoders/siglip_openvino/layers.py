"""Linear layers and attention as OpenVINO nodes, in float or int8. Hidden states have shape (1, tokens, channels)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from es_acg.encoders.siglip_openvino.runtime import ov
from es_acg.encoders.siglip_openvino.weights import HIDDEN_SIZE, LinearLayer
from es_acg.linalg import Matrix, QuantizedMatrix, Vector

type Node = Any
ops = ov.opset13

HEAD_COUNT = 12
HEAD_SIZE = HIDDEN_SIZE // HEAD_COUNT
# Static quantization covers this many standard deviations on each side of the mean.
_STATIC_RANGE_STDS = 4.5


def build_constant(values: ArrayLike) -> Node:
    """Return `values` as a float32 constant."""
    return ops.constant(np.array(values, np.float32, order="C"))


def build_layer_norm(hidden_states: Node) -> Node:
    """Standardize each token of `hidden_states`. The gain and shift are folded into the following layer."""
    return ops.mvn(hidden_states, [2], True, 1e-6, "inside_sqrt")


def build_attention(queries: Node, keys: Node, values: Node) -> Node:
    """Return the multi-head attention of `queries` over `keys` and `values`."""
    return _merge_heads(ops.scaled_dot_product_attention(*map(_split_heads, (queries, keys, values))))


def build_cached_attention(static_kv_cache: Matrix, attention_bias: Node, *projections: Node) -> Node:
    """Return attention over fixed keys and values followed by computed ones, without concatenating the two.

    Args:
        static_kv_cache: The fixed keys and values. Shape (2, cached_positions, channels).
        attention_bias: Added to the scores. Shape (1, heads, 1, cached_positions + computed_positions).
        *projections: The computed queries, keys and values.
    """
    queries, keys, values = map(_split_heads, projections)
    cached_keys, cached_values = static_kv_cache.reshape(2, 1, -1, HEAD_COUNT, HEAD_SIZE).swapaxes(2, 3)
    cached_scores = ops.matmul(queries, build_constant(cached_keys.swapaxes(2, 3)), False, False)
    scores = ops.concat([cached_scores, ops.matmul(queries, keys, False, True)], 3)
    probabilities = ops.softmax(ops.add(ops.multiply(scores, build_constant(HEAD_SIZE**-0.5)), attention_bias), 3)
    cached_weights, computed_weights = ops.variadic_split(probabilities, 3, [static_kv_cache.shape[1], -1]).outputs()
    cached_output = ops.matmul(cached_weights, build_constant(cached_values), False, False)
    return _merge_heads(ops.add(cached_output, ops.matmul(computed_weights, values, False, False)))


def build_float_linear(inputs: Node, layer: LinearLayer, *, gelu: bool = False) -> Node:
    """Apply `layer` to `inputs` in floating point, followed by GELU if `gelu` is set."""
    outputs = ops.add(ops.matmul(inputs, build_constant(layer.weight), False, True), build_constant(layer.bias))
    return _build_gelu(outputs) if gelu else outputs


def build_static_int8_linear(inputs: Node, layer: LinearLayer, *, gelu: bool = False) -> Node:
    """Apply `layer` in int8 to standardized `inputs`, whose range is fixed, followed by GELU if `gelu` is set."""
    quantized_inputs = _quantize_activations(inputs, -_STATIC_RANGE_STDS, _STATIC_RANGE_STDS)
    product, row_sums = _build_int8_product(quantized_inputs, layer.weight * (2 * _STATIC_RANGE_STDS / 255))
    outputs = ops.add(product, build_constant((layer.bias - 127.5 * row_sums)[None, :, None, None]))
    return _convert_to_token_layout(_build_gelu(outputs) if gelu else outputs)


def build_dynamic_int8_linear(inputs: Node, layer: LinearLayer, min_input: float | None = None) -> Node:
    """Apply `layer` in int8 to `inputs` of any range, with a scale and an exact zero point for each token.

    A known lower bound, `min_input`, saves the search for each token's minimum.
    """
    if min_input is None:
        minimum = ops.minimum(ops.reduce_min(inputs, [2], True), build_constant(-1e-3))
    else:
        minimum = build_constant(min_input)
    maximum = ops.maximum(ops.reduce_max(inputs, [2], True), build_constant(0))
    scale = ops.divide(build_constant(254), ops.subtract(maximum, minimum))
    zero_point = ops.ceiling(ops.multiply(scale, ops.negative(minimum)))
    quantized_inputs = _quantize_activations(ops.add(ops.multiply(inputs, scale), zero_point), 0, 255)
    product, row_sums = _build_int8_product(quantized_inputs, layer.weight)
    centered = ops.subtract(_convert_to_token_layout(product), ops.multiply(zero_point, build_constant(row_sums)))
    return ops.add(ops.divide(centered, scale), build_constant(layer.bias))


def quantize_weights(weight: Matrix) -> tuple[QuantizedMatrix, Vector]:
    """Return `weight` as int8, and the scale of each row.

    A CPU without VNNI adds each two adjacent products in 16 bits, with saturation. The scale leaves headroom for those
    sums, which loses less precision than the common remedy of 7-bit weights.
    """
    pair_sums = weight[:, ::2] + weight[:, 1::2]
    scales = np.maximum(np.abs(weight).max(axis=1), np.abs(pair_sums).max(axis=1)) / 127
    return np.rint(weight / scales[:, None]).astype(np.int8, order="C"), scales


def _build_gelu(inputs: Node) -> Node:
    """The model specifies the tanh form, which is within 0.0005 of the erf form and several times slower on AVX2."""
    return ops.gelu(inputs, "erf")


def _split_heads(hidden_states: Node) -> Node:
    return ops.transpose(ops.reshape(hidden_states, [1, -1, HEAD_COUNT, HEAD_SIZE], False), [0, 2, 1, 3])


def _merge_heads(heads: Node) -> Node:
    return ops.reshape(ops.transpose(heads, [0, 2, 1, 3]), [1, -1, HIDDEN_SIZE], False)


def _quantize_activations(inputs: Node, minimum: float, maximum: float) -> Node:
    """Map the range from `minimum` to `maximum` to the integers from 0 to 255."""
    return ops.fake_quantize(inputs, *map(build_constant, (minimum, maximum, 0, 255)), 256)


def _build_int8_product(quantized_inputs: Node, weight: Matrix) -> tuple[Node, Vector]:
    """Return the product, of shape (1, channels, 1, tokens), and the row sums of `weight` for zero-point correction.

    OpenVINO runs this pattern on integers. It is a 1 x 1 convolution, because a MatMul takes twice as long on AVX2.
    """
    quantized_weight, scales = quantize_weights(weight)
    int8_kernel = ops.constant(quantized_weight[..., None, None])
    kernel = ops.multiply(ops.convert(int8_kernel, "f32"), build_constant(scales[:, None, None, None]))
    feature_map = ops.transpose(ops.reshape(quantized_inputs, [1, 1, -1, weight.shape[1]], False), [0, 3, 1, 2])
    return ops.convolution(feature_map, kernel, [1, 1], [0, 0], [0, 0], [1, 1]), quantized_weight.sum(axis=1) * scales


def _convert_to_token_layout(feature_map: Node) -> Node:
    return ops.reshape(ops.transpose(feature_map, [0, 2, 3, 1]), [1, -1, feature_map.get_output_shape(0)[1]], False)
