"""The errors that users see, and the source locations that they name."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any

from msgspec import DecodeError, Struct, ValidationError

from tilefit.wording import bare, printable, quote, reason, some_of, tidy

BAD_DATA = (DecodeError, UnicodeError, RecursionError)  # what msgspec and `expect` raise
_MOST_NAMED_OPS = 3
COMPILE_ADVICE = ("`tilefit compile` on this model saves a small one that repeats the fault",)


class Error(Exception):
    """Base of every error that tilefit raises on purpose."""

    def __str__(self) -> str:
        return tidy(super().__str__())


class Blame(Enum):
    """Errors that tilefit itself tells apart. To a user each is a plain `Error`."""

    MODEL = "is malformed or too large, which counts even in a branch that is never taken"
    EXTENTS = "are not those that an op or a function takes"

    def error(self, *args: object) -> Error:
        error = Error(*args)
        vars(error)["_blame"] = self
        return error

    def is_for(self, error: Error) -> bool:
        return vars(error).get("_blame") is self


class LimitError(Error):
    """A model is past one of `ir.limits`, in code that knows no op. `working_on` adds that."""


class InternalError(Error):
    """A fault in tilefit itself, never in the user's input."""

    origins: Sequence[Location] = ()  # the ops that tilefit was working on, if it knows them
    advice: Sequence[str] = ()  # lines that say how to repeat it

    def __str__(self) -> str:
        place = [f"at {describe(self.origins)}"] if self.origins else []
        return "\n  ".join([super().__str__(), *place, *self.advice])


class Location(Struct, frozen=True):
    """Where an op stands in the user's model: under a name, or at a line of text."""

    file: str
    op: str
    name: str = ""
    line: int = 0
    column: int = 0
    excerpt: str = ""  # the line, clipped
    caret: int = 0  # the column within the excerpt, from 0

    def __str__(self) -> str:
        if self.line:
            place = f"{self.file}:{self.line}:{self.column}"
            return f"{place}: {bare(self.op)}" if self.op else place
        return f"{self.file}: {self.label}"

    @property
    def label(self) -> str:
        if self.line:
            return f"{bare(self.op)} at line {self.line}"
        return f"{bare(self.op)} {quote(self.name)}" if self.name else bare(self.op)

    def error(self, message: str) -> Error:
        message = printable(message)
        if not self.line:
            return Error(f"{self}: {message}")
        number = f"{self.line:5}"
        pointer = f"{' ' * len(number)} | {' ' * self.caret}^"
        return Error(f"{self}: {message}\n{number} | {self.excerpt}\n{pointer}")


def check_argument(name: str, value: object, kind: Any, wanted: str) -> None:
    """For the public functions. `kind` is as for `isinstance`."""
    if not isinstance(value, kind):
        raise Error(f"`{name}` must be {wanted}, not {type(value).__name__}")


def expect(holds: object, problem: str) -> None:
    """For what stored data must meet beyond its types. Its reader adds the file's name."""
    if not holds:
        raise ValidationError(problem)


def describe(origins: Sequence[Location]) -> str:
    """A few ops, on one line."""
    first, *others = dict.fromkeys(origins)
    return printable(some_of([str(first), *(origin.label for origin in others)], _MOST_NAMED_OPS))


@contextmanager
def working_on(origins: Sequence[Location] = ()) -> Iterator[None]:
    """Whatever goes wrong by accident becomes an `InternalError` that knows the user's ops."""
    try:
        yield
    except InternalError as fault:
        fault.origins = fault.origins or origins
        fault.advice = fault.advice or COMPILE_ADVICE
        raise
    except LimitError as error:
        raise (
            Blame.MODEL.error(*origins[0].error(str(error)).args) if origins else error
        ) from None
    except (Error, Warning, MemoryError, RecursionError):  # warnings may have been made errors
        raise
    except Exception as error:
        internal = InternalError(f"{type(error).__name__}: {reason(error)}")
        internal.origins, internal.advice = origins, COMPILE_ADVICE
        raise internal from error


@contextmanager
def naming(file: object) -> Iterator[None]:
    """For work on a file by code that does not know its name."""
    try:
        yield
    except Error as error:
        if file and not isinstance(error, InternalError) and tidy(str(file)) not in str(error):
            error.args = (f"{file}: {error}",)
        raise


_warned: ContextVar[list[str] | None] = ContextVar("warned", default=None)


def warn(message: str) -> None:
    """`warnings.warn`, in a way that a cached module can repeat."""
    if (messages := _warned.get()) is not None:
        messages.append(message)
    warnings.warn(message, stacklevel=2)  # noqa: TID251


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Those of this thread, which are shown all the same."""
    messages: list[str] = []
    token = _warned.set(messages)
    try:
        yield messages
    finally:
        _warned.reset(token)
