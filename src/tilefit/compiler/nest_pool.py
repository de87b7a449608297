"""Lets nests that differ only in the names of their dynamic extents share a kernel."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields

from tilefit.ir.index import Symbol
from tilefit.ir.scalar import Const
from tilefit.ir.term import Term
from tilefit.schedule.nest import Nest

Renaming = dict[Symbol, Symbol]


class NestPool:
    def __init__(self) -> None:
        self._by_form: dict[Hashable, tuple[Nest, list[Symbol]]] = {}
        self._found: dict[Nest, tuple[Nest, Renaming]] = {}

    def canonical(self, nest: Nest) -> tuple[Nest, Renaming]:
        """The first nest of this form, and this one's symbol for each of its that differs."""
        if nest not in self._found:
            form, own = _form(nest)
            first, symbols = self._by_form.setdefault(form, (nest, own))
            pairs = zip(symbols, own, strict=True)
            self._found[nest] = first, {old: new for old, new in pairs if old is not new}
        return self._found[nest]


def _form(nest: Nest) -> tuple[Hashable, list[Symbol]]:
    """A table of its terms, in which a symbol has only its range. Also the symbols, in order."""
    places: dict[Term, tuple[type, int]] = {}
    table: list[Hashable] = []

    def entry(part: Hashable) -> Hashable:
        if isinstance(part, tuple):
            return tuple(map(entry, part))
        if not isinstance(part, Term) or isinstance(part, Const):
            return part
        if part not in places:
            names: tuple[str, ...] = part.__match_args__  # type: ignore[attr-defined]
            if isinstance(part, Symbol):
                names = names[1:]  # all but its name
            table.append(tuple([entry(getattr(part, name)) for name in names]))
            places[part] = type(part), len(places)
        return places[part]

    roots = tuple(entry(getattr(nest, each.name)) for each in fields(nest))
    return (roots, tuple(table)), [term for term in places if isinstance(term, Symbol)]
