"""From a compilation that failed to the smallest model found in the time that fails alike."""

from __future__ import annotations

import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from tilefit.compiler.driver import compile_request, compiling, read_request
from tilefit.compiler.observer import Observer
from tilefit.compiler.options import resolve_target
from tilefit.compiler.pipeline import optimize
from tilefit.compiler.request import Request
from tilefit.errors import Error, InternalError, Location
from tilefit.files.reading import read_file
from tilefit.frontends.mlir.text import Text, as_mlir
from tilefit.tools.shrink.outline import Cut, Outline
from tilefit.tools.shrink.reducer import chosen_ops, reduce
from tilefit.tools.shrink.signature import signature

SECONDS = 30.0
_FEW = 8  # ops


class _OutOfTime(BaseException):
    """No handler in the compiler takes it for a fault."""


@dataclass(frozen=True)
class Reproducer:
    content: bytes
    suffix: str
    request: Request  # what it was tried with
    op_count: int
    culprits: Sequence[Location]  # the ops in the user's model that the fault is shown to need
    repeats: bool
    is_finished: bool = False  # false if time or the user stopped the search


def outline_of(request: Request) -> Outline:
    source, options = request.source, request.options
    if isinstance(source, Path):
        if not source.is_file():
            raise Error("the model came through a pipe, which cannot be read again")
        content, name, folder = read_file(source), str(source), source.parent
    elif isinstance(source, bytes):
        content, name, folder = memoryview(source), options.name or "<bytes>", None
    else:
        raise Error("the model came from no file")
    if (text := as_mlir(content)) is not None:
        from tilefit.frontends.mlir.parser import parse
        from tilefit.tools.shrink.mlir_outline import MlirOutline

        return MlirOutline(parse(Text(text, name)), options)
    from tilefit.frontends.onnx import reader
    from tilefit.tools.shrink.onnx_outline import OnnxOutline

    return OnnxOutline(reader.parse(content, name, folder), options)


@contextmanager
def _time_limit(seconds: float) -> Iterator[Callable[..., None]]:
    """Yields a check for between steps. On the main thread an alarm also ends a step that hangs."""
    end = monotonic() + seconds

    def check(*_: object) -> None:
        if monotonic() >= end:
            raise _OutOfTime

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getitimer(signal.ITIMER_REAL)[0]:  # then the alarm is not ours to set
        yield check
        return
    handler = signal.signal(signal.SIGALRM, check)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)
        yield check
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def find_reproducer(
    request: Request,
    fault: InternalError,
    work: Callable[[Request], object] | None = None,
    tell: Callable[[int], None] = lambda ops: None,
    *,
    may_name_target: bool = True,
) -> Reproducer:
    """`work` is what failed, if that was not plain compiling. `tell` hears each count of ops."""
    wanted, found = signature(fault), None
    is_early = False  # if the passes alone show the fault, other cuts are turned down without LLVM

    def candidate(cut: Cut, repeats: bool) -> Reproducer:
        content = outline.write(cut)
        options = replace(
            request.options, shapes=outline.shapes(cut), state=outline.state(cut), name=None
        )
        ops = chosen_ops(cut, named)
        inside = {place for op in ops for place in op.places}
        culprits = [x for x in fault.origins if x in inside] or [op.places[0] for op in ops]
        own = replace(request, source=content, options=options)
        return Reproducer(content, outline.suffix, own, len(ops), culprits * repeats, repeats)

    def compile_it(trial: Request) -> None:
        compile_request(trial, Observer(check))

    def optimize_it(trial: Request) -> None:
        unit, target = read_request(trial)
        for graph in unit.graphs:
            optimize(graph, target, Observer(check))

    def fails_alike(
        trial: Request, steps: Callable[[Request], object] = work or compile_it
    ) -> bool:
        check()
        try:
            with compiling():
                steps(trial)
        except Exception as error:  # a cut may be no valid model, or show another fault
            return isinstance(error, InternalError) and signature(error) == wanted
        return False

    def shows(cut: Cut) -> bool:
        try:
            with compiling():
                trial = candidate(cut, repeats=True).request
        except Error:
            return False
        return (not is_early or fails_alike(trial, optimize_it)) and fails_alike(trial)

    try:
        with _time_limit(SECONDS) as check, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with compiling():
                outline = outline_of(request)
            named = outline.at(fault.origins)
            ops = named or [op for op in outline.ops if not op.is_helper]
            found = candidate(outline.cut(ops), repeats=False)
            for number, cut in enumerate(reduce(outline, named, shows)):
                found = candidate(cut, repeats=True)
                if number == 0 and found.op_count > _FEW and not work:
                    is_early = fails_alike(found.request, optimize_it)
                tell(found.op_count)
            if found.repeats and may_name_target:
                # `cpu` and `cuda` mean something else on the machine of whoever reads the report.
                portable = replace(found.request, target=resolve_target(request.target, {}).name)
                if portable.target != request.target and fails_alike(portable):
                    found = replace(found, request=portable)
            return replace(found, is_finished=True)
    except (_OutOfTime, KeyboardInterrupt):
        if found is None:
            raise Error("shrinking stopped while the model was being read") from None
        return found
