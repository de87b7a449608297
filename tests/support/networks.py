"""Small networks that between them have a kernel of most families."""

import numpy as np
from onnx import TensorProto

from support.models import Net


def extent(net, x, axis):
    return net.Unsqueeze(net.Gather(net.Shape(x), np.int64(axis)), [0])


def encoder():
    """Embeddings and attention, with shapes spelled as PyTorch's exporter spells them."""
    net = Net()
    ids, mask = (net.input(name, ("batch", "length"), np.int64) for name in ("ids", "mask"))
    batch, length = extent(net, ids, 0), extent(net, ids, 1)
    positions = net.Slice(np.arange(64)[None], [0], length, [1])
    x = net.Add(net.Gather(net.weights(7, 48), ids), net.Gather(net.weights(64, 48), positions))
    x = net.LayerNormalization(x, net.weights(48), net.weights(48))

    def heads(order):
        split = net.Concat(batch, length, [3], [-1], axis=0)
        return net.Transpose(net.Reshape(net.MatMul(x, net.weights(48, 48)), split), perm=order)

    wanted = net.Concat(batch, [1], length, [-1], axis=0)
    ones = net.ConstantOfShape([4], value=net.tensor(np.int64([1])))
    wide = net.Expand(net.Unsqueeze(mask, [1, 2]), net.Where(net.Equal(wanted, [-1]), ones, wanted))
    bias = net.Where(net.Cast(wide, to=TensorProto.BOOL), 0.0, -30.0)
    weights = net.Softmax(net.Add(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), bias))
    mixed = net.Transpose(net.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return net, net.MatMul(net.Reshape(mixed, net.Shape(x)), net.weights(48, 48))


def mixed_model():
    net = Net()
    x = net.Conv(net.input("x", ("n", 5, 9, 11)), net.weights(20, 5, 3, 3), pads=[1] * 4)
    x = net.Conv(net.Relu(x), net.weights(20, 1, 3, 3), group=20, pads=[1] * 4)
    x = net.Softmax(net.MatMul(net.Tanh(x), net.weights(11, 37)))
    return net, net.LayerNormalization(x, net.weights(37), epsilon=0.1)
