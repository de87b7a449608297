"""How MLIR spells types, numbers and indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tilefit.frontends.mlir.printer import literal
from tilefit.ir.dtypes import DType
from tilefit.ir.index import Axis, Division, Expr, Index, Mod, Sum


def signless(dtype: DType) -> str:
    """The type of a value, since arith takes no other integers."""
    return dtype.name.removeprefix("u")


def signless_literal(value: float, dtype: DType) -> str:
    """An unsigned integer is written as the signed one with its bits."""
    if dtype.is_integer:
        half = 1 << dtype.width - 1
        value = (int(value) + half) % (2 * half) - half
    return literal(value, dtype)


def is_affine(index: Index) -> bool:
    """Whether an indexing map can say it: loops, and constants to scale and divide them."""
    if isinstance(index, Sum):
        return all(len(atoms) < 2 and all(map(is_affine, atoms)) for atoms, _ in index.items)
    if isinstance(index, Division):
        return isinstance(index.divisor, int) and is_affine(index.dividend)
    return isinstance(index, int | Axis)


def expression(index: Index, name: Callable[[Expr], str | None]) -> str:
    """An affine expression. Where `name` gives None, a sum or a division is spelled out."""

    def factor(part: Index) -> str:
        text = expression(part, name)
        return f"({text})" if " " in text else text

    if isinstance(index, int):
        return str(index)
    if named := name(index):
        return named
    if isinstance(index, Division):
        op = "mod" if isinstance(index, Mod) else "floordiv"
        return f"{factor(index.dividend)} {op} {factor(index.divisor)}"
    text = ""
    for atoms, k in index.items:
        factors = list(map(factor, atoms))
        if abs(k) != 1 or not atoms:
            factors.append(str(abs(k)))
        text += (" - " if k < 0 else " + ") + " * ".join(factors)
    return text[3:] if text[1] == "+" else "-" + text[3:]


def indexing_map(loops: dict[Expr, str], indices: Iterable[Index]) -> str:
    results = ", ".join([expression(index, loops.get) for index in indices])
    return f"affine_map<({', '.join(loops.values())}) -> ({results})>"
