"""Scalar expressions as the body of an op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilefit.backends.mlir.accesses import Access, mapped, padded
from tilefit.backends.mlir.arithmetic import Arithmetic
from tilefit.backends.mlir.function import FunctionBuilder, affine_op, operation
from tilefit.backends.mlir.spelling import signless
from tilefit.frontends.tree import Operation, Region
from tilefit.ir import index as ix
from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Load
from tilefit.ir.index import Axis, Index
from tilefit.ir.scalar import Apply, Checked, Const, Dynamic, IndexValue, Scalar, Within
from tilefit.ir.term import Term, walk


class Body(Arithmetic):
    """`inputs` collects what it reads through maps. `apart` gives terms that other ops compute."""

    def __init__(
        self,
        function: FunctionBuilder,
        loops: Sequence[Axis] = (),
        apart: Mapping[Term, Access] | None = None,
    ) -> None:
        super().__init__(function)
        self.loops, self.apart = loops, apart or {}
        self.inputs: dict[Access, str] = {}
        self.values: dict[Term, str] = {}
        self._guards = 0
        self._counted: set[int] = set()  # the loops whose indices are values

    def region(self, arguments: Mapping[str, DType], end: Operation) -> Region:
        indices = [
            Operation("linalg.index", [], [f"d{loop}"], ["index"], {"dim": loop})
            for loop in sorted(self._counted)
        ]
        typed = [(name, dtype.name) for name, dtype in arguments.items()]
        return Region(typed, [*indices, *self.operations, end])

    def results(self, values: Sequence[Scalar], dtypes: Sequence[DType]) -> list[str]:
        """The operands of a yield."""
        names = []
        for value, dtype in zip(values, dtypes, strict=True):
            is_rounded = isinstance(value, Apply) and value.op == f"round_{dtype}"
            names.append(self.stored(self.value(value.children[0] if is_rounded else value), dtype))
        return names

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
                return self.emit("arith.index_cast", [self._index(index)], "i64")
        assert isinstance(term, Checked), term
        given, zero = self._as_index(term.value), self.function.extent(0)
        inside = self._inside(given, term.extent)
        message = {"msg": "a value is out of range"}
        self.operations.append(Operation("cf.assert", [inside], attributes=message))
        safe = self.emit("arith.select", [inside, given, zero], "index")
        return self.emit("arith.index_cast", [safe], "i64")

    def _read(self, access: Access) -> str:
        element = self.inputs.setdefault(access, f"in{len(self.inputs)}")
        return self.loaded(element, access.tensor.dtype)

    def _as_index(self, value: Scalar) -> str:
        return self.emit("arith.index_cast", [self.value(value)], "index")

    def _index(self, index: Index) -> str:
        if isinstance(index, int) or not index.free:
            return self.function.extent(index)
        if isinstance(index, Axis):
            self._counted.add(self.loops.index(index))
            return f"d{self.loops.index(index)}"
        if index not in self.values:
            if isinstance(index, Dynamic):
                name = self._as_index(index.value)
            else:
                name = self.add(affine_op(index, self._index, self.function.has_extent))
            self.values[index] = name
        return self.values[index]

    def _extracted(self, load: Load) -> str:
        def position(index: Index, extent: Index) -> str:
            value = index.value if isinstance(index, Dynamic) else None
            if isinstance(value, Checked) and value.extent == extent:
                return self._as_index(value.value)  # an extract checks that itself
            return self._index(index)

        tensor = load.tensor
        operands = [self.function.names[tensor], *map(position, load.indices, tensor.shape)]
        return self.loaded(self.emit("tensor.extract", operands, tensor.dtype.name), tensor.dtype)

    def _inside(self, index: str, extent: Index) -> str:
        limit = self.function.extent(ix.maximum(extent, 0))
        return self.emit("arith.cmpi", [index, limit], "i1", predicate="ult")

    def _guarded(self, guard: Within) -> str:
        fill, type_ = self.value(guard.fill), signless(guard.dtype)
        inside, *others = [self._inside(self._index(i), extent) for i, extent in guard.bounds]
        for other in others:
            inside = self.emit("arith.andi", [inside, other], "i1")
        outer, then = (self.operations, self.values), Region()
        self.operations, self.values = then.operations, dict(self.values)
        self._guards += 1
        then.operations.append(Operation("scf.yield", [self.value(guard.value)]))
        self._guards -= 1
        self.operations, self.values = outer
        branch = operation("scf.if", [inside], type_)
        branch.regions = [then, Region([], [Operation("scf.yield", [fill])])]
        return self.add(branch)
