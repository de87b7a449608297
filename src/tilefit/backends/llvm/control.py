"""A kernel's loops, branches and registers as LLVM blocks, on any target."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from tilefit.backends.llvm.text import LlvmFunction, Region, Value
from tilefit.backends.llvm.values import Values
from tilefit.ir import kernel as k
from tilefit.ir.dtypes import BOOL
from tilefit.ir.term import Term

RARE = '!prof !{!"branch_weights", i32 1, i32 2000}'  # of a branch's first target
_GOES_ON = k.Register("goes_on", BOOL, 1)


class Control(Values):
    hoists_from_branches = False
    # LLVM reduces strength only in innermost loops, but is slow to analyse all that it can follow.
    hides_outer_loops = False

    def __init__(self, kernel: k.Kernel) -> None:
        super().__init__(LlvmFunction(), kernel.index_bits)
        self.kernel = kernel
        self.unchanging = set(kernel.parameters[kernel.results :])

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
        self, block: Sequence[k.Statement], region: Region, bound: dict[Term, Value]
    ) -> dict[Term, Value]:
        """Emit a block into its own region. Returns what is bound at its end."""
        outer, self.bound = self.bound, self.bound | bound
        self.function.regions.append(region)
        self.block(block)
        self.function.regions.pop()
        inner, self.bound = self.bound, outer
        return inner

    def _join(
        self, label: str, changed: list[Term], *arrivals: tuple[str, dict[Term, Value]]
    ) -> None:
        self.function.line(f"{label}:")
        self.function.region.label = label
        for register in changed:
            type_ = self.bound[register].type
            sources = ", ".join(f"[{bound[register].ref}, %{source}]" for source, bound in arrivals)
            self.bound[register] = self.function.emit(type_, f"phi {type_} {sources}")

    def strip(self, loop: k.For, body: Region) -> int | None:
        """After how many rounds the loop must `poll`, if it must. Its body has been emitted."""
        return None

    def poll(self, resume: str, region: Region) -> None:
        """Ends the region's block: the kernel either stops here, or goes on at that label."""
        raise NotImplementedError

    def loop(self, loop: k.For, start: Value, stop: Value) -> None:
        function, axis, changed = self.function, loop.axis, self._changed_by(loop.body)
        head, after, following = map(function.fresh, ("loop", "after", "%next"))
        before, first = function.region.label, self.bound | {axis: start}
        depth, body = function.depth + 1, loop.body
        if loop.condition is not None:
            first[_GOES_ON] = self.scalar(loop.condition)
            body = [*body, k.Assign(_GOES_ON, loop.condition)]

        def fresh() -> dict[Term, Value]:
            return {x: Value(first[x].type, function.fresh("%v"), depth) for x in (axis, *changed)}

        def test(relation: str, bound: dict[Term, Value], end: Value) -> Value:
            holds = function.emit("i1", f"icmp {relation} {bound[axis]}, {end.ref}")
            if loop.condition is None:
                return holds
            return function.emit("i1", f"and {holds}, {bound[_GOES_ON].ref}")

        def enter(
            label: str, values: dict[Term, Value], *arrivals: tuple[str, dict[Term, Value]]
        ) -> None:
            function.line(f"{label}:")
            for x, value in values.items():
                sources = ", ".join(f"[{bound[x].ref}, %{source}]" for source, bound in arrivals)
                function.line(f"{value.ref} = phi {value.type} {sources}")

        # What is hoisted out of a loop may need a stack slot, so a fallback hoists nothing.
        region, carried = (
            Region(head, depth if self.kernel.fallback else function.region.floor),
            fresh(),
        )
        last = self._nested(body, region, carried) | {axis: Value(start.type, following)}
        rounds, entry, end = self.strip(loop, region), (before, first), stop
        outer, check = (f"{head}.strip", f"{head}.check") if rounds else (head, after)
        function.line(f"br {test('slt', first, stop)}, label %{outer}, label %{after}")
        if rounds:  # a loop around it polls, so the rounds themselves cost no more
            entry = outer, fresh()
            enter(*entry, (before, first), (f"{head}.poll", last))
            far = function.emit(stop.type, f"add {entry[1][axis]}, {rounds}")
            end = function.emit(stop.type, function.call_text("i64", "llvm.smin.i64", far, stop))
            function.line(f"br label %{head}")
        enter(head, carried, entry, (region.label, last))
        function.region.lines += region.lines
        step = f"add nsw {carried[axis]}, 1"
        if self.hides_outer_loops and any(isinstance(s, k.For) for s in k.statements(body)):
            step = f"freeze {function.emit(start.type, step)}"
        function.line(f"{following} = {step}")
        function.line(f"br {test('ne', last, end)}, label %{head}, label %{check}")
        if rounds:
            function.line(f"{check}:")
            function.line(
                f"br {test('ne', last, stop)}, label %{head}.poll, label %{after}, {RARE}"
            )
            function.line(f"{head}.poll:")
            self.poll(outer, function.region)
        self._join(after, changed, (before, first), (check if rounds else region.label, last))

    def branch(self, branch: k.If) -> None:
        function, after = self.function, self.function.fresh("after")
        labels = function.fresh("then"), function.fresh("else")
        lines = [f"br {self.scalar(branch.condition)}, label %{labels[0]}, label %{labels[1]}"]
        floor = function.region.floor if self.hoists_from_branches else function.depth + 1
        arrivals = []
        for label, block in zip(labels, (branch.body, branch.otherwise), strict=True):
            region = Region(label, floor)
            bound = self._nested(block, region, {})
            lines += [f"{label}:", *region.lines, f"br label %{after}"]
            arrivals.append((region.label, bound))
        function.region.lines += lines
        self._join(after, self._changed_by([branch]), *arrivals)
