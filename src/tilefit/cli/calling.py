"""What `run` and `benchmark` share: finding the function, its inputs, and judging its results."""

from __future__ import annotations

import math
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tilefit import api
from tilefit.artifact.contents import Contents
from tilefit.cli.compiling import add_compiler_flags, module_of, names_a_module
from tilefit.errors import Error, naming
from tilefit.files.ledger import will_write
from tilefit.ir.dtypes import Array, type_text
from tilefit.ir.program import Port, Signature, function_number
from tilefit.runtime.arguments import describe_ports
from tilefit.runtime.cpu.module import CpuModule
from tilefit.runtime.devices import GPU_BACKENDS
from tilefit.runtime.loading import open_module
from tilefit.runtime.parameters import Parameters
from tilefit.runtime.session import Session
from tilefit.tools.array_files import (
    is_archive,
    open_members,
    read_array,
    save_arrays,
    will_read_values,
)
from tilefit.tools.comparing import Tolerance, compare
from tilefit.tools.inputs import complete_inputs
from tilefit.tools.values import parse_for
from tilefit.wording import quote

if TYPE_CHECKING:
    from tilefit.runtime.gpu.module import GpuModule


def add_input_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--function", help="which function to call; the default is the only one, or else main")
    add("--device", help="cpu, vulkan, cuda, rocm (each with an optional :N) or simulator")
    add("--threads", type=_count, metavar="N", help="the default is all that this process may use")
    about = "the file of a scope's named parameters: safetensors or its index, GGUF or .irpa"
    add("--parameters", action="append", default=[], metavar="[SCOPE=]FILE", help=about)
    about = "the inputs, in order: @x.npy, 2x3xf32=@x.bin, 2x3xf32=7, '3xi32=1 2 3'"
    add("--input", action="extend", nargs="+", default=[], metavar="VALUE", help=about)


def checked_number(
    kind: Callable[[str], float], allows: Callable[[float], bool], rule: str, text: str
) -> float:
    """With all but `text` given, this is a flag's type."""
    with suppress(ValueError):
        if allows(number := kind(text)):
            return number
    raise ArgumentTypeError(f"{rule}, not {quote(text)}")


_count = partial(checked_number, int, lambda n: n >= 1, "threads must be a whole number from 1 up")
tolerance = partial(
    checked_number,
    float,
    lambda x: 0 <= x < math.inf,
    "--rtol and --atol must be numbers from 0 up",
)


def add_call_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_OR_MODULE", help="an ONNX or MLIR file, or a module")
    add_input_flags(parser)
    for flag, metavar, about in (
        ("--output", "@FILE.npy", "where to save the results, in order"),
        ("--expect", "VALUE", "the expected results, in order; a mismatch gives exit status 1"),
    ):
        add(flag, action="extend", nargs="+", default=[], metavar=metavar, help=about)
    add("--rtol", type=tolerance, default=1e-3, help="relative tolerance of --expect (1e-3)")
    add("--atol", type=tolerance, default=1e-4, help="absolute tolerance of --expect (1e-4)")
    add_compiler_flags(parser)


@dataclass(frozen=True)
class Call:
    contents: Contents
    module: CpuModule | GpuModule
    session: Session
    function: api.Function
    signature: Signature
    inputs: list[Array]
    expected: list[Array]
    outputs: list[Path]  # for each result that is saved

    def run(self, inputs: list[Array]) -> tuple[Array, ...]:
        results = self.function(*inputs)
        return results if isinstance(results, tuple) else (results,)

    def timed(self, inputs: list[Array]) -> float:
        """The seconds of a call. Each starts from the first state, or caches would grow."""
        self.session.reset()
        start = time.perf_counter()
        self.function(*inputs)
        return time.perf_counter() - start


def settle_target(options: Namespace) -> None:
    """With a source model, naming a GPU is enough: the code is made for it."""
    backend = (options.device or "").partition(":")[0]
    if options.device == "simulator" and not options.target:
        raise Error("the simulator needs a GPU to imitate, as in --target vulkan:rdna3")
    if backend in GPU_BACKENDS and options.target in (None, backend):
        options.target = options.device


