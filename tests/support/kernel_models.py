"""Checks that each node of a graph, written as a model and read again, computes the same."""

import numpy as np

from support.models import assert_close, read_for
from tilefit.backends.mlir.model import model_of, write
from tilefit.compiler.observer import Observer
from tilefit.compiler.pipeline import optimize
from tilefit.compiler.source import read_model
from tilefit.frontends.options import ImportOptions
from tilefit.interpreter.evaluate import run_node, run_unit
from tilefit.ir.address import outermost_first
from tilefit.ir.dtypes import I64
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Compute, Tensor
from tilefit.ir.scalar import index_value
from tilefit.runtime.control import run_function


def shape_of(tensor, symbols):
    return [evaluate(extent, symbols) for extent in tensor.shape]


def written_part(node, result, symbols):
    """The elements that the node writes, in the order of their addresses."""
    if not isinstance(node, Compute):
        return result
    axes = outermost_first(node.axes, node.address)
    places = Tensor(I64, tuple(axis.extent for axis in axes))
    addresses = run_node(Compute(places, axes, axes, index_value(node.address), ()), {}, symbols)
    return result.reshape(-1)[addresses]


def arguments_of(node, arrays, symbols):
    function, _ = write(node)
    operands = function.arguments if isinstance(node, Compute) else node.operands
    values = [arrays[x] if x.data is None else x.data for x in operands]
    values = [
        np.ascontiguousarray(value).reshape(shape_of(argument, symbols))
        for value, argument in zip(values, function.arguments, strict=True)
    ]
    return values + [np.zeros(shape_of(ruler, symbols), np.int8) for ruler in function.rulers]


def check_node(node, arrays, symbols, target):
    """Returns the node's result."""
    result, text = run_node(node, arrays, symbols), model_of(node)
    try:
        unit = read_model(text, ImportOptions())
        unit.graphs[:] = [optimize(graph, target, Observer()) for graph in unit.graphs]
        (actual,) = run_unit(unit, arguments_of(node, arrays, symbols))
        expected = np.asarray(written_part(node, result, symbols))
        if not isinstance(node, Compute):
            actual = actual.reshape(expected.shape)
        is_rounded = node.result.dtype.is_float and node.result.dtype.is_narrow
        assert_close([actual], [expected], 1e-2 if is_rounded else 1e-4)
    except Exception as error:
        error.add_note(text)
        raise
    return result


def check_model(model, inputs, target, check=check_node):
    """Each node gets the values that it has when the model runs on these inputs."""
    unit = read_for(model, target)
    graphs, seen = [optimize(graph, target, Observer()) for graph in unit.graphs], set()

    def run(number, values, symbols):
        graph = graphs[number]
        arrays = dict(zip(graph.inputs, values, strict=True))
        for node in graph.nodes:
            is_new = node not in seen
            seen.add(node)
            arrays[node.result] = (
                check(node, arrays, symbols, target) if is_new else run_node(node, arrays, symbols)
            )
        return [np.array(arrays[tensor], order="C") for tensor in graph.outputs]

    run_function(unit.functions[0].body, inputs, run)
    return [node for graph in graphs for node in graph.nodes]
