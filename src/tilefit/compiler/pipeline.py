"""From a graph to a module's contents: passes, kernels, memory, the program, and linking."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np

from tilefit.artifact.contents import Contents, Header, KernelReport
from tilefit.backends.cpu.codegen import assemble, entry_module, pool_module
from tilefit.backends.cpu.link import link
from tilefit.backends.cpu.objects import ObjectFile, read_object
from tilefit.compiler.fitting import KernelJob, limit_error
from tilefit.compiler.observer import Observer
from tilefit.compiler.passes import graph_passes
from tilefit.ir.address import volume
from tilefit.ir.graph import Graph, Tensor
from tilefit.ir.index import Index
from tilefit.ir.printer import format_graph, format_program
from tilefit.ir.program import Launch, Port, Program, Signature
from tilefit.ir.verifier import verify_graph, verify_program
from tilefit.runtime import abi, system
from tilefit.schedule.memory import MemoryPlan, plan_memory
from tilefit.schedule.nest import Nest, flatten
from tilefit.targets.cpu import CpuTarget
from tilefit.version import __version__

_MOST_SOURCES = 32


def optimize(graph: Graph, target: CpuTarget, observer: Observer) -> Graph:
    passes = {"import": lambda graph: graph, **graph_passes(target)}
    for number, (name, run) in enumerate(passes.items()):
        observer.progress("Optimising the graph", 0.2 + 0.2 * number / len(passes))
        graph = run(graph)
        observer.dump(f"{number:02}-{name}.txt", partial(format_graph, graph))
        verify_graph(graph)
    return graph


def compile_graph(graph: Graph, target: CpuTarget, observer: Observer) -> Contents:
    pool = assemble(pool_module(target), target)
    graph = optimize(graph, target, observer)

    jobs: dict[Nest, KernelJob] = {}
    steps = []
    for number, node in enumerate(graph.nodes):
        observer.progress("Scheduling kernels", 0.4 + 0.3 * number / len(graph.nodes))
        if volume(node.axes) != 0:
            nest, tensors = flatten(node)
            if nest not in jobs:
                jobs[nest] = KernelJob(f"{nest.family}_{len(jobs)}", nest, target, observer)
            steps.append((jobs[nest], tensors, node.origins))

    observer.progress("Packing weights", 0.7)
    memory = plan_memory(graph)
    weights = _gather_weights(memory)

    objects: dict[str, ObjectFile] = {}
    for number, job in enumerate(jobs.values()):
        observer.progress("Generating code", 0.8 + 0.2 * number / len(jobs))
        objects[job.kernel.name] = job.finish()
    launches = [
        Launch(job.kernel, tuple(memory.places[tensor] for tensor in tensors), origins)
        for job, tensors, origins in steps
    ]
    program = Program(_signature(graph, memory.arena_bytes), launches)
    observer.dump("program.txt", partial(format_program, program))
    verify_program(program)
    objects["entry"] = read_object(assemble(entry_module(program, target), target).result())
    objects["pool"] = read_object(pool.result())
    return _package(program, objects, weights, target)


def _gather_weights(memory: MemoryPlan) -> memoryview:
    """Folded constants are still views of the model's own. This is the one copy that packs them."""
    weights = system.allocate(memory.weight_bytes)
    for offset, data in memory.weights:
        np.ndarray(data.shape, data.dtype, weights, offset)[...] = data
    return weights.data.toreadonly()


def _signature(graph: Graph, arena_bytes: Index) -> Signature:
    def ports(tensors: dict[str, Tensor]) -> tuple[Port, ...]:
        return tuple(Port(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())

    inputs, outputs = ports(graph.inputs), ports(graph.outputs)
    return Signature(graph.names, inputs, outputs, tuple(graph.requirements), arena_bytes)


def _reports(program: Program, frames: dict[str, int]) -> list[KernelReport]:
    launches: defaultdict[str, list[Launch]] = defaultdict(list)
    for launch in program.launches:
        launches[launch.kernel.name].append(launch)
    reports = []
    for name, frame in frames.items():
        if name not in launches:
            reports.append(
                KernelReport(name, "entry" if name.startswith(abi.ENTRY) else "thread pool", frame)
            )
            continue
        first, count = launches[name][0], len(launches[name])
        sources = tuple(origin.label for origin in first.origins[:_MOST_SOURCES])
        kernel = first.kernel
        reports.append(
            KernelReport(
                name, kernel.plan, frame, kernel.fallback, kernel.scratch_bytes, count, sources
            )
        )
    return reports


def _package(
    program: Program, objects: dict[str, ObjectFile], weights: memoryview, target: CpuTarget
) -> Contents:
    frames = {name: size for file in objects.values() for name, size in file.frames.items()}
    for name, frame in frames.items():
        if frame > target.stack_limit:
            raise limit_error(name, frame, target)
    image, functions = link(list(objects.values()))
    header = Header(
        producer=f"tilefit {__version__}",
        target=target.name,
        architecture=target.architecture,
        features=target.features,
        limits={"shared": None, "stack": target.stack_limit},
        abi=abi.VERSION,
        symbols={abi.WORKER: functions[abi.WORKER]},
        signatures=(program.signature,),
        entries=(functions[abi.ENTRY],),
        kernels=tuple(_reports(program, frames)),
    )
    return Contents(header, image, {f"{n}.o": file.content for n, file in objects.items()}, weights)
