"""A kernel's loops, branches and registers as LLVM blocks, on any target."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from tilefit.backends.llvm.text import Function, Scope, Value
from tilefit.backends.llvm.values import Values
from tilefit.ir import kernel as k
from tilefit.ir.index import Axis
from tilefit.ir.term import Term


class Control(Values):
    hoists_from_branches = False

    def __init__(self, kernel: k.Kernel) -> None:
        super().__init__(Function(), kernel.index_bits)
        self.kernel = kernel
        self.unchanging = set(kernel.parameters[1:])

    @abstractmethod
    def statement(self, statement: k.Statement) -> None: ...

    def block(self, block: Sequence[k.Statement]) -> None:
        for statement in block:
            self.evaluated = {}
            self.statement(statement)

    def _changed_by(self, block: Sequence[k.Statement]) -> list[Term]:
        assigned = (s.register for s in k.statements(block) if isinstance(s, k.Assign))
        return [register for register in dict.fromkeys(assigned) if register in self.bound]

    def _nested(
        self, block: Sequence[k.Statement], scope: Scope, bound: dict[Term, Value]
    ) -> dict[Term, Value]:
        """Emit a block into its own scope. Returns what is bound at its end."""
        outer, self.bound = self.bound, self.bound | bound
        self.function.scopes.append(scope)
        self.block(block)
        self.function.scopes.pop()
        inner, self.bound = self.bound, outer
        return inner

    def _join(
        self, label: str, changed: list[Term], *arrivals: tuple[str, dict[Term, Value]]
    ) -> None:
        self.function.line(f"{label}:")
        self.function.scope.label = label
        for register in changed:
            type_ = self.bound[register].type
            sources = ", ".join(f"[{bound[register].ref}, %{source}]" for source, bound in arrivals)
            self.bound[register] = self.function.emit(type_, f"phi {type_} {sources}")

    def loop(self, axis: Axis, start: Value, stop: Value, body: Sequence[k.Statement]) -> None:
        function, changed = self.function, self._changed_by(body)
        head, after, following = (
            function.fresh("loop"),
            function.fresh("after"),
            function.fresh("%next"),
        )
        before, first = function.scope.label, self.bound | {axis: start}
        depth = function.depth + 1
        carried = {x: Value(first[x].type, function.fresh("%v"), depth) for x in (axis, *changed)}
        # What is hoisted out of a loop may need a stack slot, so a fallback hoists nothing.
        scope = Scope(head, depth if self.kernel.fallback else function.scope.floor)
        last = self._nested(body, scope, carried) | {axis: Value(start.type, following)}
        enters = function.emit("i1", f"icmp slt {start}, {stop.ref}")
        function.line(f"br {enters}, label %{head}, label %{after}\n{head}:")
        for variable, value in carried.items():
            sources = f"[{first[variable].ref}, %{before}], [{last[variable].ref}, %{scope.label}]"
            function.line(f"{value.ref} = phi {value.type} {sources}")
        function.scope.lines += scope.lines
        function.line(f"{following} = add nsw {carried[axis]}, 1")
        ends = function.emit("i1", f"icmp eq {start.type} {following}, {stop.ref}")
        function.line(f"br {ends}, label %{after}, label %{head}")
        self._join(after, changed, (before, first), (scope.label, last))

    def branch(self, branch: k.If) -> None:
        function, after = self.function, self.function.fresh("after")
        labels = function.fresh("then"), function.fresh("else")
        lines = [f"br {self.scalar(branch.condition)}, label %{labels[0]}, label %{labels[1]}"]
        floor = function.scope.floor if self.hoists_from_branches else function.depth + 1
        arrivals = []
        for label, block in zip(labels, (branch.body, branch.otherwise), strict=True):
            scope = Scope(label, floor)
            bound = self._nested(block, scope, {})
            lines += [f"{label}:", *scope.lines, f"br label %{after}"]
            arrivals.append((scope.label, bound))
        function.scope.lines += lines
        self._join(after, self._changed_by([branch]), *arrivals)
