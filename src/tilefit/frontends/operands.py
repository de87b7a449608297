"""Checks and reads the operands of MLIR and aten ops, which may be tensors, scalars or numbers."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

from tilefit.frontends.known_values import KnownValues
from tilefit.ir.index import Expr, Index
from tilefit.ir.scalar import ARITY, Scalar, apply
from tilefit.ops.builder import fail
from tilefit.ops.complex import AnyTensor
from tilefit.ops.scalars.formulas import Formula
from tilefit.wording import bare, quote, some_of

_MOST_LISTED = 8


def kind_of(value: Any) -> str:
    if isinstance(value, AnyTensor):
        return f"tensor {value}"
    if isinstance(value, Scalar):
        return f"scalar {value.dtype}"
    if isinstance(value, list | tuple):
        return f"list of {len(value)}"
    if isinstance(value, int | float | str):
        return quote(value) if isinstance(value, str) else bare(str(value))
    return "none" if value is None else "int" if isinstance(value, Expr) else "value"


def refuse_operands(operands: Sequence[Any], problem: str) -> NoReturn:
    kinds = some_of(map(kind_of, operands), _MOST_LISTED)
    fail(f"it is malformed: {problem}, and its operands are ({kinds})")


def known_index(known: KnownValues, value: Scalar | Index) -> Index | None:
    """An integer in terms of extents, or None if it depends on data."""
    if isinstance(value, Scalar) and not value.dtype.is_float:
        return known.index(value)
    return value if isinstance(value, int | Expr) else fail("an operand is not an integer")


def as_extent(known: KnownValues, value: Scalar | Index) -> Index:
    """An integer as a size. If it comes from data, the host reads it."""
    if (index := known_index(known, value)) is not None:
        return index
    assert isinstance(value, Scalar)
    read = known.sizes if known.formula(value) is None else known.offsets
    return read([value])[0]


def primitive(name: str) -> Formula:
    def formula(*operands: Scalar) -> Scalar:
        if len(operands) != ARITY[name]:
            fail(f"it has {len(operands)} operands, not {ARITY[name]}")
        return apply(name, *operands)

    return formula


@lru_cache(maxsize=256)
def _arity(formula: Formula) -> int | None:
    parameters = inspect.signature(formula).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    return sum(each.default is each.empty for each in parameters)


def with_arity(formula: Formula) -> Formula:
    """The formula, which now refuses a wrong number of operands."""

    def checked(*operands: Scalar) -> Scalar:
        if _arity(formula) not in (None, len(operands)):
            fail(f"it has {len(operands)} operands, not {_arity(formula)}")
        return formula(*operands)

    return checked
