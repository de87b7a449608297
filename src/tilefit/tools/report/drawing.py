"""What the page draws: sheets of boxes and edges, one for each function, branch or body."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["input", "result", "op", "view", "control", "kernel"]
Spot: TypeAlias = tuple[int, int]  # a sheet, and a box on it


@dataclass
class Box:
    kind: Kind
    title: str
    subtitle: str = ""
    ops: list[tuple[str, str]] = field(default_factory=list)  # fused into it, or in its body
    constants: list[tuple[str, str]] = field(default_factory=list)  # each a type and a name
    facts: list[tuple[str, str]] = field(default_factory=list)
    marks: list[tuple[str, str]] = field(default_factory=list)  # each a few words, and the reason
    opens: list[int] = field(default_factory=list)  # sheets
    launch: tuple[int, int] | None = None  # of a kernel: a graph, and which of its launches


class Edge(NamedTuple):
    source: int
    target: int
    type: str
    name: str


@dataclass
class Sheet:
    """Its edges form no cycle, and only an input box may come after a box that reads it."""

    title: str
    parent: Spot | None
    boxes: list[Box] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)


class Value(NamedTuple):
    box: int | None  # a constant has none
    type: str
    name: str = ""


class Pen:
    """Draws one sheet. A value from a sheet around it enters through a box of its own."""

    def __init__(
        self, sheets: list[Sheet], title: str, outer: tuple[Pen, int] | None = None
    ) -> None:
        self.sheets, self.number, self._outer = sheets, len(sheets), outer
        self.sheet = Sheet(title, outer and (outer[0].number, outer[1]))
        self.values: dict[Hashable, Value] = {}
        self._captured: list[Value] = []
        self._connected: set[tuple[Value, int]] = set()
        sheets.append(self.sheet)

    def find(self, key: Hashable) -> Value | None:
        if key not in self.values and self._outer and (value := self._outer[0].find(key)):
            if value.box is not None:
                self._captured.append(value)
                box = self.add(Box("input", f"↑ {value.name or 'outside'}", value.type))
                value = value._replace(box=box)
            self.values[key] = value
        return self.values.get(key)

    def add(self, box: Box, operands: Iterable[Hashable] = ()) -> int:
        values = [value for key in operands if (value := self.find(key))]
        self.sheet.boxes.append(box)
        number = len(self.sheet.boxes) - 1
        self.connect(values, number)
        return number

    def connect(self, values: Iterable[Value], target: int) -> None:
        for value in values:
            if (value, target) in self._connected:
                continue
            self._connected.add((value, target))
            source, type_, name = value
            if source is None:
                self.sheet.boxes[target].constants.append((type_, name))
            else:
                self.sheet.edges.append(Edge(source, target, type_, name))

    def input(self, key: Hashable, name: str, type_: str) -> None:
        self.values[key] = Value(self.add(Box("input", name, type_)), type_, name)

    def result(self, key: Hashable, name: str) -> None:
        value = self.find(key)
        self.add(Box("result", name, value.type if value else ""), [key])

    def inside(self, box: int, title: str) -> Pen:
        """A pen for one of the box's bodies. `close` it when that is drawn."""
        self.sheet.boxes[box].opens.append(len(self.sheets))
        return Pen(self.sheets, title, (self, box))

    def close(self) -> None:
        assert self._outer
        outer, box = self._outer
        outer.connect(self._captured, box)


def mark_owners(sheets: list[Sheet]) -> None:
    """A box that opens a sheet with marks is marked too, so that they can be found from the top."""
    owners: dict[int, list[tuple[int, Box]]] = {}
    pending = []
    for number, sheet in enumerate(sheets):
        for box in sheet.boxes:
            pending += [(number, words) for words, _ in box.marks]
            for inner in box.opens:
                owners.setdefault(inner, []).append((number, box))
    while pending:
        inner, words = pending.pop()
        for number, box in owners.get(inner, ()):
            if (words, "") not in box.marks:
                box.marks.append((words, ""))
                pending.append((number, words))
