"""The running state of a reduction, in vector registers."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.ir.kernel import Register, Shuffle
from tilefit.ir.reduction import SUM, Reduce, State
from tilefit.ir.scalar import Apply, Scalar, apply
from tilefit.ir.serial import Argument
from tilefit.ir.term import Term, rewrite
from tilefit.schedule.builder import KernelBuilder
from tilefit.schedule.vectorize import Lanes


def start_state(lanes: Lanes, total: Reduce) -> list[Register]:
    return [lanes.builder.let("acc", identity, lanes.count) for identity in total.identities]


def accumulate(lanes: Lanes, total: Reduce, state: Sequence[Register], values: State) -> None:
    """Combine lowered `values` into `state`."""
    term = values[0]
    if total.reducer is SUM and isinstance(term, Apply) and term.op == "mul":
        combined: State = (apply("fma", *term.operands, state[0]),)
    elif total.reducer.in_order:
        combined = _folded(lanes, total, state, values)
    else:
        combined = total.reducer.combine(tuple(state), values)
    if len(state) > 1:  # each part is computed from the old values of all
        combined = tuple(lanes.builder.let("next", value) for value in combined)
    for register, value in zip(state, combined, strict=True):
        lanes.builder.assign(register, value)


def _folded(lanes: Lanes, total: Reduce, state: Sequence[Register], values: State) -> State:
    """A fold's step is the model's own code, which may have ops that need lowering."""
    given = (*state, *values)
    arguments = tuple(Argument(n, value.dtype) for n, value in enumerate(given))
    steps = total.reducer.combine(arguments[: len(state)], arguments[len(state) :])
    known: dict[Term, Scalar] = dict(zip(arguments, given, strict=True))
    return tuple(rewrite(lanes.value(step), known.get) for step in steps)


def across_lanes(builder: KernelBuilder, total: Reduce, state: Sequence[Register]) -> State:
    while half := state[0].lanes // 2:
        low, high = (
            tuple(Shuffle(part, tuple(range(start, start + half))) for part in state)
            for start in (0, half)
        )
        state = [builder.let("acc", value) for value in total.reducer.combine(low, high)]
    return tuple(state)


def with_state(body: Scalar, state: Sequence[Scalar]) -> Scalar:
    """A body whose outermost reductions are all parts of one, in terms of that one's state."""
    return rewrite(body, lambda term: state[term.pick] if isinstance(term, Reduce) else None)
