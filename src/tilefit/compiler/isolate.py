"""A launch as a graph of its own, so that its kernel can be run, checked and timed alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefit.ir.address import volume
from tilefit.ir.graph import Compute, Graph, Node, Tensor, copy_of, operands_of


def isolated(nodes: Sequence[Node]) -> Graph:
    """Its inputs are their operands, less the constants with data. Their launch is last.

    A node that completes a tensor in place gets a copy of it first, since no input is written. The
    first part of a concatenation completes a further input, so that all its result is defined.
    """
    nodes = list(map(_completing, nodes))
    inputs = tuple(tensor for tensor in operands_of(nodes) if tensor.data is None)
    copies = {node: copy_of(node.base, node.origins) for node in nodes if node.base}
    own = (_with_base(node, copies[node].result) if node.base else node for node in nodes)
    return Graph(inputs, tuple(node.result for node in nodes), [*copies.values(), *own])


def _completing(node: Node) -> Node:
    if isinstance(node, Compute) and node.base is None and volume(node.axes) != node.result.size:
        return replace(node, base=Tensor(node.result.dtype, node.result.shape))
    return node


def _with_base(node: Node, base: Tensor) -> Node:
    if isinstance(node, Compute):
        return replace(node, base=base)
    return replace(node, operands=(base, *node.operands[1:]))
