"""Where the time of calls on a CPU goes, from the log that their launches keep on request."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilefit.artifact.abi import Record
from tilefit.artifact.contents import Header
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.ir.index import Symbol
from tilefit.ir.program import Entry
from tilefit.ir.term import find
from tilefit.system.memory import address_of

_RECORDS = 1 << 17


@dataclass
class Use:
    """Totals over a kernel's launches."""

    seconds: float = 0
    launches: int = 0
    operations: int = 0
    bytes: int = 0


class Profile:
    """For one caller at a time. Adding up waits until the log is full, or workers would sleep."""

    def __init__(self, header: Header, code: int) -> None:
        """`code` is the address of the module's image."""
        self._header, self._code = header, code
        largest = max(map(_records, header.entries), default=0)
        self._log = np.zeros((_RECORDS + largest, Record.WORDS), np.int64)
        self._uses: defaultdict[str, Use] = defaultdict(Use)
        self.position = address_of(self._log)  # of the next record
        self.end = self.position + self._log.nbytes
        self.native_seconds = 0.0  # in the module's code, kernels included
        self.own_seconds = 0.0  # spent here

    @property
    def _written(self) -> int:
        return (self.position - address_of(self._log)) // self._log.strides[0]

    def start_graph(self, number: int, extents: Sequence[int]) -> None:
        """As a function's native code does."""
        if self._written > _RECORDS:
            self.add_up()
        self._log[self._written :].reshape(-1)[: 1 + len(extents)] = ~number, *extents
        self.position += (len(extents) // Record.WORDS + 1) * self._log.strides[0]

    def kernels(self) -> dict[str, Use]:
        self.add_up()
        return {name: use for name, use in self._uses.items() if use.launches}

    def add_up(self) -> None:
        """Empties the log."""
        start, log = time.perf_counter(), self._log[: self._written]
        marks = np.flatnonzero(log[:, Record.KERNEL] < 0)
        graphs = ~log[marks, Record.KERNEL]
        for number in np.unique(graphs):
            self._add_graph(self._header.entries[number], log, marks[graphs == number])
        self.position = address_of(self._log)
        self.own_seconds += time.perf_counter() - start

    def _add_graph(self, entry: Entry, log: Array, starts: Array) -> None:
        rows = np.arange(len(entry.symbols) // Record.WORDS + 1, _records(entry))
        launches = log[(starts[:, None] + rows).ravel()]
        whole, nano = (
            launches[:, Record.END + n] - launches[:, Record.START + n] for n in range(2)
        )
        seconds, places = whole + nano / 1e9, launches[:, Record.KERNEL] - self._code
        for kernel in dict.fromkeys(work.kernel for work in entry.work):
            self._uses[kernel].seconds += seconds[places == self._header.symbols[kernel]].sum()
        for work in entry.work:
            symbols = find(Symbol, work.operations, work.bytes, work.condition)
            columns = np.array([1 + entry.symbols.index(symbol) for symbol in symbols], int)
            extents = log.reshape(-1)[starts[:, None] * Record.WORDS + columns]
            distinct, runs = np.unique(extents, return_counts=True, axis=0)
            use, counts = self._uses[work.kernel], runs * work.launches
            for sizes, count in zip(distinct.tolist(), counts.tolist(), strict=True):
                values = dict(zip(symbols, sizes, strict=True))
                if not evaluate(work.condition, values):
                    continue
                use.launches += count
                use.operations += count * evaluate(work.operations, values)
                use.bytes += count * evaluate(work.bytes, values)


def _records(entry: Entry) -> int:
    return len(entry.symbols) // Record.WORDS + 1 + sum(work.launches for work in entry.work)
