"""Registers aten ops. A lowering's parameters are its schema, which each use is checked against.

An annotation of `int`, `float` or `bool` asks for a value that is known when compiling.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import UnionType
from typing import Any, TypeAlias, TypeVar, get_args, get_origin

from tilefit.frontends.mlir.table import Op, kind_of, lowers
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Expr
from tilefit.ir.scalar import Scalar
from tilefit.ops.builder import fail

F = TypeVar("F", bound=Callable[..., Any])

Size: TypeAlias = int | Expr | Scalar
Number: TypeAlias = float | Size
Operand: TypeAlias = Tensor | Number
# An operand that cannot change a value: a layout, a device, pinning, a choice of algorithm or
# something for gradients. These are the only ones that a lowering may leave unread.
Hint: TypeAlias = int | str | None


def aten(*names: str) -> Callable[[F], F]:
    """The function takes the op, then its operands in the order of PyTorch's schema."""

    def register(function: F) -> F:
        full = (name if name.startswith("torch.") else f"torch.aten.{name}" for name in names)
        lowers(*full, takes="any*")(partial(_call, function))
        return function

    return register


@cache
def _schema(function: Any) -> tuple[inspect.Signature, dict[str, Any]]:
    signature = inspect.signature(function)
    while isinstance(function, partial):
        function = function.func
    names = inspect.unwrap(function).__globals__
    texts = {name: each.annotation for name, each in signature.parameters.items()}
    return signature, {name: eval(text, names) for name, text in texts.items()}


def _suits(value: object, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_suits(value, option) for option in get_args(kind))
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_suits(x, get_args(kind)[0]) for x in value)
    if kind is Any or kind is None:
        return kind is Any or value is None
    # A truth value that was worked out from sizes is 0 or 1.
    return isinstance(value, int | kind if kind in (bool, float) else kind)


def _call(function: Callable[..., Any], op: Op) -> Any:
    signature, kinds = _schema(function)
    try:
        given = signature.bind(op, *op.operands).arguments
    except TypeError as error:
        amount = "many" if "too many" in str(error) else "few"
        fail(f"it has too {amount} operands: {len(op.operands)}")
    for name, value in given.items():
        for item in value if isinstance(value, tuple) else [value]:
            if not _suits(item, kinds[name]):
                _refuse(op, name.lstrip("_"), item, kinds[name])
    return function(op, *op.operands)


def _refuse(op: Op, name: str, value: object, kind: Any) -> None:
    def fixed(x: object) -> object:
        return list(map(fixed, x)) if isinstance(x, list) else 0 if isinstance(x, Size) else x

    if _suits(fixed(value), kind):
        fail(f"its operand `{name}` must be known when compiling")
    op.refuse_operands(f"`{name}` cannot be {kind_of(value)}")
