"""How the inner loop of a contraction reads its two factors."""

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
class Factors:
    """A step along the depth takes `group` elements. In `found` the first stands for them all."""

    found: Contraction
    group: int = 1

    @staticmethod
    def of(nest: Nest) -> tuple[Nest, Factors]:
        """The nest comes back with a sum over steps."""
        found = packed_contraction(nest.body, nest.axes)
        *steps, member = found.total.axes
        match found.lhs, found.rhs:
            case Apply("cast", (lhs,)), Apply("cast", (Read() as rhs,)):
                if stride_along(rhs.address, member) == 1 and isinstance(member.extent, int):
                    first = {member: 0}
                    term = substitute(found.total.values[0], first)
                    total = Reduce(found.total.reducer, tuple(steps), (term,), 0)
                    nest = replace(nest, body=rewrite(nest.body, {found.total: total}.get))
                    lhs, rhs = substitute(lhs, first), substitute(rhs, first)
                    return nest, Factors(
                        replace(found, total=total, lhs=lhs, rhs=rhs), member.extent
                    )
        return nest, Factors(found)

    @cached_property
    def direct(self) -> Within | None:
        """The left operand as a guarded read, if a pointer can walk it through a segment."""
        guard, inner = self.found.guarded_lhs, self.found.total.axes[-1]
        if not isinstance(guard.value, Read) or axes_in(guard.fill) or find(Dynamic, guard):
            return None
        stride = stride_along(guard.value.address, inner)
        if stride is None or (guard.bounds and stride != self.group):
            return None
        return None if any(inner in axes_in(index) for index, _ in guard.bounds) else guard

    @property
    def is_decoded(self) -> bool:
        """Whether the right operand has to be computed from what its panels hold."""
        return not isinstance(self.found.rhs, Read)

    @cached_property
    def weights(self) -> Read | None:
        """The most data that the right operand reads."""
        reads = find(Read, self.found.rhs)
        return max(reads, key=lambda read: self._pitch(read) * points(axes_in(read)), default=None)

    @cached_property
    def pitch(self) -> Fraction:
        """How far the address of `weights` moves with a step, on average."""
        return Fraction(0) if self.weights is None else self._pitch(self.weights)

    def _pitch(self, read: Read) -> Fraction:
        inner, steps = self.found.total.axes[-1], 256
        distance = substitute(read.address, {inner: steps}) - substitute(read.address, {inner: 0})
        return Fraction(distance if isinstance(distance, int) else 0, steps)

    def ready(self, right: Scalar) -> Scalar:
        """Pairs are multiplied as 16-bit values."""
        return cast(right, self.found.lhs.dtype) if self.group == 2 else right
