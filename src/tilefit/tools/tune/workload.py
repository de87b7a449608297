"""Which kernels a call launches, how often, at what sizes and on what operands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tilefit.compiler.build import Job
from tilefit.compiler.isolate import isolated
from tilefit.compiler.pipeline import Compiled
from tilefit.compiler.scheduled import Step
from tilefit.ir.address import volume
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Compute, Graph, Node, Tensor, copy_of, operands_of
from tilefit.ir.index import Symbol
from tilefit.ir.scalar import Checked, Dynamic
from tilefit.ir.term import find
from tilefit.runtime.control import run_function
from tilefit.runtime.session import checked_arguments
from tilefit.schedule.digest import digest
from tilefit.schedule.nest import Nest
from tilefit.tools.calling import Call
from tilefit.tools.tune.harness import Harness, Symbols

_PATTERN = 65_521  # random values repeat after so many, which no extent is likely to divide


class _GraphCall(NamedTuple):
    operands: Sequence[Any]
    symbols: Symbols


@dataclass
class Workload:
    """A kernel, with all that it takes to run it alone."""

    digest: str
    job: Job
    nest: Nest  # the job's may have other names for the extents
    nodes: tuple[Node, ...]
    graph: Graph
    symbols: Symbols
    launches: int = 0
    real: dict[Tensor, Array] = field(default_factory=dict)  # operands as the model made them

    def operands(self) -> list[Array]:
        """Made on demand, since those of all kernels together may not fit the memory."""
        generator = np.random.default_rng(0)
        return [
            self.real[x] if x in self.real else _random(x, self.symbols, generator)
            for x in self.graph.inputs
        ]


def _random(tensor: Tensor, symbols: Symbols, generator: np.random.Generator) -> Array:
    """Floats are positive, so that roots and logarithms of them leave something to compare."""
    dtype, shape = tensor.dtype, tuple(evaluate(extent, symbols) for extent in tensor.shape)
    if dtype.is_float:
        values: Array = generator.uniform(0.1, 1, _PATTERN)
    else:
        values = generator.integers(100 if dtype.width >= 8 else 2, size=_PATTERN)
    return np.resize(values.astype(dtype.numpy), shape)


def _unconditional(node: Node) -> Node:
    return replace(node, winograd_if=None) if isinstance(node, Compute) else node


def _run_once(call: Call, harness: Harness) -> tuple[dict[int, _GraphCall], Counter[int]]:
    """The last call of each graph, and how many there were."""
    module, header = call.module, call.module.header
    calls: dict[int, _GraphCall] = {}
    counts: Counter[int] = Counter()

    def run_graph(number: int, operands: Sequence[Any], known: Mapping[Symbol, int]) -> Any:
        harness.deadline.check()
        calls[number] = _GraphCall(operands, dict(known))
        counts[number] += 1
        return module.graph(number)(operands, calls[number].symbols)

    arrays = checked_arguments(header, call.function, call.inputs)
    run_function(header.functions[call.function].body, arrays, run_graph)
    return calls, counts


def _computed(workload: Workload) -> list[Tensor]:
    return [x for x in operands_of(workload.nodes) if x.data is None]


def _fetch_operands(
    graph: Graph, call: _GraphCall, workloads: list[Workload], harness: Harness
) -> None:
    """Runs the graph as far as these kernels, with a copy of each operand as a result."""
    copies = {
        each.nodes[0]: [copy_of(x, each.nodes[0].origins) for x in _computed(each)]
        for each in workloads
    }
    outputs = tuple(copy.result for listed in copies.values() for copy in listed)
    if not outputs:
        return
    nodes = (new for node in graph.nodes for new in (*copies.get(node, ()), node))
    probe = Graph(graph.inputs, outputs, []).with_nodes(nodes)
    results = iter(harness.load([probe], {}).graph(0)(call.operands, call.symbols))
    for each in workloads:
        each.real = {x: np.asarray(next(results)) for x in _computed(each)}


def _needs_real_operands(step: Step) -> bool:
    """Random indices may be out of range.

    A block contraction reads integers as floats. Random ones would be subnormal, and so slow.
    """
    nest = step.job.nest
    if nest.family == "block_contraction":
        return True
    return bool(find(Dynamic, nest.store, nest.body) or find(Checked, nest.store, nest.body))


def workloads_of(compiled: Compiled, harness: Harness, whole: Call) -> list[Workload]:
    calls, counts = _run_once(whole, harness)
    digests = {job: digest(job.nest) for job in compiled.first_steps}
    workloads: dict[str, Workload] = {}
    for number, call in calls.items():
        scheduled, exacting = compiled.graphs[number], []
        for step in (step for step in scheduled.steps if not step.unless):
            if evaluate(volume(step.nest.axes), call.symbols) == 0 or not step.runs(call.symbols):
                continue
            if (key := digests[step.job]) not in workloads:
                graph = isolated(list(map(_unconditional, step.nodes)))
                nest = step.nest.with_pages([x.is_paged for x in step.job.nest.buffers])
                workloads[key] = Workload(key, step.job, nest, step.nodes, graph, call.symbols)
                if _needs_real_operands(step):
                    exacting.append(workloads[key])
            workloads[key].launches += counts[number]
        _fetch_operands(scheduled.graph, call, exacting, harness)
    return list(workloads.values())
