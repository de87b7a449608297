"""Cuts what a builder has collected into graphs, wherever a control step stands between nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tilefit.ir.control import Block, Branch, Call, Measure, Number, Repeat, Step, While, blocks_of
from tilefit.ir.evaluation import estimate
from tilefit.ir.frozen import frozen
from tilefit.ir.graph import (
    Compute,
    Graph,
    Load,
    Node,
    Requirement,
    Tensor,
    graph_of,
    needed_by,
    symbols_of,
)
from tilefit.ir.index import Index, Symbol
from tilefit.ir.scalar import Dynamic
from tilefit.ir.term import find


@dataclass
class BasicBlock:
    """The nodes between two control steps. `checks` are computed for the faults they may report."""

    nodes: list[Node] = field(default_factory=list)
    requirements: dict[Index, Requirement] = field(default_factory=dict)
    checks: list[Tensor] = field(default_factory=list)


@frozen
class OpenBlock(Block):
    """A block whose nodes are not yet graphs. `basic_blocks[n]` comes before `steps[n]`."""

    steps: list[Step]
    basic_blocks: Sequence[BasicBlock] = ()


def _is_whole_view(node: Node) -> bool:
    if not (isinstance(node, Compute) and node.is_plain and isinstance(node.body, Load)):
        return False
    source, result = node.body.tensor, node.result
    is_whole = source.dtype is result.dtype and estimate(result.size) >= estimate(source.size)
    return is_whole and not find(Dynamic, node.body)


class Cutter:
    """Goes from the results back, so it knows what later steps need of each basic block.

    Each graph gets its own copy of the views that it reads, and of what follows from constants, so
    that its passes see through them.
    """

    def __init__(self, graphs: list[Graph]) -> None:
        self.graphs = graphs
        self.wanted: set[Tensor | Symbol] = set()
        self.constant: set[Tensor] = set()
        self.copied: dict[Tensor, tuple[int, Node]] = {}
        self.has_branches = False

    def function(self, body: OpenBlock) -> Block:
        if body.steps:
            self._survey(body)
        block = self._block(body)
        if block.steps and isinstance(last := block.steps[-1], Call):
            self.graphs[last.graph] = replace(self.graphs[last.graph], is_last=True)
        return block

    def _survey(self, block: Block) -> None:
        assert isinstance(block, OpenBlock)
        for basic_block, step in zip(block.basic_blocks, [*block.steps, None], strict=True):
            for node in basic_block.nodes:
                if all(x.is_constant or x in self.constant for x in node.operands):
                    self.constant.add(node.result)
                if node.result in self.constant or _is_whole_view(node):
                    self.copied[node.result] = len(self.copied), node
            self.has_branches |= isinstance(step, Branch)
            for inner in blocks_of(step).values() if step else ():
                self._survey(inner)

    def _want(self, values: Iterable[Number]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self.wanted.add(value)
            self.wanted.update(
                find(Symbol, *(value.shape if isinstance(value, Tensor) else [value]))
            )

    def _block(self, block: Block) -> Block:
        assert isinstance(block, OpenBlock)
        self._want(block.results)
        self._want(extent for tensor in block.parameters for extent in tensor.shape)
        steps = self._call(block.basic_blocks[-1])
        for basic_block, step in reversed(list(zip(block.basic_blocks, block.steps, strict=False))):
            steps.append(self._step(step))
            steps += self._call(basic_block)
        return Block(block.parameters, steps[::-1], block.results)

    def _step(self, step: Step) -> Step:
        match step:
            case Measure(source):
                self._want([source])
            case Branch(condition):
                self._want([condition])
                step = self._without_unused_results(step)
            case Repeat(count, _, initial):
                self._want([count, *initial])
            case While(_, initial):
                self._want(initial)
        blocks = {name: self._block(inner) for name, inner in reversed(blocks_of(step).items())}
        return replace(step, **blocks)  # type: ignore[arg-type]

    def _without_unused_results(self, branch: Branch) -> Branch:
        def is_used(result: Tensor, first: Tensor, second: Tensor) -> bool:
            extents = zip(result.shape, first.shape, second.shape, strict=True)
            bound = (own for own, one, other in extents if own not in (one, other))
            return not self.wanted.isdisjoint([result, *bound])

        sides = branch.then, branch.otherwise
        used = list(map(is_used, branch.results, *(side.results for side in sides)))

        def kept(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(result for result, stays in zip(results, used, strict=True) if stays)

        then, otherwise = (replace(side, results=kept(side.results)) for side in sides)
        return Branch(branch.condition, then, otherwise, kept(branch.results))

    def _call(self, basic_block: BasicBlock) -> list[Step]:
        outputs = (
            *(x.result for x in basic_block.nodes if x.result in self.wanted),
            *basic_block.checks,
        )
        if not outputs and not basic_block.requirements:
            return []
        nodes = needed_by(outputs, basic_block.nodes)
        graph = graph_of(outputs, [*self._copies(nodes), *nodes], basic_block.requirements.values())
        self.wanted.update(graph.inputs)
        if self.has_branches:
            self.wanted.update(*map(symbols_of, graph.nodes))
            self._want(n for need in graph.requirements for n in (need.violation, *need.extents))
        self.graphs.append(graph)
        return [Call(len(self.graphs) - 1, graph.inputs, outputs)]

    def _copies(self, nodes: list[Node]) -> list[Node]:
        seen, pending, copies = {node.result for node in nodes}, list(nodes), []
        while pending:
            for operand in pending.pop().operands:
                if operand not in seen and operand in self.copied:
                    seen.add(operand)
                    copies.append(self.copied[operand])
                    pending.append(self.copied[operand][1])
        return [node for _, node in sorted(copies)]
