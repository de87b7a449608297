"""Models that come in any number of layers, inputs or branches. Each comes with calls."""

import numpy as np

from support.control_flow import graph
from support.models import Net


def _shifted(net, x):
    """`cat([x[..., :1] * 0, x[..., :-1]])`"""
    first = net.Mul(net.Slice(x, [0], [1], [-1]), 0.0)
    return net.Concat(first, net.Slice(x, [0], [-1], [-1]), axis=-1)


def shifts(count):
    net = Net()
    x = net.input("x", ("b", 3, "t"))
    for _ in range(count):
        x = net.Add(x, net.Tanh(_shifted(net, x)))
    return net.model(x), [net.feed(b=2, t=t) for t in (1, 2, 37)]


def padded_shifts(count):
    net = Net()
    x = net.input("x", (3, "t"))
    for _ in range(count):
        x = net.Add(x, net.Tanh(net.Pad(net.Slice(x, [0], [-2], [1]), [0, 2, 0, 0])))
    return net.model(x), [net.feed(t=t) for t in (1, 2, 37)]


def resamplings(count):
    """Each layer's length really differs from the last."""
    net = Net()
    x = net.input("x", (3, "t"))
    for _ in range(count):
        even, odd = (net.Slice(x, [start], [2**62], [1], [2]) for start in (0, 3))
        x = net.Tanh(net.Concat(odd, even, axis=1))
    return net.model(x), [net.feed(t=t) for t in (1, 8, 2 * count + 37)]


def lengths(count):
    net = Net()
    parts = [net.input(f"x{n}", (f"n{n}", 3)) for n in range(count)]
    model = net.model(net.Concat(*parts, axis=0))
    return model, [net.feed(**{f"n{n}": n % 4 for n in range(count)})]


def summands(count):
    net = Net()
    model = net.model(net.Sum(*(net.input(f"x{n}", ("b", 3)) for n in range(count))))
    return model, [net.feed(b=2)]


def unnamed_summands(count):
    net = Net()
    total = net.input("x", ("b", 3))
    for n in range(count):
        total = net.Add(total, net.input(f"x{n}", (f"b{n}", 3)))
    return net.model(total), [net.feed(b=2, **{f"b{n}": 1 + n % 2 for n in range(count)})]


def towers(count):
    net = Net()
    inputs = [net.input(f"x{n}", (f"n{n}", 4)) for n in range(count)]
    weights = net.weights(4, 4)
    model = net.model(*(net.Softmax(net.MatMul(x, weights)) for x in inputs))
    return model, [net.feed(**{f"n{n}": 1 + n % 4 for n in range(count)})]


def branches(count):
    net = Net()
    x, flag = net.input("x", ("n",)), net.input("flag", (), bool)
    for _ in range(count):
        sides = [graph(net, lambda op=op, x=x: [op(x)]) for op in (net.Tanh, net.Neg)]
        x = net.If(flag, then_branch=sides[0], else_branch=sides[1])
    return net.model(x), [[net.feed(n=5)[0], np.array(flag)] for flag in (True, False)]


def squeezes(count):
    net = Net()
    x = net.input("x", ("n",))
    for _ in range(count):
        x = net.Add(x, net.Tanh(net.Squeeze(x)))
    return net.model(x), [net.feed(n=n) for n in (1, 5)]


def caches(count):
    """A decoder without a mask, so that no op ties one cache's length to another's."""
    net = Net()
    x, results = net.input("x", ("b", "s", 8)), []
    weights = net.weights(8, 8)
    for n in range(count):
        keys = net.Concat(net.input(f"past{n}", ("b", "p", 8)), x, axis=1)
        scores = net.Softmax(net.MatMul(x, net.Transpose(keys, perm=[0, 2, 1])))
        x = net.Add(x, net.MatMul(net.MatMul(scores, net.Tanh(keys)), weights))
        results.append(keys)
    return net.model(x, *results), [net.feed(b=2, s=1, p=3)]


def sliced_lengths(count):
    net = Net()
    parts = [net.Slice(net.input(f"x{n}", (2, f"n{n}")), [1], [-1], [1]) for n in range(count)]
    model = net.model(net.Relu(net.Concat(*parts, axis=1)))
    return model, [net.feed(**{f"n{n}": n % 5 for n in range(count)})]


def chained_lengths(count):
    net = Net()
    x = net.input("x", ("n", 2))
    for n in range(count):
        x = net.Tanh(net.Concat(x, net.input(f"x{n}", (f"n{n}", 2)), axis=0))
    return net.model(x), [net.feed(n=1, **{f"n{n}": n % 3 for n in range(count)})]


def pools(count):
    net = Net()
    x = net.input("x", (1, 2, "t"))
    for _ in range(count):
        x = net.MaxPool(x, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1)
        x = net.Slice(net.Concat(x, net.Neg(x), axis=2), [1], [2**62], [2])
    return net.model(x), [net.feed(t=t) for t in (9, 30)]
