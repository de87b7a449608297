"""The inverse of fusion: stores part of a body as a tensor of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefit.errors import Location
from tilefit.ir.address import axes_over
from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Compute, Graph, Node, Tensor, plain_compute
from tilefit.ir.index import Axis, Shape
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import substitute
from tilefit.transforms.fold import evaluate


class Outliner:
    """Collects the new nodes of a pass. Equal parts are stored once, and constant ones folded."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origins: tuple[Location, ...] = ()
        self._stored: dict[tuple[Scalar, Shape], Tensor] = {}

    def store(
        self,
        value: Scalar,
        axes: Sequence[Axis],
        then: Callable[[Compute], Compute] = lambda node: node,
        dtype: DType | None = None,
    ) -> Tensor:
        """`value` over `axes`, in that order. `then` may rewrite the new node in its turn."""
        shape = tuple(axis.extent for axis in axes)
        body = substitute(value, dict(zip(axes, axes_over("i", shape), strict=True)))
        if (body, shape) not in self._stored:
            node = plain_compute(Tensor(dtype or value.dtype, shape), body, self.origins)
            folded = evaluate(node)
            if folded is None:
                self.nodes.append(then(node))
            self._stored[body, shape] = folded or node.result
        return self._stored[body, shape]


def rewrite_nodes(graph: Graph, change: Callable[[Compute, Outliner], Compute]) -> Graph:
    outliner = Outliner()
    for node in graph.nodes:
        outliner.origins = node.origins
        outliner.nodes.append(change(node, outliner) if isinstance(node, Compute) else node)
    return graph.with_nodes(outliner.nodes)
