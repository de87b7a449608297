"""The CPU targets. A new one is one row of `TARGETS`."""

from __future__ import annotations

from dataclasses import dataclass

from tilefit.ir.dtypes import DType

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

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.size, 4)

    @property
    def scratch_limit(self) -> int:
        """For one thread. What a kernel streams through in order may lie in the shared cache."""
        return max(self.l2_bytes, min(self.l3_bytes // 4, 8192 * KIB))


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Within an architecture, later rows are better.
TARGETS = {
    target.name: target
    for target in (
        CpuTarget("cpu:x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, False, 256 * KIB),
        CpuTarget("cpu:x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16, True, 512 * KIB),
        CpuTarget("cpu:x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32, True, 1024 * KIB),
        CpuTarget("cpu:aarch64", "aarch64", "generic", (), 16, 32, True, 512 * KIB),
    )
}
