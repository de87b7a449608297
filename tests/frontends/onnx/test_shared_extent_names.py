"""Extents of one name must be equal only where an op needs it."""

import numpy as np
import pytest

import tilefit
from support.control_flow import graph
from support.growing_models import caches
from support.models import Net, as_list, assert_close, onnx_runtime
from tilefit.ops.builder import GraphBuilder


def agree(model, *calls):
    module = tilefit.compile(model)
    function, rng = tilefit.load(module), np.random.default_rng(0)
    for call in calls:
        inputs = [rng.standard_normal(x, np.float32) if type(x) is tuple else x for x in call]
        assert_close(as_list(function(*inputs)), onnx_runtime(model, inputs))
    return module


@pytest.mark.parametrize("name", ["n", "None"])
def test_extents_that_no_op_ties_may_differ(name):
    net = Net()
    model = net.model(net.MatMul(net.input("x", (name, name)), net.input("y", (name, name))))
    module = agree(model, [(2, 3), (3, 5)], [(4, 4), (4, 4)])
    signature = module._contents.header.signatures[0]
    assert {x.type_text for x in (*signature.inputs, *signature.outputs)} == {
        f"({name})x({name})xf32"
    }
    with pytest.raises(tilefit.Error, match=rf"input 'y' .* {name} is 3 in 'x'"):
        tilefit.load(module)(np.ones((2, 3), np.float32), np.ones((4, 5), np.float32))
    fixed = tilefit.load(tilefit.compile(model, shapes={"x": (2, 3)}))
    assert fixed(np.ones((2, 3), np.float32), np.ones((3, 1), np.float32)).tolist() == [[3], [3]]


def test_a_placeholder_promises_nothing_to_a_broadcast():
    net = Net()
    x, y = (net.input(name, ("None", "None")) for name in "xy")
    agree(net.model(net.Add(x, y)), [(2, 3), (2, 3)], [(2, 1), (1, 3)])


def test_an_extent_of_one_broadcasts_against_its_namesake():
    net = Net()
    x, y = (net.input(name, ("b", "n")) for name in "xy")
    model = net.model(net.Softmax(net.Add(x, y)), net.Neg(y))
    module = agree(model, [(2, 3), (2, 3)], [(2, 1), (1, 3)], [(1, 1), (4, 5)])
    with pytest.raises(tilefit.Error, match="b is 2 in 'x'"):
        tilefit.load(module)(np.ones((2, 3), np.float32), np.ones((3, 3), np.float32))


def test_either_side_may_be_stretched_before_a_reshape():
    net = Net()
    x, y = net.input("x", ("a", 3)), net.input("y", ("b", 3))
    flat = net.Reshape(net.Add(x, y), net.Concat(net.Shape(x, end=1), [-1], axis=0))
    agree(net.model(flat), [(2, 3), (2, 3)], [(2, 3), (1, 3)], [(1, 3), (4, 3)])


def merged_decoder(batch="b"):
    net = Net()
    x, flag = net.input("x", (batch, 2, "s", 4)), net.input("flag", (), bool)
    past = net.input("past", (batch, 2, "p", 4))

    def step(keys):
        return [net.MatMul(x, net.Transpose(keys, perm=[0, 1, 3, 2])), keys]

    later = graph(net, lambda: step(net.Concat(past, x, axis=2)))
    results = net.If(flag, then_branch=later, else_branch=graph(net, lambda: step(x)), outputs=2)
    return net.model(*results), results[1]


@pytest.mark.slow
def test_a_branch_that_is_not_taken_requires_nothing():
    yes, no = np.array(True), np.array(False)
    calls = [(3, 2, 2, 4), no, (0, 2, 1, 4)], [(3, 2, 1, 4), yes, (3, 2, 5, 4)]
    function = tilefit.load(agree(merged_decoder()[0], *calls))
    with pytest.raises(tilefit.Error, match=r"Concat .* extents of axis 0 differ: 2 and 3"):
        function(np.ones((3, 2, 1, 4), np.float32), True, np.ones((2, 2, 5, 4), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True])
def test_state_starts_with_the_extents_of_its_names(first):
    model, present = merged_decoder()
    talk = tilefit.load(tilefit.compile(model, state={"past": present}))
    past = np.zeros((3, 2, 0, 4), np.float32)
    for flag in (first, True, True):
        x = np.random.default_rng(past.size).standard_normal((3, 2, 2, 4), np.float32)
        wanted, past = onnx_runtime(model, [x, np.array(flag), past])
        assert_close([talk(x, flag)], [wanted])


def test_a_cache_whose_extents_are_all_placeholders_starts_empty():
    net = Net()
    x, past = net.input("x", ("None", "None", 2)), net.input("past", ("None", "None", 2))
    keys = net.Concat(past, x, axis=1)
    talk = tilefit.load(tilefit.compile(net.model(net.Neg(keys), keys), state={"past": keys}))
    x = np.ones((3, 2, 2), np.float32)
    assert [talk(x).shape, talk(x).shape] == [(3, 2, 2), (3, 4, 2)]


@pytest.mark.slow
def test_caches_of_one_name_may_differ_in_length():
    agree(caches(3)[0], [(2, 3, 8), *((2, n, 8) for n in range(3))])


def test_a_reading_ends_once_all_extents_of_a_name_are_tied(monkeypatch):
    net = Net()
    x = net.Concat(net.input("a", ("n", 2)), net.input("b", ("n", 3)), axis=1)
    for _ in range(20):
        x = net.Neg(x)
    ops, count = [], GraphBuilder.count_op
    monkeypatch.setattr(GraphBuilder, "count_op", lambda self: (count(self), ops.append(self)))
    a, b = np.full((4, 2), 1, np.float32), np.full((4, 3), 2, np.float32)
    result = tilefit.load(tilefit.compile(net.model(x)))(a, b)
    np.testing.assert_array_equal(result, np.hstack([a, b]))
    assert 21 <= len(ops) < 30
