"""The types of MLIR values: as the text spells them, checked against what the importer made."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tilefit.frontends.known_values import KnownValues
from tilefit.frontends.mlir.importer import import_document
from tilefit.frontends.mlir.parser import Document
from tilefit.frontends.mlir.syntax import Operation, Region
from tilefit.frontends.mlir.types import Type, parse_type
from tilefit.frontends.options import ImportOptions
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import Const, Scalar
from tilefit.tools.shrink.constants import is_list_of_sizes
from tilefit.tools.shrink.mlir_text import tensor_type

_EMPTY = "tensor.empty"
# Their custom forms spell the type of an operand, and not that of the result.
_UNSPELT = ("arith.cmp", "tensor.dim", "tensor.extract", "tensor.rank")


@dataclass(frozen=True)
class Typed:
    text: str
    is_passable: bool = True
    shape: tuple[int, ...] | None = None  # if it is fixed, though the type leaves it open

    @property
    def is_static(self) -> bool:
        extents = parse_type(self.text).extents
        return extents is not None and None not in extents


class Types:
    def __init__(self, document: Document, options: ImportOptions) -> None:
        # A region's arguments and an op's results, by its identity.
        self._seen: dict[int, list[Typed | None]] = {}
        with suppress(Exception):  # the fault may be in the importer
            import_document(document, options, self._watch)

    def of(self, subject: Operation | Region) -> list[Typed | None]:
        """None stands for a value that no function takes or gives, such as a list."""
        if id(subject) in self._seen:
            return self._seen[id(subject)]
        if isinstance(subject, Region):
            return [Typed(text) if text else None for text in _spelt(subject)]
        if not subject.declares_results and subject.name.startswith(_UNSPELT):
            return []
        return [Typed(text) if _is_tensor(text) else None for text in _spelt(subject)]

    def of_constant(self, operation: Operation) -> Typed:
        seen = self._seen.get(id(operation), [None])[0]
        return Typed(seen.text if seen and seen.is_static else operation.types[-1])

    def is_minor(self, operation: Operation) -> bool:
        """Whether it was imported, and gives nothing that an input could stand for."""
        results = self._seen.get(id(operation))
        return results is not None and not any(typed and typed.is_passable for typed in results)

    def _watch(
        self, subject: Operation | Region, values: Sequence[Any], known: KnownValues
    ) -> None:
        is_region, types = isinstance(subject, Region), list[Typed | None]()
        for value, text in zip(values, _spelt(subject), strict=False):
            if isinstance(value, Tensor):
                is_empty = isinstance(subject, Operation) and subject.name == _EMPTY
                is_tied = is_empty or (text.startswith("!") and is_list_of_sizes(value, known))
                types.append(_of_tensor(value, text, is_region or not is_tied))
            elif isinstance(value, Scalar) and not text.startswith("!"):
                is_known = isinstance(value, Const) or known.index(value) is not None
                own = "index" if value.dtype is I64 else str(value.dtype)
                is_right = (
                    text and not _is_tensor(text) and parse_type(text).dtype.compute is value.dtype
                )
                types.append(Typed(text if is_right else own, is_region or not is_known))
            else:
                types.append(Typed(text) if is_region and text else None)
        self._seen[id(subject)] = types


def _is_tensor(text: str) -> bool:
    type_ = parse_type(text)
    return type_.is_tensor and not type_.access


def _spelt(subject: Operation | Region) -> list[str]:
    if isinstance(subject, Region):
        return [text for _, text in subject.arguments]
    count = len(subject.results)
    return [*[""] * count, *subject.types][len(subject.types) :]


def _agrees(type_: Type, value: Tensor) -> bool:
    if not type_.is_tensor or type_.extents is None or type_.element == "unk":
        return False
    extents = zip(type_.extents, value.shape, strict=False)
    is_alike = type_.dtype is value.dtype and len(type_.extents) == value.rank
    return is_alike and all(a is None or a == b or not isinstance(b, int) for a, b in extents)


def _of_tensor(value: Tensor, text: str, is_passable: bool) -> Typed:
    fixed = tuple(extent for extent in value.shape if isinstance(extent, int))
    if _agrees(parse_type(text), value):
        is_open = len(fixed) == value.rank and parse_type(text).extents != fixed
        return Typed(text, is_passable, fixed if is_open else None)
    if not text.startswith("!torch"):
        return Typed(tensor_type(value.shape, str(value.dtype)), is_passable)
    sizes = ",".join(str(n) if isinstance(n, int) else "?" for n in value.shape)
    element = "s" * (value.dtype.kind == "signed") + str(value.dtype)
    return Typed(f"!torch.vtensor<[{sizes}],{element}>", is_passable)
