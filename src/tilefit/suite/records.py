"""The result file: a record for each case on each target."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from tilefit.errors import Error, expect
from tilefit.files.atomic import write_atomically
from tilefit.files.text import read_text
from tilefit.wording import reason

FORMAT, VERSION = "tilefit-suite", 1
KIND = "a result of `tilefit suite`"

Stage = Literal["read", "import", "compile", "load", "data", "run", "check", "time"]
Status = Literal["passed", "ran", "compiled", "failed"]
Failure = Literal["refused", "mismatch", "fault", "crash", "timeout", "memory"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Seconds = Annotated[float, Meta(gt=0, le=sys.float_info.max)]


class Latency(Struct):
    """Each round loads the model anew. It gives its best call, and the yardstick's beside that."""

    seconds: _Seconds
    calls: int
    rounds: Annotated[list[_Seconds], Meta(min_length=1)]
    yardstick: list[_Seconds]

    def __post_init__(self) -> None:
        expect(len(self.rounds) == len(self.yardstick), "each round must have its yardstick")


class CompileTime(Struct):
    seconds: _Seconds
    cpu_seconds: _Seconds
    yardstick: _Seconds


class Budgets(Struct):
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


class Sketch(Struct):
    """A result in a few numbers. Where nothing is expected of it, runs are compared by these."""

    type: str
    scale: _Finite
    nonfinite: int
    sums: list[_Finite]


class Record(Struct):
    case: str
    target: str
    status: Status = "failed"
    stage: Stage = "read"
    failure: Failure | None = None
    error: str | None = None
    note: str | None = None
    expected_failure: bool = False
    seconds: _Finite = 0.0
    fingerprint: str | None = None
    machine: str | None = None
    device: str | None = None
    compile: CompileTime | None = None
    latency: Latency | None = None
    budgets: Budgets | None = None
    families: list[str] = msgspec.field(default_factory=list)
    ops: list[str] = msgspec.field(default_factory=list)
    inputs: str | None = None  # a digest of those that were sketched
    sketches: list[Sketch] = msgspec.field(default_factory=list)

    @property
    def key(self) -> tuple[str, str]:
        return self.case, self.target

    @property
    def is_unexpected_failure(self) -> bool:
        return self.status == "failed" and not self.expected_failure

    @property
    def is_unexpected_pass(self) -> bool:
        return self.status != "failed" and self.expected_failure


class Settings(Struct):
    targets: list[str]
    device: str | None
    limits: dict[str, int]
    precise: bool
    threads: int
    jobs: int
    timeout: _Finite


class Results(Struct):
    producer: str
    code: str
    started: str
    folder: str
    settings: Settings
    cases: Annotated[list[Record], Meta(min_length=1)]

    def __post_init__(self) -> None:
        keys = {record.key for record in self.cases}
        expect(len(keys) == len(self.cases), "a case is listed twice for one target")


class _Version(Struct):
    version: int


class _Progress(Struct):
    finished: bool


# msgspec checks the values, and skips keys that later releases add. The text is left to Python's
# JSON, which keeps file names that are not Unicode.
def encode_record(record: Record) -> str:
    return json.dumps(msgspec.to_builtins(record), allow_nan=False)


def decode_record(line: bytes) -> Record:
    """Raises `ValueError` or `msgspec.ValidationError` if the line is no record."""
    return msgspec.convert(json.loads(line), Record)


def _write(path: Path, head: Mapping[str, Any], cases: list[Record]) -> None:
    """A line for each case, which suits grep and diff."""
    lines = ",\n".join(map(encode_record, cases))
    opening = json.dumps({"format": FORMAT, "version": VERSION, **head}).removesuffix("}")
    write_atomically(path, [f'{opening}, "cases": [\n{lines}\n]}}\n'.encode()], again=True)


def write_unfinished(path: Path) -> None:
    _write(path, {"finished": False}, [])


def write_results(path: Path, results: Results) -> None:
    head = msgspec.structs.asdict(results)
    cases = head.pop("cases")
    _write(path, {"finished": True, **msgspec.to_builtins(head)}, cases)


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
        if msgspec.convert(data, _Version).version > VERSION:
            raise Error(f"{path}: the results are in a newer format; upgrade tilefit")
        if not msgspec.convert(data, _Progress).finished:
            remedy = "the same `tilefit suite` command resumes it"
            raise Error(f"{path}: the run is unfinished; {remedy}")
        return msgspec.convert(data, Results)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Error(f"{path}: the file is damaged: {reason(error)}") from None
