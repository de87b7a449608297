"""A name for what a nest computes, which is the same in every model and every run."""

from __future__ import annotations

import hashlib
from functools import cache

from tilefit.ir.index import Axis, Choice, Sum, Symbol
from tilefit.ir.kernel import Buffer
from tilefit.ir.reduction import Reducer
from tilefit.ir.scalar import Checked, Const
from tilefit.ir.term import Term
from tilefit.schedule.nest import Nest


def digest(nest: Nest) -> str:
    """Names and floating-point constants have no part in it, since no plan depends on them.

    Tuning files hold it, so a change here costs every user their tuning.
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
                return f"{nest.buffers.index(part)}:{part.dtype}"
            case Reducer():
                return part.name
        return str(part)

    def parts(term: Term) -> object:
        match term:
            case Symbol():
                return ()
            case Axis():
                return numbers.get(term), term.extent
            case Sum(items):  # whose order follows the names
                return sorted(text((sorted(map(text, atoms)), k)) for atoms, k in items)
            case Choice(options):
                return sorted(map(text, options))
            case Checked(value, extent):  # whose message names an op
                return value, extent
            case Const() if term.dtype.is_float:
                return term.dtype
        return [getattr(term, name) for name in term.__match_args__]  # type: ignore[attr-defined]

    @cache
    def hashed(term: Term) -> str:
        return _hash(type(term).__name__ + text(parts(term)))

    return _hash(text((nest.family, nest.panel, nest.axes, nest.store, nest.body)))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
