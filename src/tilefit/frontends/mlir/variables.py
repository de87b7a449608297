"""What a program changes by assignment: globals, and torch's tensors with mutable contents.

While a function is read, each has a current value. A branch or a loop carries those that it may
assign as it does its own values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tilefit.frontends.mlir.types import Type
from tilefit.frontends.tree import Operation

LOADS = ("util.global.load", "ml_program.global_load", "ml_program.global_load_const")
STORES = ("util.global.store", "ml_program.global_store")
OVERWRITE = "torch.overwrite.tensor.contents"
# These ops get a variable itself, and all others its value.
BY_REFERENCE = (OVERWRITE, "func.call", "torch.tensor_static_info_cast")


@dataclass(eq=False)
class Variable:
    value: Any
    type: Type


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, Variable) else value


@dataclass(frozen=True)
class Effects:
    """Of some ops, with their regions and all that they call."""

    loads: frozenset[str]
    stores: frozenset[str]
    overwrites: bool

    @staticmethod
    def of(operations: Iterable[Operation], symbols: Mapping[str, Operation]) -> Effects:
        pending, inner = list(operations), list[Operation]()
        seen = set(pending)
        while pending:
            for operation in pending.pop().walk():
                inner.append(operation)
                callee = operation.role == "call" and symbols.get(operation.symbol)
                if callee and callee not in seen:
                    seen.add(callee)
                    pending.append(callee)
        loads = frozenset(x.symbol for x in inner if x.role == "load")
        stores = frozenset(x.symbol for x in inner if x.role == "store")
        return Effects(loads, stores, any(x.name == OVERWRITE for x in inner))
