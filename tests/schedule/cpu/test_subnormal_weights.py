"""Weights that are subnormal stay out of the multipliers, and still count."""

from dataclasses import replace

import numpy as np
import pytest

import tilefit
from support.models import HOST, SCHEDULE_TARGETS, Net, compile_for, kernels, optimized
from tilefit.interpreter.deferred import value_of
from tilefit.ir.graph import constants_of

TINY = np.float32(1e-40)
# The channels in and out, the window's side, the groups, and a word of the plan.
LAYERS = {
    "pointwise": (24, 37, 1, 1, "contraction"),
    "winograd": (64, 128, 3, 1, "Winograd"),
    "depthwise": (35, 35, 3, 35, "windows"),
}


def convolve(x, weights, groups):
    """In f64, with the channels last."""
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), weights.shape[2:], (1, 2))
    if groups > 1:
        return np.einsum("nhwcij,cij->nhwc", windows, weights[:, 0].astype(float))
    return np.einsum("nhwcij,ocij->nhwo", windows, weights.astype(float))


def convolution(net, weights, groups):
    x = net.Transpose(net.input("x", (1, 26, 26, weights.shape[1] * groups)), perm=[0, 3, 1, 2])
    return net.model(net.Transpose(net.Conv(x, weights, group=groups), perm=[0, 2, 3, 1]))


def has_subnormals(model, target=HOST):
    sizes = (np.abs(value_of(x)) for x in constants_of([optimized(model, target)]))
    return any(((size > 0) & (size < 2.0**-126)).any() for size in sizes)


@pytest.mark.parametrize("target", SCHEDULE_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("layer", LAYERS)
def test_subnormal_weights_count_for_inputs_of_any_size(layer, target):
    net, (inputs, outputs, side, groups, plan) = Net(), LAYERS[layer]
    weights = net.rng.standard_normal((outputs, inputs // groups, side, side), np.float32) / 64
    is_dead = np.arange(inputs) == 3
    weights[is_dead if groups > 1 else (slice(None), is_dead)] *= TINY * 64
    model = convolution(net, weights, groups)
    module = compile_for(model, target)
    assert not has_subnormals(model, target)
    assert any(plan in kernel.plan for kernel in kernels(module))
    (x,) = net.feed()
    for scale in (1, 1e37, np.where(is_dead, 1e37, 1e-3), np.where(is_dead, 1e10, 0)):
        image = (x * scale).astype(np.float32)
        expected = convolve(image, weights, groups)
        errors = np.abs(tilefit.load(module)(image) - expected)
        assert (errors <= 2e-5 * np.abs(expected).max((0, 1, 2)) + 2e-45).all()


def test_nan_and_infinity_pass_through_scaled_weights():
    net, weights = Net(), np.full((4, 20), TINY)
    run = tilefit.load(compile_for(net.model(net.MatMul(net.input("x", (3, 4)), weights))))
    x = np.array([[np.nan, 0, 0, 0], [np.inf, 0, 0, 0], [1, 1, 0, 0]], np.float32)
    np.testing.assert_array_equal(run(x), np.repeat([[np.nan], [np.inf], [2 * TINY]], 20, 1))


def layer_with_dead_channels(net, ordinary=1.0):
    """Its first 8 channels are twice `TINY` for an input of ones."""
    weights, bias = np.full((4, 32), ordinary, np.float32), np.full(32, ordinary, np.float32)
    weights[:, :8], bias[:8] = TINY / 4, TINY
    return net.Relu(net.Add(net.MatMul(net.input("x", (5, 4)), weights), bias))


def first_channel(net, result, target=HOST):
    model = net.model(result)
    return tilefit.load(compile_for(model, target))(np.ones((5, 4), np.float32))[0, 0]


def test_dead_channels_between_layers_count_as_zero():
    net = Net()
    result = net.MatMul(layer_with_dead_channels(net), np.eye(32, dtype=np.float32))
    assert not has_subnormals(net.model(result))
    assert first_channel(net, result) == 0
    assert first_channel(net, result, replace(HOST, precise=True)) > TINY


@pytest.mark.parametrize(
    ("ordinary", "reader", "factor"),
    [
        (1, lambda net, y: y, 1),
        (1, lambda net, y: net.MatMul(y, np.eye(32, dtype=np.float32) * 1e30), 1e30),
        (1, lambda net, y: net.MatMul(net.Mul(y, 1e30), np.eye(32, dtype=np.float32)), 1e30),
        (1, lambda net, y: net.MatMul(net.Sqrt(y), np.eye(32, dtype=np.float32)), 2e-40**-0.5),
        (TINY, lambda net, y: net.MatMul(y, np.eye(32, dtype=np.float32)), 1),
    ],
    ids=["output", "huge weights", "huge factor", "root", "all tiny"],
)
def test_dead_channels_stay_where_they_could_matter(ordinary, reader, factor):
    net = Net()
    result = reader(net, layer_with_dead_channels(net, ordinary))
    np.testing.assert_allclose(first_channel(net, result), 2e-40 * factor, rtol=1e-3)
