"""Lays out the factors of contractions so that a GPU can load them in whole vectors."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilefit.ir.address import axes_in, contiguous_run, outermost_first, points
from tilefit.ir.dtypes import DType
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis
from tilefit.ir.patterns.accesses import is_constant, main_address
from tilefit.ir.patterns.contraction import Contraction, match_contraction
from tilefit.ir.patterns.rows import as_row_or_map
from tilefit.ir.reduction import SUM, reduce
from tilefit.ir.scalar import Apply, Dynamic, Scalar, Within, cast
from tilefit.ir.term import find, rewrite
from tilefit.transforms.k_innermost import with_k_innermost
from tilefit.transforms.outline import Outliner, rewrite_nodes

_VECTOR = 4
_LONG_RUN = 8


def arrange_operands(graph: Graph, matrix_types: Collection[DType]) -> Graph:
    """`matrix_types` are those that matrix instructions take, which like the depth innermost."""

    def arrange(node: Compute, outliner: Outliner) -> Compute:
        found = match_contraction(node) if node.kind == "contraction" else None
        if found is None:
            return node
        if found.rows and _window(found.rhs, found.columns, found.total.axes):
            found = Contraction.of(found.total, found.rhs, found.lhs, node.axes)
        lhs = _left(found, outliner) if found.rows else found.lhs
        depth = outermost_first(found.total.axes, main_address(lhs))
        rhs = _right(found, depth, matrix_types, outliner)
        body = rewrite(node.body, {found.total: reduce(SUM, depth, (lhs * rhs,))}.get)
        node = replace(node, body=body)
        # A matrix times a vector reuses nothing, so it runs as any other reduction does.
        return node if found.rows else as_row_or_map(node)

    return rewrite_nodes(graph, arrange)


def _uncast(factor: Scalar) -> Scalar:
    return factor.operands[0] if isinstance(factor, Apply) and factor.op == "cast" else factor


def _plain_load(factor: Scalar) -> Load | None:
    value = _uncast(factor)
    value = value.value if isinstance(value, Within) else value
    return value if isinstance(value, Load) and not find(Dynamic, value) else None


def _lies_along(access: Load, axes: tuple[Axis, ...]) -> bool:
    run = contiguous_run(access.address, axes)
    return bool(run) and run[-1] is axes[-1] and points(run) >= min(_LONG_RUN, points(axes))


def _window(factor: Scalar, outer: tuple[Axis, ...], depth: tuple[Axis, ...]) -> set[Axis]:
    """The axes of the depth that share a dimension with outer ones, as a convolution's taps do."""
    moving = [axes_in(index) for access in find(Load, factor) for index in access.indices]
    return {axis for axis in depth for axes in moving if axis in axes and axes.intersection(outer)}


def _left(found: Contraction, outliner: Outliner) -> Scalar:
    """An image that is not channels-last is copied, unless it has too few channels for a vector."""
    access = _plain_load(found.lhs)
    if access is None:
        return found.lhs
    window = _window(access, found.rows, found.total.axes)
    channels = [axis for axis in found.total.axes if axis not in window]
    if points(channels) < _LONG_RUN or (not window and _lies_along(access, found.rows)):
        return found.lhs
    inner = replace(found, lhs=_uncast(found.lhs))
    return cast(with_k_innermost(inner, outliner, access.tensor.dtype), found.lhs.dtype)


def _right(
    found: Contraction, depth: tuple[Axis, ...], matrix_types: Collection[DType], outliner: Outliner
) -> Scalar:
    access, columns = _plain_load(found.rhs), found.columns
    if access is None or points(axes_in(access)) > 2 * estimate(access.tensor.size):
        return found.rhs
    if not is_constant(found.rhs) and (_lies_along(access, depth) or _lies_along(access, columns)):
        return found.rhs
    by_matrices = access.tensor.dtype in matrix_types and points(depth) % _LONG_RUN == 0
    by_columns = found.rows and not by_matrices and points(columns) % _VECTOR == 0
    axes = (*found.batch, *((*depth, *columns) if by_columns else (*columns, *depth)))
    copy = outliner.store(_uncast(found.rhs), axes, dtype=access.tensor.dtype)
    return cast(copy[axes], found.rhs.dtype)
