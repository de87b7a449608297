"""Cuts a result down to its last position, for a caller that reads no other.

A decoder gives logits for each token of a prompt, and only the last ones pick the next token. The
slice goes into the graph that computes the result, on both sides of a branch. There fusion moves it
through the final product, which then has one row.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from tilefit.ir.address import axes_over
from tilefit.ir.control import Block, Branch, Call, Function, Step, Unit
from tilefit.ir.graph import Graph, Requirement, Tensor, plain_compute
from tilefit.ir.index import maximum

_Item = TypeVar("_Item")


def keep_last_position(unit: Unit, result: str) -> Unit:
    """Positions are the second axis from the end. A result that is read again stays whole."""
    graphs = list(unit.graphs)

    def visit(function: Function) -> Function:
        if result not in function.output_names:
            return function
        body, number = function.body, function.output_names.index(result)
        if not _can_slice(body, number, graphs):
            return function
        return replace(function, body=_slice_block(body, number, graphs))

    return replace(unit, functions=list(map(visit, unit.functions)), graphs=graphs)


def _producer(block: Block, number: int) -> Step | None:
    """The step that gives that result of the block, if it has no other use."""
    result = block.results[number]
    is_read = block.results.count(result) > 1 or any(result in step.reads for step in block.steps)
    position = block.defined.get(result, -1)
    return None if is_read or position < 0 else block.steps[position]


def _can_slice(block: Block, number: int, graphs: list[Graph]) -> bool:
    result, step = block.results[number], _producer(block, number)
    if result.rank < 2 or step is None:
        return False
    if isinstance(step, Branch):
        inner, sides = step.results.index(result), (step.then, step.otherwise)
        # Where the sides differ in length, the result defines a symbol, which later steps may use.
        return step is block.steps[-1] and all(_can_slice(x, inner, graphs) for x in sides)
    return isinstance(step, Call)


def _with(items: tuple[_Item, ...], position: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _slice_block(block: Block, number: int, graphs: list[Graph]) -> Block:
    whole = block.results[number]
    last = Tensor(whole.dtype, _with(whole.shape, whole.rank - 2, 1))
    steps, position = list(block.steps), block.defined[whole]
    step = steps[position]
    inner = step.results.index(whole)
    results = _with(step.results, inner, last)
    if isinstance(step, Branch):
        then, otherwise = (_slice_block(x, inner, graphs) for x in (step.then, step.otherwise))
        steps[position] = Branch(step.condition, then, otherwise, results)
    else:
        assert isinstance(step, Call)
        graphs[step.graph] = _slice_graph(graphs[step.graph], inner, last)
        steps[position] = replace(step, results=results)
    return Block(block.parameters, steps, _with(block.results, number, last))


def _slice_graph(graph: Graph, number: int, last: Tensor) -> Graph:
    whole = graph.outputs[number]
    length = whole.shape[-2]
    indices = _with(axes_over("i", last.shape), whole.rank - 2, length - 1)
    origins = next(node.origins for node in graph.nodes if node.result is whole)
    is_empty = maximum(1 - length, 0)
    needs = [Requirement(is_empty, "a result has no last position", ())] if is_empty != 0 else []
    return replace(
        graph,
        outputs=_with(graph.outputs, number, last),
        nodes=[*graph.nodes, plain_compute(last, whole[indices], origins)],
        requirements=[*graph.requirements, *needs],
    )
