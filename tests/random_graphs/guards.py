"""Unreadable pages around all that a CPU module touches, and junk in what it has yet to write."""

import mmap
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
from support import fenced, forbid

from tilefit.runtime import cpu
from tilefit.runtime.abi import Frame
from tilefit.runtime.system import address_of

_JUNK = 0xFF  # NaN in every float type


def _junk(size, at_end):
    return fenced(np.full(size, _JUNK, np.uint8), at_end)


def _aligned(size):
    return -(-size // 64) * 64


@contextmanager
def guarded(at_end):
    """Models that are loaded and called within have a page after each buffer, or else before."""
    page = mmap.PAGESIZE

    def result(results, shape, dtype):
        return _junk(int(np.prod(shape)) * dtype.itemsize, at_end).view(dtype).reshape(shape)

    def workspace(machine, arena_bytes):
        space, size = cpu._Workspace(machine, arena_bytes), machine.header.scratch_bytes
        stride = (-(-size // page) + 1) * page
        scratch, arena = _junk(machine.threads * stride, True), _junk(_aligned(arena_bytes), at_end)
        for thread in range(machine.threads):
            forbid(address_of(scratch) + thread * stride)
        weights = np.zeros(_aligned(machine.weights.size), np.uint8)
        weights[: machine.weights.size] = machine.weights
        weights = fenced(weights, at_end)
        space.kept = scratch, arena, weights
        space.frame[Frame.SCRATCH] = address_of(scratch) + (stride - size if at_end else page)
        space.frame[Frame.SCRATCH_BYTES] = stride
        space.frame[Frame.ARENA], space.frame[Frame.WEIGHTS] = map(address_of, (arena, weights))
        return space

    with ExitStack() as stack:
        stack.enter_context(patch.object(cpu, "LARGE_BYTES", 0))
        stack.enter_context(patch.object(cpu.Results, "new", result))
        stack.enter_context(patch.object(cpu._Machine, "workspace", workspace))
        yield
