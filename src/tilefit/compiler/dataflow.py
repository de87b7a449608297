"""A module's note on what flows between its launches. docs/reference/formats.md has its keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

from tilefit.compiler.scheduled import Scheduled, origins_of
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Tensor, operands_of
from tilefit.schedule.memory import Block


def dataflow(graphs: Sequence[Scheduled]) -> object:
    """How the functions join the graphs is in the header already."""
    return list(map(_of_graph, graphs))


def _of_graph(scheduled: Scheduled) -> dict[str, object]:
    graph, memory = scheduled.graph, scheduled.memory
    tensors: dict[Tensor, int] = {}
    blocks: dict[Block, int] = {}

    def numbers(listed: Iterable[Tensor]) -> list[int]:
        return [tensors.setdefault(tensor, len(tensors)) for tensor in listed]

    def describe(tensor: Tensor) -> tuple[object, ...]:
        block = memory.blocks.get(tensor)
        number = block and blocks.setdefault(block, len(blocks))
        return repr(tensor), estimate(tensor.bytes), memory.places[tensor].region, number

    # A node without elements is not launched, so what it completes stands for its result.
    launched = Counter(step.nodes for step in scheduled.steps if not step.unless)
    idle = set(scheduled.launches).difference(launched)
    written: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if (node,) in idle and node.base:
            written[node.result] = written.get(node.base, node.base)
    before = list(accumulate((launched[nodes] for nodes in scheduled.launches), initial=0))
    return {
        "inputs": numbers(graph.inputs),
        "outputs": numbers(written.get(x, x) for x in graph.outputs),
        "launches": [
            (
                job.kernel.name,
                list(dict.fromkeys((at.op, at.line or at.name) for at in origins_of(nodes))),
                numbers(
                    written.get(x, x) for x in (*(n.result for n in nodes), *operands_of(nodes))
                ),
            )
            for nodes, job, *_, unless in scheduled.steps
            if not unless
        ],
        "tensors": list(map(describe, tensors)),
        "blocks": [
            (estimate(x.offset), estimate(x.size), before[x.first], before[x.last + 1])
            for x in blocks
        ],
    }
