"""A result of which only the last position is read."""

import numpy as np
import pytest

import tilefit
from support.control_flow import graph
from support.models import Net, as_list, assert_close, onnx_runtime
from tilefit.compiler.driver import compile_with_graphs
from tilefit.compiler.observer import Observer
from tilefit.compiler.request import Request
from tilefit.frontends.options import ImportOptions


def compiled(model):
    options = ImportOptions(last_position=[model.graph.output[0].name])
    return compile_with_graphs(Request(model, options=options), Observer())


def load(result):
    return tilefit.load(tilefit.Module(result.contents))


@pytest.mark.parametrize("has_branch", [False, True])
def test_the_final_product_has_one_row(has_branch):
    net = Net()
    x, flag = net.input("x", (2, "n", 8)), net.input("flag", (), bool)

    def logits():
        return [net.MatMul(net.Softmax(x), net.weights(8, 50))]

    if has_branch:
        results = [net.If(flag, then_branch=graph(net, logits), else_branch=graph(net, logits))]
    else:
        results = logits()
    model = net.model(*results)
    result = compiled(model)
    stored = {node.result.shape for each in result.graphs for node in each.graph.nodes}
    assert {shape for shape in stored if 50 in shape} == {(2, 1, 50)}
    for is_taken in (False, True):
        inputs = [net.feed(n=5)[0], np.array(is_taken)]
        assert_close([load(result)(*inputs)], [onnx_runtime(model, inputs)[0][:, -1:]])
    with pytest.raises(tilefit.Error, match="no last position"):
        load(result)(*net.feed(n=0))


def test_another_reader_of_the_result_gets_all_of_it():
    net = Net()
    logits = net.MatMul(net.input("x", ("n", 8)), net.weights(8, 50))
    model, inputs = net.model(logits, net.ReduceMax(logits, axes=[1])), net.feed(n=5)
    whole, largest = onnx_runtime(model, inputs)
    assert_close(as_list(load(compiled(model))(*inputs)), [whole[-1:], largest])
