"""The values of tensors that are known before the model runs, as numbers or in terms of symbols.

Exporters compute shapes with ordinary tensor ops. Evaluating their nodes here needs no second,
symbolic definition of each op.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL, Array, DType
from tilefit.ir.graph import Compute, Load, Node, Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Checked, Const, Dynamic, IndexValue, Scalar, Within, const
from tilefit.ir.serial import Argument
from tilefit.ir.term import rewrite, substitute
from tilefit.ops.builder import builder
from tilefit.reference import semantics
from tilefit.reference.allowance import Allowance
from tilefit.reference.interpreter import run_node

_LARGEST_SYMBOLIC_TENSOR = 256


class _UnknownError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Symbolic(Scalar):
    """`numerator / denominator`. A truth value is 0 or 1."""

    numerator: Index
    denominator: int
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type


def nearest_fraction(value: float) -> Fraction:
    """The simple fraction that an f32 such as 0.7 stands for."""
    simple = Fraction(value).limit_denominator(4096)
    return simple if np.float32(float(simple)) == np.float32(value) else Fraction(value)


class KnownValues:
    def __init__(self, producers: dict[Tensor, Node]) -> None:
        self._producers = producers
        self._arrays: dict[Tensor, Array] = {}
        self._varying: set[Tensor] = set()
        self._allowance = Allowance()
        self._elements: dict[tuple[Tensor, tuple[int, ...]], Scalar] = {}

    def array(self, tensor: Tensor) -> Array | None:
        """The tensor's value, if it depends on neither inputs nor symbols, and is not huge."""
        pending = [tensor]
        while pending:
            current = pending[-1]
            node = self._producers.get(current)
            if current.data is not None:
                self._arrays[current] = current.data
                self._allowance.add([current])
            if current in self._arrays:
                pending.pop()
            elif node is None or current in self._varying or not node.is_static:
                self._varying |= {tensor, current}
                return None
            elif missing := [t for t in node.operands if t not in self._arrays]:
                pending += missing
            elif self._allowance.take(node):
                self._arrays[current] = run_node(node, self._arrays, {})
            else:
                self._varying.add(current)
        return self._arrays[tensor]

    def integers(self, tensor: Tensor) -> list[Index] | None:
        """The tensor's elements, flattened, if they depend on shapes alone."""
        array = self.array(tensor)
        if array is not None:
            return [int(value) for value in array.flat]
        try:
            return [_simplest(self._element(tensor, at)) for at in _points(tensor.shape)]
        except _UnknownError:
            return None

    def index(self, value: Scalar) -> Index | None:
        """An integer or a truth value, if it depends on shapes and axes alone."""
        try:
            return _simplest(self._value(value))
        except _UnknownError:
            return None

    def is_zero(self, value: Scalar) -> bool:
        try:
            return _ratio(self._value(value))[0] == 0
        except _UnknownError:
            return False

    def _element(self, tensor: Tensor, at: tuple[int, ...]) -> Scalar:
        if (tensor, at) not in self._elements:
            self._elements[tensor, at] = self._find_element(tensor, at)
        return self._elements[tensor, at]

    def _find_element(self, tensor: Tensor, at: tuple[int, ...]) -> Scalar:
        if not all(ix.in_range(index, n) for index, n in zip(at, tensor.shape, strict=True)):
            raise _UnknownError
        array = self.array(tensor)
        if array is not None:
            return const(array[at].item(), tensor.dtype)
        node = self._producers.get(tensor)
        if not isinstance(node, Compute):
            raise _UnknownError
        for point in _points(tuple(axis.extent for axis in node.axes)):
            values = dict(zip(node.axes, point, strict=True))
            if at == tuple(substitute(index, values) for index in node.indices):
                return self._value(substitute(node.body, values))
        if node.base is None:
            raise _UnknownError
        return self._element(node.base, at)

    def _value(self, scalar: Scalar) -> Scalar:
        return rewrite(scalar, self._step)

    def _step(self, term: Any) -> Scalar | Index | None:
        match term:
            case IndexValue(index):
                return _make(rewrite(index, self._step), 1, term.dtype)
            case Dynamic(value):
                return _integer(self._value(value))
            case Checked(value, extent) if ix.in_range(_integer(self._value(value)), extent):
                return self._value(value)
            case Load(tensor, indices):
                return self._element(tensor, _numbers([rewrite(i, self._step) for i in indices]))
            case Apply(op, operands, dtype):
                return _apply(op, [self._value(operand) for operand in operands], dtype)
            case Reduce(reducer, axes, values, pick):
                state = term.identities
                for point in _points(tuple(axis.extent for axis in axes)):
                    at = dict(zip(axes, point, strict=True))
                    both = reducer.combine(state, tuple(substitute(v, at) for v in values))
                    state = tuple(map(self._value, both))
                return state[pick]
            case Checked() | Within() | Argument():
                raise _UnknownError
        return None


