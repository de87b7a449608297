"""Finds what a node gives and its lowering never read. That is an error, unless it is harmless."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, TypeVar

from tilefit.ops.builder import refuse
from tilefit.wording import quote

T = TypeVar("T")
# Attributes by name, and inputs by position, that cannot change a result where they go unread.
Harmless = Set[str | int]


class Attributes(Mapping[str, Any]):
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self.unread = given, dict(given)

    def __getitem__(self, name: str) -> Any:
        self.unread.pop(name, None)
        return self._given[name]

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


class Inputs(Sequence[T]):
    def __init__(self, given: Sequence[T]) -> None:
        self._given, self.unread = given, {n for n, x in enumerate(given) if x is not None}

    def __getitem__(self, at: Any) -> Any:
        positions = range(len(self))[at]
        self.unread -= set(positions) if isinstance(at, slice) else {positions}
        return self._given[at]

    def __len__(self) -> int:
        return len(self._given)


def _is_default(op_type: str, opset: int, name: str, value: Any) -> bool:
    """Then the node means the same without the attribute."""
    import onnx

    if not onnx.defs.has(op_type, opset):
        return False
    attribute = onnx.defs.get_schema(op_type, opset).attributes.get(name)
    if attribute is None or not attribute.default_value.type:
        return False
    default = onnx.helper.get_attribute_value(attribute.default_value)
    return bool(value == (default.decode() if isinstance(default, bytes) else default))


def refuse_unread(
    op: str, opset: int, inputs: Inputs[Any], attributes: Attributes, harmless: Harmless
) -> None:
    for name, value in attributes.unread.items():
        is_private = name.startswith("__")  # ONNX leaves such names to tools, for their own notes
        if not (
            value is None or name in harmless or is_private or _is_default(op, opset, name, value)
        ):
            refuse(f"the attribute {quote(name)} is not supported here, and would be ignored")
    for position in sorted(inputs.unread - harmless):
        refuse(f"input {position} is not supported here, and would be ignored")
