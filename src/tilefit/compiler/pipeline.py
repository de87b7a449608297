"""From graphs to a module's contents: passes, kernels, memory and programs."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import numpy as np

from tilefit.artifact.contents import Contents
from tilefit.backends.cpu.codegen import assemble, entry_module, pool_module
from tilefit.backends.cpu.objects import read_object
from tilefit.compiler.fitting import KernelJobs, OverLimitError
from tilefit.compiler.observer import Observer
from tilefit.compiler.package import package
from tilefit.compiler.passes import FUSION_LIMITS, graph_passes
from tilefit.ir.address import volume
from tilefit.ir.control import Unit
from tilefit.ir.graph import Compute, Graph
from tilefit.ir.index import Symbol
from tilefit.ir.printer import format_function, format_graph, format_program
from tilefit.ir.program import Entry, Launch, Program
from tilefit.ir.term import find
from tilefit.ir.verifier import verify_graph, verify_program
from tilefit.runtime import abi, system
from tilefit.schedule.memory import Weights, plan_memory
from tilefit.schedule.nest import flatten
from tilefit.schedule.serial_nests import flatten_serial
from tilefit.targets.cpu import CpuTarget


def optimize(
    graph: Graph, target: CpuTarget, observer: Observer, most_fused: int = FUSION_LIMITS[0]
) -> Graph:
    passes = {"import": lambda graph: graph, **graph_passes(target, most_fused)}
    for number, (name, run) in enumerate(passes.items()):
        observer.progress("Optimising the graph", 0.4 * number / len(passes))
        graph = run(graph)
        observer.dump(f"{number:02}-{name}.txt", partial(format_graph, graph))
        verify_graph(graph)
    return graph


class _Scheduled:
    """A graph whose kernels are on their way through LLVM."""

    def __init__(
        self, graph: Graph, jobs: KernelJobs, weights: Weights, observer: Observer
    ) -> None:
        self.graph, self.observer = graph, observer
        self.steps = []
        for number, node in enumerate(graph.nodes):
            observer.progress("Scheduling kernels", 0.4 + 0.6 * number / len(graph.nodes))
            nest, tensors = flatten(node) if isinstance(node, Compute) else flatten_serial(node)
            if volume(nest.axes) != 0:
                self.steps.append((jobs.job(nest), tensors, node.origins))
        self.memory = plan_memory(graph, weights)

    def program(self) -> Program:
        """Call this once the kernels are final."""
        graph, places, arena_bytes = self.graph, self.memory.places, self.memory.arena_bytes
        launches = [
            Launch(job.kernel, tuple(places[tensor] for tensor in tensors), origins)
            for job, tensors, origins in self.steps
        ]
        extents = [extent for tensor in graph.outputs for extent in tensor.shape]
        extents += [e for need in graph.requirements for e in (need.violation, *need.extents)]
        for kernel in dict.fromkeys(launch.kernel for launch in launches):
            extents += [*kernel.symbols, kernel.task.extent, kernel.cycles]
        symbols = sorted(find(Symbol, *extents, arena_bytes), key=str)
        counts = (len(launch.arguments) + len(launch.kernel.symbols) for launch in launches)
        entry = Entry(
            tuple(symbols),
            len(graph.inputs),
            graph.outputs,
            tuple(graph.requirements),
            arena_bytes,
            max(counts, default=0),
        )
        program = Program(entry, launches)
        self.observer.dump("program.txt", partial(format_program, program))
        verify_program(program)
        return program


def compile_unit(unit: Unit, target: CpuTarget, observer: Observer) -> Contents:
    """Where no plan makes a kernel fit, less is fused into it."""
    for most_fused in FUSION_LIMITS[:-1]:
        with suppress(OverLimitError):
            return _compile(unit, target, observer, most_fused)
    return _compile(unit, target, observer, FUSION_LIMITS[-1])


def _compile(unit: Unit, target: CpuTarget, observer: Observer, most_fused: int) -> Contents:
    observer.dump("functions.txt", lambda: "".join(map(format_function, unit.functions)))
    code = {"pool": assemble(pool_module(target), target)}
    jobs, weights, scheduled = KernelJobs(target, observer), Weights(), []
    for number, graph in enumerate(unit.graphs):
        share = 0.5 / len(unit.graphs)
        part = observer.within(f"graph{number}", 0.2 + number * share, share)
        scheduled.append(_Scheduled(optimize(graph, target, part, most_fused), jobs, weights, part))
    observer.progress("Packing weights", 0.7)
    packed = _gather(weights)
    objects = jobs.finish(observer.within("", 0.8, 0.2))
    programs = [each.program() for each in scheduled]
    for number, program in enumerate(programs):
        name = abi.entry_name(number)
        code[name] = assemble(entry_module(program, name, target), target)
    objects |= {name: read_object(future.result()) for name, future in code.items()}
    return package(unit, programs, objects, packed, target)


def _gather(weights: Weights) -> memoryview:
    """Folded constants are still views of the model's own. This is the one copy that packs them."""
    memory = system.allocate(weights.size)
    for tensor, offset in weights.offsets.items():
        assert tensor.data is not None
        np.ndarray(tensor.data.shape, tensor.data.dtype, memory, offset)[...] = tensor.data
    return memory.data.toreadonly()
