"""Unreadable pages around all that a CPU module touches, and junk in what it has yet to write."""

import mmap
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from support.models import fenced, forbid
from tilefit.artifact.abi import Frame
from tilefit.runtime.cpu.allocator import Allocator
from tilefit.runtime.cpu.instance import Instance
from tilefit.system.memory import address_of

_JUNK = 0xFF  # NaN in every float type


def _junk(size, at_end):
    return fenced(np.full(size, _JUNK, np.uint8), at_end)


def _aligned(size):
    return -(-size // 64) * 64


@contextmanager
def guarded(at_end):
    """Models that are loaded and called within have a page after each buffer, or else before."""
    page = mmap.PAGESIZE

    def take(allocator, size, roomy):
        return _junk(max(size, 1), at_end)

    def fill_frame(instance, words, frame, fill=Instance.fill_frame):
        fill(instance, words, frame)
        size = instance.header.scratch_bytes
        stride = (-(-size // page) + 1) * page
        scratch = _junk(instance.threads * stride, True)
        for thread in range(instance.threads):
            forbid(address_of(scratch) + thread * stride)
        weights = np.zeros(_aligned(instance.weights.size), np.uint8)
        weights[: instance.weights.size] = instance.weights
        weights = fenced(weights, at_end)
        words[frame + Frame.SCRATCH] = address_of(scratch) + (stride - size if at_end else page)
        words[frame + Frame.SCRATCH_BYTES] = stride
        words[frame + Frame.WEIGHTS] = address_of(weights)
        return scratch, weights

    with patch.object(Allocator, "take", take), patch.object(Instance, "fill_frame", fill_frame):
        yield
