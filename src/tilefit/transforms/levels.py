"""Tells a dequantised value by its structure: `(level - zero) * scale`, with a byte as level."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tilefit.ir.dtypes import F32, F64, I8, I32, I64, U8, DType
from tilefit.ir.graph import Compute, Load, Tensor
from tilefit.ir.index import Axis
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Bound, Const, Dynamic, Scalar, Within, cast, const, within
from tilefit.ir.term import find, free
from tilefit.transforms.inline_views import element_at
from tilefit.transforms.simplify_levels import BYTES, simplified

NO_ZERO = const(0, I32)
_EXACT = (I32, I64, F32, F64)  # for the difference of two bytes
_MOST_STEPS = 12


def flipped(byte: Scalar) -> Scalar:
    """A byte of the other signedness, in the same place of its range."""
    return cast(cast(byte, I32) + _shift(byte.dtype), other_byte(byte.dtype))


def other_byte(dtype: DType) -> DType:
    return U8 if dtype is I8 else I8


def _shift(dtype: DType) -> int:
    return 128 if dtype is I8 else -128


@dataclass(frozen=True)
class Levels:
    """`level - zero`, scaled, inside the bounds. `zero` is an i32."""

    level: Scalar
    zero: Scalar = NO_ZERO
    scales: tuple[tuple[str, Scalar], ...] = ()  # each a "mul" or a "div", in order
    bounds: tuple[Bound, ...] = ()

    @property
    def reach(self) -> int | None:
        """The most that a level can differ from the zero point, if that is a level too."""
        dtype = self.level.dtype
        match self.zero:
            case Const(zero) if dtype.lowest <= zero <= dtype.highest:
                return int(max(zero - dtype.lowest, dtype.highest - zero))
            case Apply("cast", (zero,)) if zero.dtype is dtype:
                return 255
        return None

    def as_type(self, dtype: DType) -> Levels:
        if self.level.dtype is dtype:
            return self
        zero = simplified(self.zero + _shift(self.level.dtype))
        return replace(self, level=_flipped_inside(self.level), zero=zero)

    @property
    def padded(self) -> Scalar:
        """The level, which is the zero point outside the bounds."""
        return within(self.bounds, self.level, simplified(cast(self.zero, self.level.dtype)))


def _flipped_inside(level: Scalar) -> Scalar:
    if isinstance(level, Within):
        return within(level.bounds, _flipped_inside(level.value), simplified(flipped(level.fill)))
    return flipped(level)


@dataclass(frozen=True)
class LevelFinder:
    """Looks through producers for a zero point and a scale that `depth` leaves alone."""

    producers: Mapping[Tensor, Compute]
    depth: Collection[Axis]
    fill: float = 0  # the only one that padding may have

    def find(self, value: Scalar, steps: int = _MOST_STEPS) -> Levels | None:
        if value.dtype in BYTES:
            return None if find(Reduce, value) else Levels(value)
        if not steps or value.dtype not in _EXACT:
            return None
        match value:
            case Load(tensor, indices) if node := self.producers.get(tensor):
                if node.is_plain and not find(Reduce, node.body) and not find(Dynamic, value):
                    return self.find(element_at(node, node.body, indices), steps - 1)
            case Apply("cast", (source,)) if source.dtype.is_integer:
                return self.find(source, steps - 1)
            case Apply("sub" | "add" as op, (x, offset)) if self._is_fixed(offset):
                return _less(self.find(x, steps - 1), offset, negate=op == "add")
            case Apply("mul", (x, y)) if value.dtype.is_float:
                x, y = (y, x) if self._is_fixed(x) else (x, y)
                return _scaled(self.find(x, steps - 1), "mul", y) if self._is_fixed(y) else None
            case Apply("div", (x, y)) if value.dtype.is_float and self._is_fixed(y):
                return _scaled(self.find(x, steps - 1), "div", y)
            case Within(bounds, inner, Const(self.fill)):
                return _guarded(self.find(inner, steps - 1), bounds)
        return None

    def _is_fixed(self, value: Scalar) -> bool:
        return value.free.isdisjoint(self.depth) and not find(Reduce, value)


def _less(found: Levels | None, offset: Scalar, *, negate: bool) -> Levels | None:
    if found is None or found != Levels(found.level):
        return None
    zero = simplified(-offset if negate else offset)
    match zero:
        case Const(number) if abs(number) < 256 and number == int(number):
            zero = const(number, I32)
        case Apply("cast", (byte,)) if byte.dtype in BYTES:
            zero = cast(byte, I32)
    return replace(found, zero=zero) if zero.dtype is I32 else None


def _scaled(found: Levels | None, op: str, scale: Scalar) -> Levels | None:
    return found and replace(found, scales=(*found.scales, (op, scale)))


def _guarded(found: Levels | None, bounds: tuple[Bound, ...]) -> Levels | None:
    if found is None or found.reach is None:
        return None
    # The zero point and the scale leave the guard, so it must not be what keeps them in range.
    guarded = frozenset().union(*(free(index) for index, _ in bounds))
    outside = [found.zero, *(scale for _, scale in found.scales)]
    if not all(guarded.isdisjoint(x.free) for x in outside):
        return None
    return replace(found, bounds=(*bounds, *found.bounds))
