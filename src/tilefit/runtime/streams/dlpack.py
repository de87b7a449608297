"""Reads and writes DLPack capsules.

NumPy makes the capsules, for an array that it never reads, and only the description is changed.
So their deleter is C code, which is safe in any thread, during an exception and at exit.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from tilefit.ir.dtypes import BY_NAME

HOST = (1, 0)
HOST_TYPES = (1, 3, 11)  # plain memory, and what CUDA or ROCm has pinned
VERSION = (1, 0)

_IS_COPIED = 2
# The type codes of floats that are not IEEE's. Types of under 8 bits are packed in another way.
_NAMED = {"bf16": 4, "f8E3M4": 7, "f8E4M3": 8, "f8E4M3B11FNUZ": 9, "f8E4M3FN": 10}
_NAMED |= {"f8E4M3FNUZ": 11, "f8E5M2": 12, "f8E5M2FNUZ": 13, "f8E8M0FNU": 14}
_KINDS = {"signed": 0, "unsigned": 1, "float": 2, "bool": 6}
_DTYPES = {
    (_NAMED.get(dtype.name, _KINDS[dtype.kind]), 8 * dtype.size, 1): dtype
    for dtype in BY_NAME.values()
    if dtype.width >= 8 or dtype.kind == "bool"
}
_CODES = {dtype.numpy_name: code for code, dtype in _DTYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set the types of those in `ctypes.pythonapi`.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    """A contiguous tensor in someone's memory, which lasts as long as `owner` does."""

    address: int
    device: tuple[int, int]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError("its capsule holds no tensor")
    managed = _Versioned.from_address(_pointer_of(capsule, name))
    if managed.major != VERSION[0]:
        raise BufferError(f"it is of DLPack {managed.major}, and only {VERSION[0]} is known")
    return managed.tensor, managed


def borrow(value: Any, stream: int | None) -> View:
    """The producer makes `stream` wait for the work that writes the tensor."""
    try:
        capsule = value.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = value.__dlpack__(stream=stream)
    tensor, _ = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise BufferError(f"its elements are of a {tensor.bits}-bit type that tilefit lacks")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and 0 not in shape:
        for axis, extent in enumerate(shape):
            if extent > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise BufferError("it is not contiguous; pass a copy, such as x.contiguous()")
    # The capsule stays unconsumed, so the producer's own destructor lets the tensor go.
    device = tensor.device_type, tensor.device_id
    return View(tensor.data + tensor.byte_offset, device, shape, dtype.numpy, capsule)


class _Bytes:
    def __init__(self, view: View) -> None:
        self.owner = view.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, False),
            "shape": view.shape,
            "typestr": np.dtype(f"u{view.dtype.itemsize}").str,
        }


def lend(view: View, max_version: tuple[int, int] | None, *, is_copy: bool = False) -> Any:
    if view.dtype.name not in _CODES:
        raise BufferError(f"an array of {view.dtype} cannot pass through DLPack; use numpy()")
    versions: dict[str, Any] = {"max_version": max_version} if max_version else {}
    capsule = np.asarray(_Bytes(view)).__dlpack__(**versions)
    tensor, managed = _open(capsule)
    tensor.device_type, tensor.device_id = view.device
    tensor.code, tensor.bits, tensor.lanes = _CODES[view.dtype.name]
    if managed is not None and is_copy:
        managed.flags |= _IS_COPIED
    return capsule
