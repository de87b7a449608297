"""One node as a model of its own.

Its arguments are the kernel's buffers as they lie in memory, weights too. Its result is what the
kernel writes, in the order of the addresses, and without the rest of a concatenation.
"""

from __future__ import annotations

from tilefit.export.function import Function
from tilefit.export.generic import Generics
from tilefit.export.reducers import with_plain_reducers
from tilefit.export.serial import write_serial
from tilefit.ir.address import outermost_first, volume
from tilefit.ir.graph import Compute, Node, Tensor


def write(node: Node) -> tuple[Function, Tensor]:
    """The function, and its result."""
    if not isinstance(node, Compute):
        return write_serial(node)
    function = Function(dict.fromkeys(access.tensor for access in node.loads))
    if volume(node.axes) != node.result.size:
        function.remarks.append(f"In its model, the result is written into part of {node.result}.")
    body, stored = with_plain_reducers(node.body)
    axes = outermost_first(node.axes, node.address)
    return function, Generics(function, stored).tensor(body, axes, node.result.dtype)


def model_of(node: Node) -> str:
    function, result = write(node)
    return function.text(result)
