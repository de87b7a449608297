"""What the readers of stored data share."""

from __future__ import annotations

from typing import Any

from tilefit.wording import printable


class NonsenseError(ValueError):
    """Says what is wrong with stored data. Its reader adds the file."""


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise NonsenseError(problem)


def shown(data: Any) -> Any:
    """JSON whose text cannot steer a terminal."""
    if type(data) is dict:
        return {printable(key): shown(value) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(shown, data))
    return printable(data) if type(data) is str else data
