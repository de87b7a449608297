"""Checks what was read from a file against the annotations of the type that is to hold it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Expr, Index
from tilefit.wording import bare, printable

LARGEST_NUMBER = 1 << 256  # a count of operations may pass 64 bits

# Gives the path to the first part that is wrong, which is empty for the value itself, or None.
_Check = Callable[[Any], str | None]


class NonsenseError(ValueError):
    """Says what is wrong with stored data. Its reader adds the file."""


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise NonsenseError(problem)


def check_type(value: object, hint: Any, name: str) -> None:
    path = _checker(hint)(value)
    expect(path is None, f"{name}{path} is missing, or of the wrong kind")


def shown(data: Any) -> Any:
    """JSON whose text cannot steer a terminal."""
    if type(data) is dict:
        return {printable(key): shown(value) for key, value in data.items()}
    if type(data) is list:
        return list(map(shown, data))
    return printable(data) if type(data) is str else data


@cache
def _fields(record: type) -> list[tuple[str, _Check]]:
    if record is Tensor:
        return [("dtype", _checker(DType)), ("shape", _checker(tuple[int | Expr, ...]))]
    hints = get_type_hints(record, localns={"Expr": Expr, "Index": Index})
    return [(name, _checker(hint)) for name, hint in hints.items()]


def _record(record: type) -> _Check:
    holder = dict if is_typeddict(record) else record
    get: Any = dict.get if holder is dict else getattr

    def check(value: Any) -> str | None:
        if not isinstance(value, holder):
            return ""
        for name, part in _fields(record):
            if (path := part(get(value, name, ...))) is not None:
                return f".{name}{path}"
        return None

    return check


def _items(parts: list[_Check], *, is_fixed: bool) -> _Check:
    def check(value: Any) -> str | None:
        if type(value) not in (list, tuple) or (is_fixed and len(value) != len(parts)):
            return ""
        for position, item in enumerate(value):
            if (path := parts[position * is_fixed](item)) is not None:
                return f"[{position}]{path}"
        return None

    return check


def _entries(part: _Check) -> _Check:
    def check(value: Any) -> str | None:
        if type(value) is not dict:
            return ""
        paths = ((key, part(item)) for key, item in value.items())
        return next((f".{bare(key)}{path}" for key, path in paths if path is not None), None)

    return check


def _either(options: list[_Check]) -> _Check:
    def check(value: Any) -> str | None:
        deepest = ""
        for option in options:
            if (path := option(value)) is None:
                return None
            deepest = deepest or path
        return deepest

    return check


@cache
def _checker(hint: Any) -> _Check:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return lambda value: None if value in arguments else ""
    parts = [_checker(argument) for argument in arguments if argument is not ...]
    if origin in (Union, UnionType):
        return _either(parts)
    if origin is dict:
        return _entries(parts[1])
    if origin:
        return _items(parts, is_fixed=origin is tuple and ... not in arguments)
    if hint is int:
        return lambda value: None if isinstance(value, int) and abs(value) < LARGEST_NUMBER else ""
    if is_typeddict(hint) or (is_dataclass(hint) and not issubclass(hint, Expr | DType)):  # type: ignore[arg-type]
        return _record(hint)
    return lambda value: None if isinstance(value, hint) else ""
