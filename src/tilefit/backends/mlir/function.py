"""The function being written: its arguments, constants, extents and ops on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from tilefit.backends.mlir.spelling import expression, signless, signless_literal
from tilefit.frontends.mlir.printer import print_operations
from tilefit.frontends.mlir.syntax import DYNAMIC, Word
from tilefit.frontends.tree import Operation, Region, tensor_type
from tilefit.ir import index as ix
from tilefit.ir.dtypes import I8, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Expr, Index, Shape, Symbol
from tilefit.wording import printable

_LONGEST_INLINE_DIVISION = 60  # in characters; longer ones may repeat what they share
RETYPE = "builtin.unrealized_conversion_cast"


def operation(name: str, operands: Sequence[str], type_: str, **attributes: Any) -> Operation:
    """An op with one result, which has no name yet."""
    return Operation(name, list(operands), [], (type_,), attributes)


def affine_op(
    index: Expr, value: Callable[[Index], str], is_known: Callable[[Expr], bool]
) -> Operation:
    """The op that computes an index from its parts."""
    names: dict[Expr, str] = {}

    def name(part: Expr) -> str | None:
        is_short = isinstance(part, ix.Division) and len(part.text) <= _LONGEST_INLINE_DIVISION
        if part is index or ((is_short or isinstance(part, ix.Sum)) and not is_known(part)):
            return None
        return names.setdefault(part, f"s{len(names)}")

    op, results = "apply", tuple[Index, ...]([index])
    if isinstance(index, ix.Broadcast):
        index = ix.Sum((((ix.Max(index.options), ix.Min((1, *index.options))), 1),))
        results = (index,)
    elif isinstance(index, ix.Choice):
        op, results = "min" if isinstance(index, ix.Min) else "max", index.options
    text = ", ".join([expression(result, name) for result in results])
    map_ = Word(f"affine_map<()[{', '.join(names.values())}] -> ({text})>")
    return operation(f"affine.{op}", list(map(value, names)), "index", map=map_)


def _key(op: Operation) -> Hashable:
    """Ops that have the same one give the same value."""
    inner = tuple(_key(each) for region in op.regions for each in region.operations)
    return op.name, *op.operands, *op.types, *map(str, op.attributes.values()), inner


def _symbol_name(part: Expr) -> str | None:
    return part.name if isinstance(part, Symbol) else None


class FunctionBuilder:
    """A dynamic extent is read from the first argument that has it.

    A symbol that follows from none gets a ruler: an argument whose length alone counts.
    """

    def __init__(self, arguments: Iterable[Tensor]) -> None:
        self.arguments = list(arguments)
        self.rulers: list[Tensor] = []
        self.names: dict[Tensor, str] = {}
        self.remarks: list[str] = []
        self._scalars: dict[Hashable, Operation] = {}  # they stand before all others
        self._operations: list[Operation] = []
        self._made: dict[Hashable, Tensor] = {}
        self._extents: dict[Index, str] = {}
        self._owners: dict[Index, tuple[Tensor, int]] = {}
        for number, tensor in enumerate(self.arguments):
            self._declare(tensor, f"{'w' if tensor.is_constant else 'x'}{number}")
        self._tensors = 0

    def _declare(self, tensor: Tensor, name: str) -> None:
        self.names[tensor] = name
        for dimension, extent in enumerate(tensor.shape):
            self._owners.setdefault(extent, (tensor, dimension))

    def type(self, tensor: Tensor) -> str:
        return tensor_type(tensor.shape, tensor.dtype)

    def named(self, tensors: Iterable[Tensor]) -> list[str]:
        return [self.names[tensor] for tensor in tensors]

    def _scalar(self, op: Operation, name: str = "") -> str:
        op.results = [name or f"k{len(self._scalars)}"]
        return self._scalars.setdefault(_key(op), op).results[0]

    def constant(self, value: float, dtype: DType) -> str:
        number = signless_literal(value, dtype)
        return self._scalar(operation("arith.constant", [], signless(dtype), value=number))

    def element(self, value: float, dtype: DType) -> str:
        """A constant of the type that a tensor holds."""
        name = self.constant(value, dtype)
        if dtype.kind != "unsigned":
            return name
        return self._scalar(operation(RETYPE, [name], dtype.name))

    def has_extent(self, extent: Index) -> bool:
        return extent in self._owners

    def _solved(self, symbol: Expr) -> Operation | None:
        """The op that gives a symbol from an extent such as `2 * symbol + 1`."""
        for extent in self._owners:
            parts = ix.terms(extent)
            offset = parts.pop((), 0)
            monomials = list(parts)
            if monomials == [(symbol,)] and (scale := parts[monomials[0]]) > 0:
                value = expression((Symbol("s0") - offset) // scale, _symbol_name)
                map_ = Word(f"affine_map<()[s0] -> ({value})>")
                return operation("affine.apply", [self.extent(extent)], "index", map=map_)
        return None

    def extent(self, extent: Index) -> str:
        if isinstance(extent, int):
            return self._scalar(
                operation("arith.constant", [], "index", value=Word(extent)), f"c{extent}"
            )
        if extent not in self._extents:
            is_missing = isinstance(extent, Symbol) and extent not in self._owners
            solved = self._solved(extent) if is_missing else None
            if is_missing and not solved:
                self.rulers.append(Tensor(I8, (extent,)))
                self._declare(self.rulers[-1], f"ruler{len(self.rulers) - 1}")
            if solved:
                op = solved
            elif extent in self._owners:
                tensor, dimension = self._owners[extent]
                op = operation("tensor.dim", [self.names[tensor], self.extent(dimension)], "index")
            else:
                op = affine_op(extent, self.extent, self.has_extent)
            self._extents[extent] = self._scalar(op, f"n{len(self._extents)}")
        return self._extents[extent]

    def _dynamic(self, extents: Iterable[Index]) -> list[str]:
        return [self.extent(n) for n in extents if not isinstance(n, int)]

    def define(self, op: Operation, *like: Tensor) -> list[Tensor]:
        """Adds the op, and gives its results, which have the types of `like`."""
        results = [Tensor(tensor.dtype, tensor.shape) for tensor in like]
        for tensor in results:
            self.names[tensor] = f"t{self._tensors}"
            self._tensors += 1
        op.results, op.types = self.named(results), list(map(self.type, results))
        self._operations.append(op)
        return results

    def repeated(
        self, count: Index, initial: list[Tensor], body: Callable[..., list[Tensor]]
    ) -> list[Tensor]:
        """An scf.for. `body` takes the carried tensors, and gives them anew."""
        carried = [Tensor(x.dtype, x.shape) for x in initial]
        self.names |= {x: f"carried{n}" for n, x in enumerate(carried)}
        region = Region([("round", "index"), *((self.names[x], self.type(x)) for x in carried)])
        outer = self._operations, self._made
        self._operations, self._made = region.operations, dict(self._made)
        results = body(*carried)
        self._operations.append(Operation("scf.yield", self.named(results)))
        self._operations, self._made = outer
        operands = [*map(self.extent, (0, count, 1)), *self.named(initial)]
        return self.define(Operation("scf.for", operands, regions=[region]), *initial)

    def _once(self, op: Operation, like: Tensor) -> Tensor:
        key = _key(op), like.dtype, like.shape
        if key not in self._made:
            (self._made[key],) = self.define(op, like)
        return self._made[key]

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return self._once(Operation("tensor.empty", self._dynamic(shape)), Tensor(dtype, shape))

    def filled(self, shape: Shape, dtype: DType, value: float) -> Tensor:
        empty = self.empty(shape, dtype)
        operands = [self.element(value, dtype), self.names[empty]]
        return self._once(Operation("linalg.fill", operands), empty)

    def _with_lists(self, name: str, tensor: Tensor, **lists: Shape) -> Operation:
        """Each dynamic extent in the lists is an operand, which follows the tensor."""
        op = Operation(name, [self.names[tensor]])
        for key, extents in lists.items():
            op.operands += self._dynamic(extents)
            op.attributes[key] = [n if isinstance(n, int) else DYNAMIC for n in extents]
        return op

    def sliced(self, tensor: Tensor, starts: Shape, shape: Shape) -> Tensor:
        op = self._with_lists(
            "tensor.extract_slice",
            tensor,
            static_offsets=starts,
            static_sizes=shape,
            static_strides=(1,) * tensor.rank,
        )
        return self._once(op, Tensor(tensor.dtype, shape))

    def padded(self, tensor: Tensor, low: Shape, high: Shape, value: float) -> Tensor:
        shape = [a + n + b for a, n, b in zip(low, tensor.shape, high, strict=True)]
        op = self._with_lists("tensor.pad", tensor, static_low=low, static_high=high)
        end = Operation("tensor.yield", [self.element(value, tensor.dtype)])
        op.regions = [Region([(f"i{n}", "index") for n in range(tensor.rank)], [end])]
        return self._once(op, Tensor(tensor.dtype, tuple(shape)))

    def text(self, results: Sequence[Tensor]) -> str:
        arguments, remarks = [*self.arguments, *self.rulers], []
        for x in arguments:
            if x in self.rulers:
                remarks.append(f"%{self.names[x]} is {x}; only its length counts.")
            elif not all(isinstance(n, int) for n in x.shape):
                remarks.append(f"%{self.names[x]} is {x}.")
        end = Operation("func.return", self.named(results))
        body = Region(
            [(self.names[x], self.type(x)) for x in arguments],
            [*self._scalars.values(), *self._operations, end],
        )
        main = Operation("func.func", regions=[body], role="entry", symbol="main")
        comment = "".join(f"// {printable(remark)}\n" for remark in (*remarks, *self.remarks))
        return comment + print_operations([main])
