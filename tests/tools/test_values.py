"""Values as the command line spells them."""

import numpy as np
import pytest

from support.models import Net
from tilefit.cli.main import main
from tilefit.ir.dtypes import F32, I64
from tilefit.tools.values import format_value, parse_value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2x3xf32", np.zeros((2, 3), np.float32)),
        ("2x3xf32=7", np.full((2, 3), 7, np.float32)),
        ("3xf32=-1 2 3", np.float32([-1, 2, 3])),
        ("3xf16=nan, -inf, 1e-3", np.float16([np.nan, -np.inf, 1e-3])),
        ("2x2xi32=[[1 2][3 4]]", np.int32([[1, 2], [3, 4]])),
        ("3xi1=1 false True", np.array([True, False, True])),
        ("0x2xi8", np.zeros((0, 2), np.int8)),
        ("f32=2", np.array(2, np.float32)),
        ("9007199254740993", np.array(9007199254740993)),
    ],
)
def test_values_parse_and_print_back(text, expected):
    np.testing.assert_array_equal(parse_value(text, I64), expected, strict=True)
    np.testing.assert_array_equal(parse_value(format_value(expected), F32), expected, strict=True)


def test_a_float_on_the_command_line_must_fit(tmp_path):
    net, path = Net(21), tmp_path / "m.onnx"
    model = net.model(net.Identity(net.input("x", ("n", 2), np.float16)))
    path.write_bytes(model.SerializeToString())
    assert main(["run", str(path), "--input", "1x2xf16=65504 inf"]) == 0
    assert main(["run", str(path), "--input", "1x2xf16=1 70000"]) == 2
