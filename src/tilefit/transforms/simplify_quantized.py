"""Simplifies the arithmetic around quantised values, which can cost as much as their products."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

import numpy as np

from tilefit.ir import semantics
from tilefit.ir.dtypes import F32, I8, I32, U8
from tilefit.ir.graph import Compute, Graph
from tilefit.ir.patterns.accesses import is_constant
from tilefit.ir.patterns.contraction import product_operands
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Const, Scalar, apply, cast, const
from tilefit.ir.term import Term, find, rewrite
from tilefit.ir.value_range import MAGIC, WHOLE, WHOLE_BITS, value_range
from tilefit.ops.scalars.formulas import clip

BYTES = (I8, U8)
_TIE_BITS = 12


def simplify_quantized(graph: Graph, *, reorder: bool) -> Graph:
    """With `reorder`, the scales between a sum of products and its quantisation merge."""

    def visit(node: Compute) -> Compute:
        if not any(term.op == "cast" and _casts_a_byte(term) for term in find(Apply, node.body)):
            return node
        body = simplified(node.body)
        if reorder and any(map(product_operands, find(Reduce, body))):
            body = _merge_scales(body)
        return replace(node, body=body)

    return graph.map(visit)


def _casts_a_byte(term: Apply) -> bool:
    return term.dtype in BYTES or term.operands[0].dtype in BYTES


def widened_byte(value: Scalar) -> Scalar | None:
    """The byte that this i32 is a cast of."""
    match value:
        case Apply("cast", (byte,)) if value.dtype is I32 and byte.dtype in BYTES:
            return byte
    return None


def simplified(value: Scalar) -> Scalar:
    """The same value, bit for bit, in fewer ops. A product of bytes keeps its form."""

    @cache
    def step(term: Term) -> Scalar | None:
        if not isinstance(term, Apply):
            return None
        if term.op == "mul":
            lhs, rhs = map(widened_byte, term.operands)
            if lhs is not None and rhs is not None:
                return term.rebuild([cast(rewrite(x, step), I32) for x in (lhs, rhs)])
        return _peephole(term.rebuild([rewrite(operand, step) for operand in term.operands]))

    return rewrite(value, step)


def _wrapped(number: float) -> Const:
    return const((int(number) + 2**31) % 2**32 - 2**31, I32)


def _peephole(term: Scalar) -> Scalar:
    if not isinstance(term, Apply):
        return term
    numbers = [np.array(x.value, x.dtype.numpy) for x in term.operands if isinstance(x, Const)]
    if len(numbers) == len(term.operands):
        number = semantics.apply(term.op, numbers, term.dtype).item()
        return term if math.isnan(number) else const(number, term.dtype)
    if term.op == "cast":
        return _peephole_cast(term)
    match term:
        case Apply("sub", (x, Const(c))) if term.dtype is I32:
            return _peephole(x + _wrapped(-c))
        case Apply("add", (Apply("add", (x, Const(b))), Const(c))) if term.dtype is I32:
            return _peephole(x + _wrapped(b + c))
        case Apply("add", (x, Const(0))) if term.dtype is I32:
            return x
    return term


def _peephole_cast(term: Apply) -> Scalar:
    (source,), dtype = term.operands, term.dtype
    integer, offset = source, 0
    match source:
        case Apply("add", (x, Const(c))) if source.dtype is I32:
            integer, offset = x, int(c)
        case Apply("cast", (x,)) if source.dtype in BYTES and x.dtype is I32 and dtype is I32:
            low, high = value_range(x)
            return x if source.dtype.lowest <= low and high <= source.dtype.highest else term
    match integer:
        case Apply("cast", (byte,)) if (
            dtype in BYTES and byte.dtype in BYTES and integer.dtype is I32
        ):
            if isinstance(byte, Apply) and byte.op == "cast" and byte.operands[0].dtype is I32:
                return _peephole(cast(_peephole(byte.operands[0] + offset), dtype))
            return term if offset % 256 else cast(byte, dtype)
        case Apply("bitcast", (real,)) if dtype is F32 and integer.dtype is I32:
            if max(map(abs, value_range(source))) < WHOLE and math.isfinite(
                value_range(integer)[0]
            ):
                return real + (offset + WHOLE_BITS - WHOLE)
    return cast(integer, dtype) if dtype in BYTES and offset % 256 == 0 else term


def _is_foldable(value: Scalar) -> bool:
    return is_constant(value) and not find(Reduce, value)


def _fold_division(value: Scalar, divisor: Const) -> Scalar | None:
    """`value / divisor`, if the division can be folded into the constants of `value`."""
    match value:
        case _ if _is_foldable(value):
            return _peephole(value / divisor)
        case Apply("mul", (x, y)) if _is_foldable(y):
            return x * _peephole(y / divisor)
        case Apply("add" | "min" | "max" as op, (x, y)):
            left, right = _fold_division(x, divisor), _fold_division(y, divisor)
            return None if left is None or right is None else apply(op, left, right)
    return None


def _often_gives_ties(divisor: float) -> bool:
    """Whether quotients are often exact halves, as 123 / 82 is, and merging would round them."""
    fraction, _ = math.frexp(divisor)
    return fraction != 0.5 and (fraction * 2**_TIE_BITS).is_integer()


def _merge_scales(body: Scalar) -> Scalar:
    """Reassociates what is about to be quantised. Only a value near a tie can round otherwise."""

    @cache
    def step(term: Term) -> Scalar | None:
        match term:
            case Reduce():
                return term
            case Apply("add", (Apply("min", (Apply("max", (x, low)), high)), Const(c))) if (
                c == MAGIC and term.dtype is F32
            ):
                x = rewrite(x, step)
                match x:
                    case Apply("div", (y, Const(d) as divisor)) if 1e-20 < d < 1e20:
                        merged = None if _often_gives_ties(d) else _fold_division(y, divisor)
                        x = x if merged is None else merged
                return clip(_contract_to_fma(x), low, high) + MAGIC
        return None

    return rewrite(body, step)


def _contract_to_fma(body: Scalar) -> Scalar:
    @cache
    def step(term: Term) -> Scalar | None:
        match term:
            case Reduce():
                return term
            case Apply("add", (Apply("mul", (x, y)), z) | (z, Apply("mul", (x, y)))):
                if term.dtype is F32 and not _is_foldable(x * y):
                    return apply("fma", *(rewrite(operand, step) for operand in (x, y, z)))
        return None

    return rewrite(body, step)