def _check_count(flag: str, values: Sequence[object], ports: Sequence[Port]) -> None:
    if len(values) > len(ports):
        listed = describe_ports(ports)
        raise Error(f"{len(values)} values for {flag}, and the model has {len(ports)}: {listed}")


def parse_values(flag: str, values: Sequence[str], ports: Sequence[Port]) -> list[Array]:
    _check_count(flag, values, ports)
    arrays = parse_for(values, ports)
    _check_count(flag, arrays, ports)
    return arrays


def _with_inputs(function: api.Function, texts: Sequence[str]) -> tuple[api.Function, list[Array]]:
    """A value for an initializer comes after the others' count, or by its name in an archive."""
    initializers, ports, named = function._initializers, function._signature.inputs, {}
    if initializers is None:
        ports = function._signature.taking(len(texts)).inputs
        return function, parse_values("--input", texts, ports)
    every = initializers.signatures[initializers.overriding].inputs
    for name in (text[1:] for text in texts if text[:1] == "@" and is_archive(Path(text))):
        members = open_members(name)
        initializers.check(0, members)
        for port in (port for port in every if port.name in members and port not in ports):
            named[port.name] = read_array(members[port.name], name, port.dtype)
    if not initializers.are_given(len(texts), named):
        return function, parse_values("--input", texts, ports)
    initializers.check(len(texts), named)
    given = parse_values(
        "--input", texts, every if len(texts) > len(ports) and not named else ports
    )
    function, inputs = function._overriding(given, named)
    return function, list(inputs)


def prepare(options: Namespace) -> Call:
    for output in options.output:
        if not output.startswith("@"):
            raise Error(f"--output {quote(output)} is not of the form @FILE.npy")
    outputs = [Path(output[1:]) for output in options.output]
    archives = dict.fromkeys(filter(is_archive, outputs))  # each holds all the results sent to it
    will_write(*archives, *(path for path in outputs if path not in archives))
    will_read_values([*options.input, *options.expect])
    parameters = Parameters.of_flags(options.parameters)
    if not names_a_module(options.model):
        settle_target(options)
    contents = module_of(options)
    signatures = contents.header.signatures
    number = function_number(signatures, options.function)
    with naming(options.model):
        module = open_module(contents, options.device, options.threads, parameters=parameters)
    session = Session(module)
    function, inputs = _with_inputs(api.Function(session, number), options.input)
    signature = function._signature.taking(len(inputs))
    _check_count("--output", outputs, signature.outputs)
    if outputs and is_archive(outputs[-1]):
        outputs += outputs[-1:] * (len(signature.outputs) - len(outputs))
    expected = parse_values("--expect", options.expect, signature.outputs)
    return Call(contents, module, session, function, signature, inputs, expected, outputs)


def with_random_inputs(signature: Signature, given: list[Array]) -> list[Array]:
    inputs = complete_inputs(signature.inputs, given)
    for port, array in list(zip(signature.inputs, inputs, strict=True))[len(given) :]:
        print(f"input {quote(port.name)}: random {type_text(array.shape, port.dtype)}")
    return inputs


def conclude(call: Call, results: tuple[Array, ...], options: Namespace) -> int:
    """Save and check the results as the flags ask. Returns the exit status."""
    files: dict[Path, list[tuple[str, Array]]] = {}
    for path, port, result in zip(call.outputs, call.signature.outputs, results, strict=False):
        files.setdefault(path, []).append((port.name, result))
    for path, named in files.items():
        for part in [named] if is_archive(path) else ([each] for each in named):  # as to a pipe
            save_arrays(path, part)
    status = 0
    for port, result, expected in zip(call.signature.outputs, results, call.expected, strict=False):
        if problem := compare(result, expected, Tolerance(options.rtol, options.atol)):
            print(f"mismatch: result {quote(port.name)} {problem}", file=sys.stderr)
            status = 1
        else:
            print(
                f"result {quote(port.name)} matches (rtol {options.rtol:g}, atol {options.atol:g})"
            )
    return status
