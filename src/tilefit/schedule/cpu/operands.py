"""How the inner loop of a contraction reads its two operands."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction

from tilefit.ir.address import axes_in, points, stride_along
from tilefit.ir.cached import cached_property
from tilefit.ir.kernel import Read
from tilefit.ir.patterns.contraction import Contraction, packed_contraction
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Dynamic, Scalar, Within, cast
from tilefit.ir.term import find, rewrite, substitute
from tilefit.schedule.nest import Nest


@dataclass(frozen=True)
class Operands:
    """A step along K takes `group` elements. `contraction` reads only the first of each group."""

    contraction: Contraction
    group: int = 1

    @staticmethod
    def of(nest: Nest) -> tuple[Nest, Operands]:
        """Also gives the nest with its sum over whole groups."""
        contraction = packed_contraction(nest.body, nest.axes)
        *steps, member = contraction.k_axes
        match contraction.lhs, contraction.rhs:
            case (Apply("cast", (lhs,)), Apply("cast", (Read() as rhs,))) | (lhs, Read() as rhs):
                if stride_along(rhs.address, member) == 1 and isinstance(member.extent, int):
                    first = {member: 0}
                    term = substitute(contraction.total.values[0], first)
                    total = Reduce(contraction.total.reducer, tuple(steps), (term,), 0)
                    nest = replace(nest, body=rewrite(nest.body, {contraction.total: total}.get))
                    lhs, rhs = substitute(lhs, first), substitute(rhs, first)
                    grouped = replace(contraction, total=total, lhs=lhs, rhs=rhs)
                    return nest, Operands(grouped, member.extent)
        return nest, Operands(contraction)

    @cached_property
    def direct(self) -> Within | None:
        """The left operand as a guarded read, if a pointer can walk it through a segment."""
        guard, inner = self.contraction.guarded_lhs, self.contraction.k_axes[-1]
        if not isinstance(guard.value, Read) or axes_in(guard.fill) or find(Dynamic, guard):
            return None
        stride = stride_along(guard.value.address, inner)
        if stride is None or (guard.bounds and stride != self.group):
            return None
        return None if any(inner in axes_in(index) for index, _ in guard.bounds) else guard

    @property
    def has_float_pairs(self) -> bool:
        """Whether a vector holds half as many columns, each for two steps of K."""
        return self.group == 2 and self.contraction.total.dtype.is_float

    @property
    def is_decoded(self) -> bool:
        """Whether the right operand has to be computed from what its panels hold."""
        return not isinstance(self.contraction.rhs, Read)

    @cached_property
    def weights(self) -> Read | None:
        """The read of the right operand that moves the most data."""
        reads = find(Read, self.contraction.rhs)
        return max(reads, key=lambda read: self._pitch(read) * points(axes_in(read)), default=None)

    @cached_property
    def pitch(self) -> Fraction:
        """How far the address of `weights` moves with a step, on average."""
        return Fraction(0) if self.weights is None else self._pitch(self.weights)

    def _pitch(self, read: Read) -> Fraction:
        inner, steps = self.contraction.k_axes[-1], 256
        distance = substitute(read.address, {inner: steps}) - substitute(read.address, {inner: 0})
        return Fraction(distance if isinstance(distance, int) else 0, steps)

    def widen_pairs(self, right: Scalar) -> Scalar:
        """Pairs are multiplied as 16-bit values."""
        return cast(right, self.contraction.lhs.dtype) if self.group == 2 else right
