"""The nodes of one kernel as a model of their own.

Its arguments are the kernel's buffers as they lie in memory, weights too. Its results are what the
kernel writes, in the order of the addresses, and without the rest of a concatenation.
"""

from __future__ import annotations

from tilefit.backends.mlir.function import FunctionBuilder
from tilefit.backends.mlir.generic import Generics
from tilefit.backends.mlir.reducers import with_plain_reducers
from tilefit.backends.mlir.serial import write_serial
from tilefit.ir.address import delinearize, outermost_first, volume
from tilefit.ir.graph import Compute, Load, Node, Tensor
from tilefit.ir.patterns.computed_image import stored_apart
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import Term, rewrite


def write(*nodes: Node) -> tuple[FunctionBuilder, list[Tensor]]:
    """The function, and a result for each node."""
    if not isinstance(nodes[0], Compute):
        function, result = write_serial(nodes[0])
        return function, [result]
    computes = [x for node in nodes if isinstance(node, Compute) for x in stored_apart(node)]
    loaded = dict.fromkeys(access.tensor for node in computes for access in node.loads)
    function = FunctionBuilder(x for x in loaded if x not in {node.result for node in computes})
    results: dict[Tensor, Tensor] = {}

    def step(term: Term) -> Scalar | None:
        if not isinstance(term, Load) or term.tensor not in results:
            return None
        written = results[term.tensor]
        is_alike = written.shape == term.tensor.shape
        return written[term.indices if is_alike else delinearize(term.address, written.shape)]

    for node in computes:
        if volume(node.axes) != node.result.size:
            remark = f"In its model, the result is written into part of {node.result}."
            function.remarks.append(remark)
        body, stored = with_plain_reducers(rewrite(node.body, step) if results else node.body)
        axes = outermost_first(node.axes, node.address)
        results[node.result] = Generics(function, stored).tensor(body, axes, node.result.dtype)
    return function, [results[node.result] for node in nodes]


def model_of(*nodes: Node) -> str:
    function, results = write(*nodes)
    return function.text(results)
