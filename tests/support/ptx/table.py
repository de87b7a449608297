"""The instructions that are known, each by a pattern for its whole name."""

import re
from functools import cache, partial

import ml_dtypes
import numpy as np

from support.ptx.errors import PtxError

TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
    for kind, code in (("b", "u"), ("u", "u"), ("s", "i"))
    for bits in (8, 16, 32, 64)
}
TYPES |= {f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)}
TYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "pred": np.dtype(bool)}

INTEGER, BITS, FLOAT = "[su](?:16|32|64)", "b(?:16|32|64)", "(?:bf16|f16|f32|f64)"
ANY = f"(?:[bsu]8|{INTEGER}|{BITS}|{FLOAT})"

_patterns = []


def instruction(pattern, among=None):
    """Registers `function(threads, *operands, **groups)`.

    An instruction waits for all threads of the "warp" or the "block" that it is `among`.
    """

    def register(function):
        _patterns.append((re.compile(pattern), function, among))
        return function

    return register


@cache
def decode(name):
    for pattern, function, among in _patterns:
        if match := pattern.fullmatch(name):
            return partial(function, **match.groupdict()), among
    raise PtxError(f"unknown instruction {name}")
