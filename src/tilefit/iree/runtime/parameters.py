"""Indices of named parameters, and the archives that hold them."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilefit.files.atomic import write_atomically
from tilefit.files.parameters import irpa
from tilefit.files.parameters.files import read_parameters
from tilefit.files.parameters.stored import StoredTensor
from tilefit.ir.dtypes import Array
from tilefit.iree.runtime.errors import RefusalError, refusing
from tilefit.wording import quote

_TENSOR_TAGS = (b"TENSORv0", b"PYTORCH")  # what metadata starts with if it has a shape and a type


@dataclass(frozen=True)
class ParameterIndexEntry:
    key: str
    _stored: StoredTensor

    @property
    def length(self) -> int:
        return self._stored.size

    @property
    def metadata(self) -> bytes:
        return bytes(self._stored.metadata)

    @property
    def is_splat(self) -> bool:
        return len(self._stored.data) != self.length

    @property
    def is_file(self) -> bool:
        return not self.is_splat

    @property
    def file_view(self) -> memoryview:
        if self.is_splat:
            raise RefusalError(f"parameter {quote(self.key)} is a splat")
        return self._stored.data

    @property
    def splat_pattern(self) -> bytes:
        if self.is_file:
            raise RefusalError(f"parameter {quote(self.key)} is not a splat")
        return bytes(self._stored.data)


@dataclass(frozen=True)
class ParameterProvider:
    scope: str
    index: ParameterIndex


def _octets(buffer: Any) -> memoryview:
    is_numpy = isinstance(buffer, np.ndarray | np.generic)
    array = np.ascontiguousarray(buffer if is_numpy else memoryview(buffer))
    return array.reshape(-1).view(np.uint8).data


class ParameterIndex:
    """Of two entries with one key the first counts."""

    def __init__(self) -> None:
        self._stored: dict[str, StoredTensor] = {}

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, position: int) -> ParameterIndexEntry:
        return self.items()[position][1]

    def items(self) -> list[tuple[str, ParameterIndexEntry]]:
        return [(key, ParameterIndexEntry(key, stored)) for key, stored in self._stored.items()]

    def reserve(self, new_capacity: int) -> None:
        """Only a hint."""

    @refusing()
    def load(
        self,
        file_path: str | os.PathLike[str],
        format: str | None = None,
        readable: bool = True,
        writable: bool = False,
        mmap: bool | None = None,
        *,
        mode: str | None = None,
    ) -> None:
        """The file is mapped, and its content tells the format."""
        if writable:
            raise RefusalError("a file of parameters cannot be opened for writing")
        for key, stored in read_parameters(Path(file_path)).items():
            self._stored.setdefault(key, stored)

    def _add(self, key: str, data: memoryview, size: int, metadata: bytes | str | None) -> None:
        metadata = metadata.encode() if isinstance(metadata, str) else metadata or b""
        self._stored.setdefault(key, StoredTensor(data, size, metadata=metadata))

    def add_buffer(
        self,
        key: str,
        buffer: Any,
        *,
        readable: bool = True,
        writable: bool = False,
        metadata: bytes | str | None = None,
    ) -> None:
        self._add(key, data := _octets(buffer), len(data), metadata)

    def add_splat(
        self, key: str, pattern: Any, total_length: int, *, metadata: bytes | str | None = None
    ) -> None:
        data = _octets(pattern)
        if len(data) not in irpa.PATTERN_SIZES or total_length < 0 or total_length % len(data):
            raise RefusalError("a pattern must have 1, 2, 4, 8 or 16 bytes, and divide the length")
        self._add(key, data, total_length, metadata)

    @refusing()
    def create_archive_file(self, file_path: str | os.PathLike[str]) -> ParameterIndex:
        write_atomically(Path(file_path), irpa.encode(self._stored))
        written = ParameterIndex()
        written.load(file_path)
        return written

    def create_provider(
        self, scope: str = "", max_concurrent_operations: int | None = None
    ) -> ParameterProvider:
        return ParameterProvider(scope, self)


class SplatValue:
    def __init__(self, pattern: Any, count: int | Sequence[int]) -> None:
        if np.size(pattern) != 1:
            raise RefusalError("the pattern of a splat must be one element")
        self.pattern = pattern
        self.total_length = math.prod(np.atleast_1d(count).tolist()) * pattern.itemsize


def save_archive_file(entries: Mapping[str, Any], file_path: str | os.PathLike[str]) -> None:
    index = ParameterIndex()
    for key, value in entries.items():
        if isinstance(value, SplatValue):
            index.add_splat(key, value.pattern, value.total_length)
        else:
            index.add_buffer(key, value)
    index.create_archive_file(file_path)


def parameter_index_add_numpy_ndarray(index: ParameterIndex, name: str, array: Array) -> None:
    about = json.dumps({"type": "Tensor", "dtype": array.dtype.name, "shape": array.shape})
    index.add_buffer(name, array, metadata=_TENSOR_TAGS[0] + b":" + about.encode())


def parameter_index_entry_as_numpy_flat_ndarray(index_entry: ParameterIndexEntry) -> Array:
    """Its bytes, or those of a splat's pattern."""
    return np.frombuffer(index_entry._stored.data, np.uint8)


def parameter_index_entry_as_numpy_ndarray(index_entry: ParameterIndexEntry) -> Array:
    import ml_dtypes  # noqa: F401  (teaches NumPy the names of narrow floats)

    tag, _, text = index_entry.metadata.partition(b":")
    try:
        about = json.loads(text) if tag in _TENSOR_TAGS else {}
        flat = parameter_index_entry_as_numpy_flat_ndarray(index_entry)
        elements = flat.view(about["dtype"].removeprefix("torch."))
        shaped = np.broadcast_to if index_entry.is_splat else np.reshape
        return shaped(elements, about["shape"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        problem = "has no metadata with its type and shape"
        raise RefusalError(f"parameter {quote(index_entry.key)} {problem}") from None
