"""What a model tells of itself, calls by name, and pickles."""

import pickle

import numpy as np
import onnx.parser
import pytest

import tilefit
from support.parameter_files import safetensors
from tilefit.frontends.onnx import importer

X = np.arange(6, dtype=np.float32).reshape(2, 3)
HEADER = '<ir_version: 8, opset_import: ["" : 17], metadata_props: ["rate": "16000"]>'
GRAPH = """
net (float[n, 3] "x.0", float[n, 3] past) => (float[] sum, float[] twice) {
    sum = Add ("x.0", past)
    twice = Concat <axis = 0> (sum, sum)
}"""
SCALED = """
util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<2x3xf32>
func.func @scale(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %w = util.global.load @w : tensor<2x3xf32>
  %y = arith.mulf %x, %w : tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
func.func @same(%x: tensor<?xi8>) -> tensor<?xi8> { return %x : tensor<?xi8> }"""


def copied(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def module():
    return tilefit.compile(onnx.parser.parse_model(HEADER + GRAPH))


def test_a_saved_model_tells_of_itself(module, tmp_path):
    module.save(tmp_path / "m.tfit")
    model = tilefit.load(tmp_path / "m.tfit")
    assert list(model.functions) == ["main"]
    assert model.inputs == (("x.0", np.float32, ("n", 3)), ("past", np.float32, ("n", 3)))
    assert model.results == (("sum", np.float32, ("n", 3)), ("twice", np.float32, (None, 3)))
    assert model.metadata == {"rate": "16000"}


def test_inputs_and_results_by_name(module):
    model, inputs = tilefit.load(copied(module)), {"past": X, "x.0": X * 2}
    results = model.run(inputs)
    assert list(results) == ["sum", "twice"]
    np.testing.assert_array_equal(results["sum"], X * 3)
    np.testing.assert_array_equal(model(inputs)[1], np.tile(X * 3, (2, 1)))
    for wrong in ([X, X], {0: X}, {"past": X}):
        with pytest.raises(tilefit.Error):
            model.run(wrong)


def test_a_pickled_model_has_a_copy_of_the_state():
    source = onnx.parser.parse_model(HEADER + GRAPH)
    model = tilefit.load(tilefit.compile(source, state={"past": "sum"}))
    model(X)
    other = copied(model)
    for each in (other, model):
        np.testing.assert_array_equal(each(X)[:2], X * 2)


def test_a_pickled_model_still_compiles_for_unusual_extents(monkeypatch):
    monkeypatch.setattr(importer, "MOST_NODES_TWICE", 0)
    module = tilefit.compile(onnx.parser.parse_model(HEADER + GRAPH))
    assert module._contents.header.lacks_unusual_extents
    np.testing.assert_array_equal(copied(tilefit.load(module))(X, X[:1])[0], X + X[:1])


def test_functions_and_parameters(tmp_path):
    module = tilefit.compile(SCALED)
    (path := tmp_path / "w.safetensors").write_bytes(safetensors({"w": X}))
    model = copied(tilefit.load(module, parameters={"model": path}))
    assert (list(model.functions), model.metadata) == (["scale", "same"], {})
    assert model.functions["same"].inputs[0].dtype == np.int8
    np.testing.assert_array_equal(model["scale"](X), X * X)
    with pytest.raises(tilefit.Error, match="pickle its Module"):
        pickle.dumps(tilefit.load(module, parameters={"model": {"w": X}}))
