"""The CPU targets. A new one is one row of `TARGETS`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilefit.ir.dtypes import I8, I16, U8, DType

KIB = 1024
DEFAULT_STACK_LIMIT = 32 * KIB


@dataclass(frozen=True)
class CpuTarget:
    name: str
    architecture: str
    llvm_cpu: str
    features: tuple[str, ...]  # what a CPU needs to run the code
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    l2_bytes: int
    stack_limit: int = DEFAULT_STACK_LIMIT
    l3_bytes: int = 8192 * KIB  # which all threads share
    precise: bool = False  # forbids algorithms that round more than the direct one does
    # The operands of an instruction that adds the exact products of 4 bytes' worth to each i32.
    dot: tuple[DType, DType] | None = None

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.size, 4)

    @property
    def scratch_limit(self) -> int:
        """For one thread. What a kernel streams through in order may lie in the shared cache."""
        return max(self.l2_bytes, min(self.l3_bytes // 4, 8192 * KIB))


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_PMADDWD, _VPDPBUSD, _SDOT = (I16, I16), (U8, I8), (I8, I8)


def _x86(level: int, features: tuple[str, ...], size: int, count: int, l2: int) -> CpuTarget:
    cpu, has_fma = f"x86-64-v{level}", "fma" in features
    return CpuTarget(f"cpu:{cpu}", "x86_64", cpu, features, size, count, has_fma, l2, dot=_PMADDWD)


def _extended(base: CpuTarget, suffix: str, feature: str, dot: tuple[DType, DType]) -> CpuTarget:
    return replace(base, name=base.name + suffix, features=(*base.features, feature), dot=dot)


_AVX2, _AVX512 = _x86(3, _V3, 32, 16, 512 * KIB), _x86(4, _V4, 64, 32, 1024 * KIB)
_NEON = CpuTarget("cpu:aarch64", "aarch64", "generic", (), 16, 32, True, 512 * KIB)

# Within an architecture, later rows are better.
TARGETS = {
    target.name: target
    for target in (
        _x86(2, _V2, 16, 16, 256 * KIB),
        _AVX2,
        _extended(_AVX2, "+vnni", "avxvnni", _VPDPBUSD),
        _AVX512,
        _extended(_AVX512, "+vnni", "avx512vnni", _VPDPBUSD),
        _NEON,
        _extended(_NEON, "+dotprod", "dotprod", _SDOT),
    )
}
