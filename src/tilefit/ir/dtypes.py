"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    size: int
    numpy_name: str

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BF16:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name)
        return np.dtype(self.numpy_name)

    @property
    def compute(self) -> DType:
        """The type that values have between a load and a store."""
        return F32 if self in (F16, BF16) else self

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def lowest(self) -> float:
        if self.is_float:
            return -np.inf
        return -(1 << (8 * self.size - 1)) if self.kind == "signed" else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return np.inf
        return 1 if self is BOOL else (1 << (8 * self.size - (self.kind == "signed"))) - 1


BOOL = DType("i1", "bool", 1, "bool")
I8 = DType("i8", "signed", 1, "int8")
I16 = DType("i16", "signed", 2, "int16")
I32 = DType("i32", "signed", 4, "int32")
I64 = DType("i64", "signed", 8, "int64")
U8 = DType("ui8", "unsigned", 1, "uint8")
U16 = DType("ui16", "unsigned", 2, "uint16")
U32 = DType("ui32", "unsigned", 4, "uint32")
U64 = DType("ui64", "unsigned", 8, "uint64")
F16 = DType("f16", "float", 2, "float16")
BF16 = DType("bf16", "float", 2, "bfloat16")
F32 = DType("f32", "float", 4, "float32")
F64 = DType("f64", "float", 8, "float64")

BY_NAME = {t.name: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)}
BY_NUMPY_NAME = {t.numpy_name: t for t in BY_NAME.values()}


def type_text(shape: tuple[object, ...], dtype: object) -> str:
    """A tensor's type as messages print it: `3x2xf32`, or `(batch)x2xf32`."""
    if isinstance(dtype, np.dtype):
        dtype = BY_NUMPY_NAME.get(dtype.name, dtype)
    extents = [str(extent) for extent in shape]
    parts = [text if text.isdigit() or text == "?" else f"({text})" for text in extents]
    return "x".join([*parts, str(dtype)])
