"""What the lowerings of aten ops share: registering them, and PyTorch's rules for types."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tilefit.frontends.mlir.table import Op, lowers
from tilefit.ir import dtypes as t
from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Expr
from tilefit.ir.scalar import Scalar, cast, const, index_value
from tilefit.ops.builder import fail
from tilefit.ops.elementwise import elementwise

F = TypeVar("F", bound=Callable[..., Any])

_SCALAR_TYPES = {0: t.U8, 1: t.I8, 2: t.I16, 3: t.I32, 4: t.I64, 5: t.F16, 6: t.F32, 7: t.F64}
_SCALAR_TYPES |= {11: t.BOOL, 15: t.BF16}
_SCALAR_TYPES |= {23: t.F8E5M2, 24: t.F8E4M3FN, 25: t.F8E5M2FNUZ, 26: t.F8E4M3FNUZ}


def aten(*names: str) -> Callable[[F], F]:
    """The function takes the op, then its operands in the order of PyTorch's schema."""

    def register(function: F) -> F:
        full = (name if name.startswith("torch.") else f"torch.aten.{name}" for name in names)
        lowers(*full)(partial(_call, function))
        return function

    return register


def _call(function: Callable[..., Any], op: Op) -> Any:
    try:
        return function(op, *op.operands)
    except TypeError:
        try:
            inspect.signature(function).bind(op, *op.operands)
        except TypeError as error:
            amount = "many" if "too many" in str(error) else "few"
            fail(f"it has too {amount} operands: {len(op.operands)}")
        raise


def scalar_type(code: int | None, default: DType) -> DType:
    if code is not None and code not in _SCALAR_TYPES:
        fail(f"scalar type {code} is not supported")
    return default if code is None else _SCALAR_TYPES[code]


def scalar_type_code(dtype: DType) -> int:
    return next(code for code, known in _SCALAR_TYPES.items() if known is dtype)


def result_type(op: Op, default: DType) -> DType:
    declared = op.result_types[0]
    return declared.dtype if declared.is_tensor and declared.element != "unk" else default


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def _own_type(value: Any) -> DType:
    if isinstance(value, Tensor):
        return value.dtype
    is_float = isinstance(value, float) or (isinstance(value, Scalar) and value.dtype.is_float)
    return t.F32 if is_float else t.BOOL if isinstance(value, bool) else t.I64


def promoted(*values: Any) -> DType:
    """Within the highest category, tensors with axes outrank those without, and those numbers."""

    def standing(value: Any) -> tuple[int, int]:
        return _category(_own_type(value)), 1 + bool(value.rank) if isinstance(value, Tensor) else 0

    highest = max(map(standing, values))
    types = {_own_type(value) for value in values if standing(value) == highest}
    widest = max(types, key=lambda dtype: (dtype.size, dtype.kind == "signed"))
    if len({dtype for dtype in types if dtype.size == widest.size}) > 1:
        return t.F32 if widest.is_float else t.I16
    return widest


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_float else t.F32


def number(value: Any, dtype: DType) -> Scalar:
    """Any of torch's numbers as a scalar that computes in `dtype`."""
    if isinstance(value, Expr):
        value = index_value(value)
    if isinstance(value, Scalar):
        return cast(value, dtype.compute)
    if dtype.is_integer and not dtype.lowest <= value <= dtype.highest:
        return cast(const(value, t.F64 if isinstance(value, float) else t.I64), dtype)
    return const(bool(value) if dtype is t.BOOL else value, dtype)


def mapped(
    formula: Callable[..., Scalar], dtype: DType, *values: Any, result: DType | None = None
) -> Tensor:
    """`formula` on tensors and numbers, broadcast, with each as a `dtype`."""
    tensors = [value for value in values if isinstance(value, Tensor)]

    def element(*loaded: Scalar) -> Scalar:
        taken = iter(loaded)
        return formula(
            *(number(next(taken) if isinstance(v, Tensor) else v, dtype) for v in values)
        )

    return elementwise(element, *tensors, dtype=result or dtype)


def require_same_type(*tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        fail(f"the element types of {' and '.join(map(str, tensors))} differ")
