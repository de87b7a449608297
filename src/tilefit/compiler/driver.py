"""Where a compilation starts."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace

from tilefit.artifact.contents import Contents
from tilefit.backends import workers
from tilefit.compiler.observer import Observer
from tilefit.compiler.options import resolve_shapes, resolve_target
from tilefit.errors import Error, InternalError, reason
from tilefit.frontends.options import ImportOptions

_RECURSION_LIMIT = 6000


def compile_source(
    source: object,
    target: str,
    limits: Mapping[str, int],
    options: ImportOptions,
    observer: Observer,
    precise: bool = False,
) -> Contents:
    resolved = resolve_target(target, limits, precise)
    options = replace(options, shapes=resolve_shapes(options.shapes))
    observer.progress("Reading the model", 0)
    if not resolved.name.startswith("vulkan"):
        workers.start()
    # Imported only now, so that the workers load LLVM meanwhile.
    from tilefit.compiler.pipeline import compile_unit
    from tilefit.compiler.source import read_model

    # Passes recurse over expressions, and one op's body may be a chain of hundreds of steps.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    try:
        return compile_unit(read_model(source, options), resolved, observer)
    except (Error, Warning):  # the caller may have made warnings errors
        raise
    except MemoryError:
        raise Error("there is not enough memory to compile this model") from None
    except RecursionError:
        raise Error("an expression in the model is nested too deeply to compile") from None
    except Exception as error:
        raise InternalError(f"{type(error).__name__}: {reason(error)}") from error
