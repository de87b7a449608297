"""How MLIR spells types, numbers and indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from tilefit.ir.dtypes import BOOL, F32, F64, DType
from tilefit.ir.index import Axis, Division, Expr, Index, Mod, Shape, Sum


def signless(dtype: DType) -> str:
    """The type of a value, since arith takes no other integers."""
    return dtype.name.removeprefix("u")


def tensor_type(shape: Shape, dtype: DType) -> str:
    extents = "".join([f"{n}x" if isinstance(n, int) else "?x" for n in shape])
    return f"tensor<{extents}{dtype.name}>"


def literal(value: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.is_integer:
        half = 1 << dtype.width - 1
        return f"{(int(value) + half) % (2 * half) - half} : {signless(dtype)}"
    if not math.isfinite(value):
        bits = np.array(value, dtype.numpy).view(f"u{dtype.size}")
        return f"0x{int(bits):X} : {dtype}"
    digits, e, exponent = str((F64 if dtype is F64 else F32).numpy.type(value)).partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{e}{exponent} : {dtype}"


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
