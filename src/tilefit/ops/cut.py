"""Cuts what a builder has collected into graphs, wherever a control step stands between nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilefit.ir.control import Block, Branch, Call, Measure, Repeat, Step, Tensors, While
from tilefit.ir.graph import Graph, Node, Requirement, Tensor, needed_by
from tilefit.ir.index import Index


@dataclass
class Straight:
    """The nodes between two control steps. `checks` are computed for the faults they may report."""

    nodes: list[Node] = field(default_factory=list)
    requirements: dict[Index, Requirement] = field(default_factory=dict)
    checks: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class OpenBlock(Block):
    """A block whose nodes are not yet graphs. `runs[n]` comes before `steps[n]`."""

    runs: Sequence[Straight] = ()


class Cutter:
    """Goes from the results back, so it knows what later steps need of each run of nodes."""

    def __init__(self, nodes: Sequence[Node], graphs: list[Graph]) -> None:
        self.graphs = graphs
        self.wanted: dict[Tensor, None] = {}
        # Each graph gets its own copy of what follows from constants, so that it can fold that.
        self.standalone: dict[Tensor, Node] = {}
        for node in nodes:
            if all(x.data is not None or x in self.standalone for x in node.operands):
                self.standalone[node.result] = node

    def _want(self, tensors: Sequence[Tensor]) -> None:
        self.wanted |= dict.fromkeys(tensors)

    def block(self, block: Block) -> Block:
        assert isinstance(block, OpenBlock)
        self._want(block.results)
        steps = self._call(block.runs[-1])
        for run, step in reversed(list(zip(block.runs, block.steps, strict=False))):
            steps.append(self._step(step))
            steps += self._call(run)
        return Block(block.parameters, steps[::-1], block.results)

    def _step(self, step: Step) -> Step:
        match step:
            case Measure(source):
                self._want([source])
            case Branch(condition, then, otherwise):
                self._want([condition])
                return replace(step, then=self.block(then), otherwise=self.block(otherwise))
            case Repeat(count, _, initial, body):
                self._want([count, *initial])
                return replace(step, body=self.block(body))
            case While(initial, test, body):
                self._want(initial)
                return replace(step, body=self.block(body), test=self.block(test))
        return step

    def _call(self, run: Straight) -> list[Step]:
        own = dict.fromkeys(node.result for node in run.nodes)
        outputs: Tensors = (*(tensor for tensor in self.wanted if tensor in own), *run.checks)
        if not outputs and not run.requirements:
            return []
        borrowed = [node for tensor, node in self.standalone.items() if tensor not in own]
        nodes = needed_by(outputs, [*borrowed, *run.nodes])
        defined = {node.result for node in nodes}
        operands = (x for node in nodes for x in node.operands)
        inputs = tuple(dict.fromkeys(x for x in operands if x.data is None and x not in defined))
        self._want(inputs)
        self.graphs.append(Graph(inputs, outputs, nodes, list(run.requirements.values())))
        return [Call(len(self.graphs) - 1, inputs, outputs)]
