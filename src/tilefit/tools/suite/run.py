"""A whole run: every case on every target, from the folder to the result files."""

from __future__ import annotations

import hashlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from tilefit.errors import Error
from tilefit.files.ledger import will_write
from tilefit.tools.suite.attempt import Job
from tilefit.tools.suite.cluster import Slot, WorkerLostError, cluster_slots
from tilefit.tools.suite.discovery import find_cases
from tilefit.tools.suite.expectations import Expectation
from tilefit.tools.suite.journal import journal_path, open_journal
from tilefit.tools.suite.layouts import will_read_case
from tilefit.tools.suite.machine import check_settings, code_digest, surroundings
from tilefit.tools.suite.records import KIND, Record, Results, Settings, write_results
from tilefit.tools.suite.reports import (
    check_report_paths,
    remove_reports,
    report_paths,
    write_reports,
)
from tilefit.tools.suite.runner import Runner
from tilefit.version import __version__

Slots = Sequence[Runner | Slot]


@contextmanager
def _slots(
    cluster: str | None, folder: str, code: str, settings: Settings
) -> Iterator[tuple[Slots, list[str]]]:
    if cluster is None:
        check_settings(settings)
        yield [Runner() for _ in range(settings.jobs)], surroundings()
    else:
        with cluster_slots(cluster, folder, code, settings) as found:
            yield found


def _outcomes(jobs: Sequence[Job], slots: Slots) -> Generator[tuple[Job, Record], None, None]:
    """In the order in which they end. A lost worker's job goes to another."""
    waiting, idle, busy = deque(jobs), list(slots), 0
    ended: queue.SimpleQueue[tuple[Runner | Slot, Job, Record | Exception]] = queue.SimpleQueue()

    def work(slot: Runner | Slot, job: Job) -> None:
        try:
            ended.put((slot, job, slot.run(job)))
        except Exception as error:
            ended.put((slot, job, error))

    try:
        while waiting or busy:
            while waiting and idle:
                threading.Thread(
                    target=work, args=(idle.pop(), waiting.popleft()), daemon=True
                ).start()
                busy += 1
            slot, job, outcome = ended.get()
            busy -= 1
            if isinstance(outcome, WorkerLostError):
                waiting.append(job)
                if not idle and not busy:
                    raise Error(f"{outcome}\n  no worker is left; the same command resumes the run")
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                idle.append(slot)
                yield job, outcome
    finally:
        for slot in slots:
            slot.close()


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
    with _slots(cluster, folder, code, settings) as (slots, facts):
        identity = hashlib.sha256(ascii((code, folder, settings, facts)).encode()).hexdigest()
        with open_journal(output, identity) as journal:
            remove_reports(output)
            jobs = [
                Job(case, target, settings, code, journal.earlier.get((case.name, target)))
                for case in cases
                for target in settings.targets
            ]
            resumed = 0
            with closing(_outcomes(jobs, slots)) as outcomes:
                for job, record in outcomes:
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
