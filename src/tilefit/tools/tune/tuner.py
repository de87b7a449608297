"""From a request to a tuning file's contents."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from tilefit.artifact.tuning import Tuning, read_tuning
from tilefit.compiler.driver import compile_with_graphs, resolve_targets
from tilefit.compiler.observer import Observer
from tilefit.compiler.request import Request
from tilefit.errors import Error
from tilefit.ir.dtypes import Array
from tilefit.ir.program import Signature, function_number
from tilefit.runtime.parameters import Parameters
from tilefit.targets.cpu import CpuTarget
from tilefit.tools.tune.deadline import Deadline
from tilefit.tools.tune.lab import Lab
from tilefit.tools.tune.search import Search
from tilefit.tools.tune.workload import subjects_of
from tilefit.version import __version__
from tilefit.wording import quote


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
        self._lab = Lab(*resolve_targets(request), device, threads, deadline, parameters)
        self._conditions = self._lab.conditions()
        self._earlier = read_tuning(request.tuning) if request.tuning else None
        self.search = Search(self._lab, self._step)

    def _step(self, step: str, _: float = 0) -> None:
        deadline = self._lab.deadline
        deadline.check()
        self._progress(step, 1 - deadline.left / deadline.seconds)

    def run(
        self,
        function: str | None,
        inputs_for: Callable[[Signature], list[Array]],
        dump_folder: Path | None = None,
    ) -> None:
        """However it ends, `tuning` gives what was found."""
        compiled = compile_with_graphs(self._request, Observer(self._step, dump_folder))
        signatures = compiled.contents.header.signatures
        number = function_number(signatures, function)
        subjects = subjects_of(compiled, self._lab, number, inputs_for(signatures[number]))
        del compiled  # with its packed weights
        self.search.run(subjects)

    def tuning(self) -> Tuning:
        """A kernel is in it if its plan has met a rival, now or in the file that it came from."""
        target, standings = self._lab.target, self.search.standings
        met = (x for x in standings if x.tried or x.win or x.subject.job.chooser.is_tuned)
        cache = target.l2_bytes if isinstance(target, CpuTarget) else None
        entries = tuple(standing.entry() for standing in met)
        if self._earlier and (self._earlier.target, self._earlier.l2_bytes) == (target.name, cache):
            timed = {standing.subject.digest for standing in standings}
            entries += tuple(x for x in self._earlier.kernels if x.digest not in timed)
        return Tuning(f"tilefit {__version__}", target.name, entries, cache, self._conditions)


def check_sizes_are_known(signature: Signature, given: int) -> None:
    """A plan that is fastest for a guessed size would be no use."""
    known = {extent for port in signature.inputs[:given] for extent in port.shape}
    for port in signature.inputs[given:]:
        if any(not isinstance(n, int) and n not in known for n in port.shape):
            problem = f"input {quote(port.name)} is {port.type_text}, and tuning needs its size"
            raise Error(f"{problem}; give a typical value with --input, or fix it with --shape")
