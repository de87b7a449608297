"""The function being written: its arguments, constants, extents and ops on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from tilefit.backends.mlir.spelling import expression, literal, signless, tensor_type
from tilefit.ir import index as ix
from tilefit.ir.dtypes import I8, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Expr, Index, Shape, Symbol
from tilefit.wording import printable

_LONGEST_INLINE_DIVISION = 60  # in characters; longer ones may repeat what they share


def affine_op(index: Expr, value: Callable[[Index], str], is_known: Callable[[Expr], bool]) -> str:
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
    symbols, operands = ", ".join(names.values()), ", ".join(map(value, names))
    return f"affine.{op} affine_map<()[{symbols}] -> ({text})>()[{operands}]"


def _symbol_name(part: Expr) -> str | None:
    return part.name if isinstance(part, Symbol) else None


class Function:
    """A dynamic extent is read from the first argument that has it.

    A symbol that follows from none gets a ruler: an argument whose length alone counts.
    """

    def __init__(self, arguments: Iterable[Tensor]) -> None:
        self.arguments = list(arguments)
        self.rulers: list[Tensor] = []
        self.names: dict[Tensor, str] = {}
        self.remarks: list[str] = []
        self._scalars: dict[str, str] = {}  # by the op's text
        self._lines: list[str] = []
        self._made: dict[Hashable, Tensor] = {}
        self._extents: dict[Index, str] = {}
        self._owners: dict[Index, tuple[Tensor, int]] = {}
        for number, tensor in enumerate(self.arguments):
            self._declare(tensor, f"%{'w' if tensor.is_constant else 'x'}{number}")
        self._tensors = 0

    def _declare(self, tensor: Tensor, name: str) -> None:
        self.names[tensor] = name
        for dimension, extent in enumerate(tensor.shape):
            self._owners.setdefault(extent, (tensor, dimension))

    def type(self, tensor: Tensor) -> str:
        return tensor_type(tensor.shape, tensor.dtype)

    def typed(self, tensors: Sequence[Tensor]) -> str:
        names = ", ".join([self.names[tensor] for tensor in tensors])
        return f"{names} : {', '.join(map(self.type, tensors))}"

    def _scalar(self, op: str, name: str = "") -> str:
        return self._scalars.setdefault(op, name or f"%k{len(self._scalars)}")

    def constant(self, value: float, dtype: DType) -> str:
        return self._scalar(f"arith.constant {literal(value, dtype)}")

    def element(self, value: float, dtype: DType) -> str:
        """A constant of the type that a tensor holds."""
        name = self.constant(value, dtype)
        if dtype.kind != "unsigned":
            return name
        cast = f"builtin.unrealized_conversion_cast {name} : {signless(dtype)} to {dtype}"
        return self._scalar(cast)

    def has_extent(self, extent: Index) -> bool:
        return extent in self._owners

    def _solved(self, symbol: Expr) -> str | None:
        """The op that gives a symbol from an extent such as `2 * symbol + 1`."""
        for extent in self._owners:
            parts = ix.terms(extent)
            offset = parts.pop((), 0)
            monomials = list(parts)
            if monomials == [(symbol,)] and (scale := parts[monomials[0]]) > 0:
                value = expression((Symbol("s0") - offset) // scale, _symbol_name)
                return f"affine.apply affine_map<()[s0] -> ({value})>()[{self.extent(extent)}]"
        return None

    def extent(self, extent: Index) -> str:
        if isinstance(extent, int):
            return self._scalar(f"arith.constant {extent} : index", f"%c{extent}")
        if extent not in self._extents:
            is_missing = isinstance(extent, Symbol) and extent not in self._owners
            solved = self._solved(extent) if is_missing else None
            if is_missing and not solved:
                self.rulers.append(Tensor(I8, (extent,)))
                self._declare(self.rulers[-1], f"%ruler{len(self.rulers) - 1}")
            if solved:
                op = solved
            elif extent in self._owners:
                tensor, dimension = self._owners[extent]
                op = f"tensor.dim {self.names[tensor]}, {self.extent(dimension)} : "
                op += self.type(tensor)
            else:
                op = affine_op(extent, self.extent, self.has_extent)
            self._extents[extent] = self._scalar(op, f"%n{len(self._extents)}")
        return self._extents[extent]

    def _mixed(self, extents: Iterable[Index]) -> str:
        return ", ".join([str(n) if isinstance(n, int) else self.extent(n) for n in extents])

    def define(self, op: str, *like: Tensor) -> list[Tensor]:
        """The results of an op, which have the types of `like`."""
        results = [Tensor(tensor.dtype, tensor.shape) for tensor in like]
        for tensor in results:
            self.names[tensor] = f"%t{self._tensors}"
            self._tensors += 1
        self._lines.append(f"{', '.join([self.names[tensor] for tensor in results])} = {op}")
        return results

    def repeated(
        self, count: Index, initial: list[Tensor], body: Callable[..., list[Tensor]]
    ) -> list[Tensor]:
        """An scf.for. `body` takes the carried tensors, and gives them anew."""
        carried = [Tensor(x.dtype, x.shape) for x in initial]
        self.names |= {x: f"%carried{n}" for n, x in enumerate(carried)}
        outer, self._lines, self._made = (self._lines, self._made), [], dict(self._made)
        results = self.typed(body(*carried))
        inner = "\n".join([*self._lines, f"scf.yield {results}"]).replace("\n", "\n  ")
        self._lines, self._made = outer
        ends = f"{self.extent(0)} to {self.extent(count)} step {self.extent(1)}"
        pairs = ", ".join(f"%carried{n} = {self.names[x]}" for n, x in enumerate(initial))
        types = ", ".join(map(self.type, initial))
        op = f"scf.for %round = {ends} iter_args({pairs}) -> ({types}) {{\n  {inner}\n}}"
        return self.define(op, *initial)

    def _once(self, op: str, like: Tensor) -> Tensor:
        key = op, like.shape
        if key not in self._made:
            (self._made[key],) = self.define(op, like)
        return self._made[key]

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        sizes = self._mixed(n for n in shape if not isinstance(n, int))
        op = f"tensor.empty({sizes}) : {tensor_type(shape, dtype)}"
        return self._once(op, Tensor(dtype, shape))

    def filled(self, shape: Shape, dtype: DType, value: float) -> Tensor:
        empty = self.empty(shape, dtype)
        op = f"linalg.fill ins({self.element(value, dtype)} : {dtype}) outs({self.typed([empty])})"
        return self._once(f"{op} -> {self.type(empty)}", empty)

    def sliced(self, tensor: Tensor, starts: Shape, shape: Shape) -> Tensor:
        part = Tensor(tensor.dtype, shape)
        lists = "] [".join(map(self._mixed, (starts, shape, (1,) * tensor.rank)))
        op = f"tensor.extract_slice {self.names[tensor]}[{lists}]"
        return self._once(f"{op} : {self.type(tensor)} to {self.type(part)}", part)

    def padded(self, tensor: Tensor, low: Shape, high: Shape, value: float) -> Tensor:
        shape = [a + n + b for a, n, b in zip(low, tensor.shape, high, strict=True)]
        whole = Tensor(tensor.dtype, tuple(shape))
        indices = ", ".join([f"%i{n}: index" for n in range(tensor.rank)])
        op = (
            f"tensor.pad {self.names[tensor]} low[{self._mixed(low)}] high[{self._mixed(high)}] {{"
            f"\n^bb0({indices}):"
            f"\n  tensor.yield {self.element(value, tensor.dtype)} : {tensor.dtype}"
            f"\n}} : {self.type(tensor)} to {self.type(whole)}"
        )
        return self._once(op, whole)

    def text(self, results: Sequence[Tensor]) -> str:
        arguments = [*self.arguments, *self.rulers]
        dynamic = (x for x in arguments if not all(isinstance(n, int) for n in x.shape))
        remarks = [
            f"{self.names[x]} is {x}{'; only its length counts' * (x in self.rulers)}."
            for x in dynamic
        ]
        signature = ", ".join([f"{self.names[x]}: {self.type(x)}" for x in arguments])
        scalars = [f"{name} = {op}" for op, name in self._scalars.items()]
        body = "\n".join([*scalars, *self._lines, f"return {self.typed(results)}"])
        types = ", ".join(map(self.type, results))
        types = f"({types})" if len(results) > 1 else types
        return "".join(
            [
                *(f"// {printable(remark)}\n" for remark in (*remarks, *self.remarks)),
                f"func.func @main({signature}) -> {types} {{\n  ",
                body.replace("\n", "\n  "),
                "\n}\n",
            ]
        )
