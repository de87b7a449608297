"""The complex dialect, and complex operands for the ops that only move elements."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tilefit.frontends.mlir.dialects import arith, flow, linalg, slices, tensor  # noqa: F401
from tilefit.frontends.mlir.table import LOWERINGS, Lowering, Op, lowers
from tilefit.frontends.operands import with_arity
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import const
from tilefit.ops.builder import fail
from tilefit.ops.complex import ComplexTensor
from tilefit.ops.scalars import complex as functions
from tilefit.ops.scalars.complex import COMPLEX_FUNCTIONS, Complex

_FORMULAS: dict[str, Callable[..., Any]] = {
    **COMPLEX_FUNCTIONS,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda z: -z,
    "abs": lambda z: abs(z),
    "re": lambda z: z.real,
    "im": lambda z: z.imag,
    "neq": lambda a, b: ~functions.equal(a, b),
    "eq": functions.equal,
    "angle": functions.angle,
    "conj": functions.conjugate,
    "pow": functions.power,
    "sign": functions.sign,
}
_MOVES = {
    "arith": "select",
    "flow.tensor": "clone reshape tie_shape",
    "linalg": "broadcast copy fill transpose",
    "tensor": "cast collapse_shape concat dim empty expand_shape extract extract_slice "
    "from_elements insert insert_slice reshape splat",
}


def _on_scalars(formula: Callable[..., Any], op: Op) -> Any:
    if not all(isinstance(z, Complex) and z.dtype is op[0].dtype for z in op.operands):
        op.refuse_operands("it takes complex numbers of one type")
    return with_arity(formula)(*op.operands)


@lowers("complex.create", takes="scalar scalar")
def create(op: Op) -> Complex:
    if not (op[0].dtype.is_float and op[0].dtype is op[1].dtype):
        op.refuse_operands("it takes floats of one type")
    return Complex(*op.operands)


@lowers("complex.constant", takes="")
def constant(op: Op) -> Complex:
    parts, dtype = op.items("value"), op.type.part.dtype
    if [type(part) in (int, float) for part in parts] != [True, True] or not dtype.is_float:
        fail("its value must be two floats")
    return Complex(*(const(float(dtype.numpy.type(part)), dtype) for part in parts))


def _by_parts(lowering: Lowering, op: Op) -> Any:
    """Lowers the op for the real parts, and again for the imaginary ones."""
    if not any("complex<" in text for text in op.syntax.types):
        return lowering(op)
    types = [re.sub(r"complex<(\w+)>", r"\1", text) for text in op.syntax.types]

    def part(pick: Callable[[Any], Any]) -> Any:
        operands = [pick(x) if isinstance(x, Complex | ComplexTensor) else x for x in op.operands]
        result = lowering(replace(op, syntax=replace(op.syntax, types=types), operands=operands))
        return result[0] if isinstance(result, tuple) else result

    real = part(operator.attrgetter("real"))
    if op.syntax.name == "tensor.dim":
        return real
    imag = part(operator.attrgetter("imag"))
    return ComplexTensor(real, imag) if isinstance(real, Tensor) else Complex(real, imag)


for _name, _formula in _FORMULAS.items():
    lowers(f"complex.{_name}", takes="any+")(partial(_on_scalars, _formula))
for _name in (f"{dialect}.{op}" for dialect, ops in _MOVES.items() for op in ops.split()):
    LOWERINGS[_name] = partial(_by_parts, LOWERINGS[_name])
