"""Slices and products that move above the ops that feed them."""

from dataclasses import replace

import numpy as np
import pytest

import tilefit
from support.models import HOST, Net, check, optimized
from tilefit.ir.address import points
from tilefit.ir.reduction import Reduce
from tilefit.ir.term import find


def terms_summed(net, *outputs, target=HOST):
    nodes = optimized(net.model(*outputs), target).nodes
    return sum(points((*x.axes, *total.axes)) for x in nodes for total in find(Reduce, x.body))


def encoder_layer(net, length):
    x = net.input("x", (2, length, 16))
    q, k, v = (net.MatMul(x, net.weights(16, 16)) for _ in range(3))
    weights = net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])))
    x = net.LayerNormalization(net.Add(x, net.MatMul(weights, v)), net.weights(16))
    return net.Add(x, net.MatMul(net.Relu(net.MatMul(x, net.weights(16, 50))), net.weights(50, 16)))


@pytest.mark.parametrize("length", [9, "n"])
@pytest.mark.parametrize("position", [0, 3, -1])
def test_only_the_token_that_is_read_is_computed(length, position):
    net = Net()
    token = net.Gather(encoder_layer(net, length), np.int64(position), axis=1)
    stored = [node.result.shape for node in optimized(net.model(token)).nodes]
    assert [shape for shape in stored if 50 in shape] == [(2, 1, 50)]
    module = check(net, token, sizes=[{"n": 4}, {"n": 37}])
    if length == "n":
        with pytest.raises(tilefit.Error):
            tilefit.load(module)(*net.feed(n=0))


def test_readers_of_two_tokens_get_both():
    net = Net()
    x = encoder_layer(net, 9)
    check(net, net.Sub(*(net.Gather(x, np.int64(n), axis=1) for n in (0, 5))))


def pointwise(net, x, channels, filters):
    return net.Conv(x, net.weights(filters, channels, 1, 1), net.weights(filters))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("batch", [1, "n"])
def test_a_pointwise_convolution_runs_before_resizing(mode, batch):
    net = Net()
    small, skip = net.input("small", (batch, 192, 9, 7)), net.input("skip", (batch, 8, 36, 28))
    large = net.Resize(net.Relu(small), "", [1.0, 1.0, 4.0, 4.0], mode=mode)
    y = net.Relu(pointwise(net, net.Concat(skip, large, axis=1), 200, 160))
    assert terms_summed(net, y) * 4 < terms_summed(net, y, target=replace(HOST, precise=True))
    check(net, y, sizes=[{"n": 1}, {"n": 2}])


@pytest.mark.parametrize("window", [1, 3])
def test_weights_merge_where_nothing_lies_between_two_products(window):
    net = Net()
    x = net.input("x", (1, 4, 30, 30))
    x = net.Conv(x, net.weights(256, 4, window, window), net.weights(256), pads=[window // 2] * 4)
    y = pointwise(net, x, 256, 128)
    assert terms_summed(net, y) == 900 * 128 * 4 * window**2
    check(net, y)


@pytest.mark.parametrize("between", ["bottleneck", "activation", "reader"])
def test_products_stay_apart(between):
    net, inner = Net(), 96 if between == "bottleneck" else 512
    x = net.MatMul(net.input("x", (600, 512)), net.weights(512, inner))
    y = net.MatMul(net.Relu(x) if between == "activation" else x, net.weights(inner, 512))
    outputs = [y, net.Relu(x)] if between == "reader" else [y]
    assert terms_summed(net, *outputs) == 2 * 600 * 512 * inner
