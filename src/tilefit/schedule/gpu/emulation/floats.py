"""f64 on a device that has none: it is computed as f32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilefit.ir.dtypes import F32, F64, U32, U64
from tilefit.ir.kernel import Buffer, Kernel, Read, Register, Write
from tilefit.ir.scalar import Apply, Const, Scalar, apply, bitcast, cast, const, select
from tilefit.ir.term import Term
from tilefit.schedule.gpu.emulation.pairs import Pair
from tilefit.schedule.gpu.emulation.retyping import Retyping
from tilefit.schedule.gpu.emulation.sine import sine
from tilefit.schedule.math.power import compensated_power

# The expansions that otherwise borrow f64.
F32_ONLY: dict[str, Callable[..., Scalar]] = {
    "sin": lambda x: sine(x, 0),
    "cos": lambda x: sine(x, 1),
    "pow": compensated_power,
}

_SIGN, _INFINITY = 0x80000000, 0x7F800000
# In the high word of an f64.
_REBIAS, _WIDE_INFINITY = 1023 - 127 << 20, 0x7FF00000


def demote_f64(kernel: Kernel) -> Kernel:
    """Parameters keep their bytes, and are converted. What is subnormal in f32 becomes zero."""
    return _Demotion(kernel, (F64,)).run()


def _from_words(bits: Pair) -> Scalar:
    """Rounds to nearest, ties to even."""
    low, size = bits.low, bits.high & _SIGN - 1
    kept = size - _REBIAS << 3 | low >> 29
    rounded = kept + ((low & (1 << 29) - 1) + ((1 << 28) - 1) + (kept & 1) >> 29)
    result = select(size < _REBIAS + (1 << 20), 0, rounded)
    result = select(size < _REBIAS + (255 << 20), result, _INFINITY)
    is_nan = size | apply("min", low, 1) > _WIDE_INFINITY
    return bitcast(select(is_nan, _INFINITY | 1 << 22, result) | bits.high & _SIGN, F32)


def _to_words(value: Scalar) -> Pair:
    bits = bitcast(value, U32)
    size = select(bits & _INFINITY > 0, bits & _SIGN - 1, 0)
    high = select(size < _INFINITY, (size >> 3) + _REBIAS, size >> 3 | _WIDE_INFINITY)
    return Pair(size << 29, select(size > 0, high, 0) | bits & _SIGN)


class _Demotion(Retyping):
    def scratch(self, buffer: Buffer) -> Buffer:
        return replace(buffer, dtype=F32)

    def assign(self, register: Register, value: Scalar) -> None:
        self.builder.assign(_demoted(register), self.term(value))

    def write(self, place: Read, value: Scalar) -> None:
        if place.buffer in self.kernel.scratch:
            self.builder.add(Write(self.term(place), self.term(value)))
        else:
            self.write_words(place, _to_words(self.term(value)))

    def replacement(self, term: Term) -> Term | int | None:
        match term:
            case Const(value):
                return const(value, F32)
            case Register():
                return _demoted(term)
            case Read(buffer, address, width, mask) if buffer.dtype is F64:
                if buffer not in self.kernel.scratch:
                    return _from_words(self.read_words(term))
                return Read(self.scratch(buffer), self.term(address), width, self.term(mask))
            case Apply("cast", (source,), dtype):
                return cast(self.term(source), F32 if dtype is F64 else dtype)
            case Apply("bitcast", (source,), dtype) if source.dtype is F64:
                low, high = _to_words(self.term(source))
                return cast(cast(low, U64) | cast(high, U64) << 32, dtype)
            case Apply("bitcast", (source,), dtype) if dtype is F64:
                bits = self.term(source)
                return _from_words(Pair(cast(bits, U32), cast(bits >> 32, U32)))
            case Apply(op, operands, dtype) if dtype is F64:
                return Apply(op, tuple(map(self.term, operands)), F32)
        return None


def _demoted(register: Register) -> Register:
    return Register(register.name, F32, register.width)
