"""A batch of workgroups that run in step, and the threads of it that take part in something.

Every value is an array of lanes by workgroups by threads, with an extent of 1 where it is uniform.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilefit.errors import InternalError
from tilefit.ir.dtypes import Array


class KernelError(InternalError):
    """A kernel broke one of the rules that GPUs rely on and do not check."""


class Access(NamedTuple):
    """The elements of a buffer that some threads touch."""

    slots: Array  # each thread's number in the batch
    addresses: Array  # lanes by threads


class Threads:
    def __init__(self, first_group: int, groups: int, size: int, subgroup: int) -> None:
        self.first_group, self.groups = first_group, groups
        self.size, self.subgroup = size, subgroup
        self.slots = np.arange(groups * size)
        self.active: Array | None = None  # None stands for all

    def flat(self, value: Array | int) -> Array:
        """Lanes by slots."""
        lanes = 1 if isinstance(value, int) else len(value)
        shape = lanes, self.groups, self.size
        if isinstance(value, int) or value.shape != shape:
            spread = np.empty(shape, np.int64 if isinstance(value, int) else value.dtype)
            spread[...] = value
            value = spread
        return value.reshape(lanes, -1)

    def among_active(self, mask: Array | None) -> Array | None:
        if mask is None or mask.all():
            return self.active
        return mask if self.active is None else mask & self.active

    def access(self, addresses: Array | int, mask: Array | None) -> Access:
        if mask is None:
            return Access(self.slots, self.flat(addresses))
        slots = np.flatnonzero(self.flat(mask))
        return Access(slots, self.flat(addresses).take(slots, axis=1))

    def pick(self, value: Array, access: Access) -> Array:
        """What the threads of the access hold."""
        flat = self.flat(value)
        return flat if access.slots is self.slots else flat.take(access.slots, axis=1)

    def place(self, picked: Array, access: Access) -> Array:
        """The reverse of `pick`. Other threads get zeros."""
        if access.slots is not self.slots:
            whole = np.zeros((len(picked), self.slots.size), picked.dtype)
            whole[:, access.slots] = picked
            picked = whole
        return picked.reshape(-1, self.groups, self.size)

    def name(self, slot: int) -> str:
        group, thread = divmod(int(slot), self.size)
        return f"thread {thread} of workgroup {self.first_group + group}"

    def first(self, condition: Array) -> int | None:
        """The slot of an active thread in which the condition holds, in any lane."""
        if self.active is not None:
            condition = condition & self.active
        return int(self.flat(condition).any(axis=0).argmax()) if condition.any() else None

    def require_together(self, count: int, what: str) -> None:
        """Each run of `count` threads must be active as a whole, or not at all."""
        if self.size % count:
            raise KernelError(f"a workgroup of {self.size} threads has no whole {what}s of {count}")
        if self.active is None or self.active.shape[2] == 1:
            return
        runs = self.flat(self.active).reshape(-1, count)
        is_split = runs.any(axis=1) & ~runs.all(axis=1)
        if is_split.any():
            run = is_split.argmax()
            here, absent = run * count + runs[run].argmax(), run * count + runs[run].argmin()
            raise KernelError(
                f"only part of a {what} gets here: {self.name(here)} does, "
                f"and thread {absent % self.size} does not"
            )


def culprit(is_wrong: Array) -> tuple[int, int]:
    """The lane and the column of an access at which something first went wrong."""
    column = int(is_wrong.any(axis=0).argmax())
    return int(is_wrong[:, column].argmax()), column


def describe(threads: Threads, access: Access, is_wrong: Array, verb: str, buffer: str) -> str:
    lane, column = culprit(is_wrong)
    return f"{threads.name(access.slots[column])} {verb} {buffer}[{access.addresses[lane, column]}]"


def check_range(
    threads: Threads, access: Access, verb: str, buffer: str, size: int, lanes: int | None = None
) -> None:
    """Only the first `lanes` count, if that is given."""
    is_outside = access.addresses[:lanes].view(np.uint64) >= size
    if is_outside.any():
        what = describe(threads, access, is_outside, verb, buffer)
        raise KernelError(f"out of range: {what}, but it has {size} elements")
