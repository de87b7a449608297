"""Winograd convolutions on the CPU, against ONNX Runtime."""

import random

import numpy as np
import pytest

import tilefit
from support.models import (
    SCHEDULE_TARGETS,
    Net,
    check,
    compile_for,
    kernels,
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


@pytest.mark.parametrize("batch", [1, "n"])
def test_tasks_are_grouped_for_any_number_of_threads(batch):
    net = Net()
    module = check(net, convolution(net, (batch, 64, 14, 14), 500), sizes=[{"n": 3}])
    assert "Winograd" in plans(module)
    (x,) = net.feed(n=3)
    first, *others = (tilefit.load(module, threads=n)(x) for n in (1, 2, 3, 4, 7))
    for other in others:
        np.testing.assert_array_equal(other, first)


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
