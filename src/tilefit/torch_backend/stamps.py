"""Tells when a tensor's memory has been written.

A tensor's version misses writes through `.data`. So its storage is marked as copy-on-write, with no
other owner. PyTorch then takes the mark off before any write, and copies nothing.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch

_serials = itertools.count()


class Contents:
    """Lives as long as a storage does, or until that is found to have been written."""

    def __init__(self) -> None:
        self.serial = next(_serials)


_known = weakref.WeakKeyDictionary[torch.UntypedStorage, Contents]()


def _mark(tensor: torch.Tensor) -> bool:
    try:
        with torch.utils._mode_utils.no_dispatch():
            torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def contents_of(tensor: torch.Tensor) -> Contents | None:
    """None if its memory is not PyTorch's own, so that writes cannot be seen."""
    storage = tensor.untyped_storage()
    if torch._C._is_cow_tensor(tensor) and (contents := _known.get(storage)):
        return contents
    _known.pop(storage, None)
    return _known.setdefault(storage, Contents()) if _mark(tensor) else None


def watch(
    tensors: Sequence[torch.Tensor], contents: Sequence[Contents], on_change: Callable[[], object]
) -> None:
    """For after the tensors have been read through NumPy, which takes the mark off too."""

    def end() -> None:
        for finalizer in finalizers:
            finalizer.detach()
        on_change()

    finalizers = [weakref.finalize(each, end) for each in contents]
    for tensor in tensors:
        _mark(tensor)
