"""aten ops on each element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tilefit.frontends.mlir.dialects.math import FLOAT_FUNCTIONS
from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, floating, mapped, number, promoted, result_type
from tilefit.ir.dtypes import BOOL
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import Const, Scalar, apply, cast, is_nan, select
from tilefit.ops import formulas as ops
from tilefit.ops.builder import compute
from tilefit.ops.elementwise import convert, elementwise
from tilefit.ops.remainder import floor_divide, floor_mod, remainder

Formula = Callable[..., Scalar]

_MATH = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc sin cos tan sinh cosh tanh
    asin acos atan atan2 asinh acosh atanh
"""
_ON_FLOATS: dict[str, Formula] = {
    **{name: FLOAT_FUNCTIONS[name] for name in _MATH.split()},
    "reciprocal": lambda x: 1 / x,
    "sigmoid": ops.sigmoid,
    "silu": lambda x: ops.swish(x),
    "mish": lambda x: x * apply("tanh", ops.softplus(x)),
    "hardsigmoid": lambda x: ops.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * ops.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: select(x < 0, x * slope, x),
    "softplus": lambda x, beta, limit: select(x * beta > limit, x, ops.softplus(x * beta) / beta),
    "elu": lambda x, alpha, scale, inner: scale * select(x > 0, x, alpha * ops.expm1(x * inner)),
    "div.Tensor": operator.truediv,
    "div.Scalar": operator.truediv,
}


def _times(x: Scalar, factor: Scalar) -> Scalar:
    if isinstance(factor, Const) and factor.value == 1:
        return x
    return x & factor if x.dtype is BOOL else x * factor


def _plus(x: Scalar, y: Scalar, alpha: Scalar) -> Scalar:
    return x | _times(y, alpha) if x.dtype is BOOL else x + _times(y, alpha)


def _rounding(op: str) -> Formula:
    return lambda x: apply(op, x) if x.dtype.is_float else x


_WITH_TENSOR_OR_NUMBER: dict[str, Formula] = {
    "add": _plus,
    "sub": lambda x, y, alpha: x - _times(y, alpha),
    "rsub": lambda x, y, alpha: y - _times(x, alpha),
    "mul": _times,
    "remainder": floor_mod,
    "fmod": remainder,
    **{f"bitwise_{op}": partial(apply, op) for op in ("and", "or", "xor")},
    **{f"__{op}__": partial(apply, op) for op in ("and", "or", "xor")},
}
_ON_ANY: dict[str, Formula] = {
    **{
        f"{name}.{kind}": f
        for name, f in _WITH_TENSOR_OR_NUMBER.items()
        for kind in ("Tensor", "Scalar")
    },
    **{op: _rounding(op) for op in ("floor", "ceil", "round", "trunc")},
    **dict.fromkeys(["pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"], ops.power),
    **dict.fromkeys(
        ["maximum", "max.other", "clamp_min", "clamp_min.Tensor"], partial(apply, "max")
    ),
    **dict.fromkeys(
        ["minimum", "min.other", "clamp_max", "clamp_max.Tensor"], partial(apply, "min")
    ),
    "abs": abs,
    "bitwise_not": operator.invert,
    "floor_divide": floor_divide,
    "hardtanh": ops.clip,
    "neg": operator.neg,
    "relu": lambda x: apply("max", x, 0),
    "relu6": lambda x: ops.clip(x, 0, 6),
    "sign": lambda x: select(is_nan(x), 0, ops.sign(x)),
    "square": lambda x: x * x,
    "addcmul": lambda x, a, b, factor: x + _times(a * b, factor),
}
_COMPARISONS: dict[str, Formula] = {
    **{op: partial(apply, op) for op in ("eq", "ne", "lt", "le")},
    "gt": operator.gt,
    "ge": operator.ge,
}
_TESTS: dict[str, Formula] = {
    **{f"{name}.{kind}": f for name, f in _COMPARISONS.items() for kind in ("Tensor", "Scalar")},
    **{
        f"logical_{op}": partial(lambda op, *xs: apply(op, *(cast(x, BOOL) for x in xs)), op)
        for op in ("and", "or", "xor", "not")
    },
    "isnan": is_nan,
    "isfinite": lambda x: abs(x) < math.inf if x.dtype.is_float else ~is_nan(x),
    "isinf": lambda x: apply("eq", abs(x), math.inf) if x.dtype.is_float else is_nan(x),
}


def _on_floats(formula: Formula, op: Op, *values: Any) -> Tensor:
    return mapped(formula, result_type(op, floating(promoted(*values[:2]))), *values)


def _on_any(formula: Formula, op: Op, *values: Any) -> Tensor:
    return mapped(formula, result_type(op, promoted(*values[:2])), *values)


def _test(formula: Formula, op: Op, *values: Any) -> Tensor:
    dtype = promoted(*values)

    def rounded(x: Scalar) -> Scalar:
        """A number, or a tensor of another type, is rounded to the common type and compared."""
        return cast(x, dtype) if isinstance(x, Const) or dtype.encoding else x

    return mapped(lambda *xs: formula(*map(rounded, xs)), dtype, *values, result=BOOL)


for _table, _lowering in ((_ON_FLOATS, _on_floats), (_ON_ANY, _on_any), (_TESTS, _test)):
    for _name, _formula in _table.items():
        aten(_name)(partial(_lowering, _formula))


@aten("gelu")
def gelu(op: Op, x: Tensor, approximate: str = "none") -> Tensor:
    return _on_floats(partial(ops.gelu, with_tanh=approximate == "tanh"), op, x)


@aten("div.Tensor_mode", "div.Scalar_mode")
def divide(op: Op, x: Any, y: Any, mode: str | None) -> Tensor:
    if mode is None:
        return _on_floats(operator.truediv, op, x, y)
    return _on_any(
        floor_divide if mode == "floor" else lambda a, b: _rounding("trunc")(a / b), op, x, y
    )


@aten("clamp", "clamp.Tensor")
def clamp(op: Op, x: Tensor, low: Any, high: Any) -> Tensor:
    dtype = result_type(op, promoted(*(value for value in (x, low, high) if value is not None)))
    low, high = dtype.lowest if low is None else low, dtype.highest if high is None else high
    return mapped(ops.clip, dtype, x, low, high)


@aten("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(op: Op, condition: Tensor, *choices: Any) -> Tensor:
    dtype = result_type(op, promoted(*choices))

    def choose(test: Scalar, first: Scalar, second: Scalar) -> Scalar:
        return select(cast(test, BOOL), number(first, dtype), number(second, dtype))

    def as_tensor(x: Any) -> Tensor:
        return x if isinstance(x, Tensor) else compute((), lambda: number(x, dtype))

    return elementwise(choose, condition, *map(as_tensor, choices), dtype=dtype)


@aten("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(op: Op, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return convert(where(op, mask, value, x), x.dtype)
