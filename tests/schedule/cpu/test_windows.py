"""Depthwise convolutions and pools whose channels are innermost, against ONNX Runtime."""

import numpy as np
import pytest

import tilefit
from support.models import SCHEDULE_TARGETS, Net, assert_close, check, compile_for, kernels

each_target = pytest.mark.parametrize("target", SCHEDULE_TARGETS, ids=lambda target: target.name)


def channels_last(net, *shape):
    return net.Transpose(net.input("x", shape), perm=[0, len(shape) - 1, *range(1, len(shape) - 1)])


def stored_channels_last(net, y, rank=4):
    return net.Transpose(y, perm=[0, *range(2, rank), 1])


def has_windows(module):
    return any("windows" in kernel.plan for kernel in kernels(module))


@each_target
@pytest.mark.parametrize(
    ("size", "stride", "dilation", "pads"),
    [(3, 1, 1, [1, 1, 1, 1]), (3, 2, 1, [0, 0, 1, 1]), (5, 2, 2, [4, 3, 2, 5]), (7, 1, 1, [3] * 4)],
)
def test_depthwise_convolutions(size, stride, dilation, pads, target):
    net = Net()
    steps = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads}
    weights = net.weights(109, 1, size, size), net.weights(109)
    y = net.Conv(channels_last(net, 2, 6, 19, 109), *weights, group=109, **steps)
    assert has_windows(check(net, stored_channels_last(net, net.Relu(y)), target=target))


@pytest.mark.parametrize(("stride", "pad"), [(1, 1), (2, 1), (1, 0)])
def test_images_of_any_size(stride, pad):
    net = Net()
    x, steps = channels_last(net, "n", "h", "w", 40), {"strides": [stride] * 2, "pads": [pad] * 4}
    y = net.Conv(x, net.weights(40, 1, 3, 3), group=40, **steps)
    sizes = [{"n": 2, "h": 4, "w": w} for w in (3, 7, 8, 9, 10, 16, 17, 83)]
    assert has_windows(check(net, stored_channels_last(net, y), sizes=sizes))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("image", [(21,), (9, 21), (3, 4, 21)], ids=len)
def test_pools(op, image):
    net, rank = Net(), len(image)
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank}
    y = getattr(net, op)(channels_last(net, 1, *image, 35), **window)
    assert has_windows(check(net, stored_channels_last(net, y, rank + 2)))


def test_padding_times_an_infinite_weight_is_nan():
    net, weights = Net(), np.ones((32, 1, 3, 3), np.float32)
    weights[:, :, 0, 0] = np.inf
    y = net.Conv(channels_last(net, 1, 4, 9, 32), weights, group=32, pads=[1] * 4)
    module = compile_for(net.model(stored_channels_last(net, y)))
    expected = np.full((1, 4, 9, 32), np.inf, np.float32)
    expected[:, 0] = expected[:, :, 0] = np.nan
    assert has_windows(module)
    assert_close([tilefit.load(module)(np.ones_like(expected))], [expected])
