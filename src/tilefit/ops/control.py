"""Branches, loops, and sizes that come from data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefit.ir.control import Block, Branch, Measure, Repeat, Tensors, While
from tilefit.ir.dtypes import BOOL, I64, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, cast
from tilefit.ops.builder import builder, compute, fail, require_equal

Body = Callable[..., Sequence[Tensor]]
Kind = tuple[DType, Sequence[int | None]]  # None is an extent that may change


def measure(value: Scalar) -> Index:
    symbol, source = builder().new_symbol(), compute((), lambda: cast(value, I64))
    builder().add_step(Measure(source, symbol, builder().location.label))
    return symbol


def _fresh(kinds: Sequence[Kind]) -> Tensors:
    return tuple(
        Tensor(dtype, tuple(builder().new_symbol() if n is None else n for n in shape))
        for dtype, shape in kinds
    )


def _passed(tensors: Sequence[Tensor], kinds: Sequence[Kind]) -> Tensors:
    if len(tensors) != len(kinds):
        fail(f"{len(tensors)} values are passed on, not {len(kinds)}")
    for tensor, (dtype, shape) in zip(tensors, kinds, strict=True):
        if tensor.dtype is not dtype or tensor.rank != len(shape):
            fail(f"a value that is passed on changes its type to {tensor}")
        for extent, fixed in zip(tensor.shape, shape, strict=True):
            require_equal(extent, extent if fixed is None else fixed, "extents differ")
    return tuple(map(builder().computed, tensors))


def _block(parameters: Tensors, body: Body, kinds: Sequence[Kind]) -> Block:
    return builder().block(parameters, lambda: _passed(body(*parameters), kinds))


def branch(condition: Scalar, then: Body, otherwise: Body, kinds: Sequence[Kind]) -> Tensors:
    test, results = compute((), lambda: condition), _fresh(kinds)
    builder().add_step(Branch(test, _block((), then, kinds), _block((), otherwise, kinds), results))
    return results


def repeat(count: Scalar, initial: Sequence[Tensor], body: Body, kinds: Sequence[Kind]) -> Tensors:
    """`body` takes the number of the round, then the carried tensors."""
    counter, results = builder().new_symbol(), _fresh(kinds)
    rounds, first = compute((), lambda: cast(count, I64)), _passed(initial, kinds)
    block = _block(_fresh(kinds), lambda *carried: body(counter, *carried), kinds)
    builder().add_step(Repeat(rounds, counter, first, block, results))
    return results


def repeat_while(
    initial: Sequence[Tensor],
    test: Body,
    body: Body,
    carried: Sequence[Kind],
    kinds: Sequence[Kind],
) -> Tensors:
    """`test` takes values of the kinds `carried`, and gives a condition and values of `kinds`."""
    first, results = _passed(initial, carried), _fresh(kinds)
    before = _block(_fresh(carried), test, [(BOOL, ()), *kinds])
    builder().add_step(While(first, before, _block(_fresh(kinds), body, carried), results))
    return results
