"""Branches, loops, and sizes that come from data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilefit.errors import Error
from tilefit.ir.control import Block, Branch, Measure, Repeat, Tensors, While
from tilefit.ir.dtypes import BOOL, I64, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, cast
from tilefit.ops.builder import builder, compute, fail, require_equal

Body = Callable[..., Sequence[Tensor]]
Kind = tuple[DType, Sequence["Index | None"]]  # None is an extent that may change


class KindError(Error):
    """Two tensors that stand for one value differ in element type or rank."""


def _stored(value: Scalar) -> Tensor:
    return compute((), lambda: value)


def measure_all(values: Sequence[Scalar]) -> list[Index]:
    """The values as extents. One graph computes them all, and then the host reads them."""
    measured = builder().measured
    new = {v: _stored(cast(v, I64)) for v in dict.fromkeys(values) if v not in measured}
    for value, source in new.items():
        measured[value] = builder().new_symbol()
        builder().add_step(Measure(source, measured[value], builder().location.label))
    return [measured[value] for value in values]


def measure(value: Scalar) -> Index:
    return measure_all([value])[0]


def fresh(kinds: Sequence[Kind]) -> Tensors:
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


def common_kind(first: Tensor, second: Tensor) -> Kind:
    """Each symbol has one scope, so an extent that both tensors have is known outside both."""
    if first.dtype is not second.dtype or first.rank != second.rank:
        problem = f"a value may be {first} or {second}, but its element type and rank must be fixed"
        raise KindError(*builder().location.error(problem).args)
    pairs = zip(first.shape, second.shape, strict=True)
    return first.dtype, [one if one == other else None for one, other in pairs]


def branch(
    condition: Scalar, then: Body, otherwise: Body, kinds: Sequence[Kind] | None = None
) -> Tensors:
    """Without `kinds`, the results keep the extents on which both sides agree."""

    def side(body: Body) -> Block:
        if kinds is None:
            return builder().block((), lambda: tuple(map(builder().computed, body())))
        return _block((), body, kinds)

    test, first, second = _stored(condition), side(then), side(otherwise)
    if len(first.results) != len(second.results):
        fail(f"one branch gives {len(first.results)} values, and one {len(second.results)}")
    results = fresh(kinds or list(map(common_kind, first.results, second.results)))
    builder().add_step(Branch(test, first, second, results))
    return results


def switch(
    choice: Scalar, case: Callable[[int], Sequence[Tensor]], stop: int, start: int = 0
) -> Sequence[Tensor]:
    """The results of `case(choice)`, for a choice that is sure to be in range."""
    middle = (start + stop) // 2
    if middle == start:
        return case(start)
    halves = (partial(switch, choice, case, *ends) for ends in ((middle, start), (stop, middle)))
    return branch(choice < middle, next(halves), next(halves))


def repeat(count: Scalar, initial: Sequence[Tensor], body: Body, kinds: Sequence[Kind]) -> Tensors:
    """`body` takes the number of the round, then the carried tensors."""
    counter, results = builder().new_symbol(), fresh(kinds)
    rounds, first = compute((), lambda: cast(count, I64)), _passed(initial, kinds)
    block = _block(fresh(kinds), lambda *carried: body(counter, *carried), kinds)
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
    first, results = _passed(initial, carried), fresh(kinds)
    before = _block(fresh(carried), test, [(BOOL, ()), *kinds])
    builder().add_step(While(first, before, _block(fresh(kinds), body, carried), results))
    return results
