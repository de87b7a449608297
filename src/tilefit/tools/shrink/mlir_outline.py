"""The outline of MLIR text. Ops keep their own spelling, in a function that is written anew."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from copy import deepcopy
from functools import partial

import numpy as np

from tilefit.frontends.boundary import state_pairs
from tilefit.frontends.mlir.importer import members_of
from tilefit.frontends.mlir.parser import Document
from tilefit.frontends.mlir.syntax import Dense, Operation, Region, is_parameter
from tilefit.frontends.mlir.table import TERMINATORS, table_name
from tilefit.frontends.mlir.types import parse_type
from tilefit.frontends.mlir.variables import LOADS, STORES, Effects, symbol_name
from tilefit.frontends.options import ImportOptions
from tilefit.ir.dtypes import Array
from tilefit.tools.shrink import constants
from tilefit.tools.shrink.mlir_text import Cleaner, constant_ops, indented
from tilefit.tools.shrink.mlir_types import Typed, Types
from tilefit.tools.shrink.outline import Cut, Names, Op, Outline

_Renaming = MutableMapping[str, str]
_Pieces = list[str | list[Op]]  # an op's text, around the ops of its blocks

_CONSTANTS = (
    *("arith.constant", "util.unfoldable_constant", "flow.tensor.constant", "onnx.Constant"),
    *("torch.vtensor.literal", "torch.tensor.literal"),
)
_WITH_BLOCKS = ("scf.", "torch.operator")  # the regions of other ops are scalar bodies
_OPSET = "torch.onnx_meta.opset_version"


class MlirOutline(Outline):
    """Each function is an op too. It stays while it is called; otherwise its ops move to `main`."""

    suffix = ".mlir"

    def __init__(self, document: Document, options: ImportOptions) -> None:
        super().__init__()
        self._text, self._cleaner, self._names = document.text, Cleaner(document), Names()
        self._types, self._fixes_shapes = Types(document, options), bool(options.shapes)
        self._typed: dict[str, Typed] = {}
        self._pieces: dict[Op, _Pieces] = {}
        self._arrays: dict[str, Array] = {}
        self._parameters: set[str] = set()
        self._uses = defaultdict[str, list[constants.Use]](list)
        self._symbols: dict[str, Operation] = {}
        for member in members_of(document.operations):
            if member.name.endswith((".func", ".global")):
                self._symbols.setdefault(str(member.attributes.get("sym_name")), member)
        self._functions = {
            name: Op([self._text.location(each.offset, each.name)], None)
            for name, each in self._symbols.items()
            if each.name == "func.func" and any(region.operations for region in each.regions)
        }
        bodies = [self._symbols[name] for name in self._functions]
        self._changing = Effects.of(bodies, self._symbols).stores
        self._globals: dict[Op, str] = {}  # the one that each op loads or stores
        for name, op in self._functions.items():
            self._read_function(self._symbols[name], op, options)
        for name, array in self._arrays.items():
            # Outside torch's dialects sizes are scalars, so a tensor of i32 is data.
            is_torch = self._typed[name].text.startswith("!torch")
            uses = self._uses[name] if is_torch else [constants.AS_DATA]
            if constants.is_literal(array, parse_type(self._typed[name].text).dtype, uses):
                self.literals.add(name)
        self.weights -= self.literals
        self.passable = {name for name, typed in self._typed.items() if typed.is_passable}
        self.static = {name for name, typed in self._typed.items() if typed.is_static}
        self.returnable = set(self._typed)

    def _define(self, own: Sequence[str], subject: Operation | Region) -> dict[str, str]:
        names = {name: self._names.fresh(name.replace("#", "_").lstrip("-")) for name in own}
        types = zip(names.values(), self._types.of(subject), strict=False)
        self._typed |= {name: typed for name, typed in types if typed}
        return names

    def _read_function(self, function: Operation, op: Op, options: ImportOptions) -> None:
        region, first = function.regions[0], len(self.ops)
        names = self._define([name for name, _ in region.arguments], region)
        op.is_closed, op.is_helper, op.arguments = True, True, list(names.values())
        self.ops.append(op)
        self._pieces[op] = [self._read_block(region.operations[:-1], names, op)]
        op.uses = [names.get(name, name) for name in region.operations[-1].operands]
        op.needs = self.ops[first + 1 :]
        if "sym_visibility" not in function.attributes:
            self.outputs.update(op.uses)
            given = {str(name): names[name] for name, _ in region.arguments}
            results = {f"result{n}": name for n, name in enumerate(op.uses)}
            pairs = state_pairs(given, results, options, self._text.name)
            self.pairs |= {given[old]: results[new] for old, new in pairs.items()}
        for inner in op.needs:
            inner.is_helper &= self.outputs.isdisjoint(inner.results)

    def _read_block(self, block: Sequence[Operation], names: _Renaming, parent: Op) -> list[Op]:
        ops = []
        for operation in block:
            results = self._define(operation.results, operation)
            if not self._read_constant(operation, list(results.values())):
                ops.append(self._read_op(operation, list(results.values()), names, parent))
            names.update(results)
        return ops

    def _read_constant(self, operation: Operation, results: list[str]) -> bool:
        name, attributes = table_name(operation), operation.attributes
        if name in LOADS and symbol_name(operation) not in self._changing:
            attributes = self._symbols[symbol_name(operation)].attributes
        elif name not in _CONSTANTS or not parse_type(["i1", *operation.types][-1]).is_tensor:
            return False
        self._typed[results[0]] = self._types.of_constant(operation)
        self.weights.add(results[0])
        if any(map(is_parameter, attributes.values())):
            self._parameters.add(results[0])
        for value in (value for value in attributes.values() if isinstance(value, Dense)):
            if (array := self._cleaner.elements(value)) is not None:
                self._arrays[results[0]] = array
        for key in ("torch.onnx.value_int", "torch.onnx.value_ints"):
            if key in attributes:
                self._arrays[results[0]] = np.array(attributes[key], np.int64)
        return True

    def _read_op(self, syntax: Operation, results: list[str], names: _Renaming, parent: Op) -> Op:
        op = Op([], parent, results)
        self.ops.append(op)
        for position, operand in enumerate(syntax.operands):
            use = table_name(syntax).removeprefix("onnx."), position
            self._uses[names.get(operand, operand)].append(use)
        inner: set[str] = set()
        self._pieces[op] = self._spell(syntax, results, names, op, inner)
        op.uses = [name for name in dict.fromkeys(op.uses) if name not in inner]
        op.is_helper = bool(results) and self._types.is_minor(syntax)
        return op

    def _spell(
        self, syntax: Operation, results: list[str], names: _Renaming, op: Op, inner: set[str]
    ) -> _Pieces:
        """The text of `op`, or of one inside it. `inner` gathers what scalar bodies define."""

        def rename(scope: _Renaming, name: str) -> str:
            op.uses.append(scope.get(name, name))
            return op.uses[-1]

        def text(start: int, end: int, scope: _Renaming) -> str:
            return self._cleaner.clean(slice(start, end), partial(rename, scope))

        is_open = not op.places and syntax.name.startswith(_WITH_BLOCKS)
        op.places.append(self._text.location(syntax.offset, table_name(syntax)))
        if syntax.name == "func.call":
            op.needs += filter(None, [self._functions.get(symbol_name(syntax))])
        elif syntax.name in (*LOADS, *STORES):
            self._globals[op] = symbol_name(syntax)
        pieces: _Pieces = [", ".join(f"%{name}" for name in results) + " = " * bool(results)]
        at = syntax.offset
        for region in (region for region in syntax.regions if region.operations):
            arguments = self._define([name for name, _ in region.arguments], region)
            (op.arguments.extend if is_open else inner.update)(arguments.values())
            scope, rest = ChainMap(arguments, names), region.operations
            pieces.append(text(at, rest[0].start, scope))
            if is_open:
                count = len(rest) - rest[-1].name.endswith(TERMINATORS)
                pieces.append(self._read_block(rest[:count], scope, op))
                rest = rest[count:]
            for each in rest:
                own = self._define(each.results, each)
                inner.update(own.values())
                pieces += self._spell(each, list(own.values()), scope, op, inner)
                scope.update(own)
            at = region.operations[-1].end
        return [*pieces, text(at, syntax.end, names)]

    def shapes(self, cut: Cut) -> dict[str, tuple[int, ...]]:
        shapes = {name: self._typed[name].shape for name in cut.inputs if self._fixes_shapes}
        return {name: shape for name, shape in shapes.items() if shape is not None}

    def write(self, cut: Cut) -> bytes:
        kept, names = set(cut.ops), deepcopy(self._names)
        called = {name: op for name, op in self._functions.items() if op in kept}
        loose = [op for op in self._functions.values() if op not in kept]
        main = "main" + "_" * max(
            (len(name) for name in called if name.startswith("main")), default=0
        )
        left = dict.fromkeys([*cut.literals, *cut.made_up])
        functions = []
        for name, op in called.items():
            own = [x for each in (op, *op.needs) for x in each.uses if left.pop(x, True) is None]
            body = [*self._constants(own, names), *self._lines([op], kept - {op})]
            types = self._symbols[name].regions[0].operations[-1].types
            results = list(zip(op.uses, types, strict=False))
            functions.append(self._function(f'private @"{name}"', op.arguments, body, results))
        body = [*self._constants(left, names), *self._lines(loose, kept)]
        results = [(name, self._typed[name].text) for name in cut.results]
        used = dict.fromkeys(self._globals[op] for op in cut.ops if op in self._globals)
        functions.insert(0, self._function(f"@{main}", cut.inputs, body, results))
        text = "\n".join([*map(self._global, used), *functions])
        return "\n".join([*self._cleaner.aliases(text), text, ""]).encode()

    def _result_name(self, cut: Cut, value: str) -> str:
        return f"result{cut.results.index(value)}"

    def _global(self, name: str) -> str:
        """Ones stand for its initial value, which may be a weight."""
        attributes = self._symbols[name].attributes
        value, type_ = attributes.get("initial_value", attributes.get("value")), attributes["type"]
        head = f'util.global private mutable @"{name}" : {type_}'
        if isinstance(value, Dense):
            return f"{head} = dense<1> : {value.type or type_}"
        return f"{head} = 1 : {type_}" if isinstance(value, int | float) else head

    def _constants(self, values: Collection[str], names: Names) -> Iterator[str]:
        for name in values:
            array = self._arrays[name] if name in self.literals else None
            if name in self._parameters:  # it stays one, but does not keep its name
                named = f'#flow.parameter.named<"{name}">'
                yield f"%{name} = arith.constant {named} : {self._typed[name].text}"
            else:
                yield from constant_ops(name, self._typed[name].text, array, names)

    def _lines(self, block: Sequence[Op], kept: Collection[Op]) -> Iterator[str]:
        for op in block:
            pieces = self._pieces[op]
            if op in kept:
                texts = (
                    x if isinstance(x, str) else "".join(f"{y}\n" for y in self._lines(x, kept))
                    for x in pieces
                )
                yield from filter(str.strip, "".join(texts).splitlines())
            else:
                for inner in (piece for piece in pieces if isinstance(piece, list)):
                    yield from self._lines(inner, kept)

    def _function(
        self, name: str, arguments: Sequence[str], body: list[str], results: list[tuple[str, str]]
    ) -> str:
        signature = ", ".join(f"%{x}: {self._typed[x].text}" for x in arguments)
        types = ", ".join(type_ for _, type_ in results)
        opset = max(each.attributes.get(_OPSET, 0) for each in self._symbols.values())
        attributes = f" attributes {{{_OPSET} = {opset} : si64}}" * bool(opset)
        returned = f" {', '.join(f'%{x}' for x, _ in results)} : {types}" * bool(results)
        lines = [f"func.func {name}({signature}) -> ({types}){attributes} {{", *body]
        return indented([*lines, f"return{returned}", "}"])
