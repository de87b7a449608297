"""The items that spell an op in MLIR text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefit.frontends.tree import Operation, Region
from tilefit.ir.dtypes import BY_NAME
from tilefit.ir.limits import MOST_DIGITS
from tilefit.wording import quote

DYNAMIC = -(2**63)  # in a list of static numbers, the next operand gives this one

# In the tree, an op stands for the label of each block but the first, and defines its arguments.
BLOCK = "cf.block"
BRANCHES = ("cf.br", "cf.cond_br", "cf.switch")

_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")
_ESCAPED = {b"n": b"\n", b"t": b"\t"}


class Word(str):
    """A keyword, a type, a sign or a `#` attribute, with any `<...>` that follows it."""

    __slots__ = ()


class Number(str):
    """A literal as it is written. Its type decides what it means."""

    __slots__ = ()


class Ref(str):
    """The name of a value, such as `x` for `%x`, or `x#1`."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Group:
    """What stands between round or square brackets."""

    bracket: str
    items: list[Any]


class Dictionary(dict[str, Any]):
    """Attributes, with the items that spell them, which also show their types."""

    __slots__ = ("bracket", "items_spelt")
    bracket: str
    items_spelt: Sequence[Any]


@dataclass(slots=True)
class Form:
    """The text of a parsed op. The operands and regions are the very objects among the items."""

    name: str  # a `Word`, unless it is in quotes
    items: Sequence[Any]
    operands: Sequence[str] = ()
    regions: Sequence[Region] = ()
    keywords: tuple[str, ...] = ()  # the words of a custom form that no attribute holds


def keywords(operation: Operation) -> tuple[str, ...]:
    return operation.form.keywords if isinstance(operation.form, Form) else ()


def is_generic(operation: Operation) -> bool:
    return not isinstance(operation.form, Form) or type(operation.form.name) is not Word


def declares_results(operation: Operation) -> bool:
    """Whether its last types are surely those of its results. In text, an arrow shows that."""
    form = operation.form
    return not isinstance(form, Form) or any(is_word(item, "->") for item in form.items)


def table_name(operation: Operation) -> str:
    """The name under which an op is lowered."""
    if operation.name == "torch.operator":
        return str(operation.attributes.get("name"))
    if operation.name == "stablehlo.custom_call":
        return f"{operation.name} @{operation.attributes.get('call_target_name')}"
    return operation.name


def is_parameter(item: object) -> bool:
    return type(item) is Word and item.startswith(
        ("#flow.parameter.named", "#stream.parameter.named")
    )


def is_word(item: Any, *texts: str) -> bool:
    return type(item) is Word and item in texts


def leaves(items: Sequence[Any]) -> list[Any]:
    """With the items of each group in its place."""
    found = []
    for item in items:
        if isinstance(item, Group):
            found += leaves(item.items)
        else:
            found.append(item)
    return found


def split(items: Sequence[Any]) -> list[list[Any]]:
    """The parts between commas."""
    parts: list[list[Any]] = [[]]
    for item in items:
        if is_word(item, ","):
            parts.append([])
        else:
            parts[-1].append(item)
    return parts if items else []


def unquote(literal: bytes | memoryview) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes.fromhex(code.decode()) if len(code) == 2 else _ESCAPED.get(code, code)

    literal = bytes(literal).strip()
    content = literal[1:-1] if literal[:1] == b'"' else literal
    return _ESCAPE.sub(character, content).decode(errors="replace")


class BadNumberError(ValueError):
    pass


class Pattern(float):
    """A float that is written as its bits. `element` has them all, even those of a NaN."""

    element: np.generic


def number(text: str, type_: str = "") -> float:
    """A hexadecimal literal of a float type gives its bits."""
    if len(text) > MOST_DIGITS:
        raise BadNumberError(f"a number has more than {MOST_DIGITS} digits")
    try:
        return _number(text, type_)
    except (ValueError, OverflowError):
        kind = f" of type {type_}" if type_ in BY_NAME else ""
        raise BadNumberError(f"{quote(text)} is not a number{kind}") from None


def _number(text: str, type_: str) -> float:
    if "x" not in text:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    dtype = BY_NAME.get(type_)
    if dtype is None or not dtype.is_float:
        return int(text, 16)
    element = np.frombuffer(int(text, 16).to_bytes(dtype.size, "little"), dtype.numpy)[0]
    pattern = Pattern(element)
    pattern.element = element
    return pattern
