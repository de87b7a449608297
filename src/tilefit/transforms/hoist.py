"""Moves what is the same in every round of a loop to its prologue."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import replace

from tilefit.ir.control import Block, Call, Measure, Repeat, Step, Unit, While, blocks_of
from tilefit.ir.graph import Compute, Graph, Node, Tensor, graph_of, symbols_of
from tilefit.ir.index import Expr, Symbol
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import is_costly
from tilefit.ir.term import find, walk
from tilefit.transforms.batch_rounds import batch_rounds


def hoist_costly(unit: Unit) -> Unit:
    """Before fusion, which would join such a node to one that changes. Cheap ones fuse better."""

    def is_worth_storing(node: Node) -> bool:
        terms = walk(node.body) if isinstance(node, Compute) else None
        return terms is None or any(isinstance(x, Reduce) or is_costly(x) for x in terms)

    return _Hoister(unit, is_worth_storing, batches=True).unit()


def hoist_all(unit: Unit) -> Unit:
    """Once each node is a kernel. That takes the packing of operands out of loops."""
    return _Hoister(unit, lambda node: True, batches=False).unit()


def _extents(tensors: Iterable[Tensor]) -> list[Symbol]:
    return [n for tensor in tensors for n in tensor.shape if isinstance(n, Symbol)]


class _Hoister:
    def __init__(self, unit: Unit, is_worth: Callable[[Node], bool], *, batches: bool) -> None:
        self._old, self._is_worth, self._batches = unit, is_worth, batches
        self._graphs = list(unit.graphs)
        self._depths: dict[Symbol, int] = {}  # how many loops are around each one's definition

    def unit(self) -> Unit:
        functions = []
        for function in self._old.functions:
            self._depths = {}
            functions.append(replace(function, body=self._block(function.body, 0)))
        return replace(self._old, functions=functions, graphs=self._graphs)

    def _define(self, symbols: Iterable[Symbol], depth: int) -> None:
        for symbol in symbols:
            self._depths.setdefault(symbol, depth)

    def _block(self, block: Block, depth: int) -> Block:
        self._define(_extents(block.parameters), depth)
        return replace(block, steps=[self._step(step, depth) for step in block.steps])

    def _step(self, step: Step, depth: int) -> Step:
        inner = depth
        if isinstance(step, Repeat | While):
            inner += 1
            self._define([step.counter], inner)
        self._define([step.symbol] if isinstance(step, Measure) else _extents(step.results), depth)
        if blocks := {name: self._block(x, inner) for name, x in blocks_of(step).items()}:
            step = replace(step, **blocks)  # type: ignore[arg-type]
        return self._loop(step, depth) if isinstance(step, Repeat | While) else step

    def _loop(self, loop: Repeat | While, depth: int) -> Step:
        changing, prologue, steps = set(loop.body.defined), list(loop.prologue), []
        invariant = {symbol for symbol, defined in self._depths.items() if defined <= depth}
        for step in loop.body.steps:
            if isinstance(step, Call):
                graph = self._graphs[step.graph]
                if (
                    self._batches
                    and isinstance(loop, Repeat)
                    and isinstance(loop.count, int | Expr)
                ):
                    graph = batch_rounds(graph, loop.counter, loop.count, changing, invariant)
                once, each = self._split(graph, changing, invariant)
                if once.nodes or once.requirements:
                    prologue.append(Call(len(self._graphs), once.inputs, once.outputs))
                    self._graphs.append(once)
                    self._graphs[step.graph] = each
                    step = Call(step.graph, each.inputs, each.outputs)
                    changing.difference_update(once.outputs)
            steps.append(step)
        return replace(loop, body=replace(loop.body, steps=steps), prologue=prologue)

    def _split(
        self, graph: Graph, changing: Set[Tensor], invariant: set[Symbol]
    ) -> tuple[Graph, Graph]:
        """The part that runs once, and the part that runs in each round."""
        varying = {x for x in graph.inputs if x in changing}
        computed = set(graph.inputs)  # what is not, is for folding
        for node in graph.nodes:
            symbols = symbols_of(node)
            if not varying.isdisjoint(node.operands) or not invariant.issuperset(symbols):
                varying.add(node.result)
            if symbols or not computed.isdisjoint(node.operands):
                computed.add(node.result)
        bases = {node.base for node in graph.nodes}
        shared = computed - varying - bases
        moved = {x.result for x in graph.nodes if x.result in shared and self._is_worth(x)}
        outputs = (x for x in graph.outputs if x not in moved)
        fixed = [
            x
            for x in graph.requirements
            if invariant.issuperset(find(Symbol, x.violation, *x.extents))
        ]
        rest = [x for x in graph.requirements if x not in fixed]
        each = graph_of(outputs, [x for x in graph.nodes if x.result not in moved], rest)
        exported = dict.fromkeys(x for x in (*each.inputs, *graph.outputs) if x in moved)
        return graph_of(exported, graph.nodes, fixed), each
