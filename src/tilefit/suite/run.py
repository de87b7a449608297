"""A whole run: every case on every target, from the folder to the result files."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from tilefit.compiler.release import code_digest
from tilefit.errors import Error
from tilefit.files.ledger import will_write
from tilefit.suite.cluster import Cluster, open_cluster
from tilefit.suite.discovery import find_cases
from tilefit.suite.expectations import Expectation
from tilefit.suite.isolation import run_job, stop_run
from tilefit.suite.journal import journal_path, open_journal
from tilefit.suite.layouts import will_read_case
from tilefit.suite.machine import check_settings, environment
from tilefit.suite.records import KIND, Record, Results, Settings, write_results
from tilefit.suite.reports import (
    check_report_paths,
    remove_reports,
    report_paths,
    write_reports,
)
from tilefit.suite.runner import Job
from tilefit.version import __version__

_SECONDS_BETWEEN_CHECKS = 2


class _Local:
    """This machine, in the place of a `Cluster`. A thread watches each job's process."""

    def __init__(self, settings: Settings) -> None:
        check_settings(settings)
        self.executor = ThreadPoolExecutor(settings.jobs)
        self.slots = settings.jobs
        self.environment = environment()

    def check(self) -> None:
        """It has no workers to lose."""


@contextmanager
def _open_local(run: str, settings: Settings) -> Iterator[_Local]:
    local = _Local(settings)
    with local.executor:
        try:
            yield local
        finally:
            stop_run(run)


def _completed(jobs: Sequence[Job], pool: _Local | Cluster) -> Iterator[tuple[Job, Record]]:
    """In the order in which they end. A job waits here, so that it gets the first free slot."""
    waiting = deque(jobs)
    running: dict[Future[Record], Job] = {}
    while waiting or running:
        while waiting and len(running) < pool.slots:
            job = waiting.popleft()
            running[pool.executor.submit(run_job, job)] = job
        done, _ = wait(running, _SECONDS_BETWEEN_CHECKS, FIRST_COMPLETED)
        if not done:
            pool.check()
        for future in done:
            yield running.pop(future), future.result()


def run_suite(
    root: Path,
    output: Path,
    settings: Settings,
    expectations: Sequence[Expectation],
    cluster: str | None,
    progress: Callable[[Record, float], None],
) -> tuple[Results, int]:
    """Also gives how many records an interrupted run had left."""
    cases, folder, code = find_cases(root), os.path.abspath(root), code_digest()
    if os.path.exists(output) and not os.path.isfile(output):
        raise Error(f"{output}: the results need a regular file")
    for case in cases:
        will_read_case(case)
    will_write(output, updating=KIND)  # to resume, it reads whether the last run finished
    will_write(journal_path(output), *report_paths(output))
    check_report_paths(output)
    started = datetime.now(UTC).isoformat(timespec="seconds")
    records: dict[tuple[str, str], Record] = {}
    run = f"tilefit-{os.urandom(8).hex()}"
    with (
        _open_local(run, settings)
        if cluster is None
        else open_cluster(cluster, run, folder, code, settings)
    ) as pool:
        conditions = code, folder, settings, pool.environment
        identity = hashlib.sha256(ascii(conditions).encode()).hexdigest()
        with open_journal(output, identity) as journal:
            remove_reports(output)
            jobs = [
                Job(case, target, settings, run, code, journal.earlier.get((case.name, target)))
                for case in cases
                for target in settings.targets
            ]
            resumed = 0
            for job, record in _completed(jobs, pool):
                if record == job.earlier:
                    resumed += 1
                else:
                    journal.add(record)
                record.expected_failure = any(each.covers(record) for each in expectations)
                records[record.key] = record
                progress(record, len(records) / len(jobs))
            ordered = [records[job.case.name, job.target] for job in jobs]
            results = Results(f"tilefit {__version__}", code, started, folder, settings, ordered)
            write_reports(output, results)
            write_results(output, results)
    return results, resumed
