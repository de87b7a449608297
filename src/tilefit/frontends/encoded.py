"""Constants that a file holds in another form than memory does: as digits, or packed in bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from tilefit.ir.dtypes import Array, DType
from tilefit.ir.graph import Encoded, Tensor, constant

_LARGE = 1 << 20  # bytes
_SPARE_BYTES = 128 << 20


def decoded(
    dtype: DType, shape: tuple[int, ...], decode: Callable[[], Array], earlier: Iterable[Tensor]
) -> Tensor:
    """A large one is deferred, once the `earlier` ones have taken much memory."""
    size = math.prod(shape) * dtype.size
    held = (x.data.nbytes for x in earlier if x.data is not None)
    if size >= _LARGE and size + sum(held) > _SPARE_BYTES:
        return Tensor(dtype, shape, source=Encoded(decode))
    return constant(decode())
