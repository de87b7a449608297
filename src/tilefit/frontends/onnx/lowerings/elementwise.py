"""Operators on each element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from tilefit.frontends.onnx.attributes import choice
from tilefit.frontends.onnx.table import Node, lowers
from tilefit.ir.dtypes import F32
from tilefit.ir.graph import Tensor, constant
from tilefit.ir.scalar import Scalar, apply, cast, is_nan, select
from tilefit.ops.builder import fail
from tilefit.ops.checks import require_shape
from tilefit.ops.elementwise import elementwise, full
from tilefit.ops.scalars import activations, formulas
from tilefit.ops.scalars.remainder import floor_mod, remainder

_PRIMITIVES = {
    "Abs": "abs", "Add": "add", "And": "and", "BitwiseAnd": "and", "BitwiseNot": "not",
    "BitwiseOr": "or", "BitwiseXor": "xor", "Ceil": "ceil", "Cos": "cos", "Div": "div",
    "Exp": "exp", "Floor": "floor", "Log": "log", "Mul": "mul", "Neg": "neg",
    "Not": "not", "Or": "or", "Round": "round", "Sin": "sin", "Sqrt": "sqrt", "Sub": "sub",
    "Tanh": "tanh", "Xor": "xor",
}  # fmt: skip
_FORMULAS: dict[str, Callable[..., Scalar]] = {
    **{name: partial(apply, op) for name, op in _PRIMITIVES.items()},
    "Acos": formulas.acos,
    "Acosh": formulas.acosh,
    "Asin": formulas.asin,
    "Asinh": formulas.asinh,
    "Atan": formulas.atan,
    "Atanh": formulas.atanh,
    "Cosh": formulas.cosh,
    "Expm1": lambda x: formulas.copy_sign(formulas.expm1(x), x),
    "HardSwish": activations.hard_swish,
    "Log1p": lambda x: formulas.copy_sign(formulas.log1p(x), x),
    "Mish": activations.mish,
    "PRelu": activations.leaky_relu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": activations.relu,
    "Sigmoid": activations.sigmoid,
    "Sign": lambda x: select(apply("eq", x, 0), 0, formulas.sign(x)),
    "Sinh": formulas.sinh,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tan": formulas.tan,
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


def _fold(op: str, node: Node, last: Callable[[Scalar], Scalar] = lambda x: x) -> Tensor:
    """A narrow float is rounded once, at the end."""
    total = reduce(partial(elementwise, partial(apply, op)), node.operands)
    return elementwise(last, total, dtype=node[0].dtype)


lowers("Max")(partial(_fold, "max"))
lowers("Min")(partial(_fold, "min"))
lowers("Sum")(partial(_fold, "add"))
lowers("Mean")(lambda node: _fold("add", node, lambda total: total / len(node.inputs)))
for _name, _formula in _FORMULAS.items():
    lowers(_name)(partial(_each, formula=_formula))
for _name, _test in _TESTS.items():
    lowers(_name)(partial(lambda test, node: elementwise(test, *node.operands), _test))


@lowers("Erf")
def erf(node: Node) -> Tensor:
    if not node[0].dtype.is_float:
        fail("integers are not supported")
    return _each(node, partial(apply, "erf"))


@lowers("Clip")
def clip(node: Node) -> Tensor:
    """The default limits are finite. As attributes, before opset 11, they are f32s."""
    x = node[0]
    most = min(x.dtype.largest, F32.largest) if node.opset < 11 else x.dtype.largest
    least = -most if x.dtype.is_float else x.dtype.lowest
    low = node.optional(1) or full((), node.attributes.get("min", least), x.dtype)
    high = node.optional(2) or full((), node.attributes.get("max", most), x.dtype)
    return elementwise(formulas.clip, x, low, high, dtype=x.dtype)


@lowers("Elu")
def elu(node: Node) -> Tensor:
    return _each(node, lambda x: activations.elu(x, node.get("alpha", 1.0)))


@lowers("Selu")
def selu(node: Node) -> Tensor:
    alpha, gamma = node.get("alpha", 1.6732632423543772), node.get("gamma", 1.0507009873554805)
    return _each(node, lambda x: gamma * activations.elu(x, alpha))


@lowers("Celu")
def celu(node: Node) -> Tensor:
    alpha = node.get("alpha", 1.0)
    return _each(node, lambda x: activations.elu(x, alpha, x / alpha))


def _with_tanh(node: Node) -> bool:
    return choice(node, "approximate", "none", "tanh") == "tanh"


def _swish(node: Node) -> Callable[[Scalar], Scalar]:
    return partial(activations.swish, alpha=node.get("alpha", 1.0))


def _gated(node: Node, activation: Callable[[Scalar], Scalar]) -> Tensor:
    require_shape(node[1], node[0].shape, "B")
    return _each(node, lambda gate, value: activation(gate) * value)


@lowers("GeGLU")
def gated_gelu(node: Node) -> Tensor:
    if _with_tanh(node):
        return _gated(node, partial(activations.gelu, with_tanh=True))
    # The value may magnify a gate that is nearly shut, whose digits `1 + erf` would lose.
    return _gated(node, lambda x: 0.5 * x * formulas.erfc(x * -math.sqrt(0.5)))


lowers("Gelu")(lambda node: _each(node, partial(activations.gelu, with_tanh=_with_tanh(node))))
lowers("Swish")(lambda node: _each(node, _swish(node)))
lowers("SwiGLU")(lambda node: _gated(node, _swish(node)))


@lowers("ThresholdedRelu")
def thresholded_relu(node: Node) -> Tensor:
    return _each(node, lambda x: activations.thresholded_relu(x, node.get("alpha", 1.0)))


@lowers("Shrink")
def shrink(node: Node) -> Tensor:
    bias, limit = node.get("bias", 0.0), node.get("lambd", 0.5)

    def shrunk(x: Scalar) -> Scalar:
        real = x if x.dtype.is_float else cast(x, F32)
        moved = select(real < -limit, real + bias, select(real > limit, real - bias, 0))
        return cast(moved, x.dtype)

    return _each(node, shrunk)


@lowers("BitShift")
def bit_shift(node: Node) -> Tensor:
    left = choice(node, "direction", "LEFT", "RIGHT") == "LEFT"
    return _each(node, partial(formulas.shift_bits, left=left))


@lowers("HardSigmoid")
def hard_sigmoid(node: Node) -> Tensor:
    slope, offset = node.get("alpha", 0.2), node.get("beta", 0.5)
    return _each(node, lambda x: activations.hard_sigmoid(x, slope, offset))


@lowers("LeakyRelu")
def leaky_relu(node: Node) -> Tensor:
    return _each(node, lambda x: activations.leaky_relu(x, node.get("alpha", 0.01)))


@lowers("IsInf")
def is_inf(node: Node) -> Tensor:
    def test(x: Scalar) -> Scalar:
        above = apply("eq", x, x.dtype.highest) & bool(node.get("detect_positive", 1))
        return above | apply("eq", x, x.dtype.lowest) & bool(node.get("detect_negative", 1))

    return elementwise(test, node[0])


@lowers("Mod")
def mod(node: Node) -> Tensor:
    return _each(node, remainder if node.get("fmod") else floor_mod)


@lowers("Pow")
def power(node: Node) -> Tensor:
    exponent = node.known.array(node[1]) if node[1].size == 1 else None
    operands = node[0], node[1] if exponent is None else constant(exponent)
    return elementwise(formulas.power, *operands, dtype=node[0].dtype)
