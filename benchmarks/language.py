"""The comparison on language models, with llama.cpp and ONNX Runtime GenAI."""

from __future__ import annotations

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from language_engine import ENGINES
from measure import HERE, Cost, Process, median_cost, print_table, run

_LENGTHS = 512, 4096


class _Turn(NamedTuple):
    prompt_seconds: float
    token_seconds: float
    peak_bytes: float


def _start(engine: str, folder: Path) -> Process:
    return Process(engine, HERE / "language_engine.py", engine, folder)


def _first_token(engine: str, folder: Path) -> Cost:
    with _start(engine, folder) as process:
        return process.first_run


def _starts(folder: Path, cache: Path) -> tuple[float, dict[str, Cost]]:
    """The time to a first token with an empty cache of modules, and each engine's usual start."""
    os.environ["TILEFIT_CACHE"] = str(cache)
    _first_token("GenAI", folder)  # so that the system has cached the model's file
    first = _first_token("tilefit", folder).seconds
    rounds = [{x: _first_token(x, folder) for x in ENGINES} for _ in range(3)]
    return first, {x: median_cost([each[x] for each in rounds]) for x in ENGINES}


def _race(folder: Path, rounds: int) -> dict[int, dict[str, _Turn]]:
    """The engines take turns. Each figure is an engine's best, and a long prompt gets one turn."""
    best: dict[int, dict[str, _Turn]] = {}
    with ExitStack() as stack:
        processes = {x: stack.enter_context(_start(x, folder)) for x in ENGINES}
        for length, count in zip(_LENGTHS, (rounds, 1), strict=True):
            turns = [{x: each.ask(length) for x, each in processes.items()} for _ in range(count)]
            figures = {x: zip(*(turn[x] for turn in turns), strict=True) for x in ENGINES}
            best[length] = {x: _Turn(*map(min, each)) for x, each in figures.items()}
    return best


def _row(work: str, costs: dict[str, float], shown: dict[str, str]) -> tuple[list[object], float]:
    ratio = min(cost for name, cost in costs.items() if name != "tilefit") / costs["tilefit"]
    return [work, *shown.values(), f"{ratio:.2f}x"], ratio


def compare(folder: Path, scratch: Path, rounds: int) -> dict[str, float]:
    """Prints a table for one model. Gives tilefit's ratios to the best peer."""
    first, starts = _starts(folder, scratch / f"cache of {folder.name}")
    rows = []
    for length, turns in _race(folder, rounds).items():
        read = {x: turn.prompt_seconds / length for x, turn in turns.items()}
        write = {x: turn.token_seconds for x, turn in turns.items()}
        for work, costs in ((f"Reading {length:,}", read), (f"Writing after {length:,}", write)):
            speeds = {x: f"{1 / cost:,.{1 if cost > 0.01 else 0}f}" for x, cost in costs.items()}
            rows.append(_row(f"{work}, tokens/s", costs, speeds))
    peaks = {x: turn.peak_bytes for x, turn in turns.items()}
    rows.append(_row("Peak memory, MB", peaks, {x: f"{n / 1e6:,.0f}" for x, n in peaks.items()}))
    times = {x: cost.seconds for x, cost in starts.items()}
    rows.append(_row("Start to first token, s", times, {x: f"{t:.2f}" for x, t in times.items()}))
    print_table(" | ".join([folder.name, *ENGINES, "Over the best peer"]), [x for x, _ in rows])
    print(f"\nWith nothing cached, tilefit's first token comes after {first:.1f} s.")
    return {f"{folder.name}: {row[0]}": ratio for row, ratio in rows}


def print_accuracy(folder: Path) -> None:
    figures = json.loads(run(sys.executable, HERE / "language_accuracy.py", folder))
    rows: list[list[object]] = [
        [name, f"{distance:.2%}", f"{perplexity:.2f}"]
        for name, (distance, perplexity) in figures.items()
    ]
    print_table(f"{folder.name} | Distance of the logits | Perplexity", rows)
