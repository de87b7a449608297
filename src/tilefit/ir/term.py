"""What index and scalar expressions have in common: interning, walking and rewriting."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tilefit.ir.cached import cached_property

T = TypeVar("T")

_instances: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_instances_lock = threading.Lock()


class _Interning(type):
    def __call__(cls: Any, *fields: Any) -> Any:
        key = (cls, cls.identity(fields))
        found = _instances.get(key)
        if found is None:
            made = super().__call__(*fields)
            with _instances_lock:
                found = _instances.setdefault(key, made)
        return found


class Term(metaclass=_Interning):
    """An immutable expression. Equal terms are one object, so sharing and comparing are free."""

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Hashable:
        return fields

    @property
    def children(self) -> Sequence[Term | int]:
        return ()

    @property
    def extents(self) -> Sequence[Term | int]:
        """The sizes that the term mentions. Unlike children, no rewrite touches them."""
        return ()

    def rebuild(self, children: Sequence[Any]) -> Term | int:
        """The same operation on other children, simplified."""
        return self

    @cached_property
    def free(self) -> frozenset[Term]:
        """The axes and run-time variables that the value depends on."""
        return frozenset().union(*(free(child) for child in self.children))


def free(term: Term | int) -> frozenset[Term]:
    return frozenset() if isinstance(term, int) else term.free


def walk(*roots: Term | int, prune: Callable[[Term], bool] | None = None) -> Iterator[Term]:
    """Each distinct term once, children first. A pruned term is yielded without its children."""
    seen: set[Term] = set()
    stack: list[tuple[Term | int, bool]] = [(root, False) for root in reversed(roots)]
    while stack:
        term, expanded = stack.pop()
        if isinstance(term, int):
            continue
        if expanded:
            yield term
        elif term not in seen:
            seen.add(term)
            stack.append((term, True))
            if prune is None or not prune(term):
                stack.extend((child, False) for child in reversed(term.children))


def find(kind: type[T], *roots: Term | int) -> list[T]:
    return [term for term in walk(*roots) if isinstance(term, kind)]


def rewrite(root: T, replace: Callable[[Any], Term | int | None]) -> T:
    """Rebuild `root` from the top down. Where `replace` gives a term, that term stands as it is."""
    done: dict[Term, Term | int] = {}

    def visit(term: Any) -> Any:
        if isinstance(term, int):
            return term
        result = done.get(term)
        if result is None:
            result = replace(term)
            if result is None:
                old = term.children
                new = [visit(child) for child in old]
                result = term if new == list(old) else term.rebuild(new)
            done[term] = result
        return result

    return visit(root)  # type: ignore[no-any-return]


def substitute(root: T, values: Mapping[Any, Term | int]) -> T:
    """Replace free axes, all at once."""
    axes = values.keys()
    return rewrite(root, lambda term: term if axes.isdisjoint(term.free) else values.get(term))
