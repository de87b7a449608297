"""Constants, lists, new tensors, and ops that change nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilefit.frontends.mlir.syntax import Dense
from tilefit.frontends.mlir.table import Op, check_type, lowers
from tilefit.frontends.mlir.torch.aten import (
    as_type,
    number,
    own_type,
    promoted,
    result_type,
    scalar_type,
    scalar_type_code,
)
from tilefit.frontends.mlir.torch.schema import Hint, Number, Size, aten
from tilefit.frontends.mlir.variables import value_of
from tilefit.ir import index as ix
from tilefit.ir.dtypes import F32, F64, I64, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, apply, cast, const, index_value, within
from tilefit.ops.builder import compute, fail, insist, normalize_axis
from tilefit.ops.elementwise import broadcast_to, convert


def _constant(kind: Any, op: Op) -> Any:
    value = op.attribute("value")
    if not isinstance(value, kind) or (isinstance(value, int) and abs(value) >= 1 << 1023):
        fail("its value is not of its type")
    if op.syntax.name.endswith("float"):
        return float(value)
    return op.integer("value") if type(value) is int else value


lowers("torch.constant.none", takes="")(lambda op: None)
for _names, _kind in (("int bool", int), ("float number", int | float), ("str device", str)):
    lowers(*(f"torch.constant.{n}" for n in _names.split()), takes="")(partial(_constant, _kind))
lowers("torch.vtensor.literal", takes="")(lambda op: op.tensor(_constant(Dense, op)))
lowers("torch.tensor.literal", takes="")(
    lambda op: op.scope.module.mutable(op.tensor(_constant(Dense, op)))
)
lowers("torch.prim.ListConstruct", "torch.prim.TupleConstruct", takes="any*")(
    lambda op: list(op.operands)
)
# These state what the exporter has found, for the sake of later passes.
lowers(
    "torch.symbolic_int",
    "torch.bind_symbolic_shape",
    "torch.aten._assert_tensor_metadata",
    "torch.aten.sym_constrain_range",
    "torch.aten.sym_constrain_range_for_size",
    takes="any*",
)(lambda op: None)
lowers("torch.prim.device", takes="tensor")(lambda op: "cpu")
lowers("torch.prim.dtype", takes="tensor")(lambda op: scalar_type_code(op[0].dtype))
lowers("torch.aten.size", takes="tensor")(lambda op: list(op[0].shape))
lowers("torch.aten.dim", takes="tensor")(lambda op: op[0].rank)
lowers("torch.aten.numel", takes="tensor")(lambda op: op[0].size)


@aten("torch.prim.ListUnpack", "torch.prim.TupleUnpack")
def unpack(op: Op, items: list[Any]) -> tuple[Any, ...]:
    if len(items) != op.result_count:
        fail(f"it unpacks {len(items)} values into {op.result_count}")
    return tuple(items)


@aten("__getitem__.t", "torch.prim.TupleIndex")
def get_item(op: Op, items: list[Any], at: int) -> Any:
    return items[at] if -len(items) <= at < len(items) else fail("the index is out of range")


@aten("len.t")
def length(op: Op, items: list[Any]) -> int:
    return len(items)


@aten("size.int", "sym_size.int")
def size(op: Op, x: Tensor, axis: int) -> Index:
    return x.shape[normalize_axis(axis, x.rank)]


@aten(
    *("clone", "contiguous", "detach", "alias", "lift_fresh_copy", "cpu"),
    *(
        "torch.copy.to_vtensor",
        "torch.derefine",
        "torch.prim.unchecked_cast",
    ),
)
def same(op: Op, x: Any, _memory_format: Hint = None) -> Any:
    return x


@lowers("torch.tensor_static_info_cast", takes="any")
def static_info_cast(op: Op) -> Any:
    if not isinstance(x := value_of(op[0]), Tensor):
        op.refuse_operands("it takes a tensor")
    check_type(x, op.type)
    return op[0]


@lowers("torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor", takes="tensor")
def same_tensor(op: Op) -> Tensor:
    x: Tensor = op[0]
    if x.dtype.is_integer and op.type.element != "unk":  # only torch's integers have a sign
        x = convert(x, op.type.dtype)
    check_type(x, op.type)
    return x


@aten("to.dtype", "torch.prims.convert_element_type", "_to_copy", "to.dtype_layout")
def to_dtype(op: Op, x: Tensor, code: int | None, *_placement: Hint) -> Tensor:
    return as_type(x, scalar_type(code, x.dtype))


@aten("to.device", "to.prim_Device")
def to_device(op: Op, x: Tensor, _device: Hint, code: int | None, *_placement: Hint) -> Tensor:
    return to_dtype(op, x, code)


@aten("type_as", "to.other")
def type_as(op: Op, x: Tensor, other: Tensor, *_placement: Hint) -> Tensor:
    return as_type(x, other.dtype)


@aten("copy")
def copy(op: Op, x: Tensor, source: Tensor, _non_blocking: Hint = None) -> Tensor:
    return broadcast_to(as_type(source, x.dtype), x.shape)


def _filled(op: Op, shape: Sequence[Size], value: Number | None, dtype: DType) -> Tensor:
    dtype = result_type(op, dtype)
    if value is None:
        return op.uninitialized(list(map(op.extent, shape)), dtype)
    return compute(list(map(op.extent, shape)), lambda *_: number(value, dtype), dtype)


def _new(
    value: int | None, op: Op, shape: list[Size], code: int | None, *_placement: Hint
) -> Tensor:
    return _filled(op, shape, value, scalar_type(code, F32))


def _like(
    value: Number | None, op: Op, x: Tensor, code: int | None = None, *_placement: Hint
) -> Tensor:
    return _filled(op, x.shape, value, scalar_type(code, x.dtype))


def _new_like(
    value: int | None, op: Op, x: Tensor, shape: list[Size], code: int | None, *_placement: Hint
) -> Tensor:
    return _filled(op, shape, value, scalar_type(code, x.dtype))


for _name, _value in (("empty", None), ("zeros", 0), ("ones", 1)):
    aten(_name, f"{_name}.memory_format")(partial(_new, _value))
    aten(f"{_name}_like")(partial(_like, _value))
    aten(f"new_{_name}")(partial(_new_like, _value))


@aten("empty_strided")
def empty_strided(
    op: Op, shape: list[Size], _strides: list[Size], code: int | None, *_placement: Hint
) -> Tensor:
    return _new(None, op, shape, code)


@aten("full_like", "fill.Scalar")
def full_like(
    op: Op, x: Tensor, value: Number, code: int | None = None, *_placement: Hint
) -> Tensor:
    return _like(value, op, x, code)


@aten("new_full")
def new_full(
    op: Op, x: Tensor, shape: list[Size], value: Number, code: int | None, *_placement: Hint
) -> Tensor:
    return _filled(op, shape, value, scalar_type(code, x.dtype))


@aten("full")
def full(op: Op, shape: list[Size], value: Number, code: int | None, *_placement: Hint) -> Tensor:
    return _filled(op, shape, value, scalar_type(code, own_type(value)))


@aten("scalar_tensor")
def scalar_tensor(op: Op, value: Number, code: int | None, *_placement: Hint) -> Tensor:
    return _filled(op, (), value, scalar_type(code, F32))


@aten("tensor.int", "tensor.float", "tensor.bool")
def tensor(op: Op, value: Number, code: int | None, *_placement: Hint) -> Tensor:
    return full(op, [], value, code)


@aten("torch.prim.NumToTensor.Scalar")
def number_to_tensor(op: Op, value: Number) -> Tensor:
    return _filled(op, (), value, F64 if own_type(value).is_float else own_type(value))


@aten("eye.m")
def eye(op: Op, rows: Size, columns: Size, code: int | None, *_placement: Hint) -> Tensor:
    dtype = result_type(op, scalar_type(code, F32))

    def element(row: Index, column: Index) -> Scalar:
        return within([(row - column, 1)], const(1, dtype), 0)

    return compute([op.extent(rows), op.extent(columns)], element, dtype)


@aten("eye")
def square_eye(op: Op, size: Size, code: int | None, *_placement: Hint) -> Tensor:
    return eye(op, size, size, code)


def _arange_by_floats(op: Op, start: Number, end: Number, step: Number, dtype: DType) -> Tensor:
    given = I64 if dtype is I64 else F64  # for that type alone, PyTorch truncates the operands
    first, last, stride = (cast(number(value, given), F64) for value in (start, end, step))
    steps = apply("ceil", (last - first) / stride)
    if op.known_index(abs(steps) < math.inf) == 0:
        fail("the range has no end")
    if not isinstance(step, int | float):
        insist(apply("ne", stride, 0), "the range has no end")
    count = op.extent(apply("max", cast(steps, I64), 0))
    wide = F64 if dtype.is_float else I64

    def element(at: Index) -> Scalar:
        return cast(number(start, wide) + number(step, wide) * number(at, wide), dtype)

    return compute([count], element, dtype)


@aten("arange.start_step")
def arange(
    op: Op, start: Number, end: Number, step: Number, code: int | None, *_placement: Hint
) -> Tensor:
    dtype = result_type(op, scalar_type(code, promoted(start, end, step)))
    if promoted(start, end).is_float or not isinstance(step, int):
        return _arange_by_floats(op, start, end, step, dtype)
    if step == 0:
        fail("the range has no end")
    first, last = (op.extent(number(n, I64)) for n in (start, end))
    steps = ix.maximum(ix.ceildiv((last - first) * (1 if step > 0 else -1), abs(step)), 0)
    return compute([steps], lambda at: cast(index_value(first + at * step), dtype), dtype)


@aten("arange.start")
def arange_from(op: Op, start: Number, end: Number, code: int | None, *_placement: Hint) -> Tensor:
    return arange(op, start, end, 1, code)


@aten("arange")
def arange_to(op: Op, end: Number, code: int | None, *_placement: Hint) -> Tensor:
    return arange(op, 0, end, 1, code)
