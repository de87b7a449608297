"""Runs commands and engines in processes of their own, and measures them."""

from __future__ import annotations

import json
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

HERE, TOOLS = Path(__file__).parent, Path(sys.executable).parent
TOLERANCE = 1e-3


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


class Speed(NamedTuple):
    seconds: float
    error: float  # from ONNX Runtime's answer, or JAX's
    peak_bytes: float  # up to the end of the first call


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def timed(*command: object) -> float:
    start = time.perf_counter()
    run(*command)
    return time.perf_counter() - start


def cost(*arguments: object) -> Cost:
    """Of a `tilefit` command. The peak is its own process's, without LLVM's workers."""
    script = "import atexit, runpy; atexit.register(lambda: print(open(%r).read())); "
    script += "runpy.run_module('tilefit')"
    start = time.perf_counter()
    status = run(sys.executable, "-c", script % "/proc/self/status", *arguments)
    return Cost(time.perf_counter() - start, int(status.split("VmHWM:")[1].split()[0]) * 1024)


def median_cost(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def distance(answer: np.ndarray, expected: np.ndarray) -> float:
    if answer.shape != expected.shape:
        return np.inf
    return float(np.abs(answer - expected).max() / np.abs(expected).max())


class Process:
    """A script that answers in lines of JSON. Between turns it is stopped, so it cannot spin.

    Its first line is its peak memory, once it has a first result.
    """

    def __init__(self, name: str, *command: object) -> None:
        self._name, start, pipe = name, time.perf_counter(), subprocess.PIPE
        arguments = [sys.executable, *map(str, command)]
        self._process = subprocess.Popen(arguments, stdin=pipe, stdout=pipe)
        peak = self._reply()
        self.first_run = Cost(time.perf_counter() - start, peak)

    def _reply(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._name} failed")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def ask(self, number: float) -> Any:
        assert self._process.stdin
        self._process.send_signal(signal.SIGCONT)
        self._process.stdin.write(f"{number}\n".encode())
        self._process.stdin.flush()
        return self._reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


class Engine(Process):
    """A process of `engine.py`."""

    def __init__(self, name: str, model: Path, inputs: Path, folder: Path) -> None:
        answer = folder / f"{name}.npy"
        super().__init__(f"{name} with {model}", HERE / "engine.py", name, model, inputs, answer)
        self.answer = np.load(answer)


def race(
    models: Mapping[str, Path], inputs: Path, folder: Path, rounds: int, seconds: float
) -> dict[str, Speed]:
    """The engines take turns. A time is the median of the best, least disturbed turn."""
    with ExitStack() as stack:
        engines = {e: stack.enter_context(Engine(e, m, inputs, folder)) for e, m in models.items()}
        times: dict[str, list[float]] = {name: [] for name in engines}
        for number in range(rounds):
            for name, engine in engines.items():
                if name != "iree" or number == 0:  # it is far behind, and slow to measure
                    times[name].append(engine.ask(seconds))
    expected = engines["jax" if "jax" in engines else "onnxruntime"].answer
    return {
        name: Speed(
            min(times[name]), distance(engine.answer, expected), engine.first_run.peak_bytes
        )
        for name, engine in engines.items()
    }


def print_table(heading: str, rows: list[list[object]]) -> None:
    print(f"\n| {heading} |\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
