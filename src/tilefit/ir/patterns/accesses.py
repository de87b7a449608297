"""What an expression reads, and which of its reads matters most."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tilefit.ir.address import axes_in, points
from tilefit.ir.graph import Load
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import find

_Access = TypeVar("_Access", bound=Scalar)


def is_constant(value: Scalar) -> bool:
    return all(access.tensor.is_constant for access in find(Load, value))


def main_access(accesses: Iterable[_Access]) -> _Access | None:
    """The access that touches the most elements, and so decides the best loop order."""
    return max(accesses, key=lambda access: points(axes_in(access)), default=None)


def main_load(value: Scalar) -> Load | None:
    """The `main_access` among its loads. In a tie, a load that is not of a constant wins."""
    return main_access(sorted(find(Load, value), key=lambda load: load.tensor.is_constant))


def main_address(value: Scalar) -> Index:
    access = main_load(value)
    return 0 if access is None else access.address
