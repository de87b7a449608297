"""Dataclasses that are quick to define, for the IR that loading a module needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """A dataclass that compares by identity, and that the type checker keeps from changing.

    `dataclass` compiles each method at every start, so this asks for `__init__` alone.
    """
    return dataclass(eq=False, repr=False)(cls)
