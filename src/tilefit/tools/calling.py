"""A call of a loaded module's function, as every tool makes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilefit import api
from tilefit.errors import Error
from tilefit.ir.dtypes import Array
from tilefit.ir.program import Port, Signature, default_function, function_number
from tilefit.runtime.arguments import as_array, as_pairs, describe_ports, in_order
from tilefit.runtime.initializers import Initializers
from tilefit.runtime.session import Session
from tilefit.tools.array_files import is_archive, open_members, read_array
from tilefit.tools.timing import CallTime, time_on_device
from tilefit.tools.values import parse_for
from tilefit.wording import quote

if TYPE_CHECKING:
    from tilefit.runtime.cpu.module import CpuModule
    from tilefit.runtime.gpu.module import GpuModule


class Call:
    """A function with all of its inputs. Calls that share a `session` share their state."""

    def __init__(
        self,
        module: CpuModule | GpuModule,
        function: int,
        inputs: Sequence[Array],
        session: Session | None = None,
        *,
        inputs_on_device: bool = False,
    ) -> None:
        self.module, self.function = module, function
        self.signature = module.header.signatures[function].taking(len(inputs))
        # Laid out as compiled code reads them, so that a timed call copies nothing.
        self.inputs = list(
            map(as_array, self.signature.inputs, in_order(self.signature, inputs, {}))
        )
        self._session = session or Session(module)
        arguments = map(module.keep, self.inputs) if inputs_on_device else self.inputs
        self._call: Callable[[], Any] = partial(api.Function(self._session, function), *arguments)

    def run(self) -> tuple[Any, ...]:
        """Complex results are pairs, as their ports describe them."""
        results = self._call()
        listed = results if isinstance(results, tuple) else (results,)
        return tuple(as_pairs(x) if isinstance(x, np.ndarray) else x for x in listed)

    def time(self) -> CallTime:
        """Each timed call starts from the first state, or caches would grow."""
        self._session.reset()
        return time_on_device(self.module, self._call)


def choose_function(signatures: Sequence[Signature], name: str | None) -> int:
    """The number of the function that `--function` names, or else of the default one."""
    known = [each for signature in signatures for each in signature.names]
    if name is None and default_function(signatures) not in known:
        listed = ", ".join(map(quote, known))
        raise Error(f"choose one of the module's functions with --function: {listed}")
    return function_number(signatures, name)


def check_count(flag: str, values: Sequence[object], ports: Sequence[Port]) -> None:
    if len(values) > len(ports):
        listed = describe_ports(ports)
        raise Error(f"{len(values)} values for {flag}, and the model has {len(ports)}: {listed}")


def parse_values(flag: str, texts: Sequence[str], ports: Sequence[Port]) -> list[Array]:
    check_count(flag, texts, ports)
    arrays = parse_for(texts, ports)
    check_count(flag, arrays, ports)  # an archive stands for several
    return arrays


def read_inputs(
    module: CpuModule | GpuModule, function: int, texts: Sequence[str]
) -> tuple[int, list[Array]]:
    """The values of `--input`, and the function that takes them.

    That is another than `main` if one is for an input with an initializer. Such a value is given
    by position, where there are more values than `main` takes, or by its name in an archive.
    """
    signatures = module.header.signatures
    initializers = Initializers.of(signatures, function)
    if initializers is None:
        ports = signatures[function].taking(len(texts)).inputs
        return function, parse_values("--input", texts, ports)
    ports, named = signatures[function].inputs, _named_initializers(initializers, texts)
    if not initializers.are_given(len(texts), named):
        return function, parse_values("--input", texts, ports)
    initializers.check(len(texts), named)
    if not named:
        ports = signatures[initializers.overriding].inputs
    given = parse_values("--input", texts, ports)
    defaults = Session(module).function(initializers.defaults)((), {})
    return initializers.overriding, list(initializers.complete(given, named, defaults))


def _named_initializers(initializers: Initializers, texts: Sequence[str]) -> dict[str, Array]:
    required = initializers.signatures[initializers.main].inputs
    every = initializers.signatures[initializers.overriding].inputs
    archives = [text[1:] for text in texts if text.startswith("@") and is_archive(Path(text))]
    named = {}
    for archive in archives:
        members = open_members(archive)
        initializers.check(0, members)
        for port in every:
            if port.name in members and port not in required:
                named[port.name] = read_array(members[port.name], archive, port.dtype)
    return named
