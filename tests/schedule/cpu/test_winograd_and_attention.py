"""Winograd convolutions and attention on the CPU, against ONNX Runtime."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tilefit
from support.gpu_draws import Layer
from support.models import (
    HOST,
    SCHEDULE_TARGETS,
    Net,
    as_list,
    assert_close,
    check,
    compile_for,
    fenced,
    kernels,
    onnx_runtime,
)


def plans(module):
    return " ".join(kernel.plan for kernel in kernels(module))


def convolution(net, shape, outputs, upsample=False, groups=1, pads=(1, 1, 1, 1)):
    x = net.input("x", shape)
    if upsample:
        x = net.Resize(x, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")
    weights = net.weights(outputs, shape[1] // groups, 3, 3)
    return net.Conv(x, weights, net.weights(outputs), pads=list(pads), group=groups)


@pytest.mark.parametrize("seed", range(16))
def test_winograd_on_awkward_shapes(seed):
    pick, net = random.Random(seed).choice, Net(seed=seed)
    groups, sizes = pick([1, 1, 2]), {"h": pick([17, 20, 30]), "w": pick([19, 24, 33])}
    image = [pick([name, extent, extent]) for name, extent in sizes.items()]
    shape = (pick([1, 2]), groups * pick([48, 50, 67, 300]), *image)
    pads = pick([(1, 1, 1, 1), (0, 0, 0, 0), (2, 0, 1, 2)])
    y = convolution(
        net, shape, groups * pick([48, 64, 70]), pick([False, False, True]), groups, pads
    )
    target = SCHEDULE_TARGETS[seed % len(SCHEDULE_TARGETS)]
    module = check(net, net.Relu(y), sizes=[sizes, {"h": 3, "w": 6}], target=target, tolerance=5e-5)
    assert "Winograd" in plans(module)


def test_upsampling_is_folded_in_and_saves_products():
    net = Net()
    module = check(net, convolution(net, (1, 64, 16, 16), 64, upsample=True), tolerance=5e-5)
    assert "in 25 products" in plans(module)
    assert module._contents.header.entries[0].arena_bytes < 64 * 32 * 32 * 4


def test_weights_are_not_stored_transformed():
    net = Net()
    module = compile_for(net.model(convolution(net, (1, 96, 32, 32), 96)))
    assert "Winograd" in plans(module)
    assert len(module._contents.weights) < 1.5 * 96 * 96 * 9 * 4


def test_the_direct_method_stays_where_the_weights_dominate():
    net = Net()
    assert "Winograd" not in plans(compile_for(net.model(convolution(net, (1, 256, 2, 2), 256))))


def test_precise_convolves_directly():
    net = Net()
    model = net.model(convolution(net, (1, 64, 24, 24), 64))
    assert "Winograd" not in plans(tilefit.compile(model, precise=True))


@pytest.mark.parametrize("seed", range(20))
def test_attention_on_awkward_shapes(seed):
    case, target = Layer(seed, op="attention"), SCHEDULE_TARGETS[seed % len(SCHEDULE_TARGETS)]
    model = tilefit.load(
        compile_for(case.model, replace(target, stack_limit=2048 if seed % 3 else 32768))
    )
    for inputs, expected in case.calls():
        assert_close(as_list(model(*map(fenced, inputs))), expected, case.tolerance)


@pytest.mark.parametrize("head", [17, 64])
def test_attention_stores_no_scores(head):
    net = Net()
    q, k, v = (
        net.input(name, (2, n, head)) for name, n in zip("qkv", ("queries", 700, 700), strict=True)
    )
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    module = check(net, y, sizes=[{"queries": n} for n in (1, 70, 0)], target=HOST)
    assert module._contents.header.entries[0].arena_bytes == 0


def test_a_dynamic_row_count_spills_no_sums():
    net = Net()
    result = net.MatMul(net.input("x", ("n", 512)), net.weights(512, 2048))
    many, one = kernels(tilefit.compile(net.model(result), "cpu:x86-64-v4"))
    assert max(many.stack_bytes, one.stack_bytes) < 8 * 64


@pytest.mark.parametrize("target", SCHEDULE_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(("head", "columns"), [(64, 64), (19, 83)])
def test_attention_for_one_query(target, head, columns):
    net = Net()
    q, k = net.input("q", (3, "queries", head)), net.input("k", (3, "keys", head))
    v, mask = net.input("v", (3, "keys", columns)), net.input("mask", (3, "queries", "keys"))
    scores = net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), mask)
    source = net.model(net.MatMul(net.Softmax(scores), v))
    module = compile_for(source, target)
    assert any(kernel.name.startswith("attention") for kernel in kernels(module))
    model = tilefit.load(module)
    for keys in (1, 16, 37, 2100):
        inputs = net.feed(queries=1, keys=keys)
        inputs[3][1, 0, : keys * 3 // 4] = -np.inf  # whole blocks are masked
        assert_close([model(*map(fenced, inputs))], onnx_runtime(source, inputs))
    inputs[1][2, 5, 0] = np.nan
    assert list(np.isnan(model(*inputs)).all(axis=(1, 2))) == [False, False, True]


@pytest.mark.parametrize("repeats", [4, 15])
def test_winograd_on_an_image_that_repeats_itself(repeats):
    net = Net()
    x = net.Tile(net.input("x", (1, 64, 2, 2)), [1, 1, repeats, repeats])
    check(net, net.Conv(x, net.weights(64, 64, 3, 3)), tolerance=5e-5)


@pytest.mark.parametrize(("last", "is_regular"), [(15, True), (3, False)])
def test_upsampling_written_as_a_gather_is_folded_in_too(last, is_regular):
    net = Net()
    twice = net.constant(np.append(np.arange(31) // 2, last))
    x = net.Gather(net.Gather(net.input("x", (1, 64, 16, 16)), twice, axis=2), twice, axis=3)
    module = check(net, net.Conv(x, net.weights(64, 64, 3, 3), pads=[1] * 4), tolerance=5e-5)
    assert ("in 25 products" in plans(module)) == is_regular
