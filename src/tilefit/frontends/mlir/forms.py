"""Sorts an op's items into the operands, attributes, regions and types of its generic form.

A few conventions cover most custom forms: values are operands, in order; `key = value`,
`key(value)` and `key [value]` are attributes; `%name = %value` names a region's argument.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from tilefit.frontends.mlir.syntax import (
    DYNAMIC,
    Dense,
    Group,
    Number,
    Operation,
    Ref,
    Region,
    Word,
    is_word,
    split,
)
from tilefit.frontends.mlir.types import is_type
from tilefit.ir.dtypes import BY_NAME
from tilefit.ir.limits import MOST_DIGITS
from tilefit.wording import quote

Items = Sequence[Any]
T = TypeVar("T")

_KEYWORD = re.compile(r"#?[A-Za-z_][\w$.]*|<.*")
_RENAMED = {
    "module": "builtin.module",
    "func": "func.func",
    "return": "func.return",
    "call": "func.call",
    "util.func": "func.func",
    "util.return": "func.return",
    "util.call": "func.call",
    "ml_program.func": "func.func",
    "ml_program.return": "func.return",
    "tensor.pack": "linalg.pack",
    "tensor.unpack": "linalg.unpack",
    "linalg.init_tensor": "tensor.empty",
}


class BadNumberError(ValueError):
    pass


class Pattern(float):
    """A float that is written as its bits. `element` has them all, even those of a NaN."""

    element: np.generic


class FormError(Exception):
    """The items lack something that the op's form needs."""


def _needed(found: Iterable[T]) -> T:
    for first in found:
        return first
    raise FormError


def number(text: str, type_: str = "") -> float:
    """A hexadecimal literal of a float type gives its bits."""
    if len(text) > MOST_DIGITS:
        raise BadNumberError(f"a number has more than {MOST_DIGITS} digits")
    try:
        return _number(text, type_)
    except (ValueError, OverflowError):
        kind = f" of type {type_}" * (type_ in BY_NAME)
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


def attribute(items: Items) -> Any:
    if not items:
        return True
    first, type_ = items[0], str(items[2]) if len(items) > 2 and is_word(items[1], ":") else ""
    if type(first) is Number:
        return number(first, type_)
    if type(first) is Ref:
        return DYNAMIC
    if isinstance(first, Dense):
        return replace(first, type=first.type or type_)
    if len(items) > 1 and not type_:
        return tuple(items)
    if isinstance(first, Group):
        parts = [attribute(part) for part in split(first.items)]
        return parts[0] if first.bracket == "(" and len(parts) == 1 else parts
    if is_word(first, "true", "false"):
        return first == "true"
    if type(first) is Word and first.startswith("array<"):
        return [number(word) for word in re.findall(r"-?\d[\w.]*", first.partition(":")[2])]
    return first


def _leaves(items: Items) -> list[Any]:
    nested = (_leaves(item.items) if isinstance(item, Group) else [item] for item in items)
    return [leaf for leaves in nested for leaf in leaves]


def _types(items: Items) -> list[str]:
    return [item for item in _leaves(items) if type(item) is Word and is_type(item)]


def _groups(items: Items, bracket: str) -> list[Group]:
    return [item for item in items if isinstance(item, Group) and item.bracket == bracket]


def _arguments(group: Group) -> list[tuple[Ref, str]]:
    parts = (part for part in split(group.items) if type(_needed(part)) is Ref)
    return [(part[0], _needed(_types(part))) for part in parts]


def _keywords(op: Operation, items: Items) -> list[str]:
    """The names of the words that are no type, sign or symbol, and no part of an attribute."""
    values = {value for value in op.attributes.values() if isinstance(value, str)}
    words = (
        item
        for before, item in pairwise([None, *items])
        if type(item) is Word and not is_word(before, "=") and item not in values
    )
    names = (_KEYWORD.match(word) for word in words if not is_type(word))
    return [name[0] for name in names if name and name[0] not in op.attributes]


def sort_items(op: Operation, items: Items, *, is_generic: bool) -> None:
    op.name = _RENAMED.get(op.name, op.name)
    op.types = _types(items)
    op.declares_results = any(is_word(item, "->") for item in items)
    leaves, bound = _leaves(items), list[Ref]()
    for item, following in zip(leaves, [*leaves[1:], None], strict=False):
        if type(item) is Ref:
            (bound if is_word(following, "=") else op.operands).append(item)
        elif isinstance(item, Region):
            op.regions.append(item)
    for item in items:
        if isinstance(item, dict):
            op.attributes |= item
    if is_generic:
        return
    for position, (key, value) in enumerate(pairwise(items)):
        if type(key) is Word and key.isidentifier():
            if is_word(value, "="):
                op.attributes[key] = attribute(items[position + 2 : position + 3])
            elif isinstance(value, Group):
                op.attributes[key] = attribute([value])
    if bound and op.name.startswith("scf."):
        op.regions = op.regions or [Region()]
        op.regions[0].arguments = [(name, "") for name in bound]
    if special := _SPECIAL.get(op.name) or _SPECIAL.get(op.name.rpartition(".")[0] + ".*"):
        special(op, items)
    elif symbols := [item for item in items if type(item) is Word and item.startswith("@")]:
        op.attributes["symbol"] = symbols[0][1:]
    op.keywords += _keywords(op, items)


