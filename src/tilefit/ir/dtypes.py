"""Element types."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from msgspec import Struct

from tilefit.ir.cached import cached_property

Array = np.ndarray[Any, np.dtype[Any]]


class Encoding(Struct, frozen=True):
    """How a narrow float spends its bits.

    `specials` tells which patterns are no numbers: those of the top exponent ("ieee"), all ones
    ("nan"), that of minus zero ("zero"), or "none".
    """

    fraction: int
    bias: int
    specials: Literal["ieee", "nan", "zero", "none"]


class DType(Struct, frozen=True, eq=False, dict=True):
    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    width: int
    numpy_name: str
    encoding: Encoding | None = None

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.is_narrow and self is not F16:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name)
        return np.dtype(self.numpy_name)

    @cached_property
    def size(self) -> int:
        """In bytes. An element of fewer than 8 bits lies in the low bits of a byte of its own."""
        return -(-self.width // 8)

    @cached_property
    def compute(self) -> DType:
        """The type that values have between a load and a store."""
        if self.is_integer and self.width < 8:
            return I8 if self.kind == "signed" else U8
        return F32 if self.encoding else self

    @property
    def is_narrow(self) -> bool:
        """Whether it is a storage type, which tensors have and scalars never do."""
        return self.compute is not self

    @property
    def bits(self) -> DType:
        """The type of a kernel's buffer: a narrow type is seen as its bit pattern."""
        return BY_NAME[f"ui{8 * self.size}"] if self.is_narrow else self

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
        return -(1 << self.width - 1) if self.kind == "signed" else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return np.inf
        magnitude_bits = self.width - 1 if self.kind == "signed" else self.width
        return (1 << magnitude_bits) - 1

    @property
    def largest_code(self) -> int:
        """The pattern of a narrow float's largest number."""
        assert self.encoding
        lost = {"ieee": 1 << self.encoding.fraction, "nan": 1}.get(self.encoding.specials, 0)
        magnitude_bits = self.width if self is F8E8M0 else self.width - 1  # that one has no sign
        return (1 << magnitude_bits) - 1 - lost

    @property
    def largest(self) -> float:
        """The largest finite number."""
        if not self.encoding:
            return float(np.finfo(self.numpy).max) if self.is_float else self.highest
        return float(np.array(self.largest_code, self.bits.numpy).view(self.numpy))


BOOL = DType("i1", "bool", 1, "bool")
I8 = DType("i8", "signed", 8, "int8")
I16 = DType("i16", "signed", 16, "int16")
I32 = DType("i32", "signed", 32, "int32")
I64 = DType("i64", "signed", 64, "int64")
U8 = DType("ui8", "unsigned", 8, "uint8")
U16 = DType("ui16", "unsigned", 16, "uint16")
U32 = DType("ui32", "unsigned", 32, "uint32")
U64 = DType("ui64", "unsigned", 64, "uint64")
F16 = DType("f16", "float", 16, "float16", Encoding(10, 15, "ieee"))
BF16 = DType("bf16", "float", 16, "bfloat16", Encoding(7, 127, "ieee"))
F32 = DType("f32", "float", 32, "float32")
F64 = DType("f64", "float", 64, "float64")
I2 = DType("i2", "signed", 2, "int2")
I4 = DType("i4", "signed", 4, "int4")
U2 = DType("ui2", "unsigned", 2, "uint2")
U4 = DType("ui4", "unsigned", 4, "uint4")
F4E2M1 = DType("f4E2M1FN", "float", 4, "float4_e2m1fn", Encoding(1, 1, "none"))
F6E2M3 = DType("f6E2M3FN", "float", 6, "float6_e2m3fn", Encoding(3, 1, "none"))
F6E3M2 = DType("f6E3M2FN", "float", 6, "float6_e3m2fn", Encoding(2, 3, "none"))
F8E3M4 = DType("f8E3M4", "float", 8, "float8_e3m4", Encoding(4, 3, "ieee"))
F8E4M3 = DType("f8E4M3", "float", 8, "float8_e4m3", Encoding(3, 7, "ieee"))
F8E4M3FN = DType("f8E4M3FN", "float", 8, "float8_e4m3fn", Encoding(3, 7, "nan"))
F8E4M3FNUZ = DType("f8E4M3FNUZ", "float", 8, "float8_e4m3fnuz", Encoding(3, 8, "zero"))
F8E4M3B11 = DType("f8E4M3B11FNUZ", "float", 8, "float8_e4m3b11fnuz", Encoding(3, 11, "zero"))
F8E5M2 = DType("f8E5M2", "float", 8, "float8_e5m2", Encoding(2, 15, "ieee"))
F8E5M2FNUZ = DType("f8E5M2FNUZ", "float", 8, "float8_e5m2fnuz", Encoding(2, 16, "zero"))
F8E8M0 = DType("f8E8M0FNU", "float", 8, "float8_e8m0fnu", Encoding(0, 127, "nan"))  # has no sign

BY_NAME = {t.name: t for t in list(globals().values()) if isinstance(t, DType)}
NARROW = [t for t in BY_NAME.values() if t.is_narrow]
BY_NUMPY_NAME = {t.numpy_name: t for t in BY_NAME.values()}


def type_text(shape: tuple[object, ...], dtype: object) -> str:
    """A tensor's type as messages print it: `3x2xf32`, or `(batch)x2xf32`."""
    if isinstance(dtype, np.dtype):
        dtype = BY_NUMPY_NAME.get(dtype.name, dtype)
    extents = [str(extent) for extent in shape]
    parts = [text if text.isdigit() or text == "?" else f"({text})" for text in extents]
    return "x".join([*parts, str(dtype)])
