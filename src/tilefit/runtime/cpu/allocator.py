"""Memory for the tensors of calls on a CPU.

The system's allocator gives large blocks back at once, and each page of the next one then faults.
That can cost more than filling it, so a model keeps the memory of its last results.
"""

from __future__ import annotations

import contextlib
from collections import deque

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array
from tilefit.system.memory import address_of, allocate

LARGE_BYTES = 64 << 10
_ALIGNMENT = 64


class _Loan:
    """The base of a result and of all its views. When they are gone, the memory is spare."""

    def __init__(self, block: Array, size: int, spare: deque[Array]) -> None:
        self._block, self._spare = block, spare
        data = address_of(block), False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}

    def __del__(self) -> None:
        self._spare.append(self._block)


class Allocator:
    def __init__(self, most_kept: int) -> None:
        self._spare: deque[Array] = deque(maxlen=most_kept)

    def __del__(self) -> None:
        self._spare.clear()

    def lend(self, block: Array, size: int) -> Array:
        """Its first bytes, as an array that may outlive the model."""
        return np.asarray(_Loan(block, size, self._spare))

    def reserve(self, size: int) -> Array:
        """Room that fills slowly, or none if the system refuses. Huge pages would be half empty."""
        with contextlib.suppress(Error):
            return allocate(size, huge_pages=False)
        return self.take(0, 0)

    def take(self, size: int, capacity: int) -> Array:
        """At least `size` bytes, and `capacity` if they are new. Room is free until it is used."""
        if capacity < LARGE_BYTES:
            block = np.empty(capacity + 2 * _ALIGNMENT, np.uint8)
            return block[-address_of(block) % _ALIGNMENT :][: max(capacity, _ALIGNMENT)]
        for _ in range(len(self._spare)):
            try:  # other threads take and give too, so a block is looked at only once it is out
                block = self._spare.popleft()
            except IndexError:
                break
            if size <= len(block) <= 2 * capacity:
                return block
            self._spare.append(block)
        with contextlib.suppress(Error):
            return allocate(capacity)
        return allocate(size)
