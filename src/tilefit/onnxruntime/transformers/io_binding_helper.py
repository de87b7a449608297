"""Element types by ONNX Runtime's names for them, such as `tensor(float)`."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from tilefit.onnxruntime.values import dtype_of, type_code


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_of(ort_type).type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return type_code(dtype_of(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(import_module("torch"), dtype_of(ort_type).name)
