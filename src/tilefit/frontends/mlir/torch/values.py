"""Constants, lists, new tensors, and ops that change nothing."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilefit.frontends.mlir.table import Op, check_type, lowers
from tilefit.frontends.mlir.torch.aten import (
    aten,
    number,
    promoted,
    result_type,
    scalar_type,
    scalar_type_code,
)
from tilefit.ir import index as ix
from tilefit.ir.dtypes import F32, F64, I64, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, apply, cast, const, index_value, within
from tilefit.ops.builder import compute, fail, insist
from tilefit.ops.elementwise import broadcast_to, convert

lowers("torch.constant.none")(lambda op: None)
lowers("torch.constant.float")(lambda op: float(op.attribute("value")))
lowers(*(f"torch.constant.{kind}" for kind in ("int", "bool", "str", "device", "number")))(
    lambda op: op.attribute("value")
)
lowers("torch.vtensor.literal", "torch.tensor.literal")(lambda op: op.tensor(op.attribute("value")))
lowers("torch.prim.ListConstruct")(lambda op: list(op.operands))
lowers("torch.prim.TupleConstruct")(lambda op: list(op.operands))
lowers("torch.prim.ListUnpack", "torch.prim.TupleUnpack")(lambda op: tuple(op[0]))
lowers(
    "torch.symbolic_int",
    "torch.bind_symbolic_shape",
    "torch.aten._assert_tensor_metadata",
    "torch.aten.sym_constrain_range",
    "torch.aten.sym_constrain_range_for_size",
)(lambda op: None)
lowers("torch.prim.device")(lambda op: "cpu")
lowers("torch.prim.dtype")(lambda op: scalar_type_code(op[0].dtype))
lowers("torch.aten.__getitem__.t", "torch.prim.TupleIndex")(lambda op: op[0][op[1]])
lowers("torch.aten.len.t")(lambda op: len(op[0]))
lowers("torch.aten.size")(lambda op: list(op[0].shape))
lowers("torch.aten.size.int", "torch.aten.sym_size.int")(lambda op: op[0].shape[op[1]])
lowers("torch.aten.dim")(lambda op: op[0].rank)
lowers("torch.aten.numel")(lambda op: op[0].size)


@aten(
    *("clone", "contiguous", "detach", "alias", "lift_fresh_copy", "to.prim_Device", "cpu"),
    *(
        "torch.copy.to_tensor",
        "torch.copy.to_vtensor",
        "torch.derefine",
        "torch.prim.unchecked_cast",
    ),
)
def same(op: Op, x: Any, *_: Any) -> Any:
    return x


@lowers("torch.tensor_static_info_cast", "torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor")
def same_tensor(op: Op) -> Tensor:
    x: Tensor = op[0]
    if x.dtype.is_integer and op.type.element != "unk":  # only torch's integers have a sign
        x = convert(x, op.type.dtype)
    check_type(x, op.type)
    return x


@aten("dropout")
def dropout(op: Op, x: Tensor, probability: float, is_training: bool) -> Tensor:
    return fail("training mode is not supported") if is_training and probability else x


@aten("to.dtype", "torch.prims.convert_element_type", "_to_copy", "to.dtype_layout")
def to_dtype(op: Op, x: Tensor, code: int | None, *_: Any) -> Tensor:
    return convert(x, scalar_type(code, x.dtype))


@aten("to.device")
def to_device(op: Op, x: Tensor, device: str, code: int, *_: Any) -> Tensor:
    return to_dtype(op, x, code)


@aten("type_as", "to.other")
def type_as(op: Op, x: Tensor, other: Tensor, *_: Any) -> Tensor:
    return convert(x, other.dtype)


@aten("copy")
def copy(op: Op, x: Tensor, source: Tensor, *_: Any) -> Tensor:
    return broadcast_to(convert(source, x.dtype), x.shape)


def _filled(op: Op, shape: Any, value: Any, dtype: DType) -> Tensor:
    dtype = result_type(op, dtype)
    if value is None:
        return op.uninitialized(list(map(op.extent, shape)), dtype)
    return compute(list(map(op.extent, shape)), lambda *_: number(value, dtype), dtype)


def _new(value: int | None, op: Op, shape: Any, code: int | None, *_: Any) -> Tensor:
    return _filled(op, shape, value, scalar_type(code, F32))


def _like(value: Any, op: Op, x: Tensor, code: int | None = None, *_: Any) -> Tensor:
    return _filled(op, x.shape, value, scalar_type(code, x.dtype))


def _new_like(value: Any, op: Op, x: Tensor, shape: Any, code: int | None, *_: Any) -> Tensor:
    return _filled(op, shape, value, scalar_type(code, x.dtype))


for _name, _value in (("empty", None), ("zeros", 0), ("ones", 1)):
    aten(_name, f"{_name}.memory_format")(partial(_new, _value))
    aten(f"{_name}_like")(partial(_like, _value))
    aten(f"new_{_name}")(partial(_new_like, _value))
aten("empty_strided")(lambda op, shape, strides, code, *_: _new(None, op, shape, code))
aten("full_like", "fill.Scalar")(lambda op, x, value, code=None, *_: _like(value, op, x, code))
aten("new_full")(lambda op, x, shape, value, code, *_: _new_like(value, op, x, shape, code))
aten("full")(
    lambda op, shape, value, code, *_: _filled(op, shape, value, scalar_type(code, promoted(value)))
)
aten("scalar_tensor")(lambda op, value, code, *_: _filled(op, (), value, scalar_type(code, F32)))
aten("torch.prim.NumToTensor.Scalar", "tensor.int", "tensor.float", "tensor.bool")(
    lambda op, value, *_: _filled(op, (), value, promoted(value))
)


@aten("eye.m")
def eye(op: Op, rows: Any, columns: Any, code: int | None, *_: Any) -> Tensor:
    dtype = result_type(op, scalar_type(code, F32))

    def element(row: Index, column: Index) -> Scalar:
        return within([(row - column, 1)], const(1, dtype), 0)

    return compute([op.extent(rows), op.extent(columns)], element, dtype)


aten("eye")(lambda op, size, code, *_: eye(op, size, size, code))


@aten("arange.start_step")
def arange(op: Op, start: Any, end: Any, step: Any, code: int | None, *_: Any) -> Tensor:
    dtype = result_type(op, scalar_type(code, promoted(start, end, step)))
    if promoted(start, end, step).is_float or not isinstance(step, int):
        return _arange_by_floats(op, start, end, step, dtype)
    if step == 0:
        fail("the range has no end")
    first, span = op.extent(start), (op.extent(end) - op.extent(start)) * (1 if step > 0 else -1)
    steps = ix.maximum(ix.ceildiv(span, abs(step)), 0)
    return compute([steps], lambda at: cast(index_value(first + at * step), dtype), dtype)


def _arange_by_floats(op: Op, start: Any, end: Any, step: Any, dtype: DType) -> Tensor:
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


aten("arange")(lambda op, end, code, *_: arange(op, 0, end, 1, code))
aten("arange.start")(lambda op, start, end, code, *_: arange(op, start, end, 1, code))
