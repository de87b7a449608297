"""Leaves a kernel with only the ops and types that its target has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tilefit.ir.dtypes import BF16, F16, F32
from tilefit.ir.kernel import Kernel
from tilefit.ir.narrow_floats import narrow, widen
from tilefit.ir.scalar import Apply, Scalar, apply
from tilefit.ir.term import Term
from tilefit.schedule.elementary import EXPANSIONS, exp
from tilefit.schedule.gpu.emulation.floats import F32_ONLY, demote_f64
from tilefit.schedule.gpu.emulation.integers import emulate_i64
from tilefit.schedule.gpu.narrow_indices import narrow_indices
from tilefit.targets.gpu import GpuTarget


def _exp(x: Scalar) -> Scalar:
    return apply("exp2", x * math.log2(math.e)) if x.dtype is F32 else exp(x)


def _expansions(target: GpuTarget) -> dict[str, Callable[..., Scalar]]:
    table = EXPANSIONS | {"exp": _exp} | ({} if {"f64", "i64"} <= target.features else F32_ONLY)
    del table["widen_f16"]
    if target.backend != "vulkan":  # whose conversions may round either way
        del table["narrow_f16"], table["narrow_bf16"]
        table["round_bf16"] = lambda x: table["widen_bf16"](narrow(x, BF16))
        table["round_f16"] = lambda x: widen(narrow(x, F16), F16)
    return table


def _expand(kernel: Kernel, table: dict[str, Callable[..., Scalar]]) -> Kernel:
    def step(term: Term, operands: list[Term | int]) -> Scalar | None:
        return table[term.op](*operands) if isinstance(term, Apply) and term.op in table else None

    return kernel.rewritten(step)


def legalize(kernel: Kernel, target: GpuTarget, index_bits: int) -> Kernel:
    if "f64" not in target.features:
        kernel = demote_f64(kernel)
    kernel = _expand(kernel, _expansions(target))
    if index_bits == 32:
        kernel = narrow_indices(replace(kernel, index_bits=32))
    return kernel if "i64" in target.features else emulate_i64(kernel)
