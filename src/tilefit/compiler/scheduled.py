"""A graph whose kernels are on their way through the back end, and then its program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilefit.compiler.build import Build, Job
from tilefit.compiler.nest_pool import Renaming
from tilefit.compiler.observer import Observer
from tilefit.errors import Location, working_on
from tilefit.ir.address import volume
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Compute, Graph, Node, Tensor
from tilefit.ir.index import Symbol
from tilefit.ir.printer import format_program
from tilefit.ir.program import Entry, Launch, Place, Program
from tilefit.ir.term import find
from tilefit.ir.verifier import verify_program
from tilefit.schedule.joining import Group, join
from tilefit.schedule.memory import Weights, plan_memory
from tilefit.schedule.nest import Nest, flatten
from tilefit.schedule.serial_nests import flatten_serial
from tilefit.transforms.fuse import Fusion


class Step(NamedTuple):
    """A launch. Nodes with guarded plans have one for each, and just one of them runs."""

    nodes: tuple[Node, ...]
    job: Job
    tensors: list[Tensor]  # behind the kernel's parameters; the results come first
    nest: Nest
    renaming: Renaming  # of the symbols of the job's nest, to give this one
    unless: Tensor | None = None  # it runs in the place of the step before, if this flag is false

    def runs(self, symbols: Mapping[Symbol, int]) -> bool:
        guard = self.nest.guard
        return not guard or bool(evaluate(guard.condition, symbols))


def _alone(node: Node) -> Group:
    with working_on(node.origins):
        return Group(
            (node,), *(flatten(node) if isinstance(node, Compute) else flatten_serial(node))
        )


def origins_of(nodes: Sequence[Node]) -> tuple[Location, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


class Scheduled:
    """`graph` has the nodes in the order of their launches."""

    def __init__(
        self,
        graph: Graph,
        build: Build,
        weights: Weights,
        observer: Observer,
        limits: Fusion,
    ) -> None:
        self.observer = observer
        self.requirements = (*graph.requirements, *build.requirements(graph))

        def may_join(node: Node) -> bool:
            if not isinstance(node, Compute) or node.winograd_if or node in graph.donations:
                return False
            return not node.guard and limits.caps.keys().isdisjoint(node.origins)

        groups: list[Group] = []
        for group in join(graph, map(_alone, graph.nodes), limits, may_join):
            parts = [part.nest for part in group.parts]
            groups += group.parts if parts and build.options.prefers(parts, group.nest) else [group]
        self.launches = [group.nodes for group in groups]
        self.graph = replace(graph, nodes=[node for nodes in self.launches for node in nodes])
        self.steps: list[Step] = []
        for number, group in enumerate(groups):
            observer.progress("Scheduling kernels", number / len(groups))
            with working_on(origins_of(group.nodes)):
                self._add(group, build)
                if isinstance(node := group.nodes[0], Compute) and node.winograd_if:
                    direct = replace(node, allows_winograd=False, winograd_if=None)
                    self._add(_alone(direct), build, unless=node.winograd_if)
        self.memory = plan_memory(graph, weights, self.launches)

    def _add(self, group: Group, build: Build, unless: Tensor | None = None) -> None:
        for case in build.planner.specialize(group.nest) if volume(group.nest.axes) != 0 else ():
            first, renaming = build.nest_pool.canonical(case)
            job = build.job(first, group.tensors)
            self.steps.append(Step(group.nodes, job, group.tensors, case, renaming, unless))

    def _condition(self, node: Node, unless: Tensor | None) -> tuple[Place, bool] | None:
        flag = unless or (node.winograd_if if isinstance(node, Compute) else None)
        return (self.memory.places[flag], not unless) if flag else None

    def program(self) -> Program:
        """Call this once the kernels are final."""
        graph, places, arena_bytes = self.graph, self.memory.places, self.memory.arena_bytes
        launches = [
            Launch(
                job.kernel,
                tuple(places[x] for x in tensors),
                origins_of(nodes),
                nodes[0] in graph.donations,
                renaming,
                self._condition(nodes[0], unless),
            )
            for nodes, job, tensors, _, renaming, unless in self.steps
        ]
        extents = [extent for tensor in graph.outputs for extent in tensor.shape]
        extents += [e for need in self.requirements for e in (need.violation, *need.extents)]
        for launch in launches:
            formulas = launch.kernel.task.extent, launch.kernel.condition, launch.kernel.cycles
            extents += [*launch.symbols, *map(launch.renamed, formulas)]
        symbols = sorted(find(Symbol, *extents, arena_bytes), key=str)
        counts = (len(launch.arguments) + len(launch.kernel.symbols) for launch in launches)
        entry = Entry(
            tuple(symbols),
            len(graph.inputs),
            graph.outputs,
            self.requirements,
            arena_bytes,
            max(counts, default=0),
            donations=tuple(graph.donations.values()),
        )
        program = Program(entry, launches)
        self.observer.dump("program.txt", partial(format_program, program))
        verify_program(program)
        return program
