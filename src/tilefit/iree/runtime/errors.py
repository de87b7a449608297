"""IREE's runtime raises `ValueError`, and programs catch that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilefit.errors import Error, InternalError


class RefusalError(Error, ValueError):
    pass


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except (InternalError, RefusalError):
        raise
    except Error as error:
        raise RefusalError(str(error)) from None