def _definition(op: Operation, items: Items) -> list[Any]:
    """Notes a symbol's name and visibility. Returns what follows the name."""
    position = _needed(n for n, item in enumerate(items) if type(item) is Word and item[0] == "@")
    op.attributes["sym_name"] = items[position][1:]
    if any(is_word(item, "private", "nested") for item in items[:position]):
        op.attributes["sym_visibility"] = "private"
    return list(items[position + 1 :])


def _function(op: Operation, items: Items) -> None:
    signature, op.operands = _needed(_groups(_definition(op, items)[:1], "(")), []
    for region in op.regions:
        region.arguments = _arguments(signature)


def _global(op: Operation, items: Items) -> None:
    rest = [item for item in _definition(op, items) if not isinstance(item, dict)]
    op.types = op.types or ["i1" for item in rest if is_word(item, "true", "false")]
    op.attributes["type"] = _needed(op.types if is_word(_needed(rest), ":") else reversed(op.types))
    equals = [position for position, item in enumerate(rest) if is_word(item, "=")]
    if equals or isinstance(_needed(rest), Group):
        op.attributes["initial_value"] = attribute(
            rest[equals[0] + 1 :] if equals else rest[0].items
        )


def _constant(op: Operation, items: Items) -> None:
    value = [item for item in items if not isinstance(item, dict)]
    if op.name == "torch.constant.none":
        return
    if op.name == "torch.constant.float":
        value += [Word(":"), Word("f64")]
    op.attributes["value"] = attribute(value[0].items if _groups(value[:1], "(") else value)


def _comparison(op: Operation, items: Items) -> None:
    op.attributes["predicate"] = str(_needed(items))


def _rounding_mode(op: Operation, items: Items) -> None:
    if len(items) > 1 and type(items[1]) is Word and items[1].isidentifier():
        op.attributes["roundingmode"] = items[1]


def _lists(*names: str) -> Callable[[Operation, Items], None]:
    def form(op: Operation, items: Items) -> None:
        lists = (attribute([group]) for group in _groups(items, "["))
        op.attributes.update(zip(names, lists, strict=False))

    return form


def _first(name: str) -> Callable[[Operation, Items], None]:
    def form(op: Operation, items: Items) -> None:
        op.attributes[name] = _needed(
            x for x in items if isinstance(x, str) and type(x) is not Ref and x != ","
        )

    return form


def _kind(op: Operation, items: Items) -> None:
    if type(_needed(items)) is Word and items[0].startswith("<"):
        op.attributes["kind"] = items[0]


def _pack(op: Operation, items: Items) -> None:
    op.operands[1:] = op.operands[1:][-1:] + op.operands[1:-1]  # the destination is written last


def _for(op: Operation, items: Items) -> None:
    """The counter's type stands last, after a colon, unless it is `index`."""
    body = _needed(op.regions)
    types = (str(item) for before, item in pairwise(items) if is_word(before, ":"))
    body.arguments[0] = _needed(body.arguments)[0], next(types, "index")


def _payload(op: Operation, items: Items) -> None:
    """The body's arguments stand before it, unless it is an op's name: `{ arith.addf }`."""
    if isinstance(_needed(items), Region):
        payload = _needed(op.regions.pop(0).operations)
        op.attributes |= {"payload": payload.name} | payload.attributes
        op.keywords += payload.keywords
    elif not op.regions:
        name = op.attributes["payload"] = _needed(items[0] if isinstance(items[0], dict) else ())
        op.attributes.pop(name)
    else:
        op.regions[0].arguments = _arguments(_needed(reversed(_groups(items, "("))))
        del op.operands[len(op.operands) - len(op.regions[0].arguments) :]


_SLICE = _lists("static_offsets", "static_sizes", "static_strides")
_SPECIAL: dict[str, Callable[[Operation, Items], None]] = {
    "func.func": _function,
    "util.global": _global,
    "ml_program.global": _global,
    **dict.fromkeys(
        ["arith.constant", "util.unfoldable_constant", "flow.tensor.constant"], _constant
    ),
    **dict.fromkeys(
        ["torch.constant.*", "torch.vtensor.literal", "torch.tensor.literal"], _constant
    ),
    "arith.cmpf": _comparison,
    "arith.cmpi": _comparison,
    "arith.truncf": _rounding_mode,
    "cf.assert": _first("msg"),
    "torch.runtime.assert": _first("message"),
    "torch.operator": _first("name"),
    **dict.fromkeys(["affine.apply", "affine.min", "affine.max"], _first("map")),
    "linalg.index": lambda op, items: op.attributes.update(dim=attribute(items[:1])),
    "linalg.elementwise": _kind,
    "linalg.map": _payload,
    "linalg.reduce": _payload,
    "linalg.pack": _pack,
    "linalg.unpack": _pack,
    "scf.for": _for,
    "tensor.pad": _lists("static_low", "static_high"),
    "tensor.expand_shape": _lists("reassociation", "static_output_shape"),
    "tensor.collapse_shape": _lists("reassociation"),
    "tensor.extract_slice": _SLICE,
    "tensor.insert_slice": _SLICE,
    "flow.dispatch.tensor.*": _SLICE,
    "iree_tensor_ext.dispatch.tensor.*": _SLICE,
}
