"""Writes small MLIR programs, and compares what they give with expected arrays."""

import re

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import pytest
from support import HOST, as_list, assert_close, fenced

import tilefit
from tilefit.compiler.observer import Observer
from tilefit.compiler.pipeline import compile_unit
from tilefit.compiler.source import read_model
from tilefit.frontends.options import ImportOptions
from tilefit.ir.dtypes import BY_NAME, BY_NUMPY_NAME
from tilefit.reference.interpreter import run_unit


def sample(*shape, element="f32", seed=0):
    """The same arguments give the same array."""
    rng, dtype = np.random.default_rng([seed, *shape]), BY_NAME[element]
    if dtype.is_float:
        return np.asarray(rng.standard_normal(shape)).astype(dtype.numpy)
    return np.asarray(rng.integers(dtype.lowest, dtype.highest, shape, endpoint=True), dtype.numpy)


def f32(values):
    return np.asarray(values, np.float32)


def i32(values):
    return np.asarray(values, np.int32)


def element_of(array):
    return BY_NUMPY_NAME[array.dtype.name].name


def type_of(array):
    """A NumPy scalar has a scalar type."""
    if isinstance(array, np.generic):
        return element_of(array)
    return f"tensor<{'x'.join([*map(str, array.shape), element_of(array)])}>"


def torch_type_of(array):
    element = re.sub(r"^i(?!1$)", "si", element_of(array))
    return f"!torch.vtensor<[{','.join(map(str, array.shape))}],{element}>"


def function(body, inputs, results, spell=type_of, attributes=""):
    """`inputs` and `results` are arrays by name. In `body`, `$x` stands for the type of `%x`."""
    types = {name: spell(array) for name, array in (inputs | results).items()}
    arguments = ", ".join(f"%{name}: {types[name]}" for name in inputs)
    returned = ", ".join(types[name] for name in results)
    body = re.sub(r"\$(\w+)", lambda match: types[match[1]], body)
    return (
        f"func.func @main({arguments}) -> ({returned}) {attributes} {{\n{body}\n"
        f"  return {', '.join(f'%{name}' for name in results)} : {returned}\n}}\n"
    )


def check(text, *calls, tolerance=2e-5, **options):
    """Each call is (inputs, expected), for both the interpreter and compiled code."""
    unit = read_model(text, ImportOptions(**options))
    module = tilefit.Module(compile_unit(unit, HOST, Observer()))
    model = tilefit.load(module, threads=2)
    for given, wanted in calls:
        inputs, expected = list(map(np.asarray, given)), list(map(np.asarray, wanted))
        assert_close(run_unit(unit, inputs), expected, tolerance)
        assert_close(as_list(model(*map(fenced, inputs))), expected, tolerance)
    return module


def check_body(body, inputs, results, tolerance=2e-5, **style):
    text = function(body, inputs, results, **style)
    return check(text, (inputs.values(), results.values()), tolerance=tolerance)


def refusal(text, *inputs):
    """The message with which compiling fails, or else a call with these inputs."""
    with pytest.raises(tilefit.Error) as caught:
        tilefit.load(tilefit.compile(text))(*inputs)
    assert type(caught.value) is tilefit.Error
    return str(caught.value)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)
