"""Tensors as ONNX Runtime hands them around, and its names for their types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefit.ir.dtypes import BY_NUMPY_NAME, Array
from tilefit.onnxruntime.options import refuse
from tilefit.wording import quote

# ONNX's code for each element type, with NumPy's name.
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"}
_TYPES |= {9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16"}
_TYPES |= {17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"}
_CODES = {name: code for code, name in _TYPES.items()}


def type_name(numpy_name: str) -> str:
    element = {"float32": "float", "float64": "double"}.get(numpy_name, numpy_name)
    return f"tensor({element.replace('_', '')})"


_BY_TYPE_NAME = {type_name(name): dtype for name, dtype in BY_NUMPY_NAME.items()}


def dtype_of(type_: Any) -> np.dtype[Any]:
    """From NumPy's type, ONNX's code, or a name such as `tensor(float)`."""
    if isinstance(type_, str) and type_ in _BY_TYPE_NAME:
        return _BY_TYPE_NAME[type_].numpy
    name = _TYPES.get(type_, "") if isinstance(type_, int) else np.dtype(type_).name
    if name not in _CODES:
        refuse(f"the element type {quote(type_)} here")
    return BY_NUMPY_NAME[name].numpy


def type_code(dtype: np.dtype[Any]) -> int:
    return _CODES[dtype_of(dtype).name]


def check_on_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        advice = "use 'cpu', or `run`, and tilefit copies to the GPU"
        refuse(f"values and bindings in the memory of {quote(device_type)}", advice)


class OrtValue:
    """A tensor in the host's memory. It shares that with the array that it was made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_on_host(device_type)
        return cls(np.asarray(array, dtype_of(array.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        return cls.ortvalue_from_numpy(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        check_on_host(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype.name)

    def element_type(self) -> int:
        return type_code(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    has_value, is_tensor_sequence = is_tensor, is_sparse_tensor

    def update_inplace(self, data: Array | OrtValue) -> None:
        array = np.asarray(data)
        if (array.dtype, array.size) != (self._array.dtype, self._array.size):
            raise RuntimeError("the array has another type or size than the OrtValue")
        self._array[...] = array.reshape(self._array.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def as_value(result: Any) -> OrtValue:
    if not isinstance(result, np.ndarray):
        refuse("a sequence as an OrtValue", "use `run`")
    return OrtValue(result)
