"""The result file: a record for each case on each target."""

from __future__ import annotations

import json
import math
import types
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tilefit.errors import Error
from tilefit.files.atomic import write_atomically
from tilefit.files.text import read_text
from tilefit.wording import quote, reason

FORMAT, VERSION = "tilefit-suite", 1
KIND = "a result of `tilefit suite`"

Stage = Literal["read", "import", "compile", "load", "data", "run", "check", "time"]
Status = Literal["passed", "ran", "compiled", "failed"]
Failure = Literal["refused", "mismatch", "fault", "crash", "timeout", "memory"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass
class Latency:
    """Each round loads the model anew. It gives its best call, and the yardstick's beside that."""

    seconds: float
    calls: int
    rounds: list[float]
    yardstick: list[float]


@dataclass
class CompileTime:
    seconds: float
    cpu_seconds: float
    yardstick: float


@dataclass
class Budgets:
    """The most that any kernel uses. A figure that the target cannot tell is None."""

    limits: dict[str, int | None]
    kernels: int
    stack_bytes: int | None
    shared_bytes: int | None
    registers: int | None
    spill_bytes: int | None
    scratch_bytes: int
    arena_bytes: int | None
    weight_bytes: int
    fallbacks: list[str]  # the family of each such kernel
    spills: list[str]


@dataclass
class Sketch:
    """A result in a few numbers. Where nothing is expected of it, runs are compared by these."""

    type: str
    scale: float
    nonfinite: int
    sums: list[float]


@dataclass
class Record:
    case: str
    target: str
    status: Status = "failed"
    stage: Stage = "read"
    failure: Failure | None = None
    error: str | None = None
    note: str | None = None
    expected_failure: bool = False
    seconds: float = 0.0
    fingerprint: str | None = None
    machine: str | None = None
    device: str | None = None
    compile: CompileTime | None = None
    latency: Latency | None = None
    budgets: Budgets | None = None
    families: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    inputs: str | None = None  # a digest of those that were sketched
    sketches: list[Sketch] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str]:
        return self.case, self.target

    @property
    def is_unexpected_failure(self) -> bool:
        return self.status == "failed" and not self.expected_failure

    @property
    def is_unexpected_pass(self) -> bool:
        return self.status != "failed" and self.expected_failure


@dataclass
class Settings:
    targets: list[str]
    device: str | None
    limits: dict[str, int]
    precise: bool
    threads: int
    jobs: int
    timeout: float


@dataclass
class Results:
    producer: str
    code: str
    started: str
    folder: str
    settings: Settings
    cases: list[Record]


_hints = cache(get_type_hints)


def decode(kind: Any, value: Any, where: str = "") -> Any:
    """A JSON value as one of the classes above. Later releases may add keys, which are skipped."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return None if value is None else decode(parts[0], value, where)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        for each in fields(kind):
            if each.name not in value and each.default is each.default_factory is MISSING:
                raise ValueError(f"{each.name} is missing")
        return kind(**{k: decode(t, value[k], k) for k, t in _hints(kind).items() if k in value})
    if origin is list and isinstance(value, list):
        return [decode(parts[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: decode(parts[1], item, where) for key, item in value.items()}
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if (origin is Literal and value in parts) or (kind is not float and type(value) is kind):
        return value
    raise ValueError(f"{where or 'an entry'} cannot be {quote(value, 30)}")


def _write(path: Path, head: Mapping[str, Any], cases: list[Record]) -> None:
    """A line for each case, which suits grep and diff."""
    lines = ",\n".join(json.dumps(asdict(record), allow_nan=False) for record in cases)
    opening = json.dumps({"format": FORMAT, "version": VERSION, **head}).removesuffix("}")
    write_atomically(path, [f'{opening}, "cases": [\n{lines}\n]}}\n'.encode()], again=True)


def write_unfinished(path: Path) -> None:
    _write(path, {"finished": False}, [])


def write_results(path: Path, results: Results) -> None:
    head = {key: value for key, value in vars(results).items() if key != "cases"}
    _write(path, {"finished": True, **head, "settings": asdict(results.settings)}, results.cases)


def _read(path: Path) -> dict[str, Any]:
    foreign = Error(f"{path}: the file is not {KIND}")
    text = read_text(path, KIND)
    if not text.lstrip().startswith("{"):
        raise foreign
    try:
        data: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        if FORMAT not in text[:256]:
            raise foreign from None
        raise Error(f"{path}: the file is cut short or damaged: {reason(error)}") from None
    if data.get("format") != FORMAT:
        raise foreign
    return data


def is_unfinished(path: Path) -> bool:
    try:
        return _read(path).get("finished") is False
    except Error:
        return False


def read_results(path: Path) -> Results:
    data = _read(path)
    try:
        if decode(int, data.get("version"), "version") > VERSION:
            raise Error(f"{path}: the results are in a newer format; upgrade tilefit")
        if not decode(bool, data.get("finished"), "finished"):
            raise Error(
                f"{path}: the run is unfinished; the same `tilefit suite` command resumes it"
            )
        results: Results = decode(Results, data)
        _check(results.cases)
    except (ValueError, OverflowError) as error:
        raise Error(f"{path}: the file is damaged: {reason(error)}") from None
    return results


def _check(records: list[Record]) -> None:
    if not records or len({record.key for record in records}) < len(records):
        raise ValueError("it must have cases, and each only once")
    for record in records:
        times: list[float] = []
        if latency := record.latency:
            if not 0 < len(latency.rounds) == len(latency.yardstick):
                raise ValueError(f"the rounds of {quote(record.case)} are incomplete")
            times += [latency.seconds, *latency.rounds, *latency.yardstick]
        if record.compile:
            times += vars(record.compile).values()
        if min(times, default=1) <= 0:
            raise ValueError(f"the times of {quote(record.case)} must be above 0")
