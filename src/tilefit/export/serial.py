"""Scans, scatters and sorts, in the iree_linalg_ext dialect."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.export.body import Body
from tilefit.export.function import Function
from tilefit.export.generic import Generics
from tilefit.ir.dtypes import I32, I64, DType
from tilefit.ir.graph import Load, Serial, Tensor
from tilefit.ir.index import Axis, product
from tilefit.ir.scalar import Scalar, cast, index_value
from tilefit.ir.serial import Argument, Scan, Scatter


def _region(function: Function, value: Scalar, arguments: Sequence[Argument]) -> str:
    body, names = Body(function), dict[str, DType]()
    for argument in arguments:
        names[f"%in{argument.number}"] = argument.dtype
        body.values[argument] = body.loaded(f"%in{argument.number}", argument.dtype)
    return body.region(names, f"iree_linalg_ext.yield {body.results([value], [value.dtype])}")


def _op(
    function: Function, head: str, ins: list[Tensor], outs: list[Tensor], region: str
) -> list[Tensor]:
    operands = f"ins({function.typed(ins)})\n  outs({function.typed(outs)})"
    types = ", ".join(map(function.type, outs))
    return function.define(f"iree_linalg_ext.{head}\n  {operands} {region} -> {types}", *outs)


def _pair(dtype: DType) -> list[Argument]:
    return [Argument(0, dtype), Argument(1, dtype)]


def _axes(tensor: Tensor) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{n}", extent) for n, extent in enumerate(tensor.shape))


def _scan(node: Scan) -> tuple[Function, Tensor]:
    (x,), axis = node.operands, node.axis
    function = Function([x])
    shapes = x.shape, (*x.shape[:axis], *x.shape[axis + 1 :])
    outs = [function.empty(shapes[0], x.dtype), function.filled(shapes[1], x.dtype, 0)]
    region = _region(function, node.combine, _pair(x.dtype))
    return function, _op(function, f"scan dimension({axis}) inclusive(true)", [x], outs, region)[0]


def _scatter(node: Scatter) -> tuple[Function, Tensor]:
    """The operands are taken as lists of the runs that are written at once."""
    base, offsets, updates = node.operands
    run = updates.shape[offsets.rank :]
    base = Tensor(base.dtype, (product(base.shape[: base.rank - len(run)]), *run))
    offsets, updates = Tensor(I64, (offsets.size,)), Tensor(updates.dtype, (offsets.size, *run))
    function, rows = Function([base, offsets, updates]), offsets
    if product(run) != 1:
        row = Load(offsets, _axes(offsets)) / index_value(product(run))
        rows = Generics(function).tensor(row, _axes(offsets), I64)
    region = _region(function, node.combine, _pair(base.dtype)[::-1])
    head = "scatter dimension_map = [0] unique_indices(false)"
    return function, _op(function, head, [updates, rows], [base], region)[0]


def _sort(node: Serial) -> tuple[Function, Tensor]:
    (keys,), shape = node.operands, node.result.shape
    function, (left, right) = Function([keys]), _pair(keys.dtype)
    along = f"dimension({keys.rank - 1})"
    if shape == keys.shape:
        places = Generics(function).tensor(index_value(_axes(keys)[-1]), _axes(keys), I64)
        region = _region(function, left < right, [left, right, Argument(2, I64), Argument(3, I64)])
        outs = [function.empty(shape, keys.dtype), function.empty(shape, I64)]
        return function, _op(function, f"sort {along}", [keys, places], outs, region)[1]
    outs = [function.filled(shape, keys.dtype, keys.dtype.highest), function.filled(shape, I32, 0)]
    region = _region(function, left < right, [left, right])
    _, places = _op(function, f"topk {along}", [keys], outs, region)
    widened = cast(Load(places, _axes(places)), I64)
    return function, Generics(function).tensor(widened, _axes(places), I64)


def write_serial(node: Serial) -> tuple[Function, Tensor]:
    if isinstance(node, Scan):
        return _scan(node)
    return _scatter(node) if isinstance(node, Scatter) else _sort(node)
