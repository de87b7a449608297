"""Patterns from whole exported models, at small sizes."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper
from support import Net, check, optimized

import tilefit
from tilefit.ir import index as ix
from tilefit.ir.term import find

END = 2**62


def extents(net, *outputs):
    return [n for node in optimized(net.model(*outputs)).nodes for n in node.result.shape]


def test_a_slice_is_plain_where_an_earlier_op_refuses_empty_axes():
    net = Net()
    x = net.Conv(net.input("x", (1, 2, "n")), net.weights(3, 2, 3), pads=[1, 1], strides=[2])
    y = net.Div(x, net.Slice(x, [-1], [END], [2]))
    assert not find(ix.Choice, *extents(net, y))
    function = tilefit.load(check(net, y, sizes=[{"n": n} for n in (1, 2, 19)]))
    with pytest.raises(tilefit.Error, match="window is larger"):
        function(*net.feed(n=0))


def test_a_slice_still_serves_empty_axes_otherwise():
    net = Net()
    x = net.input("x", ("n", 3))
    check(net, net.Add(x, net.Slice(x, [-1], [END], [0])), sizes=[{"n": n} for n in (0, 1, 5)])


def test_what_a_branch_requires_does_not_hold_after_it():
    def graph(op, inputs, name):
        node = helper.make_node(op, inputs, [name])
        return helper.make_graph([node], name, [], [ValueInfoProto(name=name)])

    net = Net()
    x = net.input("x", ("n",))
    y = net.If(
        net.Greater(net.Size(x), np.int64(2)),
        then_branch=graph("Gather", [x, net.constant([2])], "third"),
        else_branch=graph("Identity", [net.constant([0.0])], "zero"),
    )
    last = net.Slice(x, [-2], [END], [0])
    check(net, y, last, sizes=[{"n": n} for n in (0, 1, 4)])


def test_a_later_op_tells_which_side_of_a_broadcast_wins():
    net = Net()
    scores, mask = net.input("scores", (3, "keys")), net.input("mask", (1, "total"))
    y = net.MatMul(net.Softmax(net.Add(scores, mask)), net.input("values", ("keys", 5)))
    assert not find(ix.Broadcast, *extents(net, y))
    sizes = [{"keys": k, "total": t} for k, t in ((19, 19), (19, 1), (1, 1), (8, 8))]
    function = tilefit.load(check(net, y, sizes=sizes))
    with pytest.raises(tilefit.Error, match="do not broadcast"):
        function(*net.feed(keys=1, total=4))


def test_either_side_may_be_stretched_along_the_vectors():
    net = Net()
    y = net.Sub(net.input("a", (3, "n")), net.input("b", (3, "m")))
    check(net, y, sizes=[{"n": n, "m": m} for n, m in ((21, 21), (1, 21), (21, 1), (1, 1), (0, 1))])


def test_repeated_nodes_share_their_sizes_from_data():
    net = Net()
    x = net.input("x", ("n",))
    a, b = (net.NonZero(net.Greater(x, 0.0)) for _ in range(2))
    other = net.NonZero(net.Greater(x, 0.5))
    module = check(net, net.Add(a, b), other, sizes=[{"n": 13}])
    assert len(module._contents.header.entries) == 3
