"""The ops that some target lacks, each in terms of others. Sines, which branch, are in `sine`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilefit.ir.dtypes import NARROW, DType
from tilefit.ir.narrow_floats import from_bits, to_bits
from tilefit.ir.scalar import Scalar
from tilefit.schedule.math.elementary import erf, exp, log, tanh
from tilefit.schedule.math.power import power


def _rounded(x: Scalar, dtype: DType) -> Scalar:
    return from_bits(to_bits(x, dtype), dtype)


EXPANSIONS: dict[str, Callable[..., Scalar]] = {
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "erf": erf,
    "pow": power,
    **{f"widen_{dtype}": partial(from_bits, dtype=dtype) for dtype in NARROW},
    **{f"narrow_{dtype}": partial(to_bits, dtype=dtype) for dtype in NARROW},
    **{f"round_{dtype}": partial(_rounded, dtype=dtype) for dtype in NARROW if dtype.is_float},
}
