"""What the readers of a value rely on, for the passes that may change it by a little."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum

from tilefit.ir.graph import Compute, Load
from tilefit.ir.reduction import ARGMAX, ARGMIN, Reduce
from tilefit.ir.scalar import Apply, Const, Scalar
from tilefit.ir.term import Term, find, walk


class Need(IntEnum):
    NOTHING = 0
    SIGN = 1  # it must not stray across zero, as under a root
    EXACTNESS = 2


def needs_within(node: Compute, need: Need, total: Reduce | None) -> dict[Term, Need]:
    """What each term must preserve. The sum `total` passes no need on, as it rounds as much."""
    needs: dict[Term, Need] = defaultdict(lambda: Need.NOTHING, {node.body: need})
    for term in reversed(list(walk(node.body))):
        if term is not total:
            for child, wanted in _needs_of_children(term, needs[term]):
                if isinstance(child, Term):
                    needs[child] = max(needs[child], wanted)
    return needs


def _needs_of_children(term: Term, need: Need) -> Iterable[tuple[Term | int, Need]]:
    match term:
        case Apply("select", (test, *choices)):
            wanted = need if _is_activation(test, choices) else Need.EXACTNESS
            return [(test, wanted), *((choice, need) for choice in choices)]
        case Apply("div", (dividend, divisor)):
            return [(dividend, need), (divisor, max(need, Need.SIGN))]
        case Apply("sqrt" | "log" | "pow"):
            need = max(need, Need.SIGN)
        case Apply("add" | "sub" | "max", (Const(c), _) | (_, Const(c))) if (
            c > 0 and need is Need.SIGN
        ):
            need = Need.NOTHING
        case Apply("mul", (x, y)) if x is y and need is Need.SIGN:
            need = Need.NOTHING
        case Apply("exp") if need is Need.SIGN:
            need = Need.NOTHING
        case Apply("floor" | "ceil" | "trunc" | "round" | "bitcast"):
            need = Need.EXACTNESS
        case Apply("cast", (source,)) if not (source.dtype.is_float and term.dtype.is_float):
            need = Need.EXACTNESS
        case Reduce(reducer) if reducer in (ARGMAX, ARGMIN):
            need = Need.EXACTNESS
    return [(child, need) for child in term.children]


def _is_activation(test: Scalar, choices: Sequence[Scalar]) -> bool:
    """Whether it picks among functions of the tested value and its limits, as PRelu and Clip do."""
    limits = {choice for choice in choices if isinstance(choice, Const)}
    return limits <= set(find(Const, test)) and set(find(Load, test)) <= set(find(Load, *choices))
