"""Caches in their usual spellings: right over several calls, and never copied whole."""

import numpy as np
import onnx
import pytest

import tilefit
from support.mlir import sample
from support.models import as_list, assert_close, onnx_runtime
from support.stateful import LENGTH, SPELLINGS, program
from tilefit.runtime.gpu.module import GpuModule


def check_calls(model, spelling, element):
    cache = np.ones((2, LENGTH, 3), sample(element=element).dtype)
    for at in (3, 0, LENGTH - 1, 3, 9):
        x = sample(2, 1, 3, element=element, seed=cache.size + at)
        model(x, [at])
        if spelling.startswith(("cat", "concat")):
            cache = np.concatenate([cache, x], 1)
        else:
            cache[:, [at, 5] if "twice" in spelling else [at]] = x
        np.testing.assert_array_equal(model["read"](), cache, strict=True)


@pytest.fixture
def copies(monkeypatch):
    """Counts the launches of a third call on a GPU that make a whole cache from another."""

    def counted(source, *calls, **options):
        model = tilefit.load(tilefit.compile(source, "cuda:sm_80", **options), "simulator")
        assert isinstance(model._module, GpuModule)
        model(*calls[0])
        model(*calls[1])  # which makes room to grow
        runs, kernels = [], type(model._module._kernels)
        record = kernels.record
        model._module._idle.clear()  # so that all is recorded anew
        monkeypatch.setattr(kernels, "record", lambda *x: runs.extend(x[1]) or record(*x))
        model(*calls[2])
        assert runs
        sizes = ([span.size for span in run.buffers] for run in runs)
        return sum(first >= 6 * LENGTH * 2 <= max(rest, default=0) for first, *rest in sizes)

    return counted


