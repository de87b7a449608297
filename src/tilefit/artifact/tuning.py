"""The tuning file: the plan that was measured as fastest for each kernel, as JSON.

The names in these records are the format, and so are those in each plan's `key`.
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from tilefit.artifact import tuning1
from tilefit.artifact.records import Record
from tilefit.errors import BAD_DATA, Error, expect
from tilefit.files.atomic import write_atomically
from tilefit.files.text import read_text
from tilefit.wording import reason

FORMAT = "tilefit tuning"
VERSION = 2
KIND = "a tuning file"


class PlanKey(Record):
    """Names one of the plans of a nest."""

    family: str
    parameters: dict[str, int | str] = {}
    fallback: bool = False

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.parameters.items()), self.fallback))

    def __str__(self) -> str:
        text = " ".join([self.family, *(f"{name}={x}" for name, x in self.parameters.items())])
        return f"{text} (fallback)" if self.fallback else text

    def admits(self, other: "PlanKey") -> bool:
        """A parameter that it leaves out may have any value, so a family can gain new ones."""
        is_alike = (self.family, self.fallback) == (other.family, other.fallback)
        return is_alike and self.parameters.items() <= other.parameters.items()


class TunedKernel(Record):
    digest: str  # of the kernel's computation
    name: str  # that the kernel had then, for messages
    plan: PlanKey
    measured: dict[str, Any] = {}  # for people; compiling reads none


class Tuning(Record):
    producer: str
    target: str
    kernels: tuple[TunedKernel, ...]
    # On a CPU, since its candidates follow from that.
    l2_bytes: Annotated[int, msgspec.Meta(ge=1 << 16, lt=1 << 31)] | None = None
    conditions: dict[str, Any] = {}  # for people: the device, threads and limits


class _Head(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


def write_tuning(tuning: Tuning, path: Path) -> None:
    data = {"format": FORMAT, "version": VERSION} | msgspec.to_builtins(tuning)
    data["kernels"] = data.pop("kernels")  # the long part comes last
    write_atomically(path, [msgspec.json.format(msgspec.json.encode(data)), b"\n"])


def read_tuning(path: Path) -> Tuning:
    try:
        data = msgspec.json.decode(read_text(path, KIND))
        if isinstance(data, dict) and data.pop("format", None) == FORMAT:
            return _tuning(data, path)
    except BAD_DATA as error:
        problem = f"the tuning file is damaged: {reason(error)}"
        raise Error(f"{path}: {problem}; `tilefit tune` makes a new one") from None
    raise Error(f"{path}: the file is not a tuning file; `tilefit tune` makes one")


def _tuning(data: dict[str, Any], path: Path) -> Tuning:
    if (version := msgspec.convert(data, _Head).version) > VERSION:
        problem = f"the tuning file has version {version}, and this release reads {VERSION}"
        raise Error(f"{path}: {problem}; upgrade tilefit")
    del data["version"]
    tuning = msgspec.convert(tuning1.upgraded(data) if version == 1 else data, Tuning)
    digests = {entry.digest for entry in tuning.kernels}
    expect(len(digests) == len(tuning.kernels), "two entries have one digest")
    return tuning
