"""Arithmetic on torch's numbers. Integers stay indices, so that they can be sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import (
    aten,
    number,
    promoted,
)
from tilefit.ir import index as ix
from tilefit.ir.dtypes import F64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, apply, cast
from tilefit.ops.builder import require_equal

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add.int": operator.add,
    "sub.int": operator.sub,
    "mul.int": operator.mul,
    "neg.int": operator.neg,
    "floordiv.int": lambda x, y: ix.floordiv(x, y) if ix.at_most(0, y) else x // y,
    "remainder.int": lambda x, y: ix.mod(x, y) if ix.at_most(0, y) else x % y,
    **{f"{name}.int": test for name, test in ix.COMPARISONS.items()},
    "__and__.bool": ix.minimum,
    "__or__.bool": ix.maximum,
    "__not__": lambda x: 1 - x,
    "Bool.int": lambda x: ix.COMPARISONS["ne"](x, 0),
    "Int.bool": lambda x: x + 0,
    "torch.prim.min.int": ix.minimum,
    "torch.prim.max.int": ix.maximum,
}
_ON_FLOATS: dict[str, Callable[..., Scalar]] = {
    **{
        f"{name}.{operands}": getattr(operator, name)
        for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")
        for operands in ("float", "float_int", "int_float")
    },
    **dict.fromkeys(["div", "div.int", "div.float"], operator.truediv),
    **dict.fromkeys(["Float.Scalar", "Int.float", "Int.Scalar"], lambda x: x),
    "eq.float": lambda x, y: apply("eq", x, y),
    "neg.float": operator.neg,
    "sqrt.int": lambda x: apply("sqrt", x),
    "ceil.float": lambda x: apply("ceil", x),
}


def _on_sizes(function: Callable[..., Any], op: Op, *values: Any) -> Any:
    return function(*map(op.extent, values))


def _on_floats(formula: Callable[..., Scalar], op: Op, *values: Any) -> Any:
    return _as_declared(op, formula(*(number(value, F64) for value in values)))


def _on_either(name: str, op: Op, *values: Any) -> Any:
    if promoted(*values).is_float:
        return _on_floats(getattr(operator, name), op, *values)
    return _on_sizes(getattr(operator, name), op, *values)


def _as_declared(op: Op, value: Scalar) -> Scalar | Index:
    """The value in the op's result type, and an integer as an index if it is known."""
    if op.type.element in ("i1", "i64"):
        value = cast(value, op.type.dtype)
        known = op.known_index(value)
        return value if known is None else known
    return cast(value, F64) if op.type.element == "f64" else value


for _name, _function in _ON_SIZES.items():
    aten(_name)(partial(_on_sizes, _function))
for _name, _function in _ON_FLOATS.items():
    aten(_name)(partial(_on_floats, _function))
for _name in ("add", "sub", "mul"):
    aten(_name)(partial(_on_either, _name))


@aten(
    "item",
    "Int.Tensor",
    "IntImplicit",
    "Float.Tensor",
    "FloatImplicit",
    "ScalarImplicit",
    "_local_scalar_dense",
)
def item(op: Op, x: Tensor) -> Scalar | Index:
    require_equal(x.size, 1, "the tensor must have one element")
    return _as_declared(op, x[(0,) * x.rank])


aten("all.bool")(lambda op, tests: ix.minimum(1, *tests))
aten("any.bool")(lambda op, tests: ix.maximum(0, *tests))
