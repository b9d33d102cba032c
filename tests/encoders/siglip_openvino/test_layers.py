import numpy as np

from es_acg.encoders.siglip_openvino.layers import quantize_weights


def test_quantize_weights_keeps_adjacent_product_sums_within_16_bits():
    weight = np.random.default_rng(0).standard_normal((200, 768), np.float32)
    quantized, scales = quantize_weights(weight)
    pairs = quantized.astype(int).reshape(200, -1, 2)
    assert 255 * pairs.clip(min=0).sum(axis=2).max() < 2**15
    assert 255 * pairs.clip(max=0).sum(axis=2).min() > -(2**15)
    assert np.abs(quantized * scales[:, None] - weight).max() < 0.03
