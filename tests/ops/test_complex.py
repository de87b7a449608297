"""Complex numbers, in the op library and at a function's boundary."""

import operator

import numpy as np
import pytest

import tilefit
from support.library import run_ops
from support.mlir import refusal, sample
from tilefit.cli.main import main
from tilefit.ops.complex import bilinear, elementwise_any, from_pairs, to_pairs
from tilefit.ops.matrix import matmul
from tilefit.ops.scalars import complex as scalars

Z, W = (sample(6, 6, 2, seed=seed) * 2 for seed in (1, 2))
Z[0, :4] = [[-4, 0], [-4, -0.0], [1e-4, 1e-5], [0, 3]]


def as_complex(pairs):
    return pairs.view(np.complex64)[..., 0]


def test_functions_agree_with_numpy():
    names = [name for name in scalars.COMPLEX_FUNCTIONS if name != "rsqrt"]
    unary = [(scalars.COMPLEX_FUNCTIONS[name], getattr(np, name)) for name in names]
    binary = [(f, f) for f in (operator.mul, operator.truediv)] + [(scalars.power, np.power)]

    def build(z, w):
        z, w = from_pairs(z), from_pairs(w)
        results = [elementwise_any(ours, z) for ours, _ in unary]
        results += [elementwise_any(ours, z, w) for ours, _ in binary]
        return list(map(to_pairs, [*results, bilinear(matmul, z, w)]))

    z, w = (as_complex(x).astype(complex) for x in (Z, W))
    expected = [*(f(z) for _, f in unary), *(f(z, w) for _, f in binary), z @ w]
    for got, wanted in zip(run_ops(build, Z, W), expected, strict=True):
        np.testing.assert_allclose(as_complex(got), wanted, rtol=1e-5)


def test_sizes_and_quotients_do_not_overflow():
    def build(pairs):
        z = from_pairs(pairs)
        return [elementwise_any(abs, z), to_pairs(elementwise_any(operator.truediv, z, z))]

    size, one = run_ops(build, np.float32([[3e30, 4e30], [3e-30, -4e-30]]))
    np.testing.assert_allclose(size, [5e30, 5e-30], rtol=1e-6)
    np.testing.assert_allclose(as_complex(one), 1, rtol=1e-6)


SWAP = """
func.func @main(%z: tensor<?xcomplex<f32>>) -> (tensor<2xcomplex<f64>>, tensor<?xcomplex<f32>>) {
  %c = arith.constant dense<[(1.0, 2.0), (3.0, -4.0)]> : tensor<2xcomplex<f64>>
  return %c, %z : tensor<2xcomplex<f64>>, tensor<?xcomplex<f32>>
}"""


def test_callers_pass_and_get_complex_arrays(tmp_path):
    tilefit.compile(SWAP).save(tmp_path / "swap.tfit")
    model, z = tilefit.load(tmp_path / "swap.tfit"), as_complex(Z)[:, 1]
    assert (model.inputs[0].dtype, model.results[0].shape) == (np.complex64, (2,))
    for given in (z, z.tolist(), Z[:, 1]):
        constant, same = model(given)
        np.testing.assert_array_equal(constant, np.array([1 + 2j, 3 - 4j]), strict=True)
        np.testing.assert_array_equal(same, z, strict=True)


@pytest.mark.parametrize("wrong", [np.zeros(3, np.complex128), np.zeros(2, np.float32)])
def test_other_arrays_are_refused(wrong):
    assert "input 'z' must be" in refusal(SWAP, wrong)


def test_commands_read_compare_and_save_complex_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "swap.mlir").write_text(SWAP)
    np.save("z.npy", z := as_complex(Z)[1])
    np.save("conjugate.npy", z.conj())
    run = ["run", "swap.mlir", "--input", "@z.npy"]
    assert main([*run, "--output", "@c.npy", "@same.npy"]) == 0
    np.testing.assert_array_equal(np.load("same.npy"), z, strict=True)
    assert main([*run, "--expect", "@c.npy", "@z.npy"]) == 0
    assert main([*run, "--expect", "@c.npy", "@conjugate.npy"]) == 1
    assert "mismatch: result 'result1'" in capsys.readouterr().err
