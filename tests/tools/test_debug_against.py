"""`tilefit debug --against onnxruntime`."""

import sys

import numpy as np
import onnx.parser
import pytest

from tilefit.cli.main import main
from tilefit.frontends.onnx.table import LOWERINGS

HEADER = '<ir_version: 8, opset_import: ["" : 17]> net (float[4096] x) => (float[4096] y)'
# Both engines' sines are right, and differ in their last bits. So the sign of this zero is noise.
NOISE = """
    s = Sin (x)
    c = Cos (x)
    ss = Mul (s, s)
    cc = Mul (c, c)
    sum = Add (ss, cc)
    one = Constant <value = float {1}> ()
    above = Greater (sum, one)
    flag = Cast <to = 1> (above)"""


@pytest.fixture
def debug(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).uniform(-3, 3, 4096).astype(np.float32))

    def run(body, *flags):
        onnx.save(onnx.parser.parse_model(f"{HEADER} {{ {body} }}"), "m.onnx")
        status = main(["debug", "m.onnx", "--against", "onnxruntime", "--input", "@x.npy", *flags])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def wrong_abs(monkeypatch):
    """A fault in the front end, which the interpreter shares."""
    monkeypatch.setitem(LOWERINGS, "Abs", LOWERINGS["Relu"])


def test_agreement(debug):
    assert debug("y = Sin (x)") == (0, "every result matches ONNX Runtime's\n")


def test_a_difference_that_is_made(debug, wrong_abs):
    body = """
        items = SequenceConstruct (x, x)
        first = Constant <value = int64 {0}> ()
        item = SequenceAt (items, first)
        unused = Abs (x)
        size = Abs (item)
        y = Neg (size)"""
    status, text = debug(body)
    assert status == 1
    assert text.startswith("m.onnx: Abs 'size': the difference is made here")


def test_a_difference_that_is_amplified_does_not_hide_a_later_one(debug, wrong_abs):
    status, text = debug(f"{NOISE} size = Abs (x) y = Add (flag, size)")
    assert status == 1
    assert text.startswith("m.onnx: Greater 'above': a small difference is only amplified here")
    assert "operand 'sum'" in text and "of its own is Abs 'size'" in text


def test_it_tells_where_a_difference_becomes_large(debug):
    body = """
        many = Constant <value = float {1e5}> ()
        s = Sin (x)
        angle = Mul (s, many)
        wave = Sin (angle)
        wider = Mul (wave, many)
        y = Sin (wider)"""
    status, text = debug(body)
    assert status == 1 and "Sin 'wave': a small difference" in text
    assert "a tenth of the values at Sin 'y'" in text


def test_what_it_cannot_do(debug, monkeypatch):
    status, text = debug("y = Neg (x)", "--state", "x=y")
    assert status and "--state" in text
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, text = debug("y = Neg (x)")
    assert status and "pip install onnxruntime" in text
