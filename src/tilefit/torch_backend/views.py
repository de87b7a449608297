"""Leaves the views at a graph's ends to PyTorch, so that tensors cross without copies.

tilefit's tensors are row-major. One in another order, such as channels last, crosses as a permuted
view of itself. A result that is a view keeps its strides, and shares memory as it does in PyTorch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tilefit.frontends.pytorch.fx import stride_order

_PERMUTE = torch.ops.aten.permute.default


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return (
        getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default
    )


def _order(node: Node) -> list[int] | None:
    """None if it needs no permuting, or if that would not help."""
    example = node.meta.get("val")
    order = stride_order(example) if isinstance(example, torch.Tensor) else None
    return None if order is None or order == sorted(order) else order


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _permuted(graph: Graph, node: Node, order: list[int] | None) -> Node:
    if order is None:
        return node
    result = graph.call_function(_PERMUTE, (node, order))
    if "val" in node.meta:
        result.meta["val"] = node.meta["val"].permute(order)
    return result


def split_views(
    module: GraphModule, weights: Container[int]
) -> tuple[GraphModule, Callable[[Callable[..., Any]], GraphModule]]:
    """Gives the inner graph, and a function that puts the views around its compiled form."""
    inner, outer, copies = Graph(), Graph(), dict[Node, Node]()
    given, passed = dict[Node, Node](), []
    arguments = module.graph.find_nodes(op="placeholder")
    for node in arguments:
        given[node], copies[node] = outer.placeholder(node.name), inner.node_copy(node)
    for number, node in enumerate(arguments):
        order = None if number in weights else _order(node)
        passed.append(_permuted(outer, given[node], order))
        if order:
            copies[node].meta["val"] = node.meta["val"].permute(order)
            copies[node] = _permuted(inner, copies[node], _inverse(order))
    inner.graph_copy(module.graph, copies)
    call, results = outer.call_function(print, tuple(passed)), list[Node]()

    @cache
    def outside(node: Node) -> Node:
        if node in given:
            return given[node]
        if _is_view(node):
            return outer.call_function(node.target, *map_arg((node.args, node.kwargs), outside))
        order = _order(node)
        results.append(_permuted(inner, copies[node], order))
        result = outer.call_function(operator.getitem, (call, len(results) - 1))
        return _permuted(outer, result, order and _inverse(order))

    outer.output(map_arg(module.graph.output_node().args[0], outside))
    inner.output(results)

    def around(compiled: Callable[..., Any]) -> GraphModule:
        call.target = compiled
        return GraphModule({}, outer)

    return GraphModule(module, inner), around
