"""Gives each tensor's memory one owner, so that it can be handed on and written in place.

A branch or a loop takes over the memory of what is passed to it. A tensor that is needed afterwards
is therefore copied first, unless it is the caller's, which nothing writes or reuses. Then a graph
whose output starts as a copy of a dying input is allowed to skip that copy.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tilefit.ir.address import volume
from tilefit.ir.control import Block, Branch, Call, Function, Repeat, Step, Tensors, Unit, While
from tilefit.ir.graph import Compute, Donation, Graph, Load, Node, Tensor, copy_of, graph_of


def donate(unit: Unit) -> Unit:
    graphs = list(unit.graphs)
    functions = [replace(x, body=_Owner(x, graphs).body()) for x in unit.functions]
    return replace(unit, functions=functions, graphs=graphs)


class _Owner:
    def __init__(self, function: Function, graphs: list[Graph]) -> None:
        self._function, self._graphs, self._borrowed = function, graphs, set(function.borrowed)

    def body(self) -> Block:
        """What a branch or a loop gives may be the caller's memory, and a result must not be."""
        body, steps = self._function.body, list(self._function.body.steps)
        sure = {x for step in steps if isinstance(step, Call) for x in step.results}
        sure.update(body.parameters[len(self._function.borrowed) :])
        results = self._passed(body.results, sure, (), steps)
        return self._block(Block(body.parameters, steps, results))

    def _passed(
        self,
        tensors: Tensors,
        dying: Collection[Tensor],
        free: Collection[Tensor],
        steps: list[Step],
    ) -> Tensors:
        """Each as it is, if it is `free` or this is its one last use. Adds a step for the rest."""
        passed, copies, left = [], [], set(dying)
        for tensor in tensors:
            if tensor not in left and tensor not in free:
                copies.append(copy_of(tensor, ()))
                tensor = copies[-1].result
            left.discard(tensor)
            passed.append(tensor)
        if copies:
            graph = graph_of((copy.result for copy in copies), copies)
            steps.append(Call(len(self._graphs), graph.inputs, graph.outputs))
            self._graphs.append(graph)
        return tuple(passed)

    def _block(self, block: Block, inherited: Sequence[Tensor] = (), read: int = 0) -> Block:
        """So many of its first results are only read, and not passed on."""
        deaths, steps = block.deaths(inherited), list[Step]()
        for number, step in enumerate(block.steps):
            dying = [x for x in deaths[number] if x not in self._borrowed]
            steps.append(self._step(step, dying, steps))
        last = deaths[len(block.steps)]
        passed = self._passed(block.results[read:], last, self._borrowed, steps)
        return Block(block.parameters, steps, (*block.results[:read], *passed))

    def _step(self, step: Step, dying: list[Tensor], before: list[Step]) -> Step:
        match step:
            case Call(number):
                graph = self._graphs[number]
                self._graphs[number] = replace(graph, donations=dict(_donations(graph, set(dying))))
            case Branch(_, then, otherwise, results):
                given = [x for x in dying if x not in results]
                sides = self._block(then, given), self._block(otherwise, given)
                return Branch(step.condition, *sides, results)
            case Repeat() | While():
                spare = set(dying).difference(step.captured)
                initial = self._passed(step.initial, spare, self._borrowed, before)
                if isinstance(step, While):
                    step = replace(step, test=self._block(step.test, read=1))
                return replace(step, initial=initial, body=self._block(step.body))
        return step


def _donations(graph: Graph, dying: set[Tensor]) -> Iterator[tuple[Node, Donation]]:
    inputs = {tensor: n for n, tensor in enumerate(graph.inputs) if tensor in dying}
    outputs = {tensor: n for n, tensor in enumerate(graph.outputs)}
    completed_by = {node.base: (n, node) for n, node in enumerate(graph.nodes) if node.base}
    last_read = {tensor: n for n, node in enumerate(graph.nodes) for tensor in node.operands}
    for node in graph.nodes if inputs else ():
        if not isinstance(node, Compute) or node.base or not isinstance(node.body, Load):
            continue
        source, whole = node.body.tensor, node.result
        if source not in inputs or source.dtype is not whole.dtype:
            continue
        first_write = completed_by[whole][0] if whole in completed_by else None
        while whole in completed_by:
            whole = completed_by[whole][1].result
        appends = source.size == volume(node.axes) != whole.size
        overwrites = first_write is not None and not appends
        if whole not in outputs or node.body.address != node.address:
            continue
        if first_write is None or appends or last_read[source] < first_write:
            yield node, Donation(inputs.pop(source), outputs[whole], overwrites)
