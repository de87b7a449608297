"""Runs jobs on the workers of a Dask cluster, each isolated there as it would be here."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from tilefit.errors import Error
from tilefit.tools.suite.attempt import Job
from tilefit.tools.suite.machine import check_settings, surroundings
from tilefit.tools.suite.records import Record, Settings
from tilefit.tools.suite.runner import Runner
from tilefit.wording import quote, reason

_SECONDS_TO_CONNECT, _SECONDS_BETWEEN_CHECKS = 10, 2

_runners: dict[str, Runner] = {}  # on a worker, by the names of their slots


class WorkerLostError(Error):
    pass


def _run_on_worker(slot: str, job: Job) -> Record:
    return _runners.setdefault(slot, Runner()).run(job)


def _close_on_worker(run: str) -> None:
    for slot in [slot for slot in list(_runners) if slot.startswith(run)]:
        if runner := _runners.pop(slot, None):
            runner.close()


def _check_on_worker(settings: Settings) -> list[str]:
    check_settings(settings)
    return surroundings()


class Slot:
    """One job at a time on one worker, so that `--jobs` says how many share a machine."""

    def __init__(self, client: Any, worker: str, name: str) -> None:
        self._client, self._worker, self._name = client, worker, name
        self._closed = threading.Event()

    def run(self, job: Job) -> Record:
        try:
            future = self._client.submit(
                _run_on_worker, self._name, job, workers=[self._worker], pure=False
            )
            while not self._closed.is_set():
                with suppress(TimeoutError):
                    record: Record = future.result(_SECONDS_BETWEEN_CHECKS)
                    return record
                if self._worker not in self._client.nthreads():
                    future.cancel()
                    break
        except Error:
            raise
        except (Exception, CancelledError) as error:
            raise WorkerLostError(f"worker {self._worker} was lost: {reason(error)}") from None
        raise WorkerLostError(f"worker {self._worker} was lost")

    def close(self) -> None:
        self._closed.set()


def _usable_workers(client: Any, folder: str, code: str, settings: Settings) -> dict[str, Any]:
    """Gives the surroundings of each."""

    def probe() -> str | None:
        # Dask sends a nested function whole, so it runs where tilefit is missing too.
        import os

        try:
            import tilefit
        except ImportError:
            return "it has no tilefit"
        try:
            from tilefit.tools.suite.machine import code_digest

            is_same = code_digest() == code
        except ImportError:
            is_same = False
        if not is_same:
            return f"its tilefit ({tilefit.__version__}) is not the same code as this one"
        return None if os.path.exists(folder) else "it does not have the folder at the same path"

    problems = {w: str(p) for w, p in client.run(probe, on_error="return").items() if p}
    usable = {}
    if others := sorted(set(client.nthreads()) - set(problems)):
        answers = client.run(_check_on_worker, settings, workers=others, on_error="return")
        usable = {w: answer for w, answer in answers.items() if isinstance(answer, list)}
        problems |= {w: reason(answer) for w, answer in answers.items() if w not in usable}
    lines = [f"worker {worker}: {problem}" for worker, problem in sorted(problems.items())]
    if not usable:
        title = "no worker can run the suite" if lines else "the cluster has no workers"
        raise Error("\n  ".join([title, *lines[:8]]))
    for line in lines:
        warnings.warn(f"leaving out {line}", stacklevel=1)
    return usable


def _connect(address: str) -> Any:
    try:
        dask = import_module("distributed")
    except ImportError:
        raise Error("--cluster needs Dask: pip install 'tilefit[cluster]'") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs tracebacks

    async def greet() -> None:
        await (await dask.comm.connect(address, _SECONDS_TO_CONNECT)).close()

    try:
        # A client would wait for ever on a port that accepts it and then says nothing.
        if not address.startswith(("tls", "wss")):  # whose credentials only a client finds
            asyncio.run(asyncio.wait_for(greet(), _SECONDS_TO_CONNECT))
        return dask.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except Exception as error:
        why = "the time is up" if isinstance(error, TimeoutError) else reason(error)
        raise Error(f"no Dask scheduler answers at {quote(address)}: {why}") from None


@contextmanager
def cluster_slots(
    address: str, folder: str, code: str, settings: Settings
) -> Iterator[tuple[list[Slot], list[str]]]:
    """Gives the slots, and all that their results depend on."""
    run = os.urandom(8).hex()
    with _connect(address) as client:
        workers = _usable_workers(client, folder, code, settings)
        slots = [
            Slot(client, worker, f"{run} {worker} {number}")
            for number in range(settings.jobs)
            for worker in workers
        ]
        try:
            yield slots, sorted({fact for facts in workers.values() for fact in facts})
        finally:
            with suppress(Exception):  # a server that is left ends by itself
                if left := sorted(workers.keys() & client.nthreads().keys()):
                    client.run(_close_on_worker, run, workers=left, on_error="ignore")
