"""From graphs to a module's contents: passes, kernels, memory and programs."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tilefit.artifact.choices import Choices
from tilefit.artifact.contents import Contents
from tilefit.artifact.notes import encode_note
from tilefit.compiler.build import Build, Job, OverLimitError
from tilefit.compiler.dataflow import dataflow
from tilefit.compiler.observer import Observer
from tilefit.compiler.passes import FUSION_LIMITS, graph_passes
from tilefit.compiler.scheduled import Scheduled, Step
from tilefit.compiler.steering import Steering
from tilefit.errors import working_on
from tilefit.export.model import model_of
from tilefit.ir.control import Unit
from tilefit.ir.graph import Graph, Tensor
from tilefit.ir.printer import format_function, format_graph
from tilefit.ir.verifier import verify_graph
from tilefit.runtime import system
from tilefit.runtime.allowance import cpu_allowance
from tilefit.schedule.memory import Weights
from tilefit.targets import Target
from tilefit.targets.cpu import CpuTarget
from tilefit.transforms.donate import donate
from tilefit.transforms.hoist import hoist_all, hoist_costly


def optimize(
    graph: Graph, target: Target, observer: Observer, most_fused: int = FUSION_LIMITS[0]
) -> Graph:
    passes = {"import": lambda graph: graph, **graph_passes(target, most_fused)}
    valid: set[Hashable] = set()
    for number, (name, run) in enumerate(passes.items()):
        observer.progress("Optimising the graph", number / len(passes))
        graph = run(graph)
        observer.dump(f"{number:02}-{name}.txt", partial(format_graph, graph))
        verify_graph(graph, valid)
    return graph


def optimize_unit(unit: Unit, target: Target, observer: Observer, most_fused: int) -> Unit:
    unit = hoist_costly(unit)
    parts = (_part(observer, n, len(unit.graphs), 0.2, 0.2) for n in range(len(unit.graphs)))
    graphs = [
        optimize(x, target, part, most_fused) for x, part in zip(unit.graphs, parts, strict=True)
    ]
    return donate(hoist_all(replace(unit, graphs=graphs)))


def _part(observer: Observer, graph: int, graphs: int, start: float, share: float) -> Observer:
    return observer.within(f"graph{graph}", start + share * graph / graphs, share / graphs)


class Compiled(NamedTuple):
    contents: Contents
    unit: Unit  # as it was optimised
    graphs: list[Scheduled]
    most_fused: int | None  # None if the graphs were optimised already

    @property
    def first_steps(self) -> dict[Job, Step]:
        return _first_steps(self.graphs)


def compile_steered(unit: Unit, target: Target, observer: Observer, steering: Steering) -> Compiled:
    """Where no plan makes a kernel fit, less is fused into it."""
    problem = None
    for most_fused in FUSION_LIMITS[:-1]:
        try:
            return _compile(unit, target, observer, steering, most_fused, problem)
        except OverLimitError as error:
            problem = problem or str(error)
    return _compile(unit, target, observer, steering, FUSION_LIMITS[-1], problem)


def compile_unit(unit: Unit, target: Target, observer: Observer) -> Contents:
    return compile_steered(unit, target, observer, Steering(target)).contents


def compile_optimized(
    graphs: list[Graph],
    target: Target,
    steering: Steering | None = None,
    observer: Observer | None = None,
) -> Contents:
    """A module of these graphs just as they are, with no function that calls them."""
    return _compile(
        Unit([], graphs), target, observer or Observer(), steering or Steering(target)
    ).contents


def _new_build(target: Target, observer: Observer, steering: Steering) -> Build:
    """Only the schedules that are needed are imported."""
    if isinstance(target, CpuTarget):
        from tilefit.compiler.cpu import CpuBuild

        return CpuBuild(target, observer, steering)
    from tilefit.compiler.gpu import GpuBuild

    return GpuBuild(target, observer, steering)


def _first_steps(graphs: list[Scheduled]) -> dict[Job, Step]:
    steps: dict[Job, Step] = {}
    for step in (step for each in graphs for step in each.steps):
        steps.setdefault(step.job, step)
    return steps


def _compile(
    unit: Unit,
    target: Target,
    observer: Observer,
    steering: Steering,
    most_fused: int | None = None,
    less_fused: str | None = None,
) -> Compiled:
    build = _new_build(target, observer, steering)
    build.check(unit)
    if most_fused is not None:
        unit = optimize_unit(unit, target, observer, most_fused)
    observer.dump("functions.txt", lambda: "".join(map(format_function, unit.functions)))
    weights = Weights(build.alignment)
    scheduled = [
        Scheduled(graph, build, weights, _part(observer, number, len(unit.graphs), 0.4, 0.3))
        for number, graph in enumerate(unit.graphs)
    ]
    observer.progress("Packing weights", 0.7)
    packed = _gather(weights)
    first_steps = _first_steps(scheduled)
    # Made now, while the workers generate code.
    explained = first_steps if steering.explains else {}
    models = {job.kernel.name: model_of(step.node) for job, step in explained.items()}
    choices: Choices = {"kernels": {}, "less_fused": less_fused}
    for number, (job, step) in enumerate(first_steps.items()):
        observer.progress("Generating code", 0.8 + 0.2 * number / len(first_steps))
        with working_on(step.node.origins):
            job.finish()
            if job in explained:
                choices["kernels"][job.kernel.name] = job.chooser.choice()
    contents = build.package(unit, [each.program() for each in scheduled], packed)
    steering.review(first_steps)
    notes = {"choices": choices, "dataflow": dataflow(scheduled), "models": models}
    encoded = {topic: encode_note(note) for topic, note in notes.items()}
    return Compiled(replace(contents, notes=encoded), unit, scheduled, most_fused)


def _gather(weights: Weights) -> memoryview:
    """Folded constants are still views of the model's own. This is the one copy that packs them."""
    memory = system.allocate(weights.size)

    def copy(tensor: Tensor, offset: int) -> None:
        assert tensor.data is not None
        np.ndarray(tensor.data.shape, tensor.data.dtype, memory, offset)[...] = tensor.data

    with ThreadPoolExecutor(cpu_allowance()) as threads:
        list(threads.map(copy, weights.offsets, weights.offsets.values()))
    return memory.data.toreadonly()
