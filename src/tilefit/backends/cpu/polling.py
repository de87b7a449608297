"""Makes every kernel look at the call's fault word now and then, so that Ctrl-C ends a long task.

The emitter keeps a bound on the instructions that each loop runs without a look. A loop whose
bound is too high looks after each round if its rounds are large, and else after each strip of them.
"""

from __future__ import annotations

from abc import ABC

from tilefit.artifact.abi import Frame
from tilefit.backends.cpu.values import CpuValues
from tilefit.backends.llvm.control import RARE
from tilefit.backends.llvm.text import Region, Value
from tilefit.ir import kernel as k
from tilefit.ir.index import Min, interval

_MOST_UNPOLLED = 1 << 24  # instructions: some milliseconds, or 0.2 s if most miss the caches
_LARGE_ROUND = 1 << 11


def _most_rounds(loop: k.For) -> int:
    stops = loop.stop.options if isinstance(loop.stop, Min) else (loop.stop,)
    return min(interval(n)[1] for n in (loop.axis.extent, *(stop - loop.start for stop in stops)))


class Polling(CpuValues, ABC):
    _repeated = 0  # instructions that the loops of this block run, beyond those in their text

    def loop(self, loop: k.For, start: Value, stop: Value) -> None:
        earlier, self._repeated = self._repeated, 0
        super().loop(loop, start, stop)
        self._repeated += earlier

    def strip(self, loop: k.For, body: Region) -> int | None:
        size = len(body.lines) + self._repeated + 1
        whole = size * _most_rounds(loop)
        self._repeated = min(whole, _MOST_UNPOLLED)
        if whole <= _MOST_UNPOLLED:
            return None
        if size < _LARGE_ROUND:
            return _MOST_UNPOLLED // size
        body.label = self.function.fresh("polled")
        self.poll(body.label, body)
        body.lines.append(f"{body.label}:")
        return None

    def poll(self, resume: str, region: Region) -> None:
        at = self.function.fresh("poll")
        region.lines += [
            f"%{at}.frame = load ptr, ptr %arguments",
            f"%{at}.word = getelementptr i64, ptr %{at}.frame, i64 {Frame.FAULT:d}",
            f"%{at}.fault = load atomic i64, ptr %{at}.word monotonic, align 8",
            f"%{at}.stops = icmp ne i64 %{at}.fault, 0",
            f"br i1 %{at}.stops, label %{at}, label %{resume}, {RARE}",
            f"{at}:\nret void",
        ]
