"""Every argument of the public Python API, of a wrong type, gets a short error."""

import numpy as np
import pytest
from onnx import helper

import tilefit
from support.models import Net
from tilefit import onnx_backend
from tilefit.compiler.options import resolve_target

X, NODE = np.zeros(3, np.float32), helper.make_node("Relu", ["x"], ["y"])
WRONG = [2.5, [(64,)], {1: 2}, object(), np.zeros((2, 2)), len, "a\0b"]
CALLS = {
    "source": lambda net, module, x: tilefit.compile(x),
    "target": lambda net, module, x: tilefit.compile(net, x),
    "limits": lambda net, module, x: tilefit.compile(net, limits=x),
    "a limit": lambda net, module, x: tilefit.compile(net, limits={"stack": x}),
    "shapes": lambda net, module, x: tilefit.compile(net, shapes=x),
    "a shape": lambda net, module, x: tilefit.compile(net, shapes={"x": x}),
    "precise": lambda net, module, x: tilefit.compile(net, precise=x),
    "tuning": lambda net, module, x: tilefit.compile(net, tuning=x),
    "save": lambda net, module, x: module.save(x),
    "module": lambda net, module, x: tilefit.load(x),
    "device": lambda net, module, x: tilefit.load(module, x),
    "threads": lambda net, module, x: tilefit.load(module, threads=x),
    "keep_on_device": lambda net, module, x: tilefit.load(module, keep_on_device=x),
    "function": lambda net, module, x: tilefit.load(module)[x],
    "input": lambda net, module, x: tilefit.load(module)(x),
    "Module": lambda net, module, x: tilefit.Module(x),
    "Model": lambda net, module, x: tilefit.Model(x),
    "prepare": lambda net, module, x: onnx_backend.prepare(x),
    "onnx device": lambda net, module, x: onnx_backend.prepare(net, x),
    "node": lambda net, module, x: onnx_backend.run_node(x, [X]),
    "node input": lambda net, module, x: onnx_backend.run_node(NODE, [[x, [x]]]),
    "opset": lambda net, module, x: onnx_backend.run_node(NODE, [X], opset_version=x),
}


@pytest.fixture(scope="module")
def compiled():
    net = Net()
    model = net.model(net.Relu(net.input("x", (3,))))
    return model, tilefit.compile(model)


def assert_refused(call, *arguments, **named):
    with pytest.raises(tilefit.Error) as caught:
        call(*arguments, **named)
    assert type(caught.value) is tilefit.Error
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_type(compiled, name):
    for value in WRONG:
        assert_refused(CALLS[name], *compiled, value)


def test_none_and_other_near_misses(compiled):
    model, module = compiled
    assert_refused(module.save, None)
    assert_refused(tilefit.load, None)
    assert_refused(tilefit.load, module, threads=True)
    assert_refused(onnx_backend.run_node, NODE, None)
    assert_refused(onnx_backend.run_model, model, {0: X})
    for shape in (None, 3, np.array(3), {3}, b"\3"):
        assert_refused(tilefit.compile, model, shapes={"x": shape})


def test_precise_reaches_the_target():
    assert resolve_target("cpu", {}, True).precise and not resolve_target("cpu", {}).precise
