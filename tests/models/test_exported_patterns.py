"""Patterns from whole exported models, at small sizes."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper

import tilefit
from support.models import Net, assert_close, check, kernels, onnx_runtime, optimized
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
    lengths = [{"keys": k, "total": t} for k, t in ((19, 19), (19, 1), (1, 1), (8, 8))]
    function = tilefit.load(check(net, y, sizes=lengths))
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


def test_a_gather_along_the_vectors_is_scalar_code():
    net = Net()
    y = net.GatherElements(net.input("x", (3, 7)), net.input("at", (3, "n"), np.int64), axis=1)
    (kernel,) = kernels(check(net, y, sizes=[{"n": 0}, {"n": 37}]))
    assert "tiles of 1x1," in kernel.plan and not kernel.fallback


def test_a_real_signal_needs_no_axis_for_its_parts():
    net = Net()
    y = net.STFT(net.input("x", (2, "n")), np.int64(5), net.weights(20), np.int64(20))
    check(net, y, sizes=[{"n": 63}])


def test_stacked_recurrences_share_kernels_but_no_symbols():
    net = Net()
    x = net.input("x", ("n", "b", 3))
    for _ in range(2):
        weights = net.weights(2, 3, 3), net.weights(2, 3, 3)
        both = net.RNN(x, *weights, hidden_size=3, direction="bidirectional")
        x = net.ReduceSum(both, [1], keepdims=0)
    check(net, x, sizes=[{"n": 5, "b": 2}])


def scores_of(net, q, k):
    return net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))


def own_mask_extents(net, q, k, v):
    mask = net.input("mask", ("b2", 1, "n2", "m2"))
    return net.MatMul(net.Softmax(net.Add(scores_of(net, q, k), mask)), v)


def causal_table(net, q, k, v):
    scores = scores_of(net, q, k)
    n, m = net.Shape(q, start=2, end=3), net.Shape(k, start=2, end=3)
    table = np.tril(np.ones((1, 1, 32, 32), bool))
    seen = net.Slice(net.Slice(table, net.Sub(m, n), m, [2]), [0], m, [3])
    return net.MatMul(net.Softmax(net.Where(seen, net.Div(scores, 4.0), -1e30)), v)


def capped(net, q, k, v):
    return net.MatMul(net.Softmax(net.Mul(net.Tanh(net.Div(scores_of(net, q, k), 5.0)), 5.0)), v)


def merged_heads(net, q, k, v):
    def merged(x):
        return net.Reshape(x, net.Concat([-1], net.Shape(x, start=2), axis=0))

    scores = net.MatMul(merged(q), net.Transpose(merged(k), perm=[0, 2, 1]))
    split = net.Reshape(scores, net.Concat([-1, 2], net.Shape(scores, start=1), axis=0))
    masked = net.Add(split, net.input("mask", ("b", 1, "n", "m")))
    return net.MatMul(net.Softmax(merged(masked)), merged(v))


def half_scores(net, q, k, v):
    q, k, v = (net.Cast(x, to=10) for x in (q, k, v))
    weights = net.Cast(net.Softmax(net.Cast(scores_of(net, q, k), to=1)), to=10)
    return net.Cast(net.MatMul(weights, v), to=1)


def einsums(net, q, k, v):
    weights = net.Softmax(net.Einsum(q, k, equation="bhnd,bhmd->bhnm"))
    return net.Einsum(weights, v, equation="bhnm,bhmd->bnhd")


def stabilised_twice(net, q, k, v):
    scores = scores_of(net, q, k)
    return net.MatMul(net.Softmax(net.Sub(scores, net.ReduceMax(scores, axes=[-1]))), v)


def values_first(net, q, k, v):
    weights = net.Softmax(scores_of(net, k, q), axis=2)
    return net.MatMul(net.Transpose(v, perm=[0, 1, 3, 2]), weights)


FORMS = [own_mask_extents, causal_table, capped, merged_heads, half_scores, einsums]
FORMS += [stabilised_twice, values_first]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_attention_is_fused_for_gpus(form):
    """Exporters that are given no names for axes give each input its own."""
    net = Net()
    k, v = (net.input(name, ("b2", 2, "m", 8)) for name in "kv")
    model = net.model(form(net, net.input("q", ("b", 2, "n", 8)), k, v))
    module = tilefit.compile(model, "vulkan:rdna3")
    assert any(each.name.startswith("attention") and not each.fallback for each in kernels(module))
    usual = {"b": 2, "b2": 2, "n": 3, "n2": 3, "m": 5, "m2": 5}
    stretched = [{"b2": 1, "n2": 1}, {"b": 1, "n": 1, "m2": 1}] * (form is own_mask_extents)
    for changed in ({}, *stretched):
        inputs = net.feed(**usual | changed)
        result = tilefit.load(module, "simulator")(*inputs)
        assert_close([result], onnx_runtime(model, inputs), 2e-3 if form is half_scores else 2e-5)