def _numbers(indices: list[Index] | ix.Shape) -> tuple[int, ...]:
    numbers = tuple(index for index in indices if isinstance(index, int))
    if len(numbers) < len(indices):
        raise _UnknownError
    return numbers


def _points(shape: ix.Shape) -> list[tuple[int, ...]]:
    if not ix.at_most(ix.product(shape), _LARGEST_SYMBOLIC_TENSOR):
        raise _UnknownError
    return list(itertools.product(*map(range, _numbers(shape))))


def _make(numerator: Index, denominator: int, dtype: DType) -> Scalar:
    if isinstance(numerator, int):
        return const(numerator / denominator if dtype.is_float else numerator, dtype)
    return _Symbolic(numerator, denominator, dtype)


def _ratio(value: Scalar) -> tuple[Index, int]:
    if isinstance(value, _Symbolic):
        return value.numerator, value.denominator
    if not isinstance(value, Const):
        raise _UnknownError
    if not value.dtype.is_float:
        return int(value.value), 1
    if not np.isfinite(value.value):
        raise _UnknownError
    return nearest_fraction(value.value).as_integer_ratio()


def _integer(value: Scalar) -> Index:
    return _truncate(*_ratio(value))


def _simplest(value: Scalar) -> Index:
    return builder().facts.simplified(_integer(value))


def _truncate(dividend: Index, divisor: Index) -> Index:
    if not ix.at_most(0, divisor):
        raise _UnknownError
    if ix.exact_quotient(dividend, divisor) is not None:
        return ix.floordiv(dividend, divisor)
    positive, negative = ix.maximum(dividend, 0), ix.maximum(-dividend, 0)
    return ix.floordiv(positive, divisor) - ix.floordiv(negative, divisor)


_ON_COMMON_DENOMINATOR: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": ix.minimum,
    "max": ix.maximum,
    "neg": operator.neg,
    "abs": lambda x: ix.maximum(x, -x),
    "rem": lambda x, y: x - _truncate(x, y) * y,
    "select": lambda condition, x, y: y + (x - y) * ix.minimum(condition, 1),
    **ix.COMPARISONS,
}
_ON_TRUTH_VALUES: dict[str, Callable[..., Index]] = {
    "and": ix.minimum,
    "or": ix.maximum,
    "xor": lambda x, y: x + y - 2 * x * y,
    "not": lambda x: 1 - x,
}


def _apply(op: str, operands: list[Scalar], dtype: DType) -> Scalar:
    constants = [np.array(x.value, x.dtype.numpy) for x in operands if isinstance(x, Const)]
    if len(constants) == len(operands):
        return const(semantics.apply(op, constants, dtype).item(), dtype)
    ratios = [_ratio(operand) for operand in operands]
    (x, x_unit), (y, y_unit) = ratios[0], ratios[-1]
    if op in _ON_COMMON_DENOMINATOR:
        unit = int(np.lcm.reduce([unit for _, unit in ratios]))
        result = _ON_COMMON_DENOMINATOR[op](*(n * (unit // d) for n, d in ratios))
        return _make(result, 1 if dtype is BOOL else unit, dtype)
    if op in _ON_TRUTH_VALUES and dtype is BOOL:
        return _make(_ON_TRUTH_VALUES[op](*(n for n, _ in ratios)), 1, dtype)
    if op == "mul":
        return _make(x * y, x_unit * y_unit, dtype)
    if op == "div" and not dtype.is_float:
        return _make(_truncate(x, y), 1, dtype)
    if op == "div" and isinstance(y, int) and y > 0:
        return _make(x * y_unit, x_unit * y, dtype)
    if op == "cast" and operands[0].dtype is BOOL:
        return _make(x, 1, dtype)
    if op == "cast" and dtype.kind == "unsigned" and not ix.at_most(0, x):
        raise _UnknownError
    if op == "cast" and dtype.is_float:
        return _make(x, x_unit, dtype)
    if op == "trunc" or (op == "cast" and dtype.size >= 4):
        return _make(_truncate(x, x_unit), 1, dtype)
    if op in ("floor", "ceil"):
        return _make((ix.floordiv if op == "floor" else ix.ceildiv)(x, x_unit), 1, dtype)
    raise _UnknownError
