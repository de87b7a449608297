"""The tuning file: the plan that was measured as fastest for each kernel, as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tilefit.artifact.atomic import write_atomically
from tilefit.artifact.text import read_text
from tilefit.errors import Error
from tilefit.wording import reason

FORMAT = "tilefit tuning"
VERSION = 1
KIND = "a tuning file"
_CACHE_SIZES = range(2**16, 2**31)


@dataclass(frozen=True)
class Entry:
    digest: str  # of the kernel's computation
    name: str  # that the kernel had then, for messages
    plan: str
    measured: dict[str, float] = field(default_factory=dict)  # for people; compiling reads none


@dataclass(frozen=True)
class Tuning:
    producer: str
    target: str
    l2_bytes: int | None  # on a CPU, since its candidates follow from that
    conditions: dict[str, object]  # for people: the device, threads and limits
    kernels: tuple[Entry, ...]


def write_tuning(tuning: Tuning, path: Path) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION} | asdict(tuning), indent=2)
    write_atomically(path, [f"{text}\n".encode()])


def read_tuning(path: Path) -> Tuning:
    try:
        data = json.loads(read_text(path, KIND))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON: {reason(error)}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise Error(f"{path}: the file is not a tuning file; `tilefit tune` makes one")
    try:
        if (version := _field(data, "version", int)) > VERSION:
            problem = f"the tuning file has version {version}, and this release reads {VERSION}"
            raise Error(f"{path}: {problem}; upgrade tilefit")
        return _decode(data)
    except ValueError as error:
        raise _damaged(path, str(error)) from None


def _damaged(path: Path, problem: str) -> Error:
    return Error(f"{path}: the tuning file is damaged: {problem}; `tilefit tune` makes a new one")


def _field(data: object, key: str, kind: type, place: str = "") -> Any:
    if not isinstance(data, dict) or type(data.get(key)) is not kind:
        wanted = {int: "a whole number", str: "text", list: "a list"}[kind]
        raise ValueError(f"'{key}'{place} is missing or is not {wanted}")
    return data[key]


def _decode(data: dict[str, Any]) -> Tuning:
    entries = tuple(
        Entry(*(_field(entry, key, str, f" of entry {n}") for key in ("digest", "name", "plan")))
        for n, entry in enumerate(_field(data, "kernels", list), 1)
    )
    if data["version"] < 1:
        raise ValueError("'version' is below 1")
    if len({entry.digest for entry in entries}) < len(entries):
        raise ValueError("two entries have one digest")
    cache = None if data.get("l2_bytes") is None else _field(data, "l2_bytes", int)
    if cache is not None and cache not in _CACHE_SIZES:
        raise ValueError("'l2_bytes' is not the size of a cache")
    return Tuning(_field(data, "producer", str), _field(data, "target", str), cache, {}, entries)
