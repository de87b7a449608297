"""A model compiled so that it runs whole, or a kernel at a time, with the very same binaries."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilefit.compiler.build import OverLimitError
from tilefit.compiler.isolate import isolated
from tilefit.compiler.observer import Observer
from tilefit.compiler.passes import FUSION_LIMITS
from tilefit.compiler.pipeline import compile_optimized, optimize
from tilefit.ir.control import Unit
from tilefit.ir.dtypes import Array
from tilefit.ir.graph import Node
from tilefit.loading import open_module
from tilefit.reference.interpreter import Arrays, Symbols
from tilefit.targets import Target


class Subject:
    """Equal nests share a kernel, and the whole graphs come first, so the names are a module's."""

    def __init__(self, unit: Unit, target: Target, device: str | None, threads: int | None) -> None:
        self.imported, self.target = unit, target
        for most_fused in FUSION_LIMITS:
            try:
                self._compile(most_fused)
                break
            except OverLimitError:
                if most_fused == FUSION_LIMITS[-1]:
                    raise
        self.module = open_module(self._contents, device, threads)

    def _compile(self, most_fused: int) -> None:
        functions, self.most_fused = self.imported.functions, most_fused
        graphs = [optimize(g, self.target, Observer(), most_fused) for g in self.imported.graphs]
        self.optimized = Unit(functions, graphs)
        self._alone = {node: isolated(node) for graph in graphs for node in graph.nodes}
        self._numbers = {node: number for number, node in enumerate(self._alone, len(graphs))}
        contents = compile_optimized([*graphs, *self._alone.values()], self.target)
        header = replace(contents.header, functions=tuple(functions))
        self._contents = replace(contents, header=header)

    def kernel_of(self, node: Node) -> str | None:
        """A node that has no elements has none."""
        entry = self.module.header.entries[self._numbers[node]]
        names = [launch.kernel for launch in entry.dispatches] or [w.kernel for w in entry.work]
        return names[-1] if names else None

    def launch(self, node: Node, arrays: Arrays, symbols: Symbols) -> Array:
        operands = [np.require(arrays[x], requirements="C") for x in self._alone[node].inputs]
        return np.asarray(self.module.graph(self._numbers[node])(operands, dict(symbols))[0])
