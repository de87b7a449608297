"""A process that loads the compiler once, and forks for each case. It runs none itself.

Jobs come as lines of JSON on standard input, and records leave on standard output. When the input
closes, for whatever reason, the server ends its case and then itself.
"""

from __future__ import annotations

import gc
import json
import os
import pkgutil
import resource
import select
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import IO

from tilefit.runtime.devices import GPU_BACKENDS
from tilefit.tools.suite import forks, timing
from tilefit.tools.suite.attempt import Attempt, Job
from tilefit.tools.suite.machine import backend_of, code_digest, machine_name
from tilefit.tools.suite.records import Record, decode

_PACKAGES = "frontends", "transforms", "schedule", "backends", "compiler", "export", "reference"
_IDLE_SECONDS = 60  # a cluster's worker keeps the input open after its client has gone
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_LAST_WORDS = 300
_FIRST_SAMPLES = 200


def _preload(targets: list[str]) -> None:
    """What cannot be imported is left for the case that needs it to fail on."""
    names = ["llvmlite.binding", "tilefit.runtime.gpu.module"]
    names += [f"tilefit.runtime.{b}.device" for b in map(backend_of, targets) if b in GPU_BACKENDS]
    with suppress(Exception):
        for package in (import_module(f"tilefit.{name}") for name in _PACKAGES):
            found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.", lambda _: None)
            names += [module.name for module in found]
    for name in names:
        with suppress(Exception):
            import_module(name)
    with suppress(Exception):
        import_module("onnx.defs").has("Add")  # which builds all the schemas
    machine_name()
    gc.freeze()  # or each fork's collector would copy every page


def _work(job: Job, quiet: float, pipe: int, log: int) -> None:
    def tell(record: Record, is_final: bool = False) -> None:
        reports.write(json.dumps([is_final, asdict(record)]) + "\n")
        reports.flush()

    os.setpgid(0, 0)
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(descriptor, number)
    with suppress(OSError):  # if memory runs out, the system is to kill the case and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    reports = os.fdopen(pipe, "w")
    tell(Attempt(job, tell, quiet).run(), is_final=True)


def _listen(job: Job, child: int, pipe: int) -> tuple[bytes, bool]:
    """All that the case says until it ends, and whether that is because its time is up."""
    heard, deadline = b"", time.monotonic() + job.settings.timeout
    while (left := deadline - time.monotonic()) > 0:
        ready, _, _ = select.select([pipe, 0], [], [], min(left, 0.5))
        if 0 in ready:
            sys.exit()
        if pipe in ready and (more := os.read(pipe, 1 << 16)):
            heard += more
        elif ready or os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return heard, False
    return heard, True


def _end_group(child: int) -> int:
    """Gives the child's exit code."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-child, 0)
    return os.waitstatus_to_exitcode(status)


def _describe_end(code: int, log: IO[bytes]) -> str:
    text = f"the process ended with status {code}"
    with suppress(ValueError):
        text = f"the process was ended by {signal.Signals(-code).name}"
    text += ", as when memory runs out" * (code == -signal.SIGKILL)
    log.seek(max(log.seek(0, os.SEEK_END) - _LAST_WORDS, 0))
    return "\n  ".join([text, *log.read().decode(errors="replace").strip().splitlines()[-1:]])


def _run(job: Job, quiet: float) -> Record:
    start, (reader, writer) = time.monotonic(), os.pipe()
    with tempfile.TemporaryFile() as log:
        child = forks.fork(lambda: _work(job, quiet, writer, log.fileno()))
        os.close(writer)
        try:
            heard, is_late = _listen(job, child, reader)
        finally:
            os.close(reader)
            code = _end_group(child)
        record, is_final = Record(job.case.name, job.target, machine=machine_name()), False
        for line in heard.split(b"\n")[:-1][-1:]:
            is_final, data = json.loads(line)
            record = decode(Record, data)
        if not is_final:
            record.status, record.note = "failed", None
            record.failure = "timeout" if is_late else "crash"
            late = f"the case took more than {job.settings.timeout:g} s"
            record.error = late if is_late else _describe_end(code, log)
    record.seconds = record.seconds or timing.rounded(time.monotonic() - start)
    return record


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints is no answer
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    forks.adopt_orphans()
    code, quiet = None, timing.yardstick(_FIRST_SAMPLES)
    while select.select([0], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        job = decode(Job, json.loads(line))
        if code is None:
            _preload(job.settings.targets)
            code = code_digest()
        record = _run(job, quiet) if code == job.code else None
        if record and record.latency and record != job.earlier:
            quiet = min(quiet, *record.latency.yardstick)
        print(json.dumps(record and asdict(record)), file=answers, flush=True)
