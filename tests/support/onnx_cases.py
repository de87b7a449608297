"""The cases of four suites in one form, and a judge that looks further than `tilefit suite` can.

It checks the distribution of random operators, and asks ONNX Runtime about disputed cases.
"""

import os
import re
import traceback
import warnings
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

import tilefit
from support.paths import SHARED
from tilefit.compiler.source import read_model
from tilefit.errors import InternalError
from tilefit.frontends.options import ImportOptions
from tilefit.ir.dtypes import F32, I32
from tilefit.ir.program import Signature
from tilefit.suite.discovery import find_cases
from tilefit.suite.layouts import describe, onnx_tolerance, read_arrays
from tilefit.tools.comparing import Tolerance, compare
from tilefit.tools.values import parse_value

TARGET, DEVICE = os.environ.get("TILEFIT_TARGET", "cpu"), os.environ.get("TILEFIT_DEVICE")
DRAWS = 400  # of each element, in the cases of random operators

_DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts a tap beyond the padding; ONNX Runtime does not, and we give its result"
    )
}
_DISPUTED |= {
    f"test_qlinearmatmul_{rank}D_int8_float{bits}": (
        "the case wraps a result that ONNX says saturates; we give ONNX Runtime's result"
    )
    for rank in (2, 3)
    for bits in (16, 32)
}
_DISPUTED |= dict.fromkeys(
    (
        "test_maxunpool_export_with_output_shape",
        "test_resize_downsample_scales_cubic_align_corners",
        "test_resize_downsample_scales_linear_align_corners",
    ),
    "onnx 1.24 has corrected this case; we give its result, which is ONNX Runtime's",
)


@dataclass(frozen=True)
class Case:
    name: str
    source: object
    values: object  # gives the inputs and the expected outputs; None to only compile
    tolerance: Tolerance
    function: str | None = None
    target: str = TARGET
    device: str | None = DEVICE


@dataclass(frozen=True)
class Verdict:
    KINDS = ("right", "refused", "disputed", "inexact", "wrong", "crashed")

    kind: str
    reason: str = ""

    def __str__(self):
        return f"{self.kind}: {self.reason}"


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _node_values(case):
    return [list(map(_array, values)) for values in case.data_sets[0]]


def _is_numeric(value):
    return value.type.tensor_type.elem_type not in (0, onnx.TensorProto.STRING)


@cache
def node_cases():
    """Those that come with the onnx package and have only numeric tensors at their boundary."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    return [
        Case(f"node/{c.name}", c.model, partial(_node_values, c), onnx_tolerance(c.rtol, c.atol))
        for c in cases
        if all(map(_is_numeric, (*c.model.graph.input, *c.model.graph.output)))
    ]


def _folder_values(found, about):
    unit = read_model(Path(found.folder, found.model), ImportOptions())
    name = about.function or unit.functions[0].names[0]
    signature = next(
        Signature.of(each, unit.state) for each in unit.functions if name in each.names
    )
    (call,) = about.calls
    with chdir(found.folder):
        inputs = read_arrays(call.inputs, signature.inputs)
        return [inputs, read_arrays(call.expected, signature.outputs)]


def _folder_cases(suite, root):
    """As `tilefit suite` finds and reads them."""
    cases = []
    for found in find_cases(root) if root.is_dir() else ():
        with chdir(found.folder):
            about = describe(found)
        values = None if about.compile_only else partial(_folder_values, found, about)
        model = Path(found.folder, found.model)
        cases.append(Case(f"{suite}/{found.name}", model, values, about.tolerance, about.function))
    return cases


@cache
def onnx_ops_cases():
    return _folder_cases("onnx_ops", SHARED / "suites/onnx_ops")


@cache
def report_cases():
    return _folder_cases("reports", SHARED / "cases/reports")


@cache
def value_cases():
    return _folder_cases("values", SHARED / "cases/values")


@cache
def program_cases():
    return _folder_cases("programs", SHARED / "cases/programs")


def read_value(folder, text):
    """A value of a case.json, where no signature is at hand."""
    if text.endswith(".npy"):
        return np.load(folder / text)
    return parse_value(text, F32 if "." in text else I32)


SUITES = {"node": node_cases, "onnx_ops": onnx_ops_cases, "reports": report_cases}
SUITES |= {"values": value_cases}


def _assert_types(results, expected):
    got, wanted = ([(x.shape, x.dtype.name) for x in arrays] for arrays in (results, expected))
    assert got == wanted, f"the outputs are {got}, not {wanted}"


def _assert_values(case, results, expected):
    for got, wanted in zip(results, expected, strict=True):
        problem = compare(got, wanted, case.tolerance)
        assert problem is None, problem


def _enlarged(case):
    """The case with the first axis of its first input, and of its outputs, DRAWS times as long."""
    (first, *others), expected = case.values()
    if isinstance(case.source, Path):
        old, new = (rf"<[{len(first) * times}" for times in (1, DRAWS))
        model = case.source.read_text().replace(old, new)
    else:
        model = onnx.ModelProto.FromString(case.source.SerializeToString())
        for value in (model.graph.input[0], *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value *= DRAWS
    first, *expected = (np.concatenate([x] * DRAWS) for x in (first, *expected))
    return replace(case, source=model, values=lambda: ([first, *others], expected))


def _assert_rate(events, chance):
    """Each element's rate, and that of all, is within five standard deviations."""
    chance = np.broadcast_to(chance, events.shape).reshape(DRAWS, -1).astype(np.float64)
    excess, variance = events.reshape(DRAWS, -1) - chance, chance * (1 - chance)
    for axis in (0, None):
        is_likely = abs(excess.sum(axis)) <= 5 * np.sqrt(variance.sum(axis))
        assert is_likely.all(), "the draws do not have the distribution"


