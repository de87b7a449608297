"""The public functions and classes. The package exports them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilefit.artifact.contents import Contents
from tilefit.artifact.file import read_module, write_module
from tilefit.errors import Error, quote
from tilefit.ir.program import default_function
from tilefit.runtime.arguments import as_array, check_shapes, in_order
from tilefit.runtime.control import run_function
from tilefit.runtime.cpu import CpuModule

if TYPE_CHECKING:
    import onnx


class Module:
    """A compiled model, as `compile` returns it."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def __repr__(self) -> str:
        return f"<tilefit.Module for {self._contents.header.target}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module to a file. An existing file is replaced whole, or not at all."""
        write_module(self._contents, Path(path))


class Function:
    """One function of a loaded model. Several threads may call it at once."""

    def __init__(self, module: CpuModule, number: int) -> None:
        self._module, self._body = module, module.header.functions[number].body
        self._signature = module.header.signatures[number]
        self._check_shapes = lru_cache(256)(partial(check_shapes, self._signature))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run on arrays, given by position or by name. One result is an array, several a tuple."""
        values = in_order(self._signature, inputs, named)
        arrays = list(map(as_array, self._signature.inputs, values))
        self._check_shapes(tuple([array.shape for array in arrays]))
        outputs = run_function(self._body, arrays, self._module.run)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Model:
    """A module on a device, as `load` returns it."""

    def __init__(self, module: CpuModule) -> None:
        self._functions: dict[str, Function] = {}
        for number, signature in enumerate(module.header.signatures):
            self._functions |= dict.fromkeys(signature.names, Function(module, number))
        self._default = default_function(module.header.signatures)

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            known = ", ".join(map(quote, self._functions))
            raise Error(f"there is no function {quote(name)}, only {known}")
        return self._functions[name]

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Call the only function, or else `main`."""
        return self[self._default](*inputs, **named)


def compile(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    target: str = "cpu",
    *,
    limits: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Module:
    """Compile a model.

    `limits` changes the target's budgets, in bytes: `{"stack": 4096}`. `shapes` fixes the shapes
    of inputs by name. Extents that stay dynamic may differ from call to call.
    """
    from tilefit.compiler.driver import compile_source
    from tilefit.compiler.observer import Observer
    from tilefit.frontends.options import ImportOptions

    options = ImportOptions(shapes or {})
    return Module(compile_source(source, target, limits or {}, options, Observer()))


def load(
    module: str | os.PathLike[str] | Module,
    device: str | None = None,
    *,
    threads: int | None = None,
) -> Model:
    """Make a module ready to run. `threads` defaults to as many as this process may use."""
    if device not in (None, "cpu", "cpu:0"):
        raise Error(f"device {quote(device)} cannot run this module; its device is cpu")
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise Error(f"threads must be a whole number from 1 up, not {threads!r}")
    if not isinstance(module, Module | str | os.PathLike):
        raise Error(f"a module is a path or a tilefit.Module, not {type(module).__name__}")
    contents = module._contents if isinstance(module, Module) else read_module(Path(module))
    return Model(CpuModule(contents, threads and int(threads)))
