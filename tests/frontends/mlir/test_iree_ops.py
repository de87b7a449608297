"""The ops of IREE's own dialects that its tests use, and the rarer ones of MLIR's."""

import ml_dtypes
import numpy as np
import pytest

import tilefit
from support.iree_tools import CPU, real
from support.mlir import check, check_body, f32, function, i32, sample

X = sample(3, 4)


@pytest.mark.parametrize("types", ["f32 i8", "i8 f32", "f16 i64", "ui16 bf16", "i32 f32"])
def test_bitcast_regroups_memory(types):
    old, new = (sample(4, 8, element=name) for name in types.split())
    x = new.view(old.dtype) if new.dtype.kind not in "iu" else old
    check_body("%r = flow.tensor.bitcast %x : $x -> $r", {"x": x}, {"r": x.view(new.dtype)})


def test_bitcast_to_packed_bits():
    x, packed = sample(3, element="ui8"), "tensor<24xi1, #iree_encoding.packed_storage>"
    bits = np.unpackbits(x, bitorder="little").astype(bool)
    body = f"""%b = flow.tensor.bitcast %x : $x -> {packed}
      %y = flow.tensor.bitcast %b : {packed} -> $y"""
    check_body(body, {"x": x}, {"b": bits, "y": x})


def test_elements_pass_between_devices():
    body = """%c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      %c3 = arith.constant 3 : index
      %d = tensor.cast %x : $x to tensor<?x4xf32>
      %t = flow.tensor.transfer %d : tensor<?x4xf32>{%c3} to #hal.device.promise<@a>
      %b = flow.tensor.barrier %t : tensor<?x4xf32>{%c3} on #hal.device.promise<@a>
      %e = flow.tensor.load %b[%c2, %c0] : tensor<?x4xf32>{%c3}
      %r = flow.tensor.store %e, %x[%c0, %c2] : $x"""
    expected = X.copy()
    expected[0, 2] = X[2, 0]
    check_body(body, {"x": X}, {"r": expected})


@pytest.mark.parametrize("basis", ["2, %n, 5", "%n, 5"])
def test_an_index_is_split_and_joined(basis):
    text = f"""func.func @main(%i: index, %n: index) -> (index, index, index, index, index) {{
      %s:3 = affine.delinearize_index %i into ({basis}) : index, index, index
      %j = affine.linearize_index disjoint [%s#2, %s#1, %s#0] by ({basis}) : index
      %k = affine.linearize_index [%i, %i] by (%n) : index
      return %s#0, %s#1, %s#2, %j, %k : index, index, index, index, index
    }}"""
    check(text, ([23, 3], [*np.unravel_index(23, (2, 3, 5)), 3 * 15 + 1 * 5 + 1, 23 * 4]))


def test_scaled_floats():
    x, scale = f32([0.7, -13, 40]), f32([0.5, 4, 8]).astype(ml_dtypes.float8_e8m0fnu)
    small = (x / f32(scale)).astype(ml_dtypes.float4_e2m1fn)
    body = """%q = arith.scaling_truncf %x, %s : $x, $s to $q
      %r = arith.scaling_extf %q, %s : $q, $s to $r"""
    check_body(body, {"x": x, "s": scale}, {"q": small, "r": f32(small) * f32(scale)})


def test_masked_indices_may_be_out_of_range():
    inputs = {"x": X, "i": i32([2, 99]), "m": np.array([True, False]), "u": sample(2, 4)}
    body = """%g = iree_linalg_ext.gather dimension_map = [0]
        ins(%x, %i, %m : $x, $i, $m) outs(%u : $u) -> $g
      %s = iree_linalg_ext.scatter dimension_map = [0] unique_indices(true)
        ins(%u, %i, %m : $u, $i, $m) outs(%x : $x) {
      ^bb0(%new: f32, %old: f32):
        iree_linalg_ext.yield %new : f32
      } -> $s"""
    u = inputs["u"]
    check_body(body, inputs, {"g": np.stack([X[2], u[1]]), "s": np.stack([X[0], X[1], u[0]])})


def test_mapped_loads_and_stores():
    x, places, old = f32([1, 2, 3]), np.array([2, -5, 0, 3]), f32([5, 6, 7, 8])
    body = """%l = iree_linalg_ext.map_load %x into %old {
      ^bb0(%i: index):
        %p = tensor.extract %places[%i] : $places
        %pad = arith.constant -1.0 : f32
        iree_linalg_ext.yield %p, %pad : index, f32
      } : $x into $old -> $l
      %s = iree_linalg_ext.map_store %old into %x {
      ^bb0(%i: index):
        %p = tensor.extract %places[%i] : $places
        %c3 = arith.constant 3 : index
        %inside = arith.cmpi ult, %p, %c3 : index
        iree_linalg_ext.yield %p, %inside : index, i1
      } : $old into $x -> $s"""
    results = {"l": f32([3, -1, 1, -1]), "s": f32([7, 2, 5])}
    check_body(body, {"x": x, "places": places, "old": old}, results)


