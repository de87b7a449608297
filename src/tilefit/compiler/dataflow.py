"""A module's note on what flows between its launches."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.compiler.scheduled import Scheduled
from tilefit.ir.control import Unit


def dataflow(unit: Unit, graphs: Sequence[Scheduled]) -> object:
    return [[step.job.kernel.name for step in graph.steps] for graph in graphs]
