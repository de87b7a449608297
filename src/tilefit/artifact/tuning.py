"""The tuning file: the plan that was measured as fastest for each kernel, as JSON.

The names in these records are the format, and so are those in each plan's `key`.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tilefit.artifact import tuning1
from tilefit.artifact.records import Record
from tilefit.errors import Error
from tilefit.files.atomic import write_atomically
from tilefit.files.text import read_text
from tilefit.files.typed import NonsenseError, expect
from tilefit.wording import reason

FORMAT = "tilefit tuning"
VERSION = 2
KIND = "a tuning file"


class PlanKey(Record):
    """Names one of the plans of a nest."""

    family: str
    parameters: dict[str, int | str] = msgspec.field(default_factory=dict)
    fallback: bool = False

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.parameters.items()), self.fallback))

    def __str__(self) -> str:
        parts = (f"{name}={value}" for name, value in self.parameters.items())
        return " ".join([self.family, *parts, *["(fallback)"] * self.fallback])

    def admits(self, other: "PlanKey") -> bool:
        """A parameter that it leaves out may have any value, so a family can gain new ones."""
        is_alike = (self.family, self.fallback) == (other.family, other.fallback)
        return is_alike and self.parameters.items() <= other.parameters.items()


class Entry(Record):
    digest: str  # of the kernel's computation
    name: str  # that the kernel had then, for messages
    plan: PlanKey
    measured: dict[str, Any] = msgspec.field(
        default_factory=dict
    )  # for people; compiling reads none


class Tuning(Record):
    producer: str
    target: str
    kernels: tuple[Entry, ...]
    # On a CPU, since its candidates follow from that.
    l2_bytes: Annotated[int, msgspec.Meta(ge=1 << 16, lt=1 << 31)] | None = None
    conditions: dict[str, Any] = msgspec.field(
        default_factory=dict
    )  # for people: the device, threads and limits


class _Head(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


def write_tuning(tuning: Tuning, path: Path) -> None:
    data = {"format": FORMAT, "version": VERSION} | msgspec.to_builtins(tuning)
    data["kernels"] = data.pop("kernels")  # the long part comes last
    write_atomically(path, [f"{json.dumps(data, indent=2)}\n".encode()])


def read_tuning(path: Path) -> Tuning:
    try:
        data = json.loads(read_text(path, KIND))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON: {reason(error)}") from None
    if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
        raise Error(f"{path}: the file is not a tuning file; `tilefit tune` makes one")
    try:
        if (version := msgspec.convert(data, _Head).version) > VERSION:
            problem = f"the tuning file has version {version}, and this release reads {VERSION}"
            raise Error(f"{path}: {problem}; upgrade tilefit")
        del data["version"]
        tuning = msgspec.convert(tuning1.upgraded(data) if version == 1 else data, Tuning)
        digests = {entry.digest for entry in tuning.kernels}
        expect(len(digests) == len(tuning.kernels), "two entries have one digest")
    except (msgspec.ValidationError, NonsenseError, UnicodeError) as error:
        raise _damaged(path, reason(error)) from None
    return tuning


def _damaged(path: Path, problem: str) -> Error:
    return Error(f"{path}: the tuning file is damaged: {problem}; `tilefit tune` makes a new one")
