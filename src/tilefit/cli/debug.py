"""Find the first kernel that differs from the reference, or makes a NaN."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tilefit.artifact.file import names_a_module
from tilefit.cli.calling import (
    add_input_flags,
    call_of,
    infer_target,
    with_random_inputs,
)
from tilefit.cli.compiling import add_compiler_flags, request_of
from tilefit.cli.flags import not_negative
from tilefit.compiler.request import Request
from tilefit.errors import Error
from tilefit.files.pipes import STANDARD
from tilefit.runtime.parameters import Parameters
from tilefit.tools.array_files import will_read_values
from tilefit.tools.faults import reproducing
from tilefit.tools.progress import compile_with_progress, progress_bar
from tilefit.wording import some_of

if TYPE_CHECKING:
    from tilefit.tools.debug.debugger import FindingError

_MOST_OTHER_OPS = 6


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX or MLIR file")
    add_input_flags(parser)
    add("--rtol", type=not_negative, default=1e-3, help="as a share of each value (1e-3)")
    add("--atol", type=not_negative, default=1e-4, help="as a share of a tensor's largest (1e-4)")
    about = "find the first ONNX node that differs from this peer, which must be installed"
    add("--against", choices=["onnxruntime"], help=about)
    add_compiler_flags(parser)


def _print_finding(finding: FindingError) -> None:
    origins, others = finding.origins, finding.origins[1:]
    print(origins[0].error(finding.headline) if origins else finding.headline)
    for detail in finding.details:
        print(f"  {detail}")
    if others:
        print(f"  it also computes {some_of((op.label for op in others), _MOST_OTHER_OPS)}")
    if finding.kernel:
        print(f"  its plan is {finding.kernel.plan}")


def _against_peer(options: Namespace, request: Request) -> int:
    from tilefit import api
    from tilefit.compiler.source import open_model
    from tilefit.compiler.unusual_extents import completable
    from tilefit.frontends.onnx.importer import OnnxModel
    from tilefit.runtime.loading import open_module
    from tilefit.tools.debug.agreement import ScaledTolerance
    from tilefit.tools.debug.debugger import FindingError
    from tilefit.tools.debug.peer import Arrays, PeerDebugger, import_peer

    def run(content: bytes, inputs: Arrays) -> Arrays:
        named = replace(request.options, name=request.file)
        part = replace(request, source=content, options=named, tuning=None)
        module = api.Module(completable(part, compile_with_progress))
        return api.load(module, options.device, threads=options.threads).run(inputs)

    import_peer()
    if options.state:
        raise Error("--against takes no --state, since the peer has none")
    if (options.model.exists() and not options.model.is_file()) or str(options.model) == STANDARD:
        raise Error(f"{options.model}: --against needs the model in a regular file")
    if not isinstance(model := open_model(request.source, request.options), OnnxModel):
        raise Error(f"{options.model}: --against onnxruntime needs an ONNX model")
    contents = completable(request, partial(compile_with_progress, dump_folder=options.dump_ir))
    module = open_module(contents, options.device, options.threads)
    call = call_of(module, options, with_random_inputs)
    inputs = {port.name: x for port, x in zip(call.signature.inputs, call.inputs, strict=True)}
    results = {port.name: x for port, x in zip(call.signature.outputs, call.run(), strict=True)}
    allowed = ScaledTolerance(options.rtol, options.atol)
    try:
        PeerDebugger(model.source, inputs, run, allowed).check(results)
    except FindingError as finding:
        _print_finding(finding)
        return 1
    print("every result matches ONNX Runtime's")
    return 0


def execute(options: Namespace) -> int:
    from tilefit.compiler.driver import build_options, compiling, read_request
    from tilefit.compiler.observer import Observer
    from tilefit.tools.debug.agreement import ScaledTolerance
    from tilefit.tools.debug.build import DebugBuild
    from tilefit.tools.debug.debugger import Debugger, FindingError

    if names_a_module(options.model):
        raise Error(f"{options.model}: debugging needs the source model, and this is a module")
    will_read_values(options.input)
    parameters = Parameters.of_flags(options.parameters)
    infer_target(options)
    request = request_of(options)
    if options.against:
        return _against_peer(options, request)
    with reproducing(request), progress_bar() as progress, compiling():
        unit, target = read_request(request)
        build = DebugBuild(
            unit, target, build_options(request), Observer(progress, options.dump_ir)
        )
    build.load(options.device, options.threads, parameters)
    call = call_of(build.module, options, with_random_inputs)
    allowed = ScaledTolerance(options.rtol, options.atol)
    try:
        with progress_bar() as progress:
            debugger = Debugger(build, call.function, call.inputs, allowed, progress)
            debugger.run()
    except FindingError as finding:
        _print_finding(finding)
        return 1
    counts = f"launches: {debugger.launches:,}, kernels: {len(debugger.kernels):,}"
    print(f"every launch matches the reference, and so do the results ({counts})")
    return 0
