"""The `com.microsoft` operators, against ONNX Runtime."""

import numpy as np
import pytest

import tilefit
from support.mlir import f32, i32, refusal, sample
from support.models import assert_close, check, interpret, onnx_runtime
from support.quantized import MicrosoftNet, scales


@pytest.fixture
def net():
    return MicrosoftNet(21)


def test_activations(net):
    x, bias = net.input("x", (3, 21)), sample(21)
    results = [net.ms("Gelu", x), net.ms("BiasGelu", x, bias), net.ms("FastGelu", x)]
    results += [net.ms("FastGelu", x, bias), net.ms("QuickGelu", x)]
    check(net, *results, net.ms("QuickGelu", x, alpha=1.0))


def test_normalizations(net):
    x, skip = net.input("x", (2, "n", 24)), net.input("skip", (1, "n", 24))
    gamma, beta, bias = (sample(24, seed=seed) for seed in range(3))
    full = net.ms("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=4, epsilon=0.1)
    simple = net.ms("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, outputs=4)
    plain = net.SimplifiedLayerNormalization(x, gamma, epsilon=0.2)
    bare = net.ms("SkipLayerNormalization", x, x, gamma)
    check(net, *full[::3], *simple[::3], plain, bare, sizes=[{"n": 5}])


def test_embedding(net):
    words, segments, places = (net.input(name, (2, "n"), np.int32) for name in "abc")
    tables = [sample(9, 16, seed=seed) for seed in range(3)]
    norm, mask = (sample(16), sample(16, seed=1)), net.Clip(words, i32(0), i32(1))
    op = "EmbedLayerNormalization"
    full = net.ms(op, words, segments, *tables, *norm, mask, places, outputs=3)
    bare = net.ms(op, words, "", *tables[:2], "", *norm, outputs=2)
    check(net, *full, *bare, sizes=[{"n": 5}])


def test_fused_products(net):
    x, y, image = net.input("x", (5, 2, 7)), net.input("y", (2, 6, 7)), net.input("i", (1, 4, 6, 6))
    weights, gemm = sample(4, 4, 3, 3), {"transB": 1, "activation_alpha": 0.3}
    clipped = {"activation": "Clip", "activation_params": [-1.0, 2.0], "pads": [1] * 4}
    results = [
        net.ms("FusedMatMul", x, y, transBatchA=1, transB=1, alpha=0.5),
        net.ms("FusedMatMul", y, y, transA=1),
        net.ms("FusedConv", image, weights, sample(4), image, **clipped),
        net.ms("FusedConv", image, weights, activation="Relu", strides=[2, 1]),
        net.ms(
            "FusedGemm", net.Flatten(y), sample(3, 42), sample(3), activation="LeakyRelu", **gemm
        ),
    ]
    check(net, *results)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_qlinear_family(net, dtype):
    """ONNX Runtime rounds in another order, so a few results that lie near a tie differ by one."""
    x = net.input("x", (2, 6, 7, 8), dtype), 0.031, dtype(101)
    y, out = (net.input("y", (2, 6, 7, 8), dtype), 0.0473, dtype(90)), (0.0719, dtype(60))
    window = {"kernel_shape": [3, 3], "pads": [1, 1, 0, 1], "strides": [2, 1]}
    chance = 1 / 256, dtype(np.iinfo(dtype).min)
    model = net.model(
        net.ms("QLinearAdd", *x, *y, *out),
        net.ms("QLinearMul", *x, *y, *out),
        net.ms("QLinearSigmoid", *x, *chance),
        net.ms("QLinearLeakyRelu", *x, *out, alpha=0.2),
        net.ms("QLinearConcat", *out, *x, *y, axis=1),
        net.ms("QLinearWhere", sample(8) > 0, *x, *y, *out),
        *(net.ms("QLinearAveragePool", *x, *out, channels_last=n, **window) for n in (0, 1)),
        *(net.ms("QLinearGlobalAveragePool", *x, *out, channels_last=n) for n in (0, 1)),
        *(net.ms("QLinearSoftmax", *x, *chance, axis=2, opset=n) for n in (11, 13)),
        net.ms("QLinearSoftmax", *x, 0.00347, chance[1], opset=13),
        net.ms("QuantizeLinear", net.ms("DequantizeLinear", *x), *out),
    )
    inputs = net.feed()
    results = tilefit.load(tilefit.compile(model))(*inputs)
    for actual, expected in zip(results, onnx_runtime(model, inputs), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        distance = np.abs(actual.astype(int) - expected)
        assert distance.max() <= 1
        assert distance.mean() < 0.01


def test_integer_products(net):
    x, real = net.input("x", (9, 20), np.uint8), net.input("real", (2, "n", 20))
    weights, zeros, scale = sample(20, 12, element="ui8"), sample(12, element="ui8"), scales(12)
    left, bias = (x, 0.02, np.uint8(120)), sample(12, element="i16").astype(np.int32)
    results = [
        net.ms("QGemm", *left, weights, scale, zeros, bias, 0.7, np.uint8(110)),
        net.ms("QGemm", *left, weights.T, 0.1, zeros[0], transB=1, alpha=0.5),
        net.ms("MatMulIntegerToFloat", x, weights, 0.02, scale, left[2], zeros, sample(12)),
        net.ms("DynamicQuantizeMatMul", real, weights, scale, zeros, sample(12)),
    ]
    check(net, *results, sizes=[{"n": 3}])


@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros"),
    [(4, 32, 96, "packed"), (4, 16, 41, "real"), (4, 128, 128, ""), (8, 32, 70, "packed"),
     (2, 32, 160, "packed")],
)  # fmt: skip
@pytest.mark.parametrize("n", [11, 107])
def test_n_bit_weights(net, bits, block, depth, zeros, n):
    blocks = -(-depth // block)
    weights = sample(n, blocks, block * bits // 8, element="ui8")
    packed = sample(n, -(-blocks * bits // 8), element="ui8")
    zero = {"packed": packed, "real": 8 + sample(n, blocks), "": ""}[zeros]
    operands = net.input("x", (2, "n", depth)), weights, scales(n, blocks), zero, "", sample(n)
    result = net.ms("MatMulNBits", *operands, K=depth, N=n, bits=bits, block_size=block)
    check(net, result, sizes=[{"n": 1}, {"n": 6}])


@pytest.mark.parametrize("rows", [1, 256, "n"])
def test_n_bit_weights_stay_packed(net, rows):
    weights, zeros = sample(512, 16, 16, element="ui8"), sample(512, 8, element="ui8")
    operands = net.input("x", (rows, 512)), weights, scales(512, 16), zeros
    result = net.ms("MatMulNBits", *operands, K=512, N=512, bits=4, block_size=32)
    module = tilefit.compile(net.model(net.Relu(result)))
    assert len(module._contents.weights) < 1.6 * weights.size


def test_quantized_embeddings(net):
    ids, scale, op = net.input("ids", (2, 5), np.int64), scales(6, 3), "GatherBlockQuantized"
    packed = sample(6, 24, element="ui8"), net.Sub(ids, [1]), scale, sample(6, 2, element="ui8")
    results = [
        net.ms(op, sample(6, 40, element="i4"), ids, scale, block_size=16),
        net.ms(op, *packed, block_size=16),
        net.ms(op, *packed[:3], block_size=16),
    ]
    check(net, *results)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(net, interleaved):
    x, places = net.input("x", (2, 3, 32)), net.input("places", (2, 3), np.int64)
    tables, op = (sample(12, 4), sample(12, 4, seed=1)), "RotaryEmbedding"
    results = [
        net.ms(op, x, places, *tables, interleaved=interleaved),
        net.ms(op, x, [4], *tables, interleaved=interleaved, num_heads=2, rotary_embedding_dim=8),
        net.ms(op, net.input("y", (2, 5, 3, 8)), places, *tables, interleaved=interleaved),
    ]
    check(net, *results)


MASKS = {
    "ends": i32([4, 2]),
    "ends and starts": i32([5, 4, 1, 0]),
    "keys": i32([[1, 1, 0, 1, 1], [1, 0, 0, 1, 0]]),
    "pairs": i32(sample(2, 5, 5) > -0.5) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_self_attention(net, mask):
    operands = net.input("x", (2, 5, 12)), net.weights(12, 40), sample(40), MASKS[mask], ""
    options = {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 8], "scale": 0.4}
    check(net, net.ms("Attention", *operands, sample(1, 2, 5, 5), **options))


@pytest.mark.slow
def test_self_attention_with_a_past(net):
    x, past = net.input("x", (2, "n", 12)), net.input("past", (2, 2, 3, "p", 4))
    options = {"num_heads": 3, "unidirectional": 1, "outputs": 2}
    results = net.ms("Attention", x, net.weights(12, 36), sample(36), "", past, **options)
    levels, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    operands = levels, sample(12, 36, element="ui8"), sample(36), scale, scales(36, size=0.002)
    results += net.ms(
        "QAttention", *operands, "", zero, np.full(36, 128, np.uint8), past, **options
    )
    check(net, *results, sizes=[{"n": 3, "p": 0}, {"n": 2, "p": 4}])


def test_multi_head_attention(net):
    q, k, v = (net.input(name, (2, 3, 16)) for name in "qkv")
    past, op = [net.input(name, (2, 2, 2, 8)) for name in "ab"], "MultiHeadAttention"
    rest = sample(48), MASKS["keys"], sample(2, 1, 3, 5), *past
    results = net.ms(op, q, k, v, *rest, num_heads=2, unidirectional=1, outputs=3)
    check(net, *results, net.ms(op, q, *past, sample(48), num_heads=2))


def grouped(net, new, rest, **options):
    past = [net.input(name, ("b", 2, "p", 16)) for name in "ab"]
    lengths = net.input("last", ("b",), np.int32), net.input("total", (), np.int32)
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    return net.model(*net.ms("GroupQueryAttention", *new, *past, *lengths, *rest, **options))


TABLES = sample(12, 8), sample(12, 8, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "options"),
    [
        (TABLES, {"do_rotary": 1, "local_window_size": 3, "scale": 0.2}),
        (("", "", "", "", sample(4)), {"softcap": 1.5}),
    ],
    ids=["window", "sinks"],
)
def test_group_query_attention(net, rest, options):
    new = [net.input(f"x{n}", ("b", "n", size)) for n, size in enumerate((64, 32, 32))]
    model = grouped(net, new, rest, **options)
    function = tilefit.load(tilefit.compile(model))
    # A prompt, a later piece of one, and a token for each of two items of different lengths.
    for tokens, held, totals in ((5, 0, [5, 5]), (3, 4, [7]), (1, 6, [7, 4])):
        inputs = [*net.feed(b=len(totals), n=tokens, p=held)[:5], i32(totals) - 1, i32(max(totals))]
        assert_close(function(*inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("held", [0, 4])
@pytest.mark.parametrize(
    ("rest", "options"),
    [
        ((*TABLES, np.array([[5, 2, 9]])), {"do_rotary": 1, "rotary_interleaved": 1}),
        (("", "", "", "bias"), {"smooth_softmax": 1}),
        ((), {"causal": 0}),
    ],
    ids=["positions", "bias", "both ways"],
)
def test_packed_group_query_attention(net, rest, options, held):
    rest = [sample(1, 4, 3, held + 3) if isinstance(x, str) and x else x for x in rest]
    model = grouped(net, [net.input("x", (1, 3, 128)), "", ""], rest, **options)
    inputs = [*net.feed(b=1, p=held)[:3], i32([held + 2]), i32(held + 3)]
    assert_close(interpret(model, inputs), onnx_runtime(model, inputs))


def test_group_query_attention_normalizes_heads():
    """ONNX Runtime's CPU kernel does not, so it gets operators of their own for that."""
    fused, apart = MicrosoftNet(21), MicrosoftNet(21)
    weights, new = (sample(16), sample(16, seed=1)), [sample(1, 3, n) for n in (64, 32, 32)]

    def normalized(x, weight, epsilon):
        heads = apart.SimplifiedLayerNormalization(x.reshape(-1, 16), weight, epsilon=epsilon)
        return apart.Reshape(heads, list(x.shape))

    model = grouped(fused, new, ("",) * 7 + weights, k_norm_epsilon=0.5)
    oracle = grouped(apart, [*map(normalized, new, weights, (1e-6, 0.5)), new[2]], ())
    inputs = [*fused.feed(b=1, p=2)[:2], i32([4]), i32(5)]
    assert_close(interpret(model, inputs), onnx_runtime(oracle, inputs))


def test_packed_multi_head_attention(net):
    """ONNX Runtime takes this form only on GPUs, so it gets the operands apart."""
    x, bias, op = net.input("x", (2, 3, 2, 3, 4)), sample(24), "MultiHeadAttention"
    apart = [net.Reshape(net.Gather(x, [n], axis=3), [2, 3, 8]) for n in range(3)]
    inputs = net.feed()
    expected = onnx_runtime(net.model(net.ms(op, *apart, bias, num_heads=2)), inputs)
    results = [
        net.ms(op, x, "", "", bias, num_heads=2),
        net.ms(op, apart[0], net.Gather(x, [1, 2], axis=3), "", bias, num_heads=2),
    ]
    assert_close(interpret(net.model(*results), inputs), expected * 2)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("BiasGelu", [], {}, "input 1 is missing"),
        ("BiasGelu", [np.float16([1])], {}, "element types"),
        ("BiasGelu", [i32([1])], {}, "input 1 cannot be 1xi32"),
        ("Gelu", [f32(1)], {}, "input 1 is not supported"),
        ("QuickGelu", [], {"alpha": "1"}, "'alpha' has the wrong type"),
        ("Attention", [sample(4, 12)], {"past_present_share_buffer": 1}, "share_buffer' is not"),
        ("Attention", [sample(4, 12)], {}, "`num_heads` is missing"),
    ],
)
def test_refusals(net, op, inputs, attributes, message):
    result = net.ms(op, net.input("x", (1, 3, 4)), *inputs, **attributes)
    assert message in refusal(net.model(result))


def test_layer_normalization_before_onnx_had_it():
    net = MicrosoftNet(14)
    check(net, *net.LayerNormalization(net.input("x", (3, 8)), sample(8), sample(8), outputs=3))


def test_group_normalization_with_a_scale_for_each_group():
    net, x, (scale, shift) = MicrosoftNet(18), sample(2, 6, 5), sample(2, 3, 1)
    result = net.GroupNormalization(net.input("x", x.shape), scale[:, 0], shift[:, 0], num_groups=3)
    groups = x.reshape(2, 3, 10) - x.reshape(2, 3, 10).mean(2, keepdims=True)
    expected = groups / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * scale + shift
    assert_close(interpret(net.model(result), [x]), [expected.reshape(x.shape)])


def test_quantized_embedding_tables(net):
    words, segments = (net.input(name, (2, 5), np.int32) for name in "ab")
    tables = *sample(3, 9, 16, element="ui8"), *sample(2, 16, element="ui8")
    rest = net.Clip(words, i32(0), i32(1)), *scales(5), *sample(5, element="ui8")
    check(net, *net.ms("QEmbedLayerNormalization", words, segments, *tables, *rest, outputs=2))


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_bitsandbytes_weights(net, kind):
    operands = net.input("x", (2, "n", 21)), sample(116, element="ui8"), scales(15, size=1)
    result = net.ms("MatMulBnb4", *operands, K=21, N=11, block_size=16, quant_type=kind)
    check(net, result, sizes=[{"n": 1}, {"n": 5}])


def test_n_bit_weights_in_the_order_of_activations(net):
    weights, order = sample(11, 4, 8, element="ui8"), i32(net.rng.permutation(64) // 16)
    operands = net.input("x", (3, 64)), weights, scales(11, 4), "", order
    check(net, net.ms("MatMulNBits", *operands, K=64, N=11, bits=4, block_size=16))


@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize("queries", [1, "q"])
def test_the_last_unidirectional_query_sees_every_key(net, queries, has_past):
    operands = [net.input("q", (2, queries, 8)), *(net.input(x, (2, "n", 8)) for x in "kv")]
    past = ["", "", "", *(net.input(x, (2, 2, 3, 4)) for x in "ab")] if has_past else []
    results = net.ms(
        "MultiHeadAttention", *operands, *past, num_heads=2, unidirectional=1, outputs=3
    )
    check(net, results[0], sizes=[{"q": 1, "n": 3}, {"q": 2, "n": 5}, {"q": 4, "n": 2}])
