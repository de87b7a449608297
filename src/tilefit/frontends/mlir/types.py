"""MLIR's types, from their text."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from tilefit.ir import dtypes
from tilefit.ir.dtypes import DType
from tilefit.ir.limits import check_shape
from tilefit.ops.builder import fail
from tilefit.wording import quote

_STARTS_A_TYPE = re.compile(
    r"!|(?:tensor|vector|memref|complex|tuple)\s*<|(?:[su]?i\d+|[bt]?f\d\w*+|index|none)$"
)
_SHAPED = re.compile(
    r"(?:tensor|vector)<((?:(?:\d++|\?|\*)x)*+)(\w++(?:<\w+>)?)(?:,.*)?>", re.DOTALL
)
_TORCH = re.compile(r"!torch\.v?tensor(?:<(?:\[([\d?,]*)\]|\*),(\w+(?:<\w+>)?)(?:,.*)?>)?")
_BINDING = re.compile(r"!\w+\.dispatch\.tensor<(\w+):(.*)>")
_INTEGER = re.compile(r"([su]?)i([1-9][0-9]{0,8})")
_TORCH_SCALARS = {"!torch.int": "i64", "!torch.float": "f64", "!torch.bool": "i1"}


@dataclass(frozen=True)
class Type:
    element: str
    is_tensor: bool = False
    extents: tuple[int | None, ...] | None = ()  # None for a dynamic extent, or an unknown rank
    access: str = ""  # of a dispatch's binding

    @property
    def is_complex(self) -> bool:
        return self.element.startswith("complex<")

    @property
    def part(self) -> Type:
        """With real elements. Only lowerings that know of complex numbers ask for this."""
        return replace(self, element=self.element[8:-1]) if self.is_complex else self

    @property
    def stored(self) -> Type:
        """As a constant or an argument holds it: complex numbers are pairs along a last axis."""
        return Type(self.part.element, True, (*self.shape, 2)) if self.is_complex else self

    @property
    def bits(self) -> int:
        integer = _INTEGER.fullmatch(self.element)
        return int(integer[2]) if integer else self.dtype.width

    @property
    def dtype(self) -> DType:
        """An integer of an odd width is held in the next larger type, sign-extended."""
        integer = _INTEGER.fullmatch(self.element)
        if integer and 1 < self.bits <= 64:
            width = self.bits if self.bits in (2, 4) else max(8, 1 << (self.bits - 1).bit_length())
            return dtypes.BY_NAME[f"ui{width}" if integer[1] == "u" else f"i{width}"]
        name = "i64" if self.element == "index" else self.element
        if name not in dtypes.BY_NAME:
            fail(f"the type {quote(self.element)} is not supported")
        return dtypes.BY_NAME[name]

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (
            fail("tensors of unknown rank are not supported")
            if self.extents is None
            else self.extents
        )


def is_type(word: str) -> bool:
    return _STARTS_A_TYPE.match(word) is not None


def _extents(words: list[str]) -> tuple[int | None, ...]:
    for word in words:
        if not re.fullmatch(r"\??|[0-9]{1,19}", word):
            fail(f"{quote(word)} is too large for an extent, or is not one")
    extents = tuple(None if word == "?" else int(word) for word in words if word)
    check_shape(extents)
    return extents


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type:
    text = "".join(text.split())
    if shaped := _SHAPED.fullmatch(text):
        return Type(shaped[2], True, None if "*" in shaped[1] else _extents(shaped[1].split("x")))
    if torch := _TORCH.fullmatch(text):
        extents = None if torch[1] is None else _extents(torch[1].split(","))
        return Type(torch[2] or "unk", True, extents)
    if binding := _BINDING.fullmatch(text):
        inner = parse_type(
            binding[2] if binding[2].startswith("tensor<") else f"tensor<{binding[2]}>"
        )
        return Type(inner.element, True, inner.extents, binding[1])
    return Type(_TORCH_SCALARS.get(text, text))
