"""Constant deduplication. Graphs fold and pack a shared weight separately, which leaves copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from tilefit.ir.dtypes import Array
from tilefit.ir.graph import Compute, Load, Tensor, deferred_behind
from tilefit.ir.term import Term, rewrite
from tilefit.transforms.fold import is_layout

_SAMPLES = 61
_MOST_COMPARED = 8  # masks that differ in a few places would otherwise take quadratic time


class ConstantPool:
    def __init__(self) -> None:
        self._canonical: dict[Tensor, Tensor] = {}
        self._alike: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        self._by_source: dict[Hashable, Tensor] = {}
        self._stand_ins: dict[Hashable, Tensor] = {}

    def canonical(self, tensor: Tensor) -> Tensor:
        """The first constant that is known to have the same bytes. Its shape may differ."""
        if tensor not in self._canonical:
            if tensor.data is not None:
                self._canonical[tensor] = self._with_bits(tensor)
            for each in deferred_behind(tensor, self._canonical):
                self._canonical[each] = self._with_source(each)
        return self._canonical[tensor]

    def _with_bits(self, tensor: Tensor) -> Tensor:
        bits = _bits(tensor)
        sample = bits.flat[:: bits.size // _SAMPLES + 1].tobytes()
        alike = self._alike[bits.dtype, bits.shape, sample]
        for other in alike:
            if _are_equal(_bits(other), bits):
                return other
        del alike[: 1 - _MOST_COMPARED]
        alike.append(tensor)
        return tensor

    def _with_source(self, tensor: Tensor) -> Tensor:
        node = tensor.source
        if not isinstance(node, Compute):
            return self._by_source.setdefault(node, tensor)
        if isinstance(node.body, Load) and is_layout(node):
            source = node.body.tensor
            if (source.size, node.body.address) == (tensor.size, node.address):
                return self.canonical(source)

        def step(term: Term) -> Load | None:
            if not isinstance(term, Load):
                return None
            type_ = term.tensor.dtype, term.tensor.shape
            stand_in = self._stand_ins.setdefault(
                (self.canonical(term.tensor), type_), Tensor(*type_)
            )
            return Load(stand_in, tuple(rewrite(index, step) for index in term.indices))

        base = node.base and self.canonical(node.base)
        key = tensor.dtype, tensor.shape, node.indices, rewrite(node.body, step), base
        return self._by_source.setdefault(key, tensor)


def _bits(tensor: Tensor) -> Array:
    assert tensor.data is not None
    return tensor.data.view(f"u{tensor.data.itemsize}").squeeze()


def _are_equal(one: Array, other: Array) -> bool:
    if (one.ctypes.data, one.strides) == (other.ctypes.data, other.strides):
        return True
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    pieces = np.nditer((one, other), flags, buffersize=1 << 16)
    return all(np.array_equal(left, right) for left, right in pieces)
