"""Simplified index expressions keep the value that Python's own integers give."""

import itertools
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefit.ir import index as ix
from tilefit.ir.address import axes_over, delinearize, linearize
from tilefit.ir.index import Axis, Symbol
from tilefit.ir.term import rewrite

N, M = Symbol("n"), Symbol("m", 1, 3)
AXES = [Axis("a", 4), Axis("b", 6), Axis("c", N), Axis("d", N * 2 + 1)]
DIVISORS = [1, 2, 3, 4, 6, 12, N, M, N * 2, N * M, N + 1]
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (ix.floordiv, operator.floordiv),
    "%": (ix.mod, operator.mod),
    "min": (ix.minimum, min),
    "max": (ix.maximum, max),
}
trees = st.recursive(
    st.sampled_from([*AXES, *AXES, N, M]) | st.integers(-5, 13),
    lambda tree: (
        st.tuples(st.sampled_from(["+", "+", "-", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from(["*", "//", "%"]), tree, st.sampled_from(DIVISORS))
    ),
    max_leaves=6,
)


def at(index, values):
    return rewrite(index, values.get)


def build(tree):
    return OPERATIONS[tree[0]][0](*map(build, tree[1:])) if isinstance(tree, tuple) else tree


def compute(tree, values):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][1](*(compute(part, values) for part in tree[1:]))
    return at(tree, values)


def points():
    for n, m in [(1, 1), (2, 3), (5, 2)]:
        ranges = [(0, 3), (0, 2, 5), {0, n - 1}, (0, n, 2 * n)]
        for position in itertools.product(*ranges):
            yield {N: n, M: m, **dict(zip(AXES, position, strict=True))}


@given(trees)
def test_simplifying_keeps_the_value_and_the_bounds_hold(tree):
    index = build(tree)
    (least, most), (low, high) = ix.interval(index), ix.bounds(index)
    for values in points():
        value = compute(tree, values)
        assert at(index, values) == value
        assert least <= value <= most
        assert at(low, values) <= value <= at(high, values)


@pytest.mark.slow
@given(trees, trees)
def test_an_ordering_that_is_proved_holds(small, large):
    if ix.at_most(build(small), build(large)):
        assert all(compute(small, values) <= compute(large, values) for values in points())


def test_a_reshape_and_its_inverse_cancel():
    shape = (N, 12, M, 32)
    axes = axes_over("i", shape)
    assert delinearize(linearize(axes, shape), shape) == axes
    flat = Axis("flat", N * M * 384)
    assert linearize(delinearize(flat, shape), shape) is flat


def test_the_same_extent_written_two_ways_is_one_object():
    assert (N + 2 - 3) // 2 + 1 is ix.ceildiv(N, 2)
    assert ix.ceildiv(ix.ceildiv(N, 2), 2) is ix.ceildiv(N, 4)
    assert ix.broadcast(ix.broadcast(N, M), N, 1) is ix.broadcast(M, N)
