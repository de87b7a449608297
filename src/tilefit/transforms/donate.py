"""Gives each tensor's memory one owner, so that it can be handed on and written in place.

A branch or a loop takes over the memory of what is passed to it. A tensor that is needed afterwards
is therefore copied first, unless it is the caller's, which nothing writes or reuses. Then a graph
whose output starts as a copy of a dying input is allowed to skip that copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tilefit.ir.address import volume
from tilefit.ir.control import (
    Block,
    Branch,
    Call,
    Function,
    Repeat,
    Step,
    Tensors,
    Unit,
    While,
    handovers,
)
from tilefit.ir.graph import Compute, Donation, Graph, Load, Node, Tensor, copy_of, graph_of
from tilefit.ir.index import at_most
from tilefit.ir.serial import Scatter


def donate(unit: Unit) -> Unit:
    graphs = list(map(_without_inner_copies, unit.graphs))
    functions = [replace(x, body=_Owner(x, graphs).body()) for x in unit.functions]
    return replace(unit, functions=functions, graphs=graphs)


class _Owner:
    def __init__(self, function: Function, graphs: list[Graph]) -> None:
        self._function, self._graphs, self._borrowed = function, graphs, set(function.borrowed)

    def body(self) -> Block:
        """What a branch or a loop gives may be the caller's memory, and a result must not be."""
        body, steps = self._function.body, list(self._function.body.steps)
        becomes = defaultdict(list)
        for source, target in handovers(body):
            becomes[source].append(target)
        lent = list(self._borrowed)
        for tensor in lent:
            lent += becomes.pop(tensor, ())
        sure = set(body.results).difference(lent)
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


def _copied(node: Node) -> Tensor | None:
    """The tensor whose elements the node starts its result with, each at its old address."""
    if not isinstance(node, Compute) or node.base or not isinstance(node.body, Load):
        return None
    is_copy = node.body.tensor.dtype is node.result.dtype and node.body.address == node.address
    return node.body.tensor if is_copy else None


def _last_reads(graph: Graph) -> dict[Tensor, int]:
    return {tensor: n for n, node in enumerate(graph.nodes) for tensor in node.operands}


def _without_inner_copies(graph: Graph) -> Graph:
    """A scatter into a copy of a tensor that is read no more is one into that tensor."""
    if not any(isinstance(node, Scatter) for node in graph.nodes):
        return graph
    producers, last_read = {node.result: node for node in graph.nodes}, _last_reads(graph)
    spare, nodes = producers.keys() - set(graph.outputs), []
    for position, node in enumerate(graph.nodes):
        if isinstance(node, Scatter) and (source := _copied(producers[node.base])) in spare:
            assert source is not None
            if source.shape == node.result.shape and last_read[source] < position:
                spare.remove(source)
                node = replace(node, operands=(source, *node.operands[1:]))
        nodes.append(node)
    return graph.with_nodes(nodes)


def _donations(graph: Graph, dying: set[Tensor]) -> Iterator[tuple[Node, Donation]]:
    inputs = {tensor: n for n, tensor in enumerate(graph.inputs) if tensor in dying}
    outputs = {tensor: n for n, tensor in enumerate(graph.outputs)}
    completed_by = {node.base: (n, node) for n, node in enumerate(graph.nodes) if node.base}
    last_read = _last_reads(graph)
    for node in graph.nodes if inputs else ():
        if (source := _copied(node)) not in inputs:
            continue
        assert source is not None and isinstance(node, Compute)
        whole, is_kept = node.result, at_most(source.size, volume(node.axes))
        writes = []  # over elements of the source
        while whole in completed_by:
            position, later = completed_by[whole]
            if isinstance(later, Scatter) or not is_kept:
                writes.append(position)
            whole = later.result
        if whole in outputs and all(last_read[source] < position for position in writes):
            # What lies beyond a shorter result may be written by a later graph.
            yield node, Donation(inputs.pop(source), outputs[whole], bool(writes) or not is_kept)
