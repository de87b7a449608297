"""A large graph's launches come from a table."""

import numpy as np

import tilefit
from support.models import Net, assert_close, kernels


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def chain(layers):
    net, weights = Net(), [normal(8, 8) / 3 + n / layers / 8 for n in range(layers)]
    x = net.input("x", ("rows", 8))
    for each in weights:
        x = net.Tanh(net.MatMul(x, each))
    return net.model(x), weights


def test_each_launch_gets_its_own_weights_and_sizes():
    model, weights = chain(60)
    module = tilefit.compile(model)
    assert sum(kernel.launches for kernel in kernels(module)) >= 60
    function = tilefit.load(module)
    for rows in (5, 1, 0, 300):
        x = expected = normal(rows, 8)
        for each in weights:
            expected = np.tanh(expected @ each.astype(np.float64))
        assert_close([function(x)], [expected.astype(np.float32)], 1e-3)


def test_a_launch_adds_only_its_row_to_the_code():
    small, large = (len(tilefit.compile(chain(n)[0])._contents.image) for n in (40, 80))
    assert large - small < 40 * 200
