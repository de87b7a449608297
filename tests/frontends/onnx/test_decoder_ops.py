"""The operators that ONNX Runtime GenAI's builder writes for a CPU, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import tilefit
from support.engines import ENGINES, loaded
from support.mlir import f32, i32, sample
from support.models import assert_close, check, onnx_runtime
from support.quantized import MicrosoftNet, scales

TABLES = sample(40, 8), sample(40, 8, seed=1)
HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}


@pytest.fixture
def net():
    return MicrosoftNet(21)


def new_and_past(net, dtype=np.float32, size=16):
    new = [net.input(f"x{n}", ("b", "n", size)) for n, size in enumerate((64, 32, 32))]
    return *new, *(net.input(name, ("b", 2, "p", size), dtype) for name in ("keys", "values"))


def grouped(net, *rest, dtype=np.float32, size=16, **options):
    operands = new_and_past(net, dtype, size)
    lengths = net.input("last", ("b",), np.int32), net.input("total", (), np.int32)
    return net.model(*net.ms("GroupQueryAttention", *operands, *lengths, *rest, **HEADS | options))


def step(net, tokens, held, totals):
    return [*net.feed(b=len(totals), n=tokens, p=held)[:5], i32(totals) - 1, i32(max(totals))]


WINDOWED = {"do_rotary": 1, "local_window_size": 4, "sliding_window_cache": 1}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cache_of_the_size_of_the_window(net, engine):
    model = grouped(net, *TABLES, "", "", sample(4), **WINDOWED)
    function = loaded(model, engine)
    steps = [
        (3, 6, [3]),
        (9, 6, [9]),
        (1, 4, [12, 2]),
        (1, 6, [6, 7]),
        (1, 6, [9, 10]),
        (8, 6, [21]),
    ]
    for tokens, capacity, totals in steps:
        inputs = step(net, tokens, capacity, totals)
        (result, *caches), (expected, *wanted) = function(inputs), onnx_runtime(model, inputs)
        assert_close([result], [expected])
        for item, total in enumerate(totals):  # what follows the tokens that stay is unspecified
            while total > capacity:
                total -= capacity - 3
            assert_close(*([x[item, :, :total] for x in each] for each in (caches, wanted)))


@pytest.mark.slow
def test_a_window_sized_cache_may_start_empty(net):
    """ONNX Runtime wants room for the window from the start, so it gets a cache that grows."""
    other = MicrosoftNet(21)
    function = loaded(grouped(net, *TABLES, **WINDOWED), "cpu")
    growing = grouped(other, *TABLES, **WINDOWED | {"sliding_window_cache": 0})
    ours = theirs = [np.zeros((1, 2, 0, 16), np.float32)] * 2
    for tokens, total in (2, 2), (1, 3), (4, 7), (1, 8):
        *new, _, _, last, length = step(net, tokens, 0, [total])
        result, *ours = function([*new, *ours, last, length])
        expected, *theirs = onnx_runtime(growing, [*new, *theirs, last, length])
        assert_close([result], [expected])
        assert ours[0].shape[2] == 4


def quantized_cache(net, dtype, bits, mode, steps):
    types = {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
    return grouped(net, *[""] * 5, steps, steps * 2, dtype=dtype, size=2 * bits, **types)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("dtype", "bits", "mode"), [(np.int8, 8, "PER_TENSOR"), (np.uint8, 4, "PER_CHANNEL")]
)
def test_a_quantized_cache(net, engine, dtype, bits, mode):
    steps = scales(32 if mode == "PER_CHANNEL" else 1, size=2.0 ** (2 - bits))
    model = quantized_cache(net, dtype, bits, mode, steps)
    function = loaded(model, engine)
    for tokens, held in (9, 0), (1, 6):
        inputs = step(net, tokens, held, [tokens + held])
        assert_close(function(inputs), onnx_runtime(model, inputs))


def test_a_cache_of_8_bit_floats(net):
    """ONNX Runtime has none on a CPU, so it gets the rounded keys and values as f32."""
    narrow = ml_dtypes.float8_e4m3fn
    model = quantized_cache(net, narrow, 8, "PER_TENSOR", f32([0.25]))
    floats = MicrosoftNet(21)
    plain = grouped(floats)
    query, *pair, last, total = step(floats, 3, 4, [7])
    steps = 0.25, 0.5, 0.25, 0.5
    codes = [(x / size).astype(narrow) for x, size in zip(pair, steps, strict=True)]
    rounded = [f32(x) * size for x, size in zip(codes, steps, strict=True)]
    result, key, value = loaded(model, "cpu")([query, *pair[:2], *codes[2:], last, total])
    expected = onnx_runtime(plain, [query, *rounded, last, total])
    assert_close([result, f32(key) * 0.25, f32(value) * 0.5], expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_sparse_attention(net, engine):
    """ONNX Runtime's needs one buffer for past and present, so it gets the layout as a bias."""
    layouts = np.tril(sample(2, 5, 5) > 0) | np.eye(5, dtype=bool)
    offsets = i32(np.pad(layouts.sum(2).cumsum(1), ((0, 0), (1, 0))))
    columns = np.full((2, offsets.max()), -1, np.int32)
    for own, layout in zip(columns, layouts, strict=True):
        own[: layout.sum()] = layout.nonzero()[1]
    operands = *new_and_past(net), offsets, columns
    lengths = net.input("total", (), np.int32), net.input("lengths", ("b",), np.int32)
    options = HEADS | {"do_rotary": 1, "sparse_block_size": 4}
    model = net.model(*net.ms("SparseAttention", *operands, *lengths, *TABLES, **options))
    function, seen = loaded(model, engine), np.tile(layouts.repeat(4, 1).repeat(4, 2), (2, 1, 1))
    for tokens, total in (18, 18), (1, 15):
        dense, bias = MicrosoftNet(21), seen[None, :, total - tokens : total, :total]
        oracle = grouped(dense, *TABLES, "", f32(np.where(bias, 0, -np.inf)), do_rotary=1)
        inputs = step(dense, tokens, total - tokens, [total])
        assert_close(
            function([*inputs[:5], i32(total), i32([total])]), onnx_runtime(oracle, inputs)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"mrope_section": [2, 3, 3]},
        {"mrope_section": [3, 3, 2], "mrope_layout": 1, "interleaved": 1},
        {"mrope_section": [4, 1, 1], "mrope_layout": 1, "rotary_embedding_dim": 12},
    ],
    ids=["sections", "interleaved", "partial"],
)
def test_multimodal_rotary_embedding(net, options):
    x, positions = net.input("x", (2, "n", 48)), net.input("at", (3, 2, "n"), np.int64)
    tables = (table[:, : sum(options["mrope_section"])].copy() for table in TABLES)
    check(
        net,
        net.ms("MRotaryEmbedding", x, positions, *tables, num_heads=3, **options),
        sizes=[{"n": 5}],
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_a_gated_delta_layer(net, engine):
    """As in Qwen3.5, whose values have more heads than its queries and keys."""
    x, gate = net.input("x", (2, 64, "n")), net.input("gate", (2, "n", 32))
    a, b = (net.input(name, (2, "n", 4)) for name in "ab")
    taps, past = net.input("taps", (2, 64, 3)), net.input("past", (2, 4, 8, 8))
    weights = sample(64, 1, 4) * f32(0.2), sample(64) * f32(0.1)
    fixed = {"state_window": 0, "outputs": 2}
    x, taps = net.ms("CausalConvWithState", x, *weights, taps, activation="silu", ndim=1, **fixed)
    operands = net.Split(
        net.Transpose(x, perm=[0, 2, 1]), np.array([16, 16, 32]), axis=2, outputs=3
    )
    gates = net.ms("LinearAttentionGate", a, sample(4), -scales(4, size=0.5), b, outputs=2)
    heads = {"q_num_heads": 2, "kv_num_heads": 4, "update_rule": "gated_delta", "scale": 1.0}
    x, past = net.ms("LinearAttention", *operands, past, *gates, **heads, **fixed)
    x = net.ms("GatedRMSNorm", x, sample(8), gate, epsilon=1e-3)
    x = net.ms("GatedAdd", gate, x, net.input("share", (2, "n", 1)))
    model = net.model(x, taps, past)
    function = loaded(model, engine)
    for tokens in 1, 6, 40:
        inputs = net.feed(n=tokens)
        assert_close(function(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_linear_attention_in_chunks(net, rule):
    """Keys that are alike are the worst for the delta rule, and a decay of zero for the gate."""
    operands = [net.input(name, (2, 70, size)) for name, size in (("q", 32), ("k", 16), ("v", 24))]
    past = net.input("past", (2, 2, 8, 12))
    logs, rates = -np.abs(sample(2, 70, 2)) * f32(0.1), np.full((2, 70, 1), 0.95, np.float32)
    logs[0, 40], logs[1, 3] = -np.inf, -3000
    gates = logs if "gated" in rule else "", rates if "delta" in rule else ""
    options = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": rule, "outputs": 2}
    model = net.model(*net.ms("LinearAttention", *operands, past, *gates, **options))
    inputs = net.feed()
    inputs[1] = inputs[1] * f32(0.01) + f32(8**-0.5)
    assert_close(loaded(model, "cpu")(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sliding_window_cache": 1}, "needs a `local_window_size`"),
        ({"k_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}, "needs a scale"),
        ({"dtype": np.int8}, "needs a `k_quant_type`"),
    ],
    ids=str,
)
def test_caches_that_are_refused(net, options, message):
    with pytest.raises(tilefit.Error, match=message):
        tilefit.compile(grouped(net, **options))
