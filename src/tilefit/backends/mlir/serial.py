"""Scans, scatters and sorts in the iree_linalg_ext dialect, and suppression as a loop."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.backends.mlir.body import Body
from tilefit.backends.mlir.function import FunctionBuilder
from tilefit.backends.mlir.generic import Generics
from tilefit.frontends.tree import Operation, Region
from tilefit.ir.dtypes import I32, I64, DType
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Load, Serial, Tensor
from tilefit.ir.index import Axis, Index, Shape, product
from tilefit.ir.reduction import MIN, Reduce
from tilefit.ir.scalar import Dynamic, Scalar, apply, cast, index_value, select
from tilefit.ir.serial import Argument, Compact, Scan, Scatter, Sort, Suppress, applied


def _region(function: FunctionBuilder, value: Scalar, arguments: Sequence[Argument]) -> Region:
    body, names = Body(function), dict[str, DType]()
    for argument in arguments:
        names[f"in{argument.number}"] = argument.dtype
        body.values[argument] = body.loaded(f"in{argument.number}", argument.dtype)
    results = body.results([value], [value.dtype])
    return body.region(names, Operation("iree_linalg_ext.yield", results))


def _op(
    function: FunctionBuilder,
    name: str,
    ins: list[Tensor],
    outs: list[Tensor],
    region: Region,
    **attributes: object,
) -> list[Tensor]:
    op = Operation(f"iree_linalg_ext.{name}", function.named([*ins, *outs]), regions=[region])
    op.attributes = attributes
    return function.define(op, *outs)


def _pair(dtype: DType) -> list[Argument]:
    return [Argument(0, dtype), Argument(1, dtype)]


def _axes(tensor: Tensor) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{n}", extent) for n, extent in enumerate(tensor.shape))


def _scan(node: Scan) -> tuple[FunctionBuilder, Tensor]:
    (x,), axis = node.operands, node.axis
    function = FunctionBuilder([x])
    shapes = x.shape, (*x.shape[:axis], *x.shape[axis + 1 :])
    outs = [function.empty(shapes[0], x.dtype), function.filled(shapes[1], x.dtype, 0)]
    region = _region(function, node.combine, _pair(x.dtype))
    return function, _op(function, "scan", [x], outs, region, dimension=axis, inclusive=True)[0]


def _scatter(node: Scatter) -> tuple[FunctionBuilder, Tensor]:
    """The operands are taken as lists of the runs that are written at once."""
    base, offsets, updates = node.operands
    run = updates.shape[offsets.rank :]
    if run != base.shape[base.rank - len(run) :]:
        return _scatter_elements(node, product(run))
    base = Tensor(base.dtype, (product(base.shape[: base.rank - len(run)]), *run))
    offsets, updates = Tensor(I64, (offsets.size,)), Tensor(updates.dtype, (offsets.size, *run))
    function, rows = FunctionBuilder([base, offsets, updates]), offsets
    if product(run) != 1:
        row = Load(offsets, _axes(offsets)) / index_value(product(run))
        rows = Generics(function).tensor(row, _axes(offsets), I64)
    return function, _scatter_op(function, node, base, rows, updates)


def _scatter_elements(node: Scatter, run: Index) -> tuple[FunctionBuilder, Tensor]:
    """For runs that are no whole rows of the base."""
    base, offsets, updates = (Tensor(x.dtype, (x.size,)) for x in node.operands)
    function, (at,) = FunctionBuilder([base, offsets, updates]), _axes(updates)
    place = Load(offsets, (at // run,)) + index_value(at % run)
    places = Generics(function).tensor(place, _axes(updates), I64)
    return function, _scatter_op(function, node, base, places, updates)


def _scatter_op(
    function: FunctionBuilder, node: Scatter, base: Tensor, rows: Tensor, updates: Tensor
) -> Tensor:
    region = _region(function, node.combine, _pair(base.dtype)[::-1])
    attributes = {"dimension_map": [0], "unique_indices": False}
    return _op(function, "scatter", [updates, rows], [base], region, **attributes)[0]


def _sort(node: Sort) -> tuple[FunctionBuilder, Tensor]:
    (x,) = node.operands
    function, key = FunctionBuilder([x]), applied(node.key, Load(x, _axes(x)))
    keys = x if isinstance(key, Load) else Generics(function).tensor(key, _axes(x), key.dtype)
    return function, _least(function, keys, node.result.shape)


def _compact(node: Compact) -> tuple[FunctionBuilder, Tensor]:
    function, mask = FunctionBuilder(node.operands), node.operands[0]
    keys = Generics(function).tensor(cast(~Load(mask, _axes(mask)), I32), _axes(mask), I32)
    return function, _least(function, keys, node.result.shape)


def _least(function: FunctionBuilder, keys: Tensor, shape: Shape) -> Tensor:
    left, right = _pair(keys.dtype)
    last = keys.rank - 1
    if shape == keys.shape:
        places = Generics(function).tensor(index_value(_axes(keys)[-1]), _axes(keys), I64)
        region = _region(function, left < right, [left, right, Argument(2, I64), Argument(3, I64)])
        outs = [function.empty(shape, keys.dtype), function.empty(shape, I64)]
        return _op(function, "sort", [keys, places], outs, region, dimension=last)[1]
    outs = [function.filled(shape, keys.dtype, keys.dtype.highest), function.filled(shape, I32, 0)]
    region = _region(function, left < right, [left, right])
    _, places = _op(function, "topk", [keys], outs, region, dimension=last)
    widened = cast(Load(places, _axes(places)), I64)
    return Generics(function).tensor(widened, _axes(places), I64)


def _suppress(node: Suppress) -> tuple[FunctionBuilder, Tensor]:
    """A round keeps the best item that is left in each row, and drops those in conflict with it."""
    function, (scores, features, bound, parameter) = FunctionBuilder(node.operands), node.operands
    batch, row, item = axes = _axes(scores)
    rank, other = _axes(node.result)[-1], Axis("r0", item.extent)
    length = index_value(item.extent)

    def tensor(value: Scalar, *axes: Axis) -> Tensor:
        return Generics(function).tensor(value, axes, value.dtype)

    def each(done: Tensor, left: Tensor, kept: Tensor) -> list[Tensor]:
        own, key = (Load(x, (batch, row, other)) for x in (left, keys))
        best = tensor(Reduce(MIN, (other,), (select(own, key, I32.highest),), 0), batch, row)
        place = select(own & (key <= Load(best, (batch, row))), index_value(other), length)
        pick = Load(tensor(Reduce(MIN, (other,), (place,), 0), batch, row), (batch, row))
        items = item, Dynamic(apply("min", pick, length - 1), item.extent)
        both = (
            Load(features, (batch, x, n)) for x in items for n in range(estimate(features.shape[2]))
        )
        goes = applied(node.conflict, *both, Load(parameter, ())) | apply(
            "eq", pick, index_value(item)
        )
        is_next = apply("eq", index_value(rank), Load(done, ()))
        return [
            tensor(Load(done, ()) + 1),
            tensor(Load(left, axes) & ~goes, *axes),
            tensor(
                select(is_next, cast(pick, I32), Load(kept, (batch, row, rank))), batch, row, rank
            ),
        ]

    keys = tensor(applied(node.key, Load(scores, axes)), *axes)
    left = tensor(Load(keys, axes) <= Load(bound, ()), *axes)
    first = [function.filled((), I64, 0), left, function.filled(node.result.shape, I32, 0)]
    return function, function.repeated(rank.extent, first, each)[-1]


def write_serial(node: Serial) -> tuple[FunctionBuilder, Tensor]:
    match node:
        case Scan():
            return _scan(node)
        case Scatter():
            return _scatter(node)
        case Compact():
            return _compact(node)
        case Suppress():
            return _suppress(node)
    assert isinstance(node, Sort)
    return _sort(node)
