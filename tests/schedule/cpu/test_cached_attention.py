"""Attention over a cache on the CPU, as decoders call it, against ONNX Runtime and NumPy."""

import numpy as np
import pytest
from onnx import helper

import tilefit
from support.models import (
    SCHEDULE_TARGETS,
    Net,
    assert_close,
    compile_for,
    fenced,
    kernels,
    onnx_runtime,
)
from tilefit.ir.evaluation import evaluate

CACHES = {"past*": "present*"}


def grouped(heads, groups, size, dtype=np.float32, layers=1, sinks=False, **options):
    """As GenAI's builder writes it: the size of a head in the cache has only a name."""
    net = Net()
    x = net.input("x", ("batch", "tokens", (heads + 2 * groups) * size), dtype)
    lengths = net.input("last", ("batch",), np.int32), net.input("total", (), np.int32)
    angles = np.arange(1500)[:, None] * 1e4 ** -(np.arange(0, size, 2) / size)
    rest = [net.constant(turn(angles).astype(dtype)) for turn in (np.cos, np.sin)]
    rest += ["", "", net.constant(np.linspace(-1, 5, heads).astype(dtype))] if sinks else []
    options |= {"num_heads": heads, "kv_num_heads": groups, "do_rotary": 1}
    outputs = []
    for layer in range(layers):
        shape = ("batch", groups, "past", "size")
        past = [net.input(f"past{layer}{name}", shape, dtype) for name in "kv"]
        outputs += [f"y{layer}", f"present{layer}k", f"present{layer}v"]
        operands = [x, "", "", *past, *lengths, *rest]
        net.nodes.append(
            helper.make_node(
                "GroupQueryAttention", operands, outputs[-3:], domain="com.microsoft", **options
            )
        )
    model = net.model(*outputs)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def follows_onnx_runtime(model, source, shape, steps, dtype=np.float32, tolerance=2e-5):
    """Each step is the count of new tokens, and how many each item then has."""
    (heads, groups, size), rng, batch = shape, np.random.default_rng(0), len(steps[0][1])
    state = [np.zeros((batch, groups, 0, size), np.float32)] * 2
    for tokens, lengths in steps:
        x = rng.standard_normal((batch, tokens, (heads + 2 * groups) * size)).astype(dtype)
        rest = np.int32(lengths) - 1, np.array(max(lengths), np.int32)
        expected, *state = onnx_runtime(source, [x.astype(np.float32), *rest, *state])
        actual = model(fenced(x), *rest)
        for got, wanted, length in zip(actual, expected, lengths, strict=True):  # less its padding
            assert_close([got[:length]], [wanted[:length].astype(dtype)], tolerance)


def in_chunks(*counts):
    return [(n, [total]) for n, total in zip(counts, np.cumsum(counts), strict=True)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9, 3, 64), {}),
        ((14, 2, 32), {"local_window_size": 150, "sinks": True}),
        ((16, 1, 16), {"softcap": 2.0}),
        ((2, 2, 48), {"local_window_size": 3}),
    ],
)
def test_a_prompt_in_chunks_and_then_tokens(shape, options):
    source = grouped(*shape, **options)
    model = tilefit.load(tilefit.compile(source, state=CACHES), threads=2)
    follows_onnx_runtime(model, source, shape, in_chunks(1, 1, 130, 1, 3, 77, 1, 400, 1, 1))


def test_items_of_a_batch_have_their_own_lengths():
    source, shape = grouped(4, 2, 16), (4, 2, 16)
    model = tilefit.load(tilefit.compile(source, state=CACHES), threads=2)
    steps = [(300, [300, 1, 170]), (1, [301, 2, 171]), (1, [302, 3, 172])]
    follows_onnx_runtime(model, source, shape, steps)


def test_an_f16_cache_is_read_where_it_lies():
    shape = (4, 2, 32)
    module = tilefit.compile(grouped(*shape, np.float16), state=CACHES)
    entry = module._contents.header.entries[-1]
    sizes = {x: 1 if x.name in ("batch", "tokens") else 10**6 for x in entry.symbols}
    assert evaluate(entry.arena_bytes, sizes) < 10**5
    model, steps = tilefit.load(module), in_chunks(200, 1, 50, 1)
    follows_onnx_runtime(model, grouped(*shape), shape, steps, np.float16, 3e-3)


def test_layers_share_their_kernels():
    two, five = (tilefit.compile(grouped(4, 2, 16, layers=n), state=CACHES) for n in (2, 5))
    counts = [sum(x.name.startswith("attention") for x in kernels(each)) for each in (two, five)]
    assert counts[0] == counts[1] > 0


def banded(q, k, v, lengths, before):
    """Each item's queries are its last tokens."""
    queries, keys = np.arange(q.shape[2])[:, None], np.arange(k.shape[2])
    lag = (lengths - q.shape[2])[:, None, None, None] + queries - keys
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])) * (lag >= 0) * (lag <= before)
    return np.float32(weights @ v / np.maximum(weights.sum(3, keepdims=True), 1e-300))


@pytest.mark.parametrize("target", SCHEDULE_TARGETS, ids=lambda target: target.name)
def test_keys_outside_the_band_are_not_read(target):
    net, before = Net(opset=25), 700
    q = net.input("q", (3, 6, "queries", 20))
    k, v = (net.input(name, (3, 2, "keys", size)) for name, size in (("k", 20), ("v", 35)))
    lengths = net.input("lengths", (3,), np.int64)
    y = net.Attention(q, k, v, "", "", "", lengths, is_causal=1, left_window_size=before)
    model = tilefit.load(compile_for(net.model(y), target), threads=2)
    for queries, lengths in ((1, [9000, 0, 150]), (45, [1000, 20, 45]), (2, [0, 0, 0])):
        q, k, v, _ = net.feed(queries=queries, keys=max(lengths))
        expected = banded(q, k, v, np.int64(lengths), before)
        for item, length in enumerate(lengths):
            v[item, :, length:] = v[item, :, : max(length - queries - before, 0)] = np.nan
        assert_close([model(*map(fenced, (q, k, v, np.int64(lengths))))], [expected])


def test_a_mean_of_huge_values_does_not_overflow_between_parts():
    net = Net(opset=23)
    q, k, v = (net.input(x, (1, 2, n, 16)) for x, n in zip("qkv", "qkk", strict=True))
    model = tilefit.load(compile_for(net.model(net.Attention(q, k, v))))
    q, k, v = net.feed(q=1, k=9000)
    np.testing.assert_allclose(model(q, k, np.full_like(v, 3e38)), 3e38, rtol=1e-5)