@pytest.mark.parametrize("element", ["f32", "f16"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_global_is_written_in_place(spelling, element, copies):
    text = program(spelling, element)
    check_calls(tilefit.load(tilefit.compile(text)), spelling, element)
    assert copies(text, *[(sample(2, 1, 3, element=element), [7])] * 3) == 0


def test_a_cache_that_is_also_returned_is_copied(copies):
    text = program("insert_slice", "f16").replace("xi64>) {", "xi64>) -> !c {")
    text = text.replace("  return\n", "  return %old : !c\n")
    assert copies(text, *[(sample(2, 1, 3, element="f16"), [7])] * 3) == 1


@pytest.mark.parametrize("spelling", ["insert_slice in a loop", "concat in a loop", "index_put"])
def test_halves_are_written_on_every_back_end(spelling, load_anywhere):
    check_calls(load_anywhere(program(spelling, "f16")), spelling, "f16")


TILES = """!t = tensor<9x20xf32>
func.func @main(%x: !t, %tile: tensor<2x5xf32>, %n: index) -> !t {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> !t {
    %old = tensor.extract_slice %a[%i, 1] [2, 5] [1, 1] : !t to tensor<2x5xf32>
    %new = arith.addf %old, %tile : tensor<2x5xf32>
    %b = tensor.insert_slice %new into %a[%i, %i] [2, 5] [2, STEP] : tensor<2x5xf32> into !t
    %corner = tensor.extract %b[%i, %i] : !t
    %c = tensor.insert %corner into %b[%c0, %i] : !t
    scf.yield %c : !t
  }
  return %y : !t
}"""


@pytest.mark.parametrize("step", [1, 3])
def test_a_loop_updates_strided_tiles_that_it_also_reads(step, load_anywhere):
    x, tile = sample(9, 20), sample(2, 5)
    result, expected = load_anywhere(TILES.replace("STEP", str(step)))(x, tile, 6), sample(9, 20)
    np.testing.assert_array_equal(x, expected)
    for i in range(6):
        expected[i : i + 3 : 2, i : i + 5 * step : step] = expected[i : i + 2, 1:6] + tile
        expected[0, i] = expected[i, i]
    np.testing.assert_array_equal(result, expected)


def test_a_place_out_of_range_is_an_error(load_anywhere):
    model = load_anywhere(program("insert_slice", "f32"))
    with pytest.raises(tilefit.Error, match=r"insert_slice.*out of range"):
        model(sample(2, 1, 3), [LENGTH])


CACHES = {"past*": "present*"}
PAIR = "T[2, 2, p, 8] past0, T[2, 2, p, 8] past1"
PRESENT = "T[2, 2, t, 8] present0, T[2, 2, t, 8] present1"
HEADS = f"(T[2, s, 16] x, int32[2] last, int32 total, {PAIR}) => (T[2, s, 16] y, {PRESENT})"
TABLE = f"(T[2, s, 16] x, int32[2] last, int32 total, T[2, {3 * LENGTH}, 16] past0)"
TABLE += f" => (T[2, 1, 16] y, T[2, {3 * LENGTH}, 16] present0)"
SUM = "axes = Constant <value = int64[1] {1}> () y = ReduceMax (present0, axes)"
OPERATORS = {
    "Attention": (HEADS, """y, present0, present1 = Attention <q_num_heads = 2, kv_num_heads = 2>
        (x, x, x, "", past0, past1)"""),
    "MultiHeadAttention": (HEADS, """y, present0, present1 = com.microsoft.MultiHeadAttention
        <num_heads = 2> (x, x, x, "", "", "", past0, past1)"""),
    "GroupQueryAttention": (HEADS, """y, present0, present1 = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2> (x, x, x, past0, past1, last, total)"""),
    "TensorScatter": (TABLE, f"""at = Cast <to = 7> (last)
        present0 = TensorScatter <mode = "circular"> (past0, x, at) {SUM}"""),
    "ScatterND": (TABLE, f"""at = Cast <to = 7> (last)
        items = Constant <value = int64[2] {{0, 1}}> ()
        one = Constant <value = int64[1] {{1}}> ()
        a = Unsqueeze (items, one) b = Unsqueeze (at, one)
        places = Concat <axis = 1> (a, b) rows = ReduceMax <keepdims = 0> (x, one)
        present0 = ScatterND (past0, places, rows) {SUM}"""),
}  # fmt: skip


def decoder(operator, element, held="p"):
    signature, nodes = OPERATORS[operator]
    signature = signature.replace("T[", {"f32": "float[", "f16": "float16["}[element])
    head = '<ir_version: 10, opset_import: ["" : 24, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(
        f"{head} g {signature.replace(' p,', f' {held},')} {{ {nodes} }}"
    )


def steps(element):
    for total, count in ((LENGTH, LENGTH), (LENGTH + 1, 1), (LENGTH + 2, 1)):
        x = sample(2, count, 16, element=element, seed=total)
        yield x, np.int32([total - 1] * 2), np.array(total, np.int32)


@pytest.mark.parametrize("element", ["f32", "f16"])
@pytest.mark.parametrize(
    ("operator", "held"), [*((x, "p") for x in OPERATORS), ("GroupQueryAttention", 2 * LENGTH)]
)
def test_an_operators_cache_is_written_in_place(operator, held, element):
    source, exact = decoder(operator, element, held), decoder(operator, "f32", held)
    model = tilefit.load(tilefit.compile(source, state=CACHES))
    shapes = ([n.dim_value for n in x.type.tensor_type.shape.dim] for x in exact.graph.input[3:])
    state, blocks = [np.zeros(shape, np.float32) for shape in shapes], []
    for x, *lengths in steps(element):
        y, *state = onnx_runtime(exact, [x.astype(np.float32), *lengths, *state])
        tolerance = 2e-3 if element == "f16" else 2e-5
        assert_close(as_list(model(x, *lengths)), [y.astype(x.dtype)], tolerance)
        blocks.append(model._session._state["past0"].block)
    assert blocks[-1] is blocks[-2]
