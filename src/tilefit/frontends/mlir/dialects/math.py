"""The math dialect."""

from __future__ import annotations

import math
from functools import partial

from tilefit.frontends.mlir.dialects.arith import (
    Formula,
    as_signed,
    each,
    on_any,
    on_integers,
    primitive,
    register,
)
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.ir.dtypes import BOOL
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import Scalar, apply, is_nan
from tilefit.ops import formulas as ops
from tilefit.ops.builder import fail

_SAME_NAME = ("exp", "log", "sqrt", "erf", "tanh", "sin", "cos", "floor", "ceil", "trunc", "fma")
FLOAT_FUNCTIONS: dict[str, Formula] = {
    **{name: primitive(name) for name in _SAME_NAME},
    "absf": abs,
    "abs": abs,
    "acos": ops.arccosine,
    "acosh": ops.area_cosine,
    "asin": ops.arcsine,
    "asinh": ops.area_sine,
    "atanh": ops.area_tangent,
    "atan": ops.arctangent,
    "atan2": ops.arctangent2,
    "cbrt": ops.cube_root,
    "clampf": ops.clip,
    "copysign": ops.copy_sign,
    "cosh": ops.hyperbolic_cosine,
    "erfc": ops.erfc,
    "exp2": lambda x: apply("pow", 2, x),
    "expm1": ops.expm1,
    "log10": lambda x: ops.logarithm(x, 10),
    "log1p": ops.log1p,
    "log2": lambda x: ops.logarithm(x, 2),
    "powf": ops.power,
    "round": ops.round_half_away,
    "roundeven": primitive("round"),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "sinh": ops.hyperbolic_sine,
    "tan": ops.tangent,
}
_TESTS: dict[str, Formula] = {
    "isnan": is_nan,
    "isinf": lambda x: apply("eq", abs(x), math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}


def _test(formula: Formula, op: Op) -> Tensor | Scalar:
    if not op[0].dtype.is_float:
        fail(f"it does not work on {op[0].dtype}")
    return each(op, formula, BOOL)


for _name, _formula in FLOAT_FUNCTIONS.items():
    register(f"math.{_name}", on_any(_formula), is_float=True)
for _name, _formula in _TESTS.items():
    lowers(f"math.{_name}", takes="value")(partial(_test, _formula))
register("math.absi", on_integers(as_signed, abs), is_float=False)
register("math.ipowi", on_integers(as_signed, ops.power), is_float=False)


@lowers("math.fpowi", takes="value value")
def power_by_integer(op: Op) -> Tensor | Scalar:
    return each(op, ops.power, op.operand_type(0).dtype)
