"""A caching allocator. Calls that repeat get the same memory, so their recordings stay valid."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from collections import defaultdict, deque
from typing import NamedTuple

from tilefit.ir.rounding import round_up
from tilefit.runtime.gpu.device import Device, OutOfMemoryError, Span
from tilefit.runtime.gpu.lifetime import when_dropped
from tilefit.targets.gpu import BUFFER_ALIGNMENT

_READ_BYTES = 16
_CLASS_BITS = 3  # eight sizes to each doubling, so at most an eighth is wasted
# Vulkan promises only 4,096 allocations, so small blocks share them.
_SHARED_BYTES, _MOST_SHARERS = 1 << 20, 32

_allocators: weakref.WeakSet[Allocator] = weakref.WeakSet()
_allocators_lock = threading.Lock()


def reach(size: int) -> int:
    """How far a kernel may read into a tensor of this size."""
    return max(round_up(size, _READ_BYTES), _READ_BYTES)


class Allocation:
    """Device memory that is freed with this object."""

    def __init__(self, device: Device, size: int) -> None:
        if size > device.largest_allocation:
            most = f"{device.name} allocates at most {device.largest_allocation:,} at once"
            raise OutOfMemoryError(f"a tensor needs {size:,} bytes, and {most}")
        try:
            self.memory = device.allocate(size)
        except OutOfMemoryError:
            with _allocators_lock:
                holders = [each for each in _allocators if each.device is device]
            for allocator in holders:
                allocator.trim()
            self.memory = device.allocate(size)
        when_dropped(self, device.free, self.memory)


class _Slot(NamedTuple):
    age: int
    allocation: Allocation
    offset: int
    capacity: int


class Block:
    """Memory on loan. It goes back to its allocator with this object."""

    def __init__(self, slot: _Slot, size: int) -> None:
        self.allocation = slot.allocation
        self.span = Span(slot.allocation.memory, slot.offset, size)


class Allocator:
    def __init__(self, device: Device) -> None:
        self.device = device
        # A dropped block runs no Python code, where a Ctrl-C would be lost, and takes no lock.
        self._lent: dict[weakref.ref[Block], _Slot] = {}
        self._returned: deque[weakref.ref[Block]] = deque()
        self._idle: defaultdict[int, list[_Slot]] = defaultdict(list)  # heaps, oldest first
        self._lent_bytes = self._most_lent = 0
        self._ages, self._lock = itertools.count(), threading.Lock()
        with _allocators_lock:
            _allocators.add(self)

    def take(self, size: int) -> Block:
        capacity = self._capacity(reach(size))
        while True:
            with self._lock:
                self._collect()
                if self._idle[capacity]:
                    self._lent_bytes += capacity
                    self._most_lent = max(self._most_lent, self._lent_bytes)
                    slot = heapq.heappop(self._idle[capacity])
                    block = Block(slot, size)
                    self._lent[weakref.ref(block, self._returned.append)] = slot
                    self.device.discard(block.span)
                    return block
                self._forget_outgrown()
            self._grow(capacity)

    def trim(self) -> None:
        """Gives all idle memory back to the device."""
        with self._lock:
            self._collect()
            self._idle.clear()

    def _capacity(self, size: int) -> int:
        step = max(1 << max(size.bit_length() - 1 - _CLASS_BITS, 0), BUFFER_ALIGNMENT)
        return max(min(round_up(size, step), self.device.largest_allocation), size)

    def _sharers(self, capacity: int) -> int:
        room = min(_SHARED_BYTES, self.device.largest_allocation)
        return max(min(room // capacity, _MOST_SHARERS), 1)

    def _collect(self) -> None:
        while self._returned:
            slot = self._lent.pop(self._returned.popleft())
            self._lent_bytes -= slot.capacity
            heapq.heappush(self._idle[slot.capacity], slot)

    def _forget_outgrown(self) -> None:
        """Sizes that creep up, as a decoder's do, leave blocks behind that nothing will fit."""
        large = [capacity for capacity in self._idle if self._sharers(capacity) == 1]
        if sum(size * len(self._idle[size]) for size in large) > 2 * self._most_lent:
            for capacity in large:
                del self._idle[capacity]

    def _grow(self, capacity: int) -> None:
        count = self._sharers(capacity)
        allocation = Allocation(self.device, count * capacity)
        with self._lock:
            for number in range(count):
                slot = _Slot(next(self._ages), allocation, number * capacity, capacity)
                heapq.heappush(self._idle[capacity], slot)
