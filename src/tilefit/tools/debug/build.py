"""A model compiled so that it runs whole, or a kernel at a time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilefit.compiler.build import BuildOptions
from tilefit.compiler.isolate import isolated
from tilefit.compiler.observer import Observer
from tilefit.compiler.passes import graph_passes
from tilefit.compiler.pipeline import compile_optimized, compile_to_fit
from tilefit.compiler.scheduled import Step
from tilefit.interpreter.deferred import value_of
from tilefit.interpreter.evaluate import Arrays, RunNode, Symbols
from tilefit.ir.control import Unit
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.ir.graph import Graph, Node, Tensor
from tilefit.runtime.loading import open_module
from tilefit.runtime.parameters import Parameters
from tilefit.targets import Target


class DebugBuild:
    """A nest always gives the same code, so a kernel alone is the one that the module has."""

    def __init__(
        self, unit: Unit, target: Target, options: BuildOptions, observer: Observer
    ) -> None:
        whole = compile_to_fit(unit, target, observer, options)
        self.imported, self.passes = unit, graph_passes(target, whole.caps)
        called = whole.graphs[: len(whole.unit.graphs)]  # the others pack parameters
        self.optimized = replace(whole.unit, graphs=[each.graph for each in called])
        # A node that has no elements has no kernel.
        self._steps: dict[Node, list[Step]] = {}
        self._alone: dict[tuple[Node, ...], tuple[int, Graph]] = {}
        for step in (step for each in called for step in each.steps):
            self._alone.setdefault(step.nodes, (len(self._alone), isolated(step.nodes)))
            for node in step.nodes:
                self._steps.setdefault(node, []).append(step)
        graphs = [graph for _, graph in self._alone.values()]
        quiet = replace(options, review=lambda jobs: None, explains=False)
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
            own = {x: self.value(x) for x in node.operands if x.is_constant}
            return run(node, {**arrays, **own}, symbols)

        return supplied

    def step(self, node: Node, symbols: Symbols) -> Step | None:
        """The one whose guard holds."""
        return next((step for step in self._steps.get(node, ()) if step.runs(symbols)), None)

    def launch(self, step: Step, arrays: Arrays, symbols: Symbols) -> dict[Node, Array]:
        number, graph = self._alone[step.nodes]

        def operand(x: Tensor) -> Array:
            """The reference has zeros where a node leaves its result undefined."""
            if x in arrays or x.is_constant:
                return np.require(arrays[x] if x in arrays else self.value(x), requirements="C")
            return np.zeros([evaluate(extent, symbols) for extent in x.shape], x.dtype.numpy)

        results = self._parts.graph(number)(list(map(operand, graph.inputs)), dict(symbols))
        return dict(zip(step.nodes, map(np.asarray, results), strict=True))
