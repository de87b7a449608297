"""Operators that ONNX Runtime has only for GPUs, against the operators that they stand for."""

import numpy as np
import pytest
from onnx import helper

import tilefit
from support.mlir import f32, i32, sample
from support.models import as_list, assert_close, onnx_runtime
from support.quantized import MicrosoftNet, scales

FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]


@pytest.fixture
def net():
    return MicrosoftNet(21)


def run(net, *results):
    model = net.model(*results)
    model.opset_import.append(helper.make_opsetid("com.ms.internal.nhwc", 1))
    return as_list(tilefit.load(tilefit.compile(model))())


def apart(net, *results):
    """ONNX Runtime's values for the nodes so far, which then leave the model."""
    expected = onnx_runtime(net.model(*results), [])
    net.retire(0)
    return expected


def test_channels_last(net):
    x, skip, weights, bias = sample(2, 5, 5, 4), sample(2, 5, 5, 6), sample(6, 2, 3, 3), sample(6)
    window, pool = {"pads": [1] * 4, "group": 2}, {"kernel_shape": [2, 3], "strides": [2, 1]}
    image = x.transpose(FIRST)
    conv = net.Conv(image, weights, bias, **window)
    plain = [conv, net.Relu(net.Add(conv, skip.transpose(FIRST)))]
    plain += [net.MaxPool(image, **pool), net.AveragePool(image, **pool)]
    expected = [y.transpose(LAST) for y in apart(net, *plain, net.GlobalAveragePool(image))]
    internal = {"domain": "com.ms.internal.nhwc"}
    results = [
        net.ms("NhwcConv", x, weights.transpose(LAST), bias, **window),
        net.ms("NhwcFusedConv", x, weights, bias, skip, activation="Relu", **window),
        net.MaxPool(x, **pool, **internal),
        net.AveragePool(x, **pool, **internal),
        net.GlobalAveragePool(x, **internal),
    ]
    assert_close(run(net, *results), expected)


def test_group_norms(net):
    x, skip, (gamma, beta, bias) = sample(2, 3, 5, 6), sample(2, 6), sample(3, 6)
    total = x + skip[:, None, None] + bias
    plain = (
        net.GroupNormalization(y.transpose(FIRST), gamma, beta, num_groups=2) for y in (x, total)
    )
    first, second = apart(net, *plain)
    results = [
        net.ms(
            "GroupNorm", x.transpose(FIRST), gamma, beta, groups=2, activation=0, channels_last=0
        ),
        *net.ms("SkipGroupNorm", x, gamma, beta, skip, bias, groups=2, activation=1, outputs=2),
    ]
    expected = [first, (second / (1 + np.exp(-second))).transpose(LAST), total]
    assert_close(run(net, *results), expected)


def test_biases_and_gates(net):
    x, bias, weights, mask = sample(2, 3, 8), sample(8), sample(8, 8), sample(2, 1, 8)
    (left, right), (gate, up) = np.split(x + bias, 2, -1), np.split(x, 2, -1)
    gate, up = np.minimum(gate, 0.5), np.clip(up, -0.5, 0.5)
    expected = apart(
        net,
        net.Mul(left, net.Gelu(right)),
        net.Gelu(x @ weights + bias, approximate="tanh"),
        net.Softmax(x + mask),
        net.Softmax(x + x[0]),
        net.LeakyRelu(x @ weights.T, alpha=0.3),
    )
    expected += [x + bias + x, x + bias + x, gate / (1 + np.exp(-2 * gate)) * (up + 1)]
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    results = [
        net.ms("BiasSplitGelu", x, bias),
        net.ms("GemmFastGelu", x, weights, bias),
        net.ms("BiasSoftmax", x, mask, axis=2, is_inner_broadcast=1),
        net.ms("BiasSoftmax", x, x[0], axis=2, is_inner_broadcast=0),
        net.ms("FusedMatMulActivation", x, weights, transB=1, **leaky),
        net.MemcpyToHost(net.ms("BiasAdd", net.MemcpyFromHost(x), bias, x)),
        net.ms("BiasDropout", x, bias, x, 0.5),
        net.ms("SwiGLU", x, limit=0.5, activation_alpha=2.0, activation_beta=1.0),
    ]
    assert_close(run(net, *results), expected)


