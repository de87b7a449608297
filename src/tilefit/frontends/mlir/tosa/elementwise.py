"""Ops on each element, which broadcast, and TOSA's fixed-point arithmetic."""

from __future__ import annotations

import operator
from functools import partial

from tilefit.frontends.mlir.stablehlo.operands import choice, element_at
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.frontends.operands import primitive, with_arity
from tilefit.ir.dtypes import BOOL, BY_NAME, I8, I16, I32, I64, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.reduction import max_number, min_number
from tilefit.ir.scalar import Const, Scalar, apply, cast, const, dynamic, select
from tilefit.ops.builder import fail
from tilefit.ops.checks import require_shape
from tilefit.ops.elementwise import elementwise
from tilefit.ops.movement import reshape
from tilefit.ops.scalars import bits, formulas
from tilefit.ops.scalars.activations import sigmoid
from tilefit.ops.scalars.formulas import Formula, clip

_ON_NUMBERS: dict[str, Formula] = {
    "add": operator.add,
    "sub": operator.sub,
    "abs": abs,
    "equal": primitive("eq"),
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_ON_FLOATS: dict[str, Formula] = _ON_NUMBERS | {
    **{
        n: formulas.FLOAT_FUNCTIONS[n] for n in ("exp", "log", "erf", "tanh", "sin", "cos", "rsqrt")
    },
    "floor": primitive("floor"),
    "ceil": primitive("ceil"),
    "pow": formulas.power,
    "reciprocal": lambda x: 1 / x,
    "sigmoid": sigmoid,
}
_ON_INTEGERS: dict[str, Formula] = _ON_NUMBERS | {
    **{f"bitwise_{name}": primitive(name) for name in ("and", "or", "xor", "not")},
    "intdiv": operator.truediv,
    "clz": bits.leading_zeros,
    "logical_left_shift": lambda x, n: formulas.shift_bits(x, n, left=True),
    "logical_right_shift": lambda x, n: cast(
        formulas.shift_bits(bits.unsigned(x), bits.unsigned(n), left=False), x.dtype
    ),
}
_ON_BOOLEANS: dict[str, Formula] = {
    f"logical_{n}": primitive(n) for n in ("and", "or", "xor", "not")
}


def ignores_nan(op: Op) -> bool:
    mode = choice(op, ("PROPAGATE", "IGNORE"), "nan_mode", default="PROPAGATE")
    return mode == "IGNORE" and op[0].dtype.is_float


def _each(op: Op, formula: Formula, *operands: Tensor) -> Tensor:
    def element(*values: Scalar) -> Scalar:
        value = with_arity(formula)(*values)
        if value.dtype is not op.type.dtype.compute:
            op.refuse_operands(f"it cannot give {op.type.element} elements")
        return value

    return elementwise(element, *operands, dtype=op.type.dtype)


def _plain(name: str, op: Op) -> Tensor:
    dtype = op[0].dtype
    table = _ON_FLOATS if dtype.is_float else _ON_BOOLEANS if dtype is BOOL else _ON_INTEGERS
    if name not in table or any(x.dtype is not dtype for x in op.operands):
        op.refuse_operands("it does not work on these types")
    return _each(op, table[name], *op.operands)


for _name in _ON_FLOATS | _ON_INTEGERS | _ON_BOOLEANS:
    lowers(f"tosa.{_name}", takes="tensor+")(partial(_plain, _name))


def _extreme(op: Op, name: str) -> Formula:
    return {"max": max_number, "min": min_number}[name] if ignores_nan(op) else primitive(name)


@lowers("tosa.maximum", "tosa.minimum", takes="tensor tensor")
def extreme(op: Op) -> Tensor:
    return _each(op, _extreme(op, op.syntax.name[5:8]), *op.operands)


@lowers("tosa.clamp", takes="tensor")
def clamp(op: Op) -> Tensor:
    low, high = op.attribute("min_val"), op.attribute("max_val")
    if not all(isinstance(x, int | float if op[0].dtype.is_float else int) for x in (low, high)):
        fail("its limits must be numbers of its elements' type")
    larger, smaller = _extreme(op, "max"), _extreme(op, "min")
    ends = [const(x, op[0].dtype) for x in (low, high)]
    return _each(op, lambda x: smaller(larger(x, ends[0]), ends[1]), op[0])


@lowers("tosa.select", takes="tensor tensor tensor")
def select_(op: Op) -> Tensor:
    return _each(op, select, *op.operands)


@lowers("tosa.cast", takes="tensor")
def cast_(op: Op) -> Tensor:
    """A float goes to the nearest integer."""
    rounds = op[0].dtype.is_float and op.type.dtype.is_integer
    return _each(op, lambda x: cast(apply("round", x) if rounds else x, op.type.dtype), op[0])


def saturated(x: Scalar, dtype: DType) -> Scalar:
    return cast(clip(x, dtype.lowest, dtype.highest), dtype)


def scaled(x: Scalar, multiplier: Scalar, shift: Scalar, *, rounds_twice: bool = False) -> Scalar:
    """`x * multiplier / 2 ** shift` in 64 bits, with ties rounded up."""
    x, shift = cast(x, I64), cast(shift, I64) & 63
    half = const(1, I64) << shift >> 1
    if rounds_twice:
        half += select(shift > 31, select(x < 0, const(-1 << 30, I64), 1 << 30), 0)
    return x * cast(multiplier, I64) + half >> shift


@lowers("tosa.mul", takes="tensor tensor tensor")
def mul(op: Op) -> Tensor:
    shift, dtype = element_at(op[2]), op.type.dtype
    if dtype.is_float:
        return _each(op, operator.mul, op[0], op[1])
    if isinstance(shift, Const) and shift.value == 0:
        return _each(op, lambda x, y: cast(x, dtype) * cast(y, dtype), op[0], op[1])
    return _each(op, lambda x, y: cast(scaled(x, y, shift), dtype), op[0], op[1])


@lowers("tosa.negate", takes="tensor tensor tensor")
def negate(op: Op) -> Tensor:
    if op[0].dtype.is_float:
        return _each(op, operator.neg, op[0])
    zeros = cast(element_at(op[1]), I64) + cast(element_at(op[2]), I64)
    return _each(op, lambda x: saturated(zeros - cast(x, I64), op.type.dtype), op[0])


@lowers("tosa.arithmetic_right_shift", takes="tensor tensor")
def arithmetic_right_shift(op: Op) -> Tensor:
    rounds = op.switch("round")

    def formula(x: Scalar, count: Scalar) -> Scalar:
        result, before = (formulas.shift_bits(x, n, left=False) for n in (count, count - 1))
        return result + select(count > 0, before & 1, 0) if rounds else result

    return _each(op, formula, *op.operands)


@lowers("tosa.rescale", takes="tensor tensor tensor tensor tensor")
def rescale(op: Op) -> Tensor:
    if not all(x.dtype.is_integer for x in op.operands) or not op.type.dtype.is_integer:
        op.refuse_operands("it works on integers")
    mode = choice(op, ("SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"), "rounding_mode")
    rounds_twice = op.switch("scale32") and mode == "DOUBLE_ROUND"
    for factor in op.operands[1:3]:
        require_shape(factor, op[0].shape[-1:] if op.switch("per_channel") else [1], "a scale")
    is_unsigned = op.switch("input_unsigned"), op.switch("output_unsigned")
    target = BY_NAME[f"ui{op.type.dtype.width}"] if is_unsigned[1] else op.type.dtype

    def wide(x: Scalar, side: int) -> Scalar:
        return cast(bits.unsigned(x) if is_unsigned[side] else x, I64)

    def formula(x: Scalar, multiplier: Scalar, shift: Scalar) -> Scalar:
        centred = wide(x, 0) - wide(element_at(op[3]), 0)
        value = scaled(centred, multiplier, shift, rounds_twice=rounds_twice)
        return cast(saturated(value + wide(element_at(op[4]), 1), target), op.type.dtype)

    factors = (x if op[0].rank else reshape(x, ()) for x in op.operands[1:3])
    return _each(op, formula, op[0], *factors)


@lowers("tosa.table", takes="tensor tensor")
def table_(op: Op) -> Tensor:
    """An i16 has 9 bits that pick an entry, and 7 that lead towards the next."""
    table: Tensor = op[1]
    if op[0].dtype not in (I8, I16) or table.dtype is not op[0].dtype:
        op.refuse_operands("it takes i8 or i16, and a table of that type")
    require_shape(table, [256 if table.dtype is I8 else 513], "table")

    def formula(x: Scalar) -> Scalar:
        if x.dtype is I8:
            return table[dynamic(cast(x, I64) + 128, 256)]
        first = dynamic((cast(x, I64) >> 7) + 256, 512)
        low, high = (cast(table[first + n], I32) for n in (0, 1))
        return (low << 7) + (high - low) * cast(x & 127, I32)

    return _each(op, formula, op[0])
