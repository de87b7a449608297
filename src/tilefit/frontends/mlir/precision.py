"""Which narrow float scalars are rounded. `ops.program.precision` decides that for tensors."""

from __future__ import annotations

from tilefit.frontends.tree import Operation, Region

_ARITH = "addf subf mulf divf negf maximumf minimumf maxnumf minnumf maxf minf select"
_MATH = "absf erf exp exp2 fma log powf rsqrt sqrt tanh"
_ARITHMETIC = {f"arith.{op}" for op in _ARITH.split()} | {f"math.{op}" for op in _MATH.split()}
_INTO_TENSORS = ("linalg.yield", "iree_linalg_ext.yield")


def is_link_of_chain(operation: Operation, region: Region) -> bool:
    """Whether the op's result has one reader, which does arithmetic or makes it an element."""
    readers = [reader for name in operation.results for reader in region.users.get(name, ())]
    if len(readers) == 1 and readers[0].name in _INTO_TENSORS:
        return True
    return len(set(readers)) == 1 and readers[0].name in _ARITHMETIC
