"""The cases of three suites in one form, and the judge of their outputs."""

import json
import os
import re
import traceback
import warnings
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

import tilefit
from tilefit.errors import InternalError

SHARED = Path(__file__).resolve().parents[2] / "shared"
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
_TYPES = {"i1": bool, "bf16": ml_dtypes.bfloat16, "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz}
_TYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
for _bits in (8, 16, 32, 64):
    _TYPES |= {
        f"i{_bits}": f"int{_bits}",
        f"si{_bits}": f"int{_bits}",
        f"ui{_bits}": f"uint{_bits}",
    }


@dataclass(frozen=True)
class Case:
    name: str
    source: object
    values: object  # gives the inputs and the expected outputs; None to only compile
    rtol: float = 1e-3  # the defaults of ONNX's runner
    atol: float = 1e-7
    function: str | None = None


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
        Case(f"node/{c.name}", c.model, partial(_node_values, c), c.rtol, c.atol)
        for c in cases
        if all(map(_is_numeric, (*c.model.graph.input, *c.model.graph.output)))
    ]


def _flag_values(folder):
    """The flags are signless, so element types come from the function's signature."""
    text = (folder / "model.mlir").read_text()
    elements = iter(re.findall(r"vtensor<\[[^]]*\],(\w+)>", re.search("func.func.*", text)[0]))
    values = {"input": [], "expected_output": []}
    flags = (folder / "run_module_io_flags.txt").read_text()
    for kind, shape, file in re.findall(r"--(\w+)=((?:\d+x)*)\w+=@(\S+)", flags):
        array = np.fromfile(folder / file, _TYPES[next(elements)])
        values[kind].append(array.reshape([int(n) for n in shape.split("x")[:-1]]))
    return list(values.values())


@cache
def onnx_ops_cases():
    return [
        Case(f"onnx_ops/{path.parent.name}", path, partial(_flag_values, path.parent))
        for path in sorted(SHARED.glob("suites/onnx_ops/*/model.mlir"))
    ]


def read_value(folder, text):
    """A file, a bare number, or `2x2xf32=` and then all elements or one for all."""
    if text.endswith(".npy"):
        return np.load(folder / text)
    if "=" not in text:
        return np.array(text, np.float32 if "." in text else np.int32)
    type_, values = text.split("=")
    *shape, element = type_.split("x")
    numbers = np.array(values.replace("[", " ").replace("]", " ").split(), float)
    numbers, shape = numbers.astype(_TYPES[element]), list(map(int, shape))
    return np.full(shape, numbers[0]) if numbers.size == 1 else numbers.reshape(shape)


def _report(folder):
    about = json.loads((folder / "case.json").read_text())

    def values():
        return [[read_value(folder, text) for text in about[key]] for key in ("inputs", "expected")]

    model, given = next(folder.glob("model.*")), None if about["compile_only"] else values
    name = f"reports/{folder.name}"
    return Case(name, model, given, about["rtol"], about["atol"], about["function"])


@cache
def report_cases():
    return [_report(path.parent) for path in sorted(SHARED.glob("cases/reports/*/case.json"))]


SUITES = {"node": node_cases, "onnx_ops": onnx_ops_cases, "reports": report_cases}


def _assert_types(results, expected):
    got, wanted = ([(x.shape, x.dtype.name) for x in arrays] for arrays in (results, expected))
    assert got == wanted, f"the outputs are {got}, not {wanted}"


def _assert_values(case, results, expected):
    for got, wanted in zip(results, expected, strict=True):
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:
            is_relaxed = got.dtype.name == "bfloat16" and not case.name.startswith("reports")
            rtol = max(case.rtol, 2**-6) if is_relaxed else case.rtol  # as ONNX's runner does
            with np.errstate(invalid="ignore"):
                got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(got, wanted, rtol, case.atol)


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
        module = tilefit.compile(case.source, TARGET)
    if case.values is None:
        return
    model, (inputs, expected) = tilefit.load(module, DEVICE), case.values()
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
    from support import onnx_runtime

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
    if case.values and _judge(replace(case, rtol=0, atol=_rounding(case))).kind == "right":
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
    return min(units, default=0)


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
