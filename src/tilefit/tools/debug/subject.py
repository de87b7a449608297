"""A model compiled so that it runs whole, or a kernel at a time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilefit.compiler.isolate import isolated
from tilefit.compiler.observer import Observer
from tilefit.compiler.passes import graph_passes
from tilefit.compiler.pipeline import compile_optimized, compile_steered
from tilefit.compiler.scheduled import Step
from tilefit.compiler.steering import Steering
from tilefit.ir.control import Unit
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Node, Tensor
from tilefit.ir.kernel import Kernel
from tilefit.loading import open_module
from tilefit.reference.deferred import value_of
from tilefit.reference.interpreter import Arrays, RunNode, Symbols
from tilefit.runtime.parameters import Parameters
from tilefit.targets import Target


class Subject:
    """A nest always gives the same code, so a kernel alone is the one that the module has."""

    def __init__(self, unit: Unit, target: Target, steering: Steering, observer: Observer) -> None:
        whole = compile_steered(unit, target, observer, steering)
        assert whole.most_fused is not None
        self.imported, self.passes = unit, graph_passes(target, whole.most_fused)
        self.optimized = whole.unit
        called = whole.graphs[: len(whole.unit.graphs)]  # the others pack parameters
        # A node that has no elements has no kernel.
        self._steps: dict[Node, list[Step]] = {}
        for step in (step for each in called for step in each.steps):
            self._steps.setdefault(step.node, []).append(step)
        self._alone = {node: (n, isolated(node)) for n, node in enumerate(self._steps)}
        graphs = [graph for _, graph in self._alone.values()]
        quiet = replace(steering, review=lambda jobs: None, explains=False)
        self._contents = whole.contents, compile_optimized(graphs, target, quiet)

    def load(self, device: str | None, threads: int | None, parameters: Parameters) -> None:
        self._parameters = parameters
        self.module, self._parts = (
            open_module(x, device, threads, parameters=parameters) for x in self._contents
        )

    def value(self, constant: Tensor) -> Array:
        return value_of(constant, self._parameters.array)

    def with_constants(self, run: RunNode) -> RunNode:
        """`run` then finds the deferred ones among its arrays."""

        def supplied(node: Node, arrays: Arrays, symbols: Symbols) -> Array:
            own = {x: self.value(x) if x.is_constant else arrays[x] for x in node.operands}
            return run(node, own, symbols)

        return supplied

    def kernel(self, node: Node, symbols: Symbols) -> Kernel | None:
        """The one whose guard holds."""
        return next((x.job.kernel for x in self._steps.get(node, ()) if x.runs(symbols)), None)

    def launch(self, node: Node, arrays: Arrays, symbols: Symbols) -> Array:
        number, graph = self._alone[node]

        def operand(x: Tensor) -> Array:
            """The reference has zeros where a node leaves its result undefined."""
            if x in node.operands:
                return np.require(arrays[x], requirements="C")
            return np.zeros([evaluate(extent, symbols) for extent in x.shape], x.dtype.numpy)

        operands = list(map(operand, graph.inputs))
        return np.asarray(self._parts.graph(number)(operands, dict(symbols))[0])
