"""Writes one SPIR-V function: structured control flow, with equal instructions emitted once.

Moving instructions out of loops is left to the driver, which knows what registers cost.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from tilefit.backends.spirv.codes import UNROLL, Decoration, Glsl, Op
from tilefit.backends.spirv.module import Id, Module, instruction

_DECORATE = instruction(Op.Decorate, 0, 0)[0]


class SpirvFunction:
    def __init__(self, module: Module, result: Id, *parameters: Id) -> None:
        self.module = module
        self.known: dict[Hashable, Id] = {}  # the values that reach this point
        self._words: list[int] = []
        self.id = self.emit(
            Op.Function, result, 0, module.type(Op.TypeFunction, result, *parameters)
        )
        self.parameters = [self.emit(Op.FunctionParameter, type_) for type_ in parameters]
        self._begin(module.fresh())

    def finish(self, *result: Id) -> Id:
        self.do(Op.ReturnValue if result else Op.Return, *result)
        self.do(Op.FunctionEnd)
        self.module.functions += self._words
        return self.id

    def do(self, op: Op, *operands: int) -> None:
        """An instruction with no result."""
        self._words += (len(operands) + 1 << 16 | op, *operands)

    def emit(self, op: Op, type_: Id, *operands: int) -> Id:
        """An instruction whose place in the order matters."""
        result = self.module.fresh(type_)
        self._words += (len(operands) + 3 << 16 | op, type_, result, *operands)
        return result

    def pure(self, op: Op, type_: Id, *operands: int) -> Id:
        key = op, type_, operands
        result = self.known.get(key)
        if result is None:
            result = self.known[key] = self.emit(op, type_, *operands)
        return result

    def exact(self, op: Op, type_: Id, *operands: int) -> Id:
        """Float arithmetic that the driver may neither reorder nor merge."""
        new = len(self.module.types)
        result = self.pure(op, type_, *operands)
        if result == new:
            self.module.decorations += (_DECORATE, result, Decoration.NoContraction)
        return result

    def apply(self, op: Op | Glsl, first: Id, *others: Id) -> Id:
        """An instruction whose result is typed as its first operand."""
        type_ = self.module.types[first]
        if isinstance(op, Glsl):
            return self.pure(Op.ExtInst, type_, self.module.glsl, op, first, *others)
        return self.pure(op, type_, first, *others)

    def test(self, op: Op, *operands: Id) -> Id:
        return self.pure(op, self.module.boolean, *operands)

    def select(self, condition: Id, if_true: Id, if_false: Id) -> Id:
        return self.pure(Op.Select, self.module.types[if_true], condition, if_true, if_false)

    def _begin(self, label: Id) -> None:
        self._label = label
        self.do(Op.Label, label)

    def _arm(self, label: Id, body: Callable[[], Sequence[Id]], after: Id) -> Sequence[Id]:
        self._begin(label)
        outer = len(self.known)
        results = body()
        while len(self.known) > outer:
            self.known.popitem()
        self.do(Op.Branch, after)
        return results

    def branch(
        self,
        condition: Id,
        if_true: Callable[[], Sequence[Id]],
        if_false: Callable[[], Sequence[Id]],
    ) -> list[Id]:
        """Gives the values of the arm that ran."""
        module = self.module
        true_label, false_label, after = module.fresh(), module.fresh(), module.fresh()
        self.do(Op.SelectionMerge, after, 0)
        self.do(Op.BranchConditional, condition, true_label, false_label)
        first, first_end = self._arm(true_label, if_true, after), self._label
        second, second_end = self._arm(false_label, if_false, after), self._label
        self._begin(after)
        return [
            a if a == b else self.emit(Op.Phi, module.types[a], a, first_end, b, second_end)
            for a, b in zip(first, second, strict=True)
        ]

    def loop(
        self,
        start: Id,
        stop: Id,
        initial: Sequence[Id],
        body: Callable[[Id, list[Id]], Sequence[Id]],
        unroll: bool = False,
    ) -> list[Id]:
        """`body` takes the counter and the carried values, and gives the next of those."""
        module, before = self.module, self._label
        head, inside, latch, after = (module.fresh() for _ in range(4))
        self.do(Op.Branch, head)
        self._begin(head)
        variables, blanks = [], []
        for value in (start, *initial):
            variables.append(self.emit(Op.Phi, module.types[value], value, before, 0, latch))
            blanks.append(len(self._words) - 2)
        counter, *carried = variables
        goes_on = self.emit(Op.SLessThan, module.boolean, counter, stop)
        self.do(Op.LoopMerge, after, latch, UNROLL * unroll)
        self.do(Op.BranchConditional, goes_on, inside, after)
        last = self._arm(inside, lambda: body(counter, carried), latch)
        self._begin(latch)
        following = self.emit(Op.IAdd, module.word, counter, module.number(1))
        for blank, value in zip(blanks, (following, *last), strict=True):
            self._words[blank] = value
        self.do(Op.Branch, head)
        self._begin(after)
        return carried