@pytest.mark.parametrize(
    ("both_ways", "behind", "ahead"),
    [
        (1, [0, 1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3], [0, 5, 6, 6, 6, 6, 7, 7, 7, 7, 7, 7]),
        (0, [0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6], [0] * 12),
    ],
)
def test_relative_position_bias(net, both_ways, behind, ahead):
    """The buckets by distance are those of T5 in transformers, for 8 buckets up to 16."""
    table, lead = sample(8, 3), np.arange(12) - np.arange(12)[:, None]
    buckets = np.where(lead > 0, np.take(ahead, abs(lead)), np.take(behind, abs(lead)))
    options = {"max_distance": 16, "is_bidirectional": both_ways}
    result = net.ms("RelativePositionBias", table.T.reshape(8, 3), [12], [12], **options)
    assert_close(run(net, result), [table[buckets].transpose(2, 0, 1)[None]])


def test_attention_with_rotation_and_a_square_mask(net):
    x, weights, bias, past = sample(2, 3, 16), sample(16, 48) / 4, sample(48), sample(2, 2, 2, 2, 8)
    mask = i32(sample(2, 1, 7, 7) > -0.5) | np.eye(7, dtype=np.int32)
    angles = f32(np.arange(5)[:, None] * [1, 0.01])
    *pair, value = np.split(x @ weights + bias, 3, -1)
    options = {"num_heads": 2, "rotary_embedding_dim": 4}
    pair = [
        net.ms("RotaryEmbedding", y, [2], np.cos(angles), np.sin(angles), **options) for y in pair
    ]
    rest = value, "", mask[:, 0, 2:5, :5], "", *past
    expected = apart(net, net.ms("MultiHeadAttention", *pair, *rest, num_heads=2, outputs=3)[0])
    result = net.ms("Attention", x, weights, bias, mask, past, do_rotary=1, **options)
    assert_close(run(net, result), expected)


def test_packed_tokens(net):
    x, weights, bias, lengths = sample(3, 4, 8), sample(8, 24) / 3, sample(24), i32([1, 2, 4])
    (whole,) = apart(net, net.ms("Attention", x, weights, bias, lengths, num_heads=2))
    is_token = np.arange(4) < lengths[:, None]
    tokens, *places, longest = net.ms("RemovePadding", x, lengths, outputs=4)
    packed = net.ms("PackedAttention", tokens, weights, bias, *places, num_heads=2)
    parts = np.split(x[is_token] @ weights, 3, -1)
    heads = net.ms("PackedMultiHeadAttention", *parts, bias, *places, num_heads=2)
    results = run(net, *places, longest, heads, net.ms("RestorePadding", packed, places[0]))
    offsets = i32([[0, 4, 5, 8], [9, 10, 11, 1], [2, 3, 6, 7]])
    expected = [offsets, i32([0, 1, 3, 7]), i32([4]), whole[is_token], whole * is_token[..., None]]
    assert_close(results, expected)


def test_ordered_bytes(net):
    x, weights = sample(2, 5, 16, element="i8"), sample(3, 16, 16, element="i8")
    steps, biases, lengths = scales(3, 16, size=0.002), sample(3, 16), i32([3, 5])

    def quantized(y, scale):
        return net.QuantizeLinear(y, scale, np.int8(0))

    def rounded(y, scale):
        return net.DequantizeLinear(quantized(y, scale), scale)

    def heads(y, order):
        return net.Transpose(net.Reshape(rounded(y, 0.037), [2, 5, 2, 8]), perm=order)

    real = x * f32(0.013)
    linear = [real @ (w * step) + b for w, step, b in zip(weights, steps, biases, strict=True)]
    query, key, value = map(heads, linear, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    mask = f32(np.where(np.arange(5) < lengths[:, None, None, None], 0, -1e4))
    scores = net.Add(net.Div(rounded(net.MatMul(query, key), 0.11), 8**0.5), mask)
    mixed = net.Transpose(net.MatMul(rounded(net.Softmax(scores), 0.008), value), perm=[0, 2, 1, 3])
    expected = apart(
        net,
        quantized(net.Gelu(real), 0.017),
        quantized(net.LayerNormalization(real, *biases[:2]), 0.031),
        quantized(linear[0] + x * f32(0.007), 0.043),
        quantized(net.Reshape(mixed, [2, 5, 16]), 0.0293),
    )
    stored = weights.transpose(0, 2, 1)
    rest = *[0.037] * 3, *stored, *steps, *biases, 0.11, 0.008, 0.0293, lengths
    results = [
        net.ms("QOrderedGelu", x, 0.013, 0.017, order_X=1, order_Y=1),
        net.ms("QOrderedLayerNormalization", x, 0.013, *biases[:2], 0.031),
        net.ms(
            "QOrderedMatMul", x, 0.013, stored[0], steps[0], 0.043, biases[0], x, 0.007, order_B=0
        ),
        net.ms("QOrderedAttention", x, 0.013, *rest, num_heads=2, order_weight=0),
    ]
    assert_close(run(net, *results), expected)
