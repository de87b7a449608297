"""Scalar expressions as the body of an op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilefit.backends.mlir.accesses import Access, mapped, padded
from tilefit.backends.mlir.arithmetic import Arithmetic
from tilefit.backends.mlir.function import Function, affine_op
from tilefit.backends.mlir.spelling import signless
from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL, DType
from tilefit.ir.graph import Load
from tilefit.ir.index import Axis, Index
from tilefit.ir.scalar import Apply, Checked, Const, Dynamic, IndexValue, Scalar, Within
from tilefit.ir.term import Term, walk


class Body(Arithmetic):
    """`inputs` collects what it reads through maps. `apart` gives terms that other ops compute."""

    def __init__(
        self,
        function: Function,
        loops: Sequence[Axis] = (),
        apart: Mapping[Term, Access] | None = None,
    ) -> None:
        super().__init__(function)
        self.loops, self.apart = loops, apart or {}
        self.inputs: dict[Access, str] = {}
        self.values: dict[Term, str] = {}
        self._guards = 0
        self._counted: set[int] = set()  # the loops whose indices are values

    def region(self, arguments: Mapping[str, DType], end: str) -> str:
        header = ", ".join([f"{name}: {dtype}" for name, dtype in arguments.items()])
        counts = [f"%d{loop} = linalg.index {loop} : index" for loop in sorted(self._counted)]
        return "\n  ".join([f"{{\n^bb0({header}):", *counts, *self.lines, end]) + "\n}"

    def results(self, values: Sequence[Scalar], dtypes: Sequence[DType]) -> str:
        """The operands of a yield."""
        names = []
        for value, dtype in zip(values, dtypes, strict=True):
            is_rounded = isinstance(value, Apply) and value.op == f"round_{dtype}"
            names.append(self.stored(self.value(value.children[0] if is_rounded else value), dtype))
        return f"{', '.join(names)} : {', '.join(map(str, dtypes))}"

    def value(self, root: Term | int) -> str:
        assert isinstance(root, Scalar)
        values, apart = self.values, self.apart
        for term in walk(root, prune=lambda x: type(x) is not Apply or x in values or x in apart):
            if term not in values:
                values[term] = self._read(apart[term]) if term in apart else self._computed(term)
        return values[root]

    def _computed(self, term: Term) -> str:
        match term:
            case Apply(_, operands):
                return self.applied(term, [self.values[operand] for operand in operands])
            case Const(number, dtype):
                return self.function.constant(number, dtype)
            case Load():
                access = mapped(self.function, term, is_guarded=self._guards > 0)
                return self._read(access) if access else self._extracted(term)
            case Within():
                access = padded(self.function, term)
                return self._read(access) if access else self._guarded(term)
            case IndexValue(index):
                return self.emit(f"arith.index_cast {self._index(index)} : index to i64")
        assert isinstance(term, Checked), term
        given, zero = self._as_index(term.value), self.function.extent(0)
        inside = self._inside(given, term.extent)
        self.lines.append(f'cf.assert {inside}, "a value is out of range"')
        safe = self.emit(f"arith.select {inside}, {given}, {zero} : index")
        return self.emit(f"arith.index_cast {safe} : index to i64")

    def _read(self, access: Access) -> str:
        element = self.inputs.setdefault(access, f"%in{len(self.inputs)}")
        return self.loaded(element, access.tensor.dtype)

    def _as_index(self, value: Scalar) -> str:
        return self.emit(f"arith.index_cast {self.value(value)} : {value.dtype} to index")

    def _index(self, index: Index) -> str:
        if isinstance(index, int) or not index.free:
            return self.function.extent(index)
        if isinstance(index, Axis):
            self._counted.add(self.loops.index(index))
            return f"%d{self.loops.index(index)}"
        if index not in self.values:
            if isinstance(index, Dynamic):
                name = self._as_index(index.value)
            else:
                name = self.emit(affine_op(index, self._index, self.function.has_extent))
            self.values[index] = name
        return self.values[index]

    def _extracted(self, load: Load) -> str:
        def position(index: Index, extent: Index) -> str:
            value = index.value if isinstance(index, Dynamic) else None
            if isinstance(value, Checked) and value.extent == extent:
                return self._as_index(value.value)  # an extract checks that itself
            return self._index(index)

        tensor, function = load.tensor, self.function
        at = ", ".join(map(position, load.indices, tensor.shape))
        op = f"tensor.extract {function.names[tensor]}[{at}] : {function.type(tensor)}"
        return self.loaded(self.emit(op), tensor.dtype)

    def _inside(self, index: str, extent: Index) -> str:
        limit = self.function.extent(ix.maximum(extent, 0))
        return self.emit(f"arith.cmpi ult, {index}, {limit} : index")

    def _guarded(self, guard: Within) -> str:
        fill, type_ = self.value(guard.fill), signless(guard.dtype)
        inside, *others = [self._inside(self._index(i), extent) for i, extent in guard.bounds]
        for other in others:
            inside = self.emit(f"arith.andi {inside}, {other} : {BOOL}")
        outer = self.lines, self.values
        self.lines, self.values = [], dict(self.values)
        self._guards += 1
        self.lines.append(f"scf.yield {self.value(guard.value)} : {type_}")
        self._guards -= 1
        branch, (self.lines, self.values) = self.lines, outer
        name = self.emit(f"scf.if {inside} -> ({type_}) {{")
        self.lines += [f"  {line}" for line in branch]
        self.lines += ["} else {", f"  scf.yield {fill} : {type_}", "}"]
        return name
