"""A graph whose kernels are on their way through the back end, and then its program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilefit.compiler.build import Build, Job
from tilefit.compiler.observer import Observer
from tilefit.compiler.sharing import Renaming
from tilefit.errors import working_on
from tilefit.ir.address import volume
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Compute, Graph, Node, Tensor
from tilefit.ir.index import Symbol
from tilefit.ir.printer import format_program
from tilefit.ir.program import Entry, Launch, Place, Program
from tilefit.ir.term import find
from tilefit.ir.verifier import verify_program
from tilefit.schedule.memory import Weights, plan_memory
from tilefit.schedule.nest import Nest, flatten
from tilefit.schedule.serial_nests import flatten_serial


class Step(NamedTuple):
    """A launch. A node with guarded plans has one for each, and just one of them runs."""

    node: Node
    job: Job
    tensors: list[Tensor]  # behind the kernel's parameters; the result comes first
    nest: Nest
    renaming: Renaming  # of the symbols of the job's nest, to give this one
    unless: Tensor | None = None  # it runs in the place of the step before, if this flag is false

    def runs(self, symbols: Mapping[Symbol, int]) -> bool:
        guard = self.nest.guard
        return not guard or bool(evaluate(guard.condition, symbols))


class Scheduled:
    def __init__(self, graph: Graph, build: Build, weights: Weights, observer: Observer) -> None:
        self.graph, self.observer = graph, observer
        self.requirements = (*graph.requirements, *build.requirements(graph))
        self.steps: list[Step] = []
        for number, node in enumerate(graph.nodes):
            observer.progress("Scheduling kernels", number / len(graph.nodes))
            with working_on(node.origins):
                self._add(node, build)
                if isinstance(node, Compute) and node.winograd_if:
                    direct = replace(node, allows_winograd=False, winograd_if=None)
                    self._add(direct, build, unless=node.winograd_if)
        self.memory = plan_memory(graph, weights)

    def _add(self, node: Node, build: Build, unless: Tensor | None = None) -> None:
        nest, tensors = flatten(node) if isinstance(node, Compute) else flatten_serial(node)
        for case in build.planner.cases(nest) if volume(nest.axes) != 0 else ():
            first, renaming = build.originals.of(case)
            job = build.job(first, tensors)
            self.steps.append(Step(node, job, tensors, case, renaming, unless))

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
                node.origins,
                node in graph.donations,
                renaming,
                self._condition(node, unless),
            )
            for node, job, tensors, _, renaming, unless in self.steps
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
