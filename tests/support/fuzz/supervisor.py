"""Hands cases to a long-lived worker, and starts another when that one dies or hangs."""

import os
import pickle
import select
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from support.fuzz.trial import Outcome, judge, prepare
from support.paths import TESTS

_PATIENCE = 20  # times the alarm, on the wall's clock, for native code that ignores the alarm


class Supervisor:
    def __init__(self, seconds=10):
        self.seconds, self._worker = seconds, None

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="tilefit-fuzz-")
        return self

    def __exit__(self, *_):
        self._end()
        self._folder.cleanup()

    def _end(self):
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
            with suppress(BrokenPipeError):
                worker.stdin.close()
            worker.stdout.close()
            return worker.wait()

    def judge(self, case):
        if self._worker is None:
            paths = [str(TESTS), *filter(None, [os.getenv("PYTHONPATH")])]
            # Each thread reserves address space, which must not count against a case.
            few = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX", "LP_NUM_THREADS"), "1")
            self._worker = subprocess.Popen(
                [sys.executable, "-m", "support.fuzz.supervisor", self._folder.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | few | {"PYTHONPATH": os.pathsep.join(paths)},
            )
        try:
            pickle.dump((case, self.seconds), self._worker.stdin)
            self._worker.stdin.flush()
            if not select.select([self._worker.stdout], [], [], self.seconds * _PATIENCE)[0]:
                self._end()
                return Outcome("failed", "a hang in native code")
            outcome = pickle.load(self._worker.stdout)
        except (EOFError, BrokenPipeError):
            self._worker.wait()
            errors = Path(self._folder.name, "stderr").read_text(errors="replace")
            return Outcome("failed", f"the process ended with status {self._end()}", errors)
        if outcome.text.startswith(("a hang", "memory ran out", "MemoryError")):
            self._end()  # it was stopped anywhere
        return outcome


def _work(folder):
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    prepare(folder)
    while requests.peek(1):
        case, seconds = pickle.load(requests)
        pickle.dump(judge(case, folder, seconds), answers)
        answers.flush()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