def _assert_bernoulli(case, inputs, results):
    assert np.isin(results[0], (0, 1)).all(), "a draw is neither 0 nor 1"
    # The function body that these cases were expanded from asks whether a draw is above the input.
    is_above = "Greater" in str(case.source)
    _assert_rate(results[0], 1 - inputs[0] if is_above else inputs[0])


def _assert_dropout(case, inputs, results):
    x, ratio, _ = inputs
    kept = results[1] if len(results) > 1 else results[0] != 0
    np.testing.assert_allclose(results[0], x * kept / (1 - ratio), 1e-6)
    _assert_rate(kept, 1 - ratio)


_RANDOM = {"/test_bernoulli": _assert_bernoulli, "/test_training_dropout": _assert_dropout}


def _run(case):
    distribution = next((check for name, check in _RANDOM.items() if name in case.name), None)
    case = _enlarged(case) if distribution else case
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = tilefit.compile(case.source, case.target)
    if case.values is None:
        return
    model, (inputs, expected) = tilefit.load(module, case.device), case.values()
    try:
        results = (model[case.function] if case.function else model)(*inputs)
    except InternalError:
        raise
    except tilefit.Error as error:
        if re.match(r"input '\w+' must be", str(error)):  # the case contradicts its own model
            raise
        raise AssertionError(f"the call fails: {error}") from None
    results = list(results) if isinstance(results, tuple) else [results]
    _assert_types(results, expected)
    if distribution:
        distribution(case, inputs, results)
    else:
        _assert_values(case, results, expected)


def _one_line(error):
    text = re.sub(r"^(\S*model\.(mlir|onnx)|<model>|<text>)[:\d]* ", "", str(error))
    return " ".join(re.sub(r"\n +\d* \| .*", "", text).split())[:300]


def _judge_disputed(case, name):
    """The published output is missed, and ONNX Runtime's for the same model is met."""
    from support.models import onnx_runtime

    model = next(each.source for each in node_cases() if each.name == f"node/{name}")
    inputs, _ = case.values()
    verdict = _judge(replace(case, values=lambda: (inputs, onnx_runtime(model, inputs))))
    return Verdict("disputed", _DISPUTED[name]) if verdict.kind == "right" else verdict


def judge(case):
    verdict, name = _judge(case), case.name.partition("/")[2]
    if verdict.kind != "wrong":
        return verdict
    if name in _DISPUTED:
        return _judge_disputed(case, name)
    if case.values and _judge(replace(case, tolerance=_rounding(case))).kind == "right":
        return Verdict(
            "inexact", "within two roundings of the largest output, but not its tolerance"
        )
    return verdict


def _rounding(case):
    """Two units in the last place of an output's largest value; the least, if there are several."""
    units = [
        2 * float(np.spacing(np.abs(x[np.isfinite(x)]).max(initial=0)))
        for x in case.values()[1]
        if x.dtype in (np.float16, np.float32, np.float64)
    ]
    return replace(case.tolerance, rtol=0, atol=min(units, default=0))


def _judge(case):
    try:
        _run(case)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, tilefit.Error) and not isinstance(error, InternalError):
            return Verdict("refused", _one_line(error))
        if isinstance(error, AssertionError) and (
            place.filename == __file__ or "numpy" in place.filename
        ):
            return Verdict("wrong", _one_line(error))
        where = f"{Path(place.filename).name}:{place.lineno}"
        return Verdict("crashed", f"{type(error).__name__} at {where}: {_one_line(error)}")
    return Verdict("right")