def test_the_stages_of_an_fft():
    z = sample(2, 4) + 1j * sample(2, 4, seed=1)
    shuffled, expected = z[:, [0, 2, 1, 3]], np.fft.fft(z)
    body = """%c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %h:2 = iree_linalg_ext.fft ins(%c1 : index) outs(%x, %y : $x, $y) : $x, $y
      %re, %im = iree_linalg_ext.fft ins(%c2, %c, %s : index, $c, $s)
        outs(%h#0, %h#1 : $x, $y) : $x, $y"""
    inputs = {"x": f32(shuffled.real), "y": f32(shuffled.imag), "c": f32([1, 0]), "s": f32([0, -1])}
    check_body(body, inputs, {"re": f32(expected.real), "im": f32(expected.imag)})


@pytest.mark.slow
def test_winograd_transforms_are_those_of_iree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = {"x": sample(1, 2, 9, 8), "w": sample(3, 2, 3, 3), "t": sample(8, 8, 1, 2, 1, 2)}
    shapes = {"a": (8, 8, 1, 2, 1, 2), "b": (8, 8, 2, 3), "c": (1, 2, 12, 6)}
    kinds = [("input", "image"), ("filter", "kernel"), ("output", "image")]
    body = "".join(
        f"""%e{r} = tensor.empty() : ${r}
        %{r} = iree_linalg_ext.winograd.{kind}_transform output_tile_size(6) kernel_size(3)
          {axes}_dimensions([2, 3]) ins(%{x} : ${x}) outs(%e{r} : ${r}) -> ${r}\n"""
        for x, r, (kind, axes) in zip(inputs, shapes, kinds, strict=True)
    )
    text = function(body, inputs, {name: sample(*shape) for name, shape in shapes.items()})
    (tmp_path / "m.mlir").write_text(text)
    for name, array in inputs.items():
        np.save(name, array)
    real(f"compile m.mlir {CPU} -o m.vmfb")
    flags = [*(f"--input=@{x}.npy" for x in inputs), *(f"--output=@{r}.npy" for r in shapes)]
    real(f"run-module --module=m.vmfb {' '.join(flags)}")
    check(text, (inputs.values(), [np.load(f"{name}.npy") for name in shapes]))


@pytest.mark.parametrize("bits", [8, 24, 64])
def test_bit_counts(bits):
    numbers = [0, 1, 12, 2 ** (bits - 1) - 4, 2**bits - 2]
    digits, narrow = [f"{n:0{bits}b}" for n in numbers], f"tensor<5xi{bits}>"
    results = {
        "ctlz": [bits - len(text.lstrip("0")) for text in digits],
        "cttz": [bits - len(text.rstrip("0")) for text in digits],
        "ctpop": [text.count("1") for text in digits],
    }
    body = f"%n = arith.trunci %x : $x to {narrow}\n" + "".join(
        f"%{op}n = math.{op} %n : {narrow}\n%{op} = arith.extui %{op}n : {narrow} to $x\n"
        for op in results
    )
    x = np.array(numbers, np.uint64).view(np.int64)
    check_body(body, {"x": x}, {op: np.array(counts) for op, counts in results.items()})


def test_complex_numbers_in_a_reduction():
    z, c = X + 1j * sample(3, 4, seed=1), "complex<f32>"
    text = f"""func.func @main(%z: tensor<3x4x{c}>) -> (tensor<2x{c}>, tensor<2xf32>) {{
      %rows = tensor.extract_slice %z[1, 0] [2, 4] [1, 1] : tensor<3x4x{c}> to tensor<2x4x{c}>
      %k = complex.constant [1.0 : f32, -2.0 : f32] : {c}
      %e = tensor.empty() : tensor<2x{c}>
      %start = linalg.fill ins(%k : {c}) outs(%e : tensor<2x{c}>) -> tensor<2x{c}>
      %zero = arith.constant dense<0.0> : tensor<2xf32>
      %r:2 = linalg.generic {{iterator_types = ["parallel", "reduction"], indexing_maps = [
          affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>]}}
          ins(%rows : tensor<2x4x{c}>) outs(%start, %zero : tensor<2x{c}>, tensor<2xf32>) {{
      ^bb0(%x: {c}, %product: {c}, %sum: f32):
        %size = complex.abs %x : {c}
        %im = complex.im %x : {c}
        %w = complex.create %im, %size : {c}
        %y = complex.exp %w fastmath<fast> : {c}
        %q = complex.div %y, %k : {c}
        %next = complex.mul %product, %q : {c}
        %more = arith.addf %sum, %size : f32
        linalg.yield %next, %more : {c}, f32
      }} -> (tensor<2x{c}>, tensor<2xf32>)
      return %r#0, %r#1 : tensor<2x{c}>, tensor<2xf32>
    }}"""
    product, total = tilefit.load(tilefit.compile(text))(z)
    factors = np.exp(z.imag + 1j * abs(z))[1:] / (1 - 2j)
    np.testing.assert_allclose(product, factors.prod(1) * (1 - 2j), rtol=1e-5)
    np.testing.assert_allclose(total, abs(z[1:]).sum(1), rtol=1e-5)


def test_top_k_without_positions():
    body = """%e = tensor.empty() : $r
      %r = iree_linalg_ext.topk_v2 dimension(1) is_sorted ins(%x : $x) outs(%e : $r) {
      ^bb0(%a: f32, %b: f32):
        %first = arith.cmpf olt, %a, %b : f32
        iree_linalg_ext.yield %first : i1
      } -> $r"""
    check_body(body, {"x": X}, {"r": np.sort(X)[:, :2]})
