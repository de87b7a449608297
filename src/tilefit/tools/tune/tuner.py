"""From a request to a tuning file's contents."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tilefit.artifact.tuning import Tuning, read_tuning
from tilefit.compiler.driver import compile_with_graphs, resolve_targets
from tilefit.compiler.observer import Observer
from tilefit.compiler.request import Request
from tilefit.runtime.parameters import Parameters
from tilefit.targets.cpu import CpuTarget
from tilefit.tools.calling import Call
from tilefit.tools.tune.deadline import Deadline
from tilefit.tools.tune.harness import Harness
from tilefit.tools.tune.search import Search
from tilefit.tools.tune.workload import workloads_of
from tilefit.version import __version__

if TYPE_CHECKING:
    from tilefit.runtime.cpu.module import CpuModule
    from tilefit.runtime.gpu.module import GpuModule


class Tuner:
    def __init__(
        self,
        request: Request,
        device: str | None,
        threads: int | None,
        deadline: Deadline,
        progress: Callable[[str, float], None],
        parameters: Parameters | None = None,
    ) -> None:
        self._request, self._progress = request, progress
        self._harness = Harness(*resolve_targets(request), device, threads, deadline, parameters)
        self._conditions = self._harness.conditions()
        self._earlier = read_tuning(request.tuning) if request.tuning else None
        self.search = Search(self._harness, self._step)

    def _step(self, step: str, _: float = 0) -> None:
        deadline = self._harness.deadline
        deadline.check()
        self._progress(step, 1 - deadline.left / deadline.seconds)

    def run(
        self,
        call_of: Callable[[CpuModule | GpuModule], Call],
        dump_folder: Path | None = None,
    ) -> None:
        """However it ends, `tuning` gives what was found."""
        compiled = compile_with_graphs(self._request, Observer(self._step, dump_folder))
        call = call_of(self._harness.open(compiled.contents))
        workloads = workloads_of(compiled, self._harness, call)
        del compiled, call  # with their packed weights
        self.search.run(workloads)

    def tuning(self) -> Tuning:
        """It has the kernels whose plans were compared with others, now or in an earlier file."""
        target, kernels = self._harness.target, self.search.kernels
        measured = (x for x in kernels if x.tried or x.best or x.workload.job.chooser.is_tuned)
        cache = target.l2_bytes if isinstance(target, CpuTarget) else None
        entries = tuple(kernel.entry() for kernel in measured)
        if self._earlier and (self._earlier.target, self._earlier.l2_bytes) == (target.name, cache):
            timed = {kernel.workload.digest for kernel in kernels}
            entries += tuple(x for x in self._earlier.kernels if x.digest not in timed)
        return Tuning(f"tilefit {__version__}", target.name, entries, cache, self._conditions)
