"""A name for what a nest computes, which is the same in every model, run and release."""

from __future__ import annotations

import hashlib
from functools import cache

from tilefit.errors import InternalError
from tilefit.ir import index as ix
from tilefit.ir.graph import TILED
from tilefit.ir.kernel import Buffer, Read
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Checked, Const, Dynamic, IndexValue, Within
from tilefit.ir.term import Term
from tilefit.schedule.nest import ExtraStore, Nest

_OPERATORS: dict[type, str] = {
    ix.FloorDiv: "FloorDiv",
    ix.Mod: "Mod",
    ix.Min: "Min",
    ix.Max: "Max",
    ix.Broadcast: "Broadcast",
}


def digest(nest: Nest) -> str:
    """Names and floating-point constants have no part in it, since no plan depends on them.

    Tuning files hold it, so each word and each order here is part of their format.
    """
    axes = dict.fromkeys([*nest.axes, *(axis for total in nest.reductions for axis in total.axes)])
    numbers = {axis: number for number, axis in enumerate(axes)}

    def text(part: object) -> str:
        match part:
            case Term():
                return hashed(part)
            case tuple() | list():
                return f"({','.join(map(text, part))})"
            case Buffer():
                return f"{nest.buffers.index(part)}:{part.dtype.name}"
        return str(part)

    def spelled(term: Term) -> tuple[str, object]:
        match term:
            case ix.Symbol(name):
                return "Symbol", () if term is ix.Symbol(name) else term.interval
            case ix.Axis():
                return "Axis", (numbers.get(term), term.extent)
            case ix.Sum(items):  # whose order follows the names
                return "Sum", sorted(text((sorted(map(text, atoms)), k)) for atoms, k in items)
            case ix.Choice():
                return _OPERATORS[type(term)], sorted(map(text, term.options))
            case ix.Division():
                return _OPERATORS[type(term)], (term.dividend, term.divisor)
            case Const():
                type_ = term.dtype.name
                return "Const", type_ if term.dtype.is_float else (term.value, type_)
            case Apply():
                return "Apply", (term.op, term.operands, term.dtype.name)
            case Read():
                return "Read", (term.buffer, term.address, term.width, term.mask)
            case Reduce():
                return "Reduce", (term.reducer.name, term.axes, term.values, term.pick)
            case IndexValue():
                return "IndexValue", (term.index,)
            case Dynamic():
                return "Dynamic", (term.value, term.extent)
            case Checked():  # whose message names an op
                return "Checked", (term.value, term.extent)
            case Within():
                return "Within", (term.bounds, term.value, term.fill)
            case ExtraStore():
                return "Also", (term.value, term.place, term.other)
        raise InternalError(f"a digest cannot spell {type(term).__name__}")

    @cache
    def hashed(term: Term) -> str:
        word, parts = spelled(term)
        return _hash(word + text(parts))

    panel = nest.panel or (1 if nest.family in TILED else None)
    guard = [nest.most_rows] if nest.most_rows else []
    return _hash(text((nest.family, panel, nest.axes, nest.store, nest.body, *guard)))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
