"""A large model gets its function for unusual extents when a call first needs it."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tilefit
from support.models import Net, as_list, assert_close, onnx_runtime
from support.suite import data_set, outcomes
from support.suite import tilefit as command
from tilefit.cli.main import main
from tilefit.compiler import driver


def large(net, result, *others, scale=1.0):
    """With more nodes than a small model has."""
    for _ in range(501):
        result = net.Identity(result)
    return net.model(net.Mul(result, scale), *others)


def namesakes(**options):
    net = Net()
    return large(net, net.Add(net.input("x", ("b", "n")), net.input("y", ("b", "n"))), **options)


def stretched_before_a_reshape():
    net = Net()
    x, y = net.input("x", ("a", 3)), net.input("y", ("b", 3))
    return large(net, net.Reshape(net.Add(x, y), net.Concat(net.Shape(x, end=1), [-1], axis=0)))


def empty_part():
    net = Net()
    return large(net, net.Concat(net.input("x", ("a", "b")), net.input("y", ("c", "d")), axis=0))


def zero_in_a_shape():
    net = Net()
    x, y = net.input("x", ("a", 6)), net.input("y", ("b",))
    return large(net, net.Reshape(x, net.Concat(net.Shape(y), [-1], axis=0)))


def values(*shapes):
    return [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    requests, compile = [], driver.compile_request
    monkeypatch.setattr(driver, "compile_request", lambda *a: requests.append(a) or compile(*a))
    return requests


@pytest.mark.parametrize(
    ("make", "usual", "unusual"),
    [
        (namesakes, [(2, 3), (2, 3)], [(2, 1), (1, 3)]),
        (stretched_before_a_reshape, [(2, 3), (2, 3)], [(1, 3), (4, 3)]),
        (empty_part, [(2, 3), (1, 3)], [(2, 3), (0, 5)]),
        (zero_in_a_shape, [(2, 6), (3,)], [(2, 6), (0,)]),
    ],
)
def test_the_first_unusual_call_compiles(compiles, make, usual, unusual):
    source = make()
    model = tilefit.load(tilefit.compile(source))
    source.Clear()
    for shapes, count in ((usual, 1), (unusual, 2), (unusual, 2), (usual, 2)):
        inputs = values(*shapes)
        assert_close(as_list(model.session()(*inputs)), onnx_runtime(make(), inputs))
        assert len(compiles) == count


def test_on_every_device_and_from_several_threads(load_anywhere, compiles):
    model, (x, y) = load_anywhere(namesakes()), values((2, 1), (1, 3))
    with ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(lambda _: model(y=y, x=x), range(2))), [x + y] * 2)
    assert len(compiles) == 2


def test_a_slip_in_a_call_compiles_nothing(compiles):
    model = tilefit.load(tilefit.compile(namesakes()))
    for shapes in ([(2, 3), (3, 3)], [(2, 3), (3,)]):
        with pytest.raises(tilefit.Error, match="input 'y' must be"):
            model(*values(*shapes))
    assert len(compiles) == 1


def test_state_passes_between_the_two_modules(compiles):
    net = Net()
    x, y = (net.input(name, ("b", "n", 2)) for name in "xy")
    present = net.Concat(net.input("past", (2, "p", 2)), net.Add(x, y), axis=1)
    source = large(net, present, present)
    model, past = (
        tilefit.load(tilefit.compile(source, state={"past": present})),
        values((2, 0, 2))[0],
    )
    for shape in ((2, 3, 2), (1, 1, 2), (2, 3, 2), (2, 1, 2)):
        inputs = values((2, 3, 2), shape)
        wanted, past = onnx_runtime(source, [*inputs, past])
        assert_close([model(*inputs)], [wanted])
    assert len(compiles) == 2


def test_both_modules_are_cached(compiles, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "cache"))
    onnx.save(namesakes(), "m.onnx")
    assert main(["run", "m.onnx", "--input", "1x2xf32=1", "1x1xf32=2"]) == 0
    assert "[3.0 3.0]" in capsys.readouterr().out
    model, (x, y) = tilefit.load("m.onnx"), values((2, 1), (1, 3))
    os.chdir("cache")
    assert_close([model(x, y)], [x + y])
    assert len(compiles) == 2


@pytest.mark.parametrize("change", [lambda path: onnx.save(namesakes(scale=2.0), path), os.remove])
def test_a_changed_source_is_never_used(compiles, change):
    onnx.save(namesakes(), "m.onnx")
    model = tilefit.load("m.onnx")
    change("m.onnx")
    with pytest.raises(tilefit.Error, match="source model, which has changed"):
        model(*values((2, 1), (1, 3)))


def test_a_module_file_needs_the_flag(compiles):
    onnx.save(namesakes(), "m.onnx")
    x, y = values((2, 1), (1, 3))
    assert main(["compile", "m.onnx", "-o", "m.tfit"]) == 0
    with pytest.raises(tilefit.Error, match="compile with --unusual-extents"):
        tilefit.load("m.tfit")(x, y)
    assert main(["compile", "m.onnx", "--unusual-extents", "-o", "a.tfit"]) == 0
    tilefit.compile("m.onnx", unusual_extents=True).save("b.tfit")
    os.remove("m.onnx")
    assert_close([tilefit.load(name)(x, y) for name in ("a.tfit", "b.tfit")], [x + y] * 2)


def test_a_suite_runs_such_a_case(compiles, tmp_path):
    x, y = values((2, 1), (1, 3))
    data_set(tmp_path / "case", {"x": x, "y": y}, {"z": x + y})
    onnx.save(namesakes(), "case/model.onnx")
    assert command("suite", "case", "-o", "r.json")[0] == 0
    assert outcomes(tmp_path / "r.json") == {"case": "passed"}
