"""A node as a graph of its own, so that its kernel can be run, checked and timed alone."""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import volume
from tilefit.ir.graph import Compute, Graph, Node, Tensor, copy_of


def isolated(node: Node) -> Graph:
    """Its inputs are the node's operands, less the constants with data. The node's launch is last.

    A node that completes a tensor in place gets a copy of it first, since no input is written. The
    first part of a concatenation completes a further input, so that all its result is defined.
    """
    if isinstance(node, Compute) and node.base is None and volume(node.axes) != node.result.size:
        node = replace(node, base=Tensor(node.result.dtype, node.result.shape))
    inputs = tuple(tensor for tensor in node.operands if tensor.data is None)
    if node.base is None:
        return Graph(inputs, (node.result,), [node])
    copy = copy_of(node.base, node.origins)
    return Graph(inputs, (node.result,), [copy, _with_base(node, copy.result)])


def _with_base(node: Node, base: Tensor) -> Node:
    if isinstance(node, Compute):
        return replace(node, base=base)
    return replace(node, operands=(base, *node.operands[1:]))
