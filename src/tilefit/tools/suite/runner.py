"""Runs jobs one at a time, through a server that it starts."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict

from tilefit.errors import Error
from tilefit.tools.suite.attempt import Job
from tilefit.tools.suite.records import Record, decode

_START = "import sys; sys.path[:] = sys.argv[1:]; import tilefit.tools.suite.server as s; s.main()"
_SECONDS_TO_END = 10


class _Server:
    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, Ctrl-C reaches it only as the end of its input.
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            start_new_session=True,
        )

    def ask(self, job: Job) -> bytes:
        """Nothing, if the server has ended."""
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError, ValueError):
            self.process.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
            self.process.stdin.flush()
            answer = self.process.stdout.readline()
            return answer if answer.endswith(b"\n") else b""
        return b""

    def end(self) -> str:
        """Gives its last words."""
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_END)
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with self.log:
            self.log.seek(0)
            return "".join(self.log.read().decode(errors="replace").strip().splitlines()[-1:])


class Runner:
    """Another thread may close it, which ends the job at hand."""

    def __init__(self) -> None:
        self._server: _Server | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def run(self, job: Job) -> Record:
        for _ in range(2):  # a server may have ended through no fault of this case
            with self._lock:
                if self._is_closed:
                    raise Error("the run was stopped")
                server = self._server = self._server or _Server()
            if answer := server.ask(job):
                if (data := json.loads(answer)) is None:
                    raise Error("tilefit's files have changed since the run began; start it again")
                record: Record = decode(Record, data)
                return record
            last_words = self._end_server()
        error = f"the process that watched the case ended\n  {last_words}".strip()
        return Record(job.case.name, job.target, failure="crash", error=error)

    def _end_server(self) -> str:
        with self._lock:
            server, self._server = self._server, None
            return server.end() if server else ""

    def close(self) -> None:
        self._is_closed = True
        self._end_server()
