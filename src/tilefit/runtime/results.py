"""Memory for the results of calls on a CPU.

The system's allocator gives large blocks back at once, and each page of the next one then faults.
For a decoder's cache that costs more than filling it, so a model keeps its last results' memory.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array
from tilefit.runtime import system
from tilefit.runtime.sizes import new_result

LARGE_BYTES = 64 << 10


class _Lease:
    """The base of a result and of all its views. When they are gone, the memory is spare."""

    def __init__(self, memory: Array, size: int, spare: deque[Array]) -> None:
        self._memory, self._spare = memory, spare
        data = system.address_of(memory), False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}

    def __del__(self) -> None:
        self._spare.append(self._memory)


class Results:
    def __init__(self, most_kept: int) -> None:
        self._spare: deque[Array] = deque(maxlen=most_kept)

    def __del__(self) -> None:
        self._spare.clear()

    def new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        memory = self._take(size) if size >= LARGE_BYTES else None
        if memory is None:
            return new_result(shape, dtype)
        return np.asarray(_Lease(memory, size, self._spare)).view(dtype).reshape(shape)

    def _take(self, size: int) -> Array | None:
        """Other threads take and give too, so a block is looked at only once it is out."""
        for _ in range(len(self._spare)):
            try:
                memory = self._spare.popleft()
            except IndexError:
                break
            if size <= len(memory) <= 2 * size:
                return memory
            self._spare.append(memory)
        try:
            return system.allocate(size + size // 4)  # room to grow, which is free until it is used
        except Error:
            return None
