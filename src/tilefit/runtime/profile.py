"""Where the time of calls on a CPU goes, from the log that their launches keep on request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilefit.artifact.contents import Header
from tilefit.ir.dtypes import Array
from tilefit.ir.evaluation import evaluate
from tilefit.runtime.abi import Record


@dataclass
class Use:
    """Totals over a kernel's launches."""

    seconds: float = 0
    launches: int = 0
    operations: int = 0
    bytes: int = 0


class Profile:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._calls: list[tuple[int, Array, int, Sequence[int]]] = []

    def new_log(self, entry: int) -> Array:
        launches = sum(work.launches for work in self._header.entries[entry].work)
        return np.zeros((launches, Record.WORDS), np.int64)

    def add(self, entry: int, log: Array, code: int, extents: Sequence[int]) -> None:
        """`code` is the address of the module's image. Adding up waits, or workers would sleep."""
        self._calls.append((entry, log, code, extents))

    def kernels(self) -> dict[str, Use]:
        uses: defaultdict[str, Use] = defaultdict(Use)
        for call in self._calls:
            self._add_up(uses, *call)
        return dict(uses)

    def _add_up(
        self, uses: dict[str, Use], entry: int, log: Array, code: int, extents: Sequence[int]
    ) -> None:
        whole, nano = (log[:, Record.END + n] - log[:, Record.START + n] for n in range(2))
        seconds, places = whole + nano / 1e9, log[:, Record.KERNEL] - code
        symbols = dict(zip(self._header.entries[entry].symbols, extents, strict=True))
        for work in self._header.entries[entry].work:
            use = uses[work.kernel]
            use.seconds += seconds[places == self._header.symbols[work.kernel]].sum()
            use.launches += work.launches
            use.operations += work.launches * evaluate(work.operations, symbols)
            use.bytes += work.launches * evaluate(work.bytes, symbols)
