"""From graphs to a module's contents: passes, kernels, memory and programs."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from tilefit.artifact.contents import Contents
from tilefit.compiler.build import Build, OverLimitError
from tilefit.compiler.observer import Observer
from tilefit.compiler.passes import FUSION_LIMITS, graph_passes
from tilefit.ir.address import volume
from tilefit.ir.control import Unit
from tilefit.ir.graph import Compute, Graph, Tensor
from tilefit.ir.index import Symbol
from tilefit.ir.printer import format_function, format_graph, format_program
from tilefit.ir.program import Entry, Launch, Program
from tilefit.ir.term import find
from tilefit.ir.verifier import verify_graph, verify_program
from tilefit.runtime import host, system
from tilefit.schedule.memory import Weights, plan_memory
from tilefit.schedule.nest import flatten
from tilefit.schedule.serial_nests import flatten_serial
from tilefit.targets import Target
from tilefit.targets.cpu import CpuTarget


def optimize(
    graph: Graph, target: Target, observer: Observer, most_fused: int = FUSION_LIMITS[0]
) -> Graph:
    passes = {"import": lambda graph: graph, **graph_passes(target, most_fused)}
    valid: set[Hashable] = set()
    for number, (name, run) in enumerate(passes.items()):
        observer.progress("Optimising the graph", 0.4 * number / len(passes))
        graph = run(graph)
        observer.dump(f"{number:02}-{name}.txt", partial(format_graph, graph))
        verify_graph(graph, valid)
    return graph


class _Scheduled:
    """A graph whose kernels are on their way through the back end."""

    def __init__(self, graph: Graph, build: Build, weights: Weights, observer: Observer) -> None:
        self.graph, self.observer = graph, observer
        self.requirements = (*graph.requirements, *build.requirements(graph))
        self.steps = []
        for number, node in enumerate(graph.nodes):
            observer.progress("Scheduling kernels", 0.4 + 0.6 * number / len(graph.nodes))
            nest, tensors = flatten(node) if isinstance(node, Compute) else flatten_serial(node)
            if volume(nest.axes) != 0:
                self.steps.append((build.job(nest, tensors), tensors, node.origins))
        self.memory = plan_memory(graph, weights)

    def program(self) -> Program:
        """Call this once the kernels are final."""
        graph, places, arena_bytes = self.graph, self.memory.places, self.memory.arena_bytes
        launches = [
            Launch(job.kernel, tuple(places[tensor] for tensor in tensors), origins)
            for job, tensors, origins in self.steps
        ]
        extents = [extent for tensor in graph.outputs for extent in tensor.shape]
        extents += [e for need in self.requirements for e in (need.violation, *need.extents)]
        for kernel in dict.fromkeys(launch.kernel for launch in launches):
            extents += [*kernel.symbols, kernel.task.extent, kernel.cycles]
        symbols = sorted(find(Symbol, *extents, arena_bytes), key=str)
        counts = (len(launch.arguments) + len(launch.kernel.symbols) for launch in launches)
        entry = Entry(
            tuple(symbols),
            len(graph.inputs),
            graph.outputs,
            self.requirements,
            arena_bytes,
            max(counts, default=0),
        )
        program = Program(entry, launches)
        self.observer.dump("program.txt", partial(format_program, program))
        verify_program(program)
        return program


def compile_unit(unit: Unit, target: Target, observer: Observer) -> Contents:
    """Where no plan makes a kernel fit, less is fused into it."""
    for most_fused in FUSION_LIMITS[:-1]:
        with suppress(OverLimitError):
            return _compile(unit, target, observer, most_fused)
    return _compile(unit, target, observer, FUSION_LIMITS[-1])


def _new_build(target: Target, observer: Observer) -> Build:
    """Only the schedules that are needed are imported."""
    if isinstance(target, CpuTarget):
        from tilefit.compiler.cpu import CpuBuild

        return CpuBuild(target, observer)
    from tilefit.compiler.gpu import GpuBuild

    return GpuBuild(target, observer)


def _compile(unit: Unit, target: Target, observer: Observer, most_fused: int) -> Contents:
    observer.dump("functions.txt", lambda: "".join(map(format_function, unit.functions)))
    build = _new_build(target, observer)
    weights, scheduled = Weights(build.alignment), []
    for number, graph in enumerate(unit.graphs):
        share = 0.5 / len(unit.graphs)
        part = observer.within(f"graph{number}", 0.2 + number * share, share)
        scheduled.append(
            _Scheduled(optimize(graph, target, part, most_fused), build, weights, part)
        )
    observer.progress("Packing weights", 0.7)
    packed = _gather(weights)
    jobs = list(dict.fromkeys(job for each in scheduled for job, _, _ in each.steps))
    for number, job in enumerate(jobs):
        observer.progress("Generating code", 0.8 + 0.2 * number / len(jobs))
        job.finish()
    return build.package(unit, [each.program() for each in scheduled], packed)


def _gather(weights: Weights) -> memoryview:
    """Folded constants are still views of the model's own. This is the one copy that packs them."""
    memory = system.allocate(weights.size)

    def copy(tensor: Tensor, offset: int) -> None:
        assert tensor.data is not None
        np.ndarray(tensor.data.shape, tensor.data.dtype, memory, offset)[...] = tensor.data

    with ThreadPoolExecutor(host.cpu_allowance()) as threads:
        list(threads.map(copy, weights.offsets, weights.offsets.values()))
    return memory.data.toreadonly()
