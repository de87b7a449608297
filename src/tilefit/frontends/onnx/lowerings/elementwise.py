"""Operators on each element."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from tilefit.frontends.onnx.table import Node, lowers
from tilefit.ir.dtypes import BOOL
from tilefit.ir.graph import Tensor, constant
from tilefit.ir.scalar import Scalar, apply, is_nan, select
from tilefit.ops import elementwise as ops
from tilefit.ops.builder import fail
from tilefit.ops.elementwise import elementwise

_PRIMITIVES = {
    "Abs": "abs", "Add": "add", "And": "and", "BitwiseAnd": "and", "BitwiseNot": "not",
    "BitwiseOr": "or", "BitwiseXor": "xor", "Ceil": "ceil", "Cos": "cos", "Div": "div",
    "Exp": "exp", "Floor": "floor", "Log": "log", "Mul": "mul", "Neg": "neg",
    "Not": "not", "Or": "or", "Round": "round", "Sin": "sin", "Sqrt": "sqrt", "Sub": "sub",
    "Tanh": "tanh", "Xor": "xor",
}  # fmt: skip
_FORMULAS: dict[str, Callable[..., Scalar]] = {
    **{name: partial(apply, op) for name, op in _PRIMITIVES.items()},
    "HardSwish": lambda x: x * ops.clip(x * (1 / 6) + 0.5, 0, 1),
    "Mish": lambda x: x * apply("tanh", ops.softplus(x)),
    "PRelu": lambda x, slope: select(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: apply("max", x, 0),
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Softplus": ops.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Where": select,
}
_TESTS: dict[str, Callable[..., Scalar]] = {
    "Equal": partial(apply, "eq"),
    "Greater": Scalar.__gt__,
    "GreaterOrEqual": Scalar.__ge__,
    "IsNaN": is_nan,
    "Less": Scalar.__lt__,
    "LessOrEqual": Scalar.__le__,
}


def _each(node: Node, formula: Callable[..., Scalar]) -> Tensor:
    return elementwise(formula, *node.operands, dtype=node.operands[-1].dtype)


def _fold(op: str, node: Node) -> Tensor:
    return reduce(partial(elementwise, partial(apply, op), dtype=node[0].dtype), node.operands)


lowers("Max")(partial(_fold, "max"))
lowers("Min")(partial(_fold, "min"))
lowers("Sum")(partial(_fold, "add"))
for _name, _formula in _FORMULAS.items():
    lowers(_name)(partial(_each, formula=_formula))
for _name, _test in _TESTS.items():
    lowers(_name)(partial(lambda test, node: elementwise(test, *node.operands), _test))


@lowers("Mean")
def mean(node: Node) -> Tensor:
    return elementwise(lambda x: x / len(node.inputs), _fold("add", node), dtype=node[0].dtype)


@lowers("Erf")
def erf(node: Node) -> Tensor:
    if not node[0].dtype.is_float:
        fail("integers are not supported")
    return _each(node, partial(apply, "erf"))


@lowers("Clip")
def clip(node: Node) -> Tensor:
    x = node[0]
    low = node.optional(1) or ops.full((), node.get("min", x.dtype.lowest), x.dtype)
    high = node.optional(2) or ops.full((), node.get("max", x.dtype.highest), x.dtype)
    return elementwise(ops.clip, x, low, high, dtype=x.dtype)


@lowers("Dropout")
def dropout(node: Node) -> tuple[Tensor, Tensor]:
    if node.optional(2) and node.array(2, "training_mode").any():
        fail("training mode is not supported")
    return node[0], ops.full(node[0].shape, 1, BOOL if node.opset >= 10 else node[0].dtype)


def _elu(x: Scalar, alpha: float) -> Scalar:
    return select(x < 0, alpha * (apply("exp", x) - 1), x)


@lowers("Elu")
def elu(node: Node) -> Tensor:
    return _each(node, lambda x: _elu(x, node.get("alpha", 1.0)))


@lowers("Selu")
def selu(node: Node) -> Tensor:
    alpha, gamma = node.get("alpha", 1.6732632423543772), node.get("gamma", 1.0507009873554805)
    return _each(node, lambda x: gamma * _elu(x, alpha))


@lowers("Gelu")
def gelu(node: Node) -> Tensor:
    return _each(node, partial(ops.gelu, with_tanh=node.get("approximate") == "tanh"))


@lowers("HardSigmoid")
def hard_sigmoid(node: Node) -> Tensor:
    return _each(node, lambda x: ops.clip(x * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1))


@lowers("LeakyRelu")
def leaky_relu(node: Node) -> Tensor:
    return _each(node, lambda x: select(x < 0, x * node.get("alpha", 0.01), x))


@lowers("IsInf")
def is_inf(node: Node) -> Tensor:
    def test(x: Scalar) -> Scalar:
        above = apply("eq", x, x.dtype.highest) & bool(node.get("detect_positive", 1))
        return above | apply("eq", x, x.dtype.lowest) & bool(node.get("detect_negative", 1))

    return elementwise(test, node[0])


@lowers("Mod")
def mod(node: Node) -> Tensor:
    return _each(node, ops.remainder if node.get("fmod") else ops.floor_mod)


@lowers("Pow")
def power(node: Node) -> Tensor:
    exponent = node.known.array(node[1]) if node[1].size == 1 else None
    operands = node[0], node[1] if exponent is None else constant(exponent)
    return elementwise(ops.power, *operands, dtype=node[0].dtype)
