"""The math dialect."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilefit.frontends.mlir.dialects.arith import (
    as_signed,
    as_unsigned,
    each,
    narrowed,
    on_any,
    on_integers,
    register,
)
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.frontends.mlir.types import Type
from tilefit.frontends.operands import primitive, with_arity
from tilefit.ir.dtypes import BOOL
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import Scalar, is_nan
from tilefit.ops.builder import fail
from tilefit.ops.scalars import bits
from tilefit.ops.scalars import formulas as ops
from tilefit.ops.scalars.formulas import Formula

ON_FLOATS: dict[str, Formula] = {
    **ops.FLOAT_FUNCTIONS,
    **{name: primitive(name) for name in ("floor", "ceil", "trunc", "fma")},
    "absf": abs,
    "abs": abs,
    "cbrt": ops.cbrt,
    "clampf": ops.clip,
    "copysign": ops.copy_sign,
    "powf": ops.power,
    "round": ops.round_half_away,
    "roundeven": primitive("round"),
}
_TESTS: dict[str, Formula] = {"isnan": is_nan, "isinf": ops.is_infinite, "isfinite": ops.is_finite}


def _test(formula: Formula, op: Op) -> Tensor | Scalar:
    if not op[0].dtype.is_float:
        fail(f"it does not work on {op[0].dtype}")
    return each(op, formula, BOOL)


for _name, _formula in ON_FLOATS.items():
    register(f"math.{_name}", on_any(_formula), is_float=True)
for _name, _formula in _TESTS.items():
    lowers(f"math.{_name}", takes="value")(partial(_test, _formula))
register("math.absi", on_integers(as_signed, abs), is_float=False)
register("math.ipowi", on_integers(as_signed, ops.power), is_float=False)


def _counting(count: Callable[[Scalar, int], Scalar], type_: Type) -> Formula:
    return with_arity(lambda x: narrowed(count(as_unsigned(x, type_), type_.bits), type_))


_COUNTS: dict[str, Callable[[Scalar, int], Scalar]] = {
    "ctlz": bits.leading_zeros,
    "cttz": lambda x, width: bits.count_ones(~x & x - 1, width),
    "ctpop": bits.count_ones,
}
for _name, _count in _COUNTS.items():
    register(f"math.{_name}", partial(_counting, _count), is_float=False)


@lowers("math.fpowi", takes="value value")
def power_by_integer(op: Op) -> Tensor | Scalar:
    return each(op, ops.power, op.operand_type(0).dtype)
