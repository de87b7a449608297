"""The values for which only some CPUs have an instruction."""

from __future__ import annotations

from abc import ABC
from functools import reduce

from tilefit.backends.llvm.control import Control
from tilefit.backends.llvm.text import Value, mangled, type_of
from tilefit.ir import kernel as k
from tilefit.ir.dtypes import F16, I8, I16, I32, U8, DType
from tilefit.ir.index import Division
from tilefit.ir.narrow_floats import from_bits, to_bits
from tilefit.ir.scalar import Apply, Scalar, cast
from tilefit.targets.cpu import CpuTarget

# By the type and lanes of the total, and the operands' types: the feature and the intrinsic.
_DOTS: dict[tuple[DType, int, DType, DType], tuple[str, str]] = {
    (I32, 16, U8, I8): ("avx512vnni", "x86.avx512.vpdpbusd.512"),
    (I32, 8, U8, I8): ("avxvnni", "x86.avx512.vpdpbusd.256"),
    (I32, 16, I16, I16): ("avx512bw", "x86.avx512.pmaddw.d.512"),
    (I32, 8, I16, I16): ("avx2", "x86.avx2.pmadd.wd"),
    (I32, 4, I16, I16): ("sse3", "x86.sse2.pmadd.wd"),
    (I16, 32, U8, I8): ("avx512bw", "x86.avx512.pmaddubs.w.512"),
    (I16, 16, U8, I8): ("avx2", "x86.avx2.pmadd.ub.sw"),
    (I16, 8, U8, I8): ("ssse3", "x86.ssse3.pmadd.ub.sw.128"),
    (I32, 4, I8, I8): ("dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
}


class CpuValues(Control, ABC):
    def __init__(self, kernel: k.Kernel, target: CpuTarget) -> None:
        super().__init__(kernel)
        self.features = target.features
        self.has_f16 = "f16c" in target.features or target.architecture == "aarch64"

    def _scalar(self, scalar: Scalar) -> Value:
        match scalar:
            case k.Register():
                return self.bound[scalar]
            case k.Dot():
                return self._dot(scalar)
            case k.Compress(value, mask):
                vector, lanes = self.scalar(value, mask.lanes), mask.lanes
                name = f"experimental.vector.compress.{mangled(value.dtype, lanes)}"
                rest = Value(vector.type, "undef")
                return self.function.intrinsic(vector.type, name, vector, self.scalar(mask), rest)
            case k.CountTrue(mask):
                bits = self.function.convert("bitcast", self.scalar(mask), f"i{mask.lanes}")
                word = self.function.convert("zext", bits, "i64")
                return self.function.intrinsic("i64", "ctpop.i64", word)
            case Apply("widen_f16", (bits,)):
                if self.has_f16:
                    return self._through_f16(scalar, "bitcast", "fpext")
                return self.scalar(from_bits(bits, F16))
            case Apply("narrow_f16", (value,)):
                if self.has_f16:
                    return self._through_f16(scalar, "fptrunc", "bitcast")
                return self.scalar(to_bits(value, F16))
        return super()._scalar(scalar)

    def _division(self, division: Division) -> Value:
        """LLVM recomputes, inside a loop, each address that it can trace to a variable divisor."""
        value = super()._division(division)
        if isinstance(division.divisor, int):
            return value
        return self.function.pure(value.type, f"freeze {value}", value)

    def _through_f16(self, scalar: Apply, there: str, back: str) -> Value:
        half = "half" if scalar.lanes == 1 else f"<{scalar.lanes} x half>"
        value = self.function.convert(there, self.scalar(scalar.operands[0]), half)
        return self.function.convert(back, value, type_of(scalar.dtype, scalar.lanes))

    def _dot(self, dot: k.Dot) -> Value:
        function, lanes = self.function, dot.lanes
        types = sorted((dot.group.dtype, dot.groups.dtype), key=lambda dtype: dtype is not U8)
        feature, name = _DOTS.get((dot.dtype, lanes, types[0], types[1]), ("", ""))
        if feature not in self.features:
            return self.scalar(_spelled_out(dot))
        total, groups = self.scalar(dot.total), self.scalar(dot.groups)
        word = function.convert("bitcast", self.scalar(dot.group), "i32")
        group = function.convert(
            "bitcast", self.splat(word, lanes * dot.dtype.size // 4), groups.type
        )
        operands = (groups, group) if dot.groups.dtype is U8 else (group, groups)
        if I16 in (dot.group.dtype, dot.dtype):
            return function.binary("add", total, function.intrinsic(total.type, name, *operands))
        return function.intrinsic(total.type, name, total, *operands)


def _spelled_out(dot: k.Dot) -> Scalar:
    size, count = dot.groups.lanes // dot.lanes, dot.group.lanes
    places = (range(n, dot.groups.lanes, size) for n in range(size))
    products = (
        cast(k.Shuffle(dot.group, tuple(n % count for n in picks)), dot.dtype)
        * cast(k.Shuffle(dot.groups, tuple(picks)), dot.dtype)
        for picks in places
    )
    return reduce(Scalar.__add__, products, dot.total)
