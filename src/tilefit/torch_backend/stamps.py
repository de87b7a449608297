"""Tells when a tensor's memory has been written.

A tensor's version misses writes through `.data`. So its storage is marked as copy-on-write, with no
other owner. PyTorch then takes the mark off before any write, and copies nothing.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.utils._mode_utils import no_dispatch

from tilefit.system.memory import private_file_maps

_serials = itertools.count()


class Contents:
    """Lives as long as a storage does, or until that is found to have been written."""

    def __init__(self) -> None:
        self.serial = next(_serials)


_known = weakref.WeakKeyDictionary[torch.UntypedStorage, Contents]()
# Where storages lay before they were moved. NumPy arrays may still point there.
_mapped = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()


def _mark(tensor: torch.Tensor) -> bool:
    try:
        with no_dispatch():
            torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def own_mapped(tensors: Iterable[torch.Tensor]) -> None:
    """Moves those that lie in a checkpoint's file, which cannot be marked, to PyTorch's memory."""
    maps = private_file_maps()
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if not contents_of(tensor) and any(storage.data_ptr() in span for span in maps):
            with no_dispatch():
                storage._swap_data_ptr_(former := storage.clone())
            _mapped[storage] = former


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
