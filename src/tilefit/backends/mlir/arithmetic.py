"""Scalar ops, in the arith and math dialects."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.backends.mlir.function import RETYPE, FunctionBuilder, operation
from tilefit.backends.mlir.spelling import signless
from tilefit.frontends.tree import Operation
from tilefit.ir.dtypes import BOOL, BY_NAME, DType
from tilefit.ir.scalar import COMPARISONS, Apply

_FLOAT_OPS = {op: f"arith.{op}f" for op in ("add", "sub", "mul", "div", "neg")}
_FLOAT_OPS |= {"min": "arith.minimumf", "max": "arith.maximumf", "abs": "math.absf"}
_FLOAT_OPS |= {"round": "math.roundeven", "pow": "math.powf"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_ON_TRUTH_VALUES = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_SIGNED_OR_NOT = ("div", "rem", "min", "max", "shr", "lt", "le")


class Arithmetic:
    """The ops of a region. Integers are signless in it, and ops say how to read them."""

    def __init__(self, function: FunctionBuilder) -> None:
        self.function = function
        self.operations: list[Operation] = []
        self._count = 0
        self._widened: dict[tuple[str, DType], str] = {}  # what a value was before

    def add(self, op: Operation) -> str:
        """Gives the name of its result."""
        op.results = [str(self._count)]
        self._count += 1
        self.operations.append(op)
        return op.results[0]

    def emit(self, name: str, operands: Sequence[str], type_: str, **attributes: str) -> str:
        return self.add(operation(name, operands, type_, **attributes))

    def _converted(self, op: str, value: str, source: str, target: str) -> str:
        return value if source == target else self.emit(op, [value], target)

    def _cast(self, value: str, source: DType, target: DType) -> str:
        if target is BOOL and source is not BOOL:
            return self._primitive("ne", [value, self.function.constant(0, source)], source)
        if source.is_float and target.is_float:
            op = "extf" if source.width < target.width else "truncf"
        elif source.is_float:
            op = "fptosi" if target.kind == "signed" else "fptoui"
        elif target.is_float:
            op = "sitofp" if source.kind == "signed" else "uitofp"
        elif source.width < target.width:
            op = "extsi" if source.kind == "signed" else "extui"
        else:
            op = "trunci"
        return self._converted(f"arith.{op}", value, signless(source), signless(target))

    def loaded(self, element: str, dtype: DType) -> str:
        """A tensor's element, as a value to compute with."""
        value = self._converted(RETYPE, element, dtype.name, signless(dtype))
        value = self._cast(value, dtype, dtype.compute)
        self._widened[value, dtype] = element
        return value

    def stored(self, value: str, dtype: DType) -> str:
        """The inverse of `loaded`."""
        if element := self._widened.get((value, dtype)):
            return element
        value = self._cast(value, dtype.compute, dtype)
        return self._converted(RETYPE, value, signless(dtype), dtype.name)

    def applied(self, term: Apply, operands: Sequence[str]) -> str:
        op, source, (value, *_) = term.op, term.operands[-1].dtype, operands
        if op == "cast":
            return self._cast(value, source, term.dtype)
        if op == "bitcast":
            return self._converted("arith.bitcast", value, signless(source), signless(term.dtype))
        if "_" not in op:
            return self._primitive(op, operands, source)
        way, _, name = op.partition("_")
        narrow = BY_NAME[name]
        bits = BY_NAME.get(f"ui{narrow.width}", narrow.bits)
        if way == "widen":
            value = self._cast(value, source, bits)
            value = self._converted("arith.bitcast", value, signless(bits), signless(narrow))
        else:
            value = self._cast(value, source, narrow)
        if way != "narrow":
            return self._cast(value, narrow, term.dtype)
        value = self._converted("arith.bitcast", value, signless(narrow), signless(bits))
        return self._cast(value, bits, term.dtype)

    def _primitive(self, op: str, operands: Sequence[str], dtype: DType) -> str:
        if op == "select":
            name = "arith.select"
        elif dtype.is_float and op in COMPARISONS:
            return self.emit("arith.cmpf", operands, "i1", predicate=_FLOAT_TESTS[op])
        elif dtype.is_float:
            name = _FLOAT_OPS.get(op) or f"math.{op}"
        elif op == "neg":
            return self._primitive("sub", [self.function.constant(0, dtype), *operands], dtype)
        elif op == "not":
            return self._primitive("xor", [*operands, self.function.constant(-1, dtype)], dtype)
        elif op == "fma":
            product = self._primitive("mul", operands[:2], dtype)
            return self._primitive("add", [product, operands[2]], dtype)
        elif op == "abs":
            if dtype.kind != "signed":
                return operands[0]
            name = "math.absi"
        else:
            op = _ON_TRUTH_VALUES.get(op, op) if dtype is BOOL else op
            sign = ("s" if dtype.kind == "signed" else "u") if op in _SIGNED_OR_NOT else ""
            if op in COMPARISONS:
                return self.emit("arith.cmpi", operands, "i1", predicate=sign + op)
            name = f"arith.{op}{sign}i"
        return self.emit(name, operands, signless(dtype))
