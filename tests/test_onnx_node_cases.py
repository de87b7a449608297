"""The ONNX project's own operator tests, which come with the onnx package."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from support import as_list, interpret

import tilefit
import tilefit.frontends.onnx.lowerings
from tilefit.errors import InternalError
from tilefit.frontends.onnx.table import LOWERINGS

# Operands that give shapes or axes are inputs in these cases, and constants in real models.
FIRST_FIXED_INPUT = {
    **dict.fromkeys(["ConstantOfShape", "Range"], 0),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split"], 1),
    **dict.fromkeys(["Pad", "Resize", "Upsample", "Dropout", "CumSum", "TopK"], 1),
    **{op: 1 for op in LOWERINGS if op.startswith("Reduce")},
}
# This case counts a tap beyond the padding. ONNX Runtime does not, and we give its answer.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
REFUSALS = (
    "not supported",
    "are supported",
    "is supported",
    "is not a tensor",
    "depends on input data",
)


def supported_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    by_op = {}
    for case in cases:
        nodes = case.model.graph.node
        if case.name == DISPUTED:
            continue
        if len(nodes) == 1 and nodes[0].op_type in LOWERINGS and not nodes[0].domain:
            by_op.setdefault(nodes[0].op_type, []).append(case)
    return by_op


CASES = supported_cases()


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_fixed_operands(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (node,) = model.graph.node
    fixed = node.input[FIRST_FIXED_INPUT.get(node.op_type, len(node.input)) :]
    inputs = []
    for declared, value in zip(model.graph.input, case.data_sets[0][0], strict=True):
        if declared.name in fixed:
            tensor = onnx.numpy_helper.from_array(np.asarray(as_array(value)), declared.name)
            model.graph.initializer.append(tensor)
        else:
            inputs.append(as_array(value))
    return model, inputs


@pytest.mark.parametrize("op", sorted(CASES))
def test_each_case_is_right_or_clearly_refused(op):
    passed = 0
    for case in CASES[op]:
        model, inputs = with_fixed_operands(case)
        try:
            module = tilefit.compile(model)
        except tilefit.Error as error:
            assert not isinstance(error, InternalError), case.name
            assert any(words in str(error) for words in REFUSALS), f"{case.name}: {error}"
            continue
        inputs = [np.asarray(value) for value in inputs]
        expected = [np.asarray(as_array(value)) for value in case.data_sets[0][1]]
        for results in (interpret(model, inputs), as_list(tilefit.load(module)(*inputs))):
            for got, wanted in zip(results, expected, strict=True):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case.name
                rtol = 2**-6 if got.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner does
                got, wanted = got.astype(np.float64), wanted.astype(np.float64)
                np.testing.assert_allclose(got, wanted, rtol, case.atol, err_msg=case.name)
        passed += 1
    assert passed > 0


def test_the_cases_cover_every_operator():
    assert set(CASES) == set(LOWERINGS)
