"""A `Compute` as linalg.generic ops: one for each reduction, and one for the rest."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilefit.backends.mlir.accesses import Access
from tilefit.backends.mlir.body import Body
from tilefit.backends.mlir.function import FunctionBuilder
from tilefit.backends.mlir.spelling import indexing_map, signless
from tilefit.frontends.tree import Operation
from tilefit.ir.dtypes import BY_NAME, F32, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Axis, Expr
from tilefit.ir.reduction import MAX, MIN, Reduce
from tilefit.ir.scalar import Const, Scalar
from tilefit.ir.serial import Argument
from tilefit.ir.term import Term, find, walk


class Generics:
    """`stored` are the terms, besides reductions, that get an op of their own."""

    def __init__(self, function: FunctionBuilder, stored: Collection[Scalar] = ()) -> None:
        self.function, self.stored = function, stored
        self.apart: dict[Term, Access] = {}

    def tensor(self, value: Scalar, axes: tuple[Axis, ...], dtype: DType) -> Tensor:
        """`value` at each point of the axes."""
        self._write_parts(value, axes)
        whole = self.apart.get(value)
        if whole and whole.indices == axes and whole.tensor.dtype is dtype:
            return whole.tensor
        return self._map(value, axes, dtype)

    def _write_parts(self, value: Scalar, axes: tuple[Axis, ...]) -> None:
        totals = find(Reduce, value)
        order = dict.fromkeys([*axes, *(axis for total in totals[::-1] for axis in total.axes)])
        parts: Sequence[Term] = totals
        if self.stored:
            parts = [x for x in walk(value) if isinstance(x, Reduce) or x in self.stored]
        for part in parts:
            assert isinstance(part, Scalar)
            own = tuple(axis for axis in order if axis in part.free)
            if not isinstance(part, Reduce):
                self.apart[part] = Access(self._map(part, own, part.dtype), own)
            elif part not in self.apart:
                self._reduce(part, own)

    def _map(self, value: Scalar, axes: tuple[Axis, ...], dtype: DType) -> Tensor:
        body = Body(self.function, axes, self.apart)
        results = body.results([value], [dtype])
        empty = self.function.empty(tuple(axis.extent for axis in axes), dtype)
        return self._generic(body, axes, [empty], results)[0]

    def _reduce(self, total: Reduce, axes: tuple[Axis, ...]) -> None:
        body = Body(self.function, (*axes, *total.axes), self.apart)
        shape, starts = tuple(axis.extent for axis in axes), []
        state = tuple(Argument(n, x.dtype) for n, x in enumerate(total.identities))
        for argument, identity in zip(state, total.identities, strict=True):
            assert isinstance(identity, Const)
            # A sum is seen as one only if no cast stands between the state and the addition.
            dtype = identity.dtype
            dtype = dtype if total.reducer in (MAX, MIN) else BY_NAME[signless(dtype)]
            starts.append(self.function.filled(shape, dtype, identity.value))
            body.values[argument] = body.loaded(f"out{argument.number}", dtype)
        updated = total.reducer.combine(state, total.values)
        results = body.results(updated, [start.dtype for start in starts])
        for pick, tensor in enumerate(self._generic(body, axes, starts, results)):
            self.apart[Reduce(total.reducer, total.axes, total.values, pick)] = Access(tensor, axes)

    def _generic(
        self, body: Body, axes: tuple[Axis, ...], outputs: list[Tensor], results: list[str]
    ) -> list[Tensor]:
        function, inputs = self.function, body.inputs
        direct = {index for access in inputs for index in access.indices}
        if window := tuple(axis for axis in body.loops[len(axes) :] if axis not in direct):
            # As in linalg's pools, an operand that is never read gives these loops their extents.
            empty = function.empty(tuple(axis.extent for axis in window), F32)
            inputs[Access(empty, window)] = "window"
        loops: dict[Expr, str] = {axis: f"d{n}" for n, axis in enumerate(body.loops)}
        maps = [indexing_map(loops, access.indices) for access in inputs]
        maps += [indexing_map(loops, axes)] * len(outputs)
        kinds = ["parallel"] * len(axes) + ["reduction"] * (len(loops) - len(axes))
        arguments = {name: access.tensor.dtype for access, name in inputs.items()}
        arguments |= {f"out{n}": output.dtype for n, output in enumerate(outputs)}
        op = Operation(
            "linalg.generic",
            function.named([*(access.tensor for access in inputs), *outputs]),
            attributes={"indexing_maps": maps, "iterator_types": kinds},
            regions=[body.region(arguments, Operation("linalg.yield", results))],
        )
        return function.define(op, *outputs)
