"""Runs a job in a process of its own, so that a crash, a hang or a lack of memory costs one case.

The process comes from `multiprocessing`'s fork server, which has imported `preload`. Where there is
no fork server it is a new interpreter, which takes longer to start.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from tilefit.errors import Error
from tilefit.suite import timing
from tilefit.suite.machine import machine_name
from tilefit.suite.records import Record
from tilefit.suite.runner import CaseRunner, Job
from tilefit.wording import reason

_POLL_SECONDS, _GRACE_SECONDS = 0.1, 5
_LOG_TAIL_BYTES = 300
_YARDSTICK_SAMPLES = 200
_SERVER_LOST = 255  # the exit code that multiprocessing reports if the fork server has ended

_starting = threading.Lock()
_stopped_runs: set[str] = set()


def run_job(job: Job) -> Record:
    """Any thread may call this, here or on a cluster's worker."""
    record, exit_code = _supervise(job)
    if record.failure == "crash" and exit_code == _SERVER_LOST:  # through no fault of the case
        record, _ = _supervise(job)
    if record.latency and record != job.earlier:
        _yardsticks().append(min(record.latency.yardstick))
    return record


def stop_run(run: str) -> None:
    """Ends this process's jobs of that run."""
    _stopped_runs.add(run)


@cache
def _yardsticks() -> list[float]:
    """The best times that the yardstick has had on this machine."""
    return [timing.yardstick(_YARDSTICK_SAMPLES)]


def _supervise(job: Job) -> tuple[Record, int | None]:
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, tempfile.TemporaryDirectory(prefix="tilefit-") as folder:
        log = Path(folder, "log")
        log.touch()
        with writer:
            process = _start(job, min(_yardsticks()), writer, log)
        start = time.monotonic()
        deadline = start + job.settings.timeout
        try:
            record, is_final = _last_report(job, process, reader, deadline)
            is_late = time.monotonic() >= deadline
        finally:
            _kill(process)
        if not is_final:
            record.status, record.note = "failed", None
            if is_late:
                record.failure = "timeout"
                record.error = f"the case took more than {job.settings.timeout:g} s"
            else:
                record.failure, record.error = "crash", _describe_crash(process.exitcode or 0, log)
    record.seconds = record.seconds or timing.rounded(time.monotonic() - start)
    return record, process.exitcode


def _start(job: Job, best_yardstick: float, writer: Connection, log: Path) -> BaseProcess:
    try:
        with _starting, _detached_from_caller():
            context = multiprocessing.get_context("forkserver" if _has_fork_server() else "spawn")
            process: BaseProcess = context.Process(  # type: ignore[attr-defined]
                target=_child, args=(job, best_yardstick, writer, log)
            )
            process.start()
    except (OSError, EOFError) as error:
        raise Error(f"cannot start a process for the case: {reason(error)}") from None
    return process


@contextmanager
def _detached_from_caller() -> Iterator[None]:
    """Keeps multiprocessing from running the caller's script again in each child.

    It also lets a daemon, as Dask's workers are, have children. Ours end when their parent does.
    """
    main, current = sys.modules["__main__"], multiprocessing.current_process()
    before = main.__spec__, current.daemon
    main.__spec__, current.daemon = ModuleSpec("__main__", None), False
    try:
        yield
    finally:
        main.__spec__, current.daemon = before


def _has_fork_server() -> bool:
    """Starts it if need be. That fails if the temporary folder's path is too long for a socket."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return False
    forkserver.set_forkserver_preload([f"{__package__}.preload"])
    resource_tracker.ensure_running()  # first, since it unblocks signals
    # The server inherits these: Ctrl-C is for us alone, and it must import what we would.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with _with_variables(PYTHONPATH=os.pathsep.join(sys.path), PYTHONSAFEPATH="1"):
            forkserver.ensure_running()
    except OSError:
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True


@contextmanager
def _with_variables(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _last_report(
    job: Job, process: BaseProcess, reader: Connection, deadline: float
) -> tuple[Record, bool]:
    """The record as the case last sent it, and whether that is its final one."""
    record, is_final = Record(job.case.name, job.target, machine=machine_name()), False
    while not is_final:
        if job.run in _stopped_runs:
            raise Error("the run was stopped")
        ready = wait([reader, process.sentinel], _POLL_SECONDS)
        if reader in ready:
            try:
                report = reader.recv()
            except (EOFError, OSError):
                process.join(_GRACE_SECONDS)  # for its own exit code
                break
            if isinstance(report, Error):
                raise report
            record, is_final = report
        elif ready or time.monotonic() >= deadline:
            break
    return record, is_final


def _kill(process: BaseProcess) -> None:
    """With all that it has started."""
    assert process.pid
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _describe_crash(exit_code: int, log: Path) -> str:
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        text = f"the process ended with status {exit_code}"
    else:
        text = f"the process was ended by {name}"
        if name == "SIGKILL":
            text += ", as when memory runs out"
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_TAIL_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return "\n  ".join([text, *lines[-1:]])


def _child(job: Job, best_yardstick: float, writer: Connection, log: Path) -> None:
    _confine(job.settings.timeout, log)
    from tilefit.suite import preload

    if job.code != preload.CODE:
        writer.send(Error("tilefit's files have changed since the run began; start it again"))
        return
    record = CaseRunner(job, lambda record: writer.send((record, False)), best_yardstick).run()
    writer.send((record, True))


def _confine(timeout: float, log: Path) -> None:
    """Keeps this process from disturbing or outliving the run."""
    if sys.platform != "win32":
        import resource

        os.setpgid(0, 0)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with suppress(OSError):  # if memory runs out, the system is to kill the case and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # That thread cannot run if native code hangs with the GIL held. This watchdog can.
    with suppress(OverflowError):
        faulthandler.dump_traceback_later(timeout + _GRACE_SECONDS, exit=True, file=2)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
