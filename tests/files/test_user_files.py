"""Files as people have them give the clean file's result. Others are named for what they are."""

import gzip
import io
import os
import pickle
import shlex
import struct
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilefit
from support.gpu import lavapipe
from tilefit.artifact.tuning import read_tuning
from tilefit.cli.main import main
from tilefit.compiler.source import read_model
from tilefit.files.parameters.files import read_parameters
from tilefit.files.reading import read_file
from tilefit.frontends.mlir.text import as_mlir
from tilefit.frontends.options import ImportOptions
from tilefit.tools.suite.expectations import read_expectations
from tilefit.tools.suite.records import is_unfinished, read_results

X = np.float32([[1, 2, 3], [4, 5, 6]])
W = np.float32([[10, 20, 30], [40, 50, 60]])
INPUT, SUM = "2x3xf32=1,2,3,4,5,6", "2x3xf32=[11.0 22.0 33.0][44.0 55.0 66.0]"
MLIR = """\
// Adds the café's weights.
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %w = arith.constant dense<[[10.0, 20.0, 30.0],  // the first row
                             [40.0, 50.0, 60.0]]> : tensor<2x3xf32>
  %r = arith.addf %x, %w : tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
"""
LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n".encode()
HTML = b'\n\n<!DOCTYPE html>\n<html lang="en"><head><title>model.onnx at main</title></head></html>'


def port(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape)


def model_of(nodes, inputs="x", outputs="y", functions=(), **constants):
    ports = list(map(port, inputs)), list(map(port, outputs))
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
    graph = helper.make_graph(nodes, "main", *ports, **constants)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=9)


ADD = helper.make_node("Add", ["x", "w"], ["y"])
MODEL = model_of([ADD], initializer=[numpy_helper.from_array(W, "w")])
ONNX = MODEL.SerializeToString()


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "m.tfit"
    tilefit.compile(ONNX).save(path)
    return path.read_bytes()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, module):
    monkeypatch.chdir(tmp_path)
    for name, content in {"m.tfit": module, "m.onnx": ONNX, "m.mlir": MLIR.encode()}.items():
        write(name, content)


@pytest.fixture
def command(capsys, monkeypatch):
    def run(line, status=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        actual, captured = main(shlex.split(line)), capsys.readouterr()
        assert actual == status, captured.err
        assert len(captured.err.splitlines()) <= 12
        return captured.err if status else captured.out

    return run


def assert_adds(source):
    np.testing.assert_array_equal(tilefit.load(tilefit.compile(source))(X), X + W, strict=True)


def refusal(source):
    with pytest.raises(tilefit.Error) as caught:
        read_model(source, ImportOptions())
    return str(caught.value)


def crlf(text):
    return text.replace("\n", "\r\n")


SAVINGS = {
    "crlf": lambda text: crlf(text).encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: crlf("\ufeff" + text).encode("utf-16-le"),
    "utf-16-be": lambda text: crlf("\ufeff" + text).encode("utf-16-be"),
}
each_saving = pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)


@each_saving
def test_mlir_however_it_was_saved(save):
    assert_adds(write("model.mlir.txt", save(MLIR)))
    faulty = MLIR.replace("%x, %w :", '%x, %w {note = "é"} ; :')
    assert refusal(save(faulty)).splitlines() == [
        "<bytes>:5:39: unexpected ';'",
        '    5 |   %r = arith.addf %x, %w {note = "é"} ; : tensor<2x3xf32>',
        "      | " + " " * 38 + "^",
    ]


@pytest.mark.parametrize(
    "text", ["\ufeff" + MLIR, MLIR.replace("Adds", "Ad\0ds"), MLIR.encode("cp1252")], ids=range(3)
)
def test_mlir_may_have_any_bytes_in_a_comment(text):
    assert_adds(text)


def test_huge_mlir_is_read_in_place():
    content = memoryview(crlf(MLIR + "// " + "." * (16 << 20)).encode())
    assert as_mlir(content) is content
    assert_adds(content)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"```mlir\n{MLIR}```", "it starts with '```mlir'"),
        (f"\x1b[1m{MLIR}", r'it starts with "\x1b[1m//'),
        (MLIR.replace("  ", "\xa0 "), r"3 | \xa0 %w = "),
        (MLIR + "\x1a", r"8 | \x1a"),
    ],
    ids=range(4),
)
def test_what_pasting_adds_is_shown(text, words):
    assert words in refusal(text)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"])
def test_other_encodings_are_named(command, encoding):
    words = "is UTF-32, or UTF-16 without a byte-order mark; save it as UTF-8"
    assert words in refusal(MLIR.encode(encoding))
    write("flags.txt", "--module=m.tfit".encode(encoding))
    assert words in command("iree run-module --flagfile=flags.txt", 1)


def test_a_code_page_is_not_guessed(command):
    write("flags.txt", "--module=m.tfit\n--input=@entrée.npy".encode("cp1252"))
    said = command("iree run-module --flagfile=flags.txt", 1)
    assert "line 2 is not valid UTF-8; save the file as UTF-8" in said


@each_saving
def test_an_index_of_shards_however_it_was_saved(save):
    header = b'{"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}'
    write("é.safetensors", struct.pack("<Q", len(header)) + header + W.tobytes())
    index = write("index.json", save('{\n"weight_map": {"w": "é.safetensors"}}\n'))
    assert read_parameters(Path(index))["w"].data == W.tobytes()


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["onnxtxt", "textproto", "json"])
def test_onnx_as_text(form):
    text = saved(lambda file: onnx.save(MODEL, file, form)).decode()
    assert_adds(text)
    assert_adds(write("m.txt", crlf(text).encode("utf-16")))
    assert "the file is ONNX as text, with a fault" in refusal(text.replace("Add", '"'))


@pytest.mark.parametrize("name", ["M.ONNX", "my modèle/模型 1.Onnx", os.fsdecode(b"caf\xe9.onnx")])
@pytest.mark.parametrize("content", [ONNX, MLIR.encode()], ids=["onnx", "mlir"])
def test_names(command, name, content):
    write(name, content)
    write(f"{name}.NPY", saved(np.save, X))
    command(f"compile '{name}' -o '{name}.TFIT'")
    assert SUM in command(f"run '{name}.TFIT' --input '@{name}.NPY'")
    assert "arena" in command(f"inspect '{name}.TFIT'").lower()


def test_accents_in_an_ascii_locale():
    write("é.onnx", model_of([helper.make_node("Neg", ["é"], ["ü"])], "é", "ü").SerializeToString())
    locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    line = [sys.executable, "-m", "tilefit", "run", "é.onnx", "--input", INPUT]
    out = subprocess.run(line, env=locale, capture_output=True, check=True).stdout
    assert out.startswith(b"result '\\xfc': 2x3xf32=[-1.0 -2.0 -3.0]")


def piped(content):
    """As `<(cat FILE)` names it."""
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    return f"/dev/fd/{reader}"


@pytest.mark.parametrize("name", ["m.onnx", "m.mlir", "m.tfit"])
def test_pipes(command, name):
    content = Path(name).read_bytes()
    assert SUM in command(f"run {piped(content)} --input @{piped(saved(np.save, X))}")
    assert SUM in command(f"run - --input {INPUT}", stdin=content)
    assert '"kernels"' in command(f"inspect {piped(content)} --json")
    os.mkfifo("fifo")
    threading.Thread(target=write, args=("fifo", content), daemon=True).start()
    assert SUM in command(f"run fifo --input {INPUT}")


def test_pipes_for_the_other_commands(command, module):
    command("compile - -o a.tfit", stdin=ONNX)
    command("iree compile - -o b.tfit", stdin=MLIR.encode("utf-16"))
    command(f"iree import-onnx {piped(ONNX)} -o c.mlir")
    for name in ("a.tfit", "b.tfit", "c.mlir"):
        assert SUM in command(f"run {name} --input {INPUT}")
    assert "[11 22 33][44 55 66]" in command(
        f"iree run-module --module={piped(module)} --input={INPUT}"
    )
    command(f"debug {piped(ONNX)} --input {INPUT}")
    command(f"inspect {piped(ONNX)} --html page.html")
    assert "Add" in Path("page.html").read_text("utf-8")
    assert_adds(piped(ONNX))
    np.testing.assert_array_equal(tilefit.load(piped(module))(X), X + W)


def test_a_pipe_is_bounded():
    with pytest.raises(tilefit.Error, match="there is no end"):
        read_file(Path(piped(bytes(2000))), most=1000)


def zipped(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, b"content")
    return file.getvalue()


FOREIGN = {
    "a Git LFS pointer": LFS,
    "Git LFS pointer": crlf(LFS.decode()).encode("utf-16"),
    "an HTML page": HTML,
    "a gzip archive": gzip.compress(ONNX),
    "a safetensors file": struct.pack("<Q", 8) + b'{"w":{}}',
    "a GGUF file": b"GGUF\3\0\0\0" + bytes(16),
    "a TensorFlow Lite model": b"\x1c\0\0\0TFL3" + bytes(24),
    "an ONNX Runtime .ort file": b"\x14\0\0\0ORTM" + bytes(24),
    "a module that IREE compiled": b"\x40\1\0\0\x10\0\0\0IREE" + bytes(24),
    "IREE compiled (.vmfb)": zipped("module.fb"),
    "MLIR bytecode": b"ML\xefR\x0d" + bytes(8),
    "a PyTorch checkpoint": zipped("archive/data.pkl"),
    "a zip archive": zipped("model.onnx"),
    "a Python pickle": pickle.dumps({"w": 1}),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_foreign_files_are_named(command, kind):
    write("f.onnx", FOREIGN[kind])
    write("f.tfit", FOREIGN[kind])
    for line in ("compile f.onnx -o o", "run f.tfit", "benchmark f.onnx", "inspect f.tfit"):
        assert kind in command(line, 2), line
    for line in ("iree compile - -o o", "iree import-onnx -", "iree run-module --module=-"):
        assert kind in command(line, 1, FOREIGN[kind]), line
    assert kind in refusal(FOREIGN[kind])


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


TENSORFLOW = field(1, field(1, b"input") + field(2, b"Placeholder"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TENSORFLOW, "a TensorFlow graph"),
        (b"\x08\x01" + field(2, field(1, field(2, b"")) + field(2, TENSORFLOW)), "SavedModel"),
        (numpy_helper.from_array(X, "x").SerializeToString(), "one ONNX tensor, not a model"),
        (helper.make_tensor("", 7, [], [3]).SerializeToString(), "one ONNX tensor, not a model"),
        (saved(np.save, X), "a NumPy array, not an ONNX or MLIR model"),
        (saved(np.savez, X), "a NumPy .npz archive"),
        (crlf("Some notes\non it\n").encode("utf-16"), "neither ONNX nor MLIR text"),
        (b"Some notes\r\non it\r\n", "neither ONNX nor MLIR text"),
        (model_of([ADD], initializer=[TensorProto(name="w", data_type=1, dims=[2, 3])]), "elided"),
        (bytes(100), "neither ONNX nor MLIR text"),
        *(
            (
                f"func.func @f() {{\n%w = arith.constant {elided} : tensor<9xf32>\nreturn\n}}",
                "elided",
            )
            for elided in (
                "dense_resource<__elided__>",
                'opaque<"elided_large_const", "0xDEADBEEF">',
            )
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_no_model(content, words):
    assert words in refusal(content)


def test_folders_and_devices(command):
    assert "Is a directory, not an ONNX or MLIR model; name a model in it" in command("run .", 2)
    assert "Is a directory" in command("iree run-module --module=.", 1)
    assert "/dev/zero: there is no end" in command("run /dev/zero", 2)
    assert "/dev/null: the file is empty" in command("run /dev/null", 2)


def redirected(content, code_page, encoding):
    """What PowerShell's `>` makes of a program's output."""
    lines = (line.decode(code_page, "replace") + "\r\n" for line in content.splitlines())
    return "".join(lines).encode(encoding)


DAMAGES = {
    "PowerShell 5": (lambda content: redirected(content, "cp437", "utf-16"), "PowerShell"),
    "PowerShell 7": (lambda content: redirected(content, "cp437", "utf-8"), "PowerShell"),
    "UTF-8 console": (lambda content: redirected(content, "utf-8", "utf-8-sig"), "PowerShell"),
    "to CRLF": (lambda content: content.replace(b"\n", b"\r\n"), "line ends"),
    "git": (lambda content: content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"), "line ends"),
}
each_damage = pytest.mark.parametrize(("spoil", "words"), DAMAGES.values(), ids=DAMAGES)


@each_damage
def test_damage_is_named(command, module, spoil, words):
    for name, content in {"d.onnx": ONNX, "d.tfit": module, "d.vmfb": module}.items():
        assert words in command(f"run {write(name, spoil(content))}", 2), name


def external(array, name, location, **entries):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def constant(**attribute):
    return helper.make_node("Constant", [], ["w"], **attribute)


def as_sparse(tensor):
    tensor.dims[:] = [W.size]
    return helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(W.size)), W.shape)


def in_branch(tensor):
    inner = helper.make_node("Identity", ["w"], ["b"])
    branch = helper.make_graph([inner], "branch", [], [port("b")], [tensor])
    truth = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.array(True)))
    choice = helper.make_node("If", ["c"], ["v"], then_branch=branch, else_branch=branch)
    return model_of([truth, choice, helper.make_node("Add", ["x", "v"], ["y"])])


def in_function(tensor):
    body, opsets = [constant(value=tensor), ADD], [helper.make_opsetid("", 18)]
    function = helper.make_function("own", "F", ["x"], ["y"], body, opsets)
    return model_of([helper.make_node("F", ["x"], ["y"], domain="own")], functions=[function])


PLACES = {
    "initializer": lambda tensor: model_of([ADD], initializer=[tensor]),
    "constant": lambda tensor: model_of([constant(value=tensor), ADD]),
    "sparse": lambda tensor: model_of([ADD], sparse_initializer=[as_sparse(tensor)]),
    "sparse constant": lambda tensor: model_of([constant(sparse_value=as_sparse(tensor)), ADD]),
    "branch": in_branch,
    "function": in_function,
}


def with_data_in(location, place="initializer", name="model/m.onnx", **entries):
    return write(name, PLACES[place](external(W, "w", location, **entries)).SerializeToString())


@pytest.mark.parametrize("place", PLACES)
def test_external_data_stays_in_the_folder(command, tmp_path, place):
    write("model/data/poids é.bin", b"odd" + W.tobytes())
    for decoy in ("decoy.bin", "model2/decoy.bin", "blobs/decoy.bin"):
        write(decoy, W.tobytes())
    links = {"a": "../decoy.bin", "b": "..", "c": "a", "d": "../model2", "e": "../blobs/decoy.bin"}
    for name, target in {**links, "inside": "data/poids é.bin"}.items():
        Path("model", name).symlink_to(target)
    for location in ("data/poids é.bin", "data\\poids é.bin", "./inside"):
        assert_adds(with_data_in(location, place, offset=3))
    ways_out = "../decoy.bin", "data/../../decoy.bin", "..\\decoy.bin", tmp_path / "decoy.bin"
    for location in (*ways_out, "a", "b/decoy.bin", "c", "d/decoy.bin", "e"):
        assert "outside the model's folder" in refusal(with_data_in(location, place)), location
        if "sparse" not in place:
            assert "outside the model's folder" in command("iree import-onnx model/m.onnx", 1)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("location", ["w.bin", "symbolic"])
def test_external_data_behind_a_hard_link(command, place, location):
    model = with_data_in(location, place)
    os.link(write("decoy.bin", W.tobytes()), "model/w.bin")
    Path("model/symbolic").symlink_to("w.bin")
    with pytest.raises(onnx.checker.ValidationError, match="hard link"):
        onnx.load(with_data_in("w.bin", name="model/plain.onnx"))
    assert "hard links" in refusal(model)
    if "sparse" not in place:
        assert "hard links" in command(f"iree import-onnx {model}", 1)
    os.unlink("decoy.bin")
    assert_adds(model)


def test_hugging_face_cache(command):
    repository = Path("hub/models--owner--name")
    with_data_in("model.onnx_data", name=repository / "blobs/1a2b")
    write(repository / "blobs/3c4d", W.tobytes())
    snapshot = repository / "snapshots/5e6f/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/1a2b")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/3c4d")
    Path("latest").symlink_to(snapshot)
    assert_adds(snapshot / "model.onnx")
    assert_adds("latest/model.onnx")
    assert_adds(with_data_in("model.onnx_data", name=snapshot / "edited.onnx"))
    command(f"iree import-onnx {snapshot}/model.onnx -o imported.mlir")
    assert_adds("imported.mlir")
    write("hub/models--owner--other/blobs/decoy", W.tobytes())
    (snapshot / "model.onnx_data").unlink()
    (snapshot / "model.onnx_data").symlink_to("../../../../models--owner--other/blobs/decoy")
    assert "outside the model's folder" in refusal(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("content", "entries", "words"),
    [
        (None, {}, "external data is missing"),
        (LFS, {}, "'w.bin', which is a Git LFS pointer"),
        (HTML, {}, "'w.bin', which is an HTML page"),
        (bytes(24), {"offset": 1}, "it has 24 bytes, and the tensor ends at 25"),
        (bytes(24), {"offset": 1 << 62}, "cut short"),
        (bytes(24), {"length": 1 << 40}, "cut short"),
        (bytes(24), {"length": 20}, "it has 20 bytes, not 24"),
        (bytes(48), {"offset": -24}, "its offset is '-24'"),
        (bytes(24), {"length": "all"}, "its length is 'all'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_external_data(content, entries, words):
    if content:
        write("model/w.bin", content)
    assert words in refusal(with_data_in("w.bin", **entries))


@each_damage
def test_damaged_external_data(spoil, words):
    content = W.tobytes() + bytes(range(256)) * 8
    write("model/w.bin", content)
    assert_adds(with_data_in("w.bin", length=24))
    write("model/w.bin", spoil(content))
    assert words in refusal("model/m.onnx")


def test_external_data_needs_a_folder_and_a_regular_file():
    content = Path(with_data_in("w.bin")).read_bytes()
    assert "give the model's path" in refusal(piped(content))
    os.mkfifo("model/w.bin")
    assert "not a regular file" in refusal("model/m.onnx")


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_survive_their_file(is_external):
    weights = np.arange(3 << 20, dtype=np.float32)
    write("w.bin", weights.tobytes())
    tensor = (
        external(weights, "w", "w.bin") if is_external else numpy_helper.from_array(weights, "w")
    )
    write("big.onnx", model_of([ADD], initializer=[tensor]).SerializeToString())
    script = """if True:
        import os, pathlib, numpy as np
        from tilefit.files.reading import read_file
        from tilefit.frontends.onnx.reader import parse
        source = parse(read_file(pathlib.Path("big.onnx")), "big.onnx", pathlib.Path())
        weights = source.constants()["w"].data
        os.truncate("big.onnx", 0), os.truncate("w.bin", 0)
        assert not weights.flags.owndata and (weights == np.arange(3 << 20)).all()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


class Foreign:
    def __array__(self, dtype=None, copy=None):
        return np.asfortranarray(X)


class OnlyDlpack:
    __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__


class Subclass(np.ndarray):
    pass


def arrays():
    yield np.asfortranarray(X)
    yield np.repeat(X, 2, axis=1)[:, ::2]
    yield X[::-1, ::-1].copy()[::-1, ::-1]
    yield np.broadcast_to(X[0], X.shape)
    yield np.asfortranarray(X.astype(">f4"))
    yield np.frombuffer(X.tobytes(), np.float32).reshape(X.shape)
    yield np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    yield np.rec.fromarrays([X.astype(np.int8), X])["f1"]
    yield np.load(write("mapped.npy", saved(np.save, X)), mmap_mode="r")
    yield from (X.view(Subclass), np.ma.array(X), memoryview(X), Foreign())


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_arrays_in_any_layout(device):
    name = "cpu" if device == "cpu" else lavapipe()
    model = tilefit.load(tilefit.compile(ONNX, name), name)
    for array in arrays():
        before = np.array(array)
        result = model(array)
        assert type(result) is np.ndarray and result.flags.writeable
        np.testing.assert_array_equal(result, before + W, strict=True)
        np.testing.assert_array_equal(np.asarray(array), before)
    np.testing.assert_array_equal(model(OnlyDlpack()), X + W)
    with pytest.raises(tilefit.Error, match="takes 4,398,046,511,104 bytes"):
        model(np.broadcast_to(np.float32(1), (1 << 20, 1 << 20)))


@each_saving
def test_flag_files_however_they_were_saved(command, save):
    write("entrée 1.npy", saved(np.save, X))
    write("compile.rsp", save("m.mlir\n-o 'module é.vmfb'\n"))
    write("flags.txt", save("# café\n--module=module é.vmfb\n--input=@entrée 1.npy\n"))
    command("iree compile @compile.rsp")
    assert Path("module é.vmfb").exists()
    assert "[11 22 33][44 55 66]" in command("iree run-module --flagfile=flags.txt")


@each_saving
def test_other_text_however_it_was_saved(save):
    (expectation,) = read_expectations(Path(write("failures", save("# why\ncpu café run\n"))))
    assert (expectation.target, expectation.case, expectation.stage) == ("cpu", "café", "run")
    tuning = '{"format": "tilefit tuning", "version": 1,\n"producer": "é", "target": "cpu",\n'
    assert read_tuning(Path(write("tuning", save(tuning + '"kernels": []}\n')))).producer == "é"
    results = '{"format": "tilefit-suite",\n"finished": false}\n'
    assert is_unfinished(Path(write("results", save(results))))


def test_a_suite_from_windows(command):
    write("suite/café/model.mlir", crlf(MLIR).encode("utf-16"))
    write("suite/café/all.npz", saved(np.savez, x=X, y=X + W))
    case = '{"inputs": ["@all.npz:x"],\r\n"expected": ["@all.npz:y"]}'
    write("suite/café/case.json", case.encode("utf-16"))
    command("suite suite -o results.json")
    assert [case.status for case in read_results(Path("results.json")).cases] == ["passed"]


def tensor_file(array, raw=True):
    typed = helper.make_tensor("t", TensorProto.FLOAT, array.shape, array.ravel())
    return (numpy_helper.from_array(array) if raw else typed).SerializeToString()


VALUE_FILES = {
    "fortran.npy": lambda array: saved(np.save, np.asfortranarray(array)),
    "big.NPY": lambda array: saved(np.save, array.astype(">f4")),
    "both.npy.txt": lambda array: saved(np.save, np.asfortranarray(array.astype(">f4"))),
    "third.npy": lambda array: saved(np.lib.format.write_array, array, (3, 0)),
    "one.npz": lambda array: saved(np.savez, array),
    "one.NPZ": lambda array: saved(np.savez_compressed, any=np.asfortranarray(array.astype(">f4"))),
    "raw.pb": tensor_file,
    "typed.PB": lambda array: tensor_file(array, raw=False),
    "raw.BIN": lambda array: array.tobytes(),
}


@pytest.mark.parametrize("name", VALUE_FILES)
def test_value_files(command, name):
    x, y = write(f"x {name}", VALUE_FILES[name](X)), write(f"y {name}", VALUE_FILES[name](X + W))
    for prefix in ["2x3xf32=@"] + ["@"] * (name != "raw.BIN"):
        assert SUM in command(f"run m.tfit --input '{prefix}{x}'")
        assert "matches" in command(f"run m.tfit --input {INPUT} --expect '{prefix}{y}'")
        assert "mismatch" in command(f"run m.tfit --input {INPUT} --expect '{prefix}{x}'", 1)
        flags = f"'--input={prefix}{x}' '--expected_output={prefix}{y}'"
        assert "[SUCCESS]" in command(f"iree run-module --module=m.tfit {flags}")
    if name != "raw.BIN":
        assert SUM in command("run m.tfit --input @-", stdin=VALUE_FILES[name](X))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("y.NPY", np.load),
        ("y.BIN", lambda name: np.fromfile(name, np.float32).reshape(X.shape)),
        ("y.NPZ", lambda name: next(iter(dict(np.load(name)).values()))),
        ("y.pb", lambda name: numpy_helper.to_array(onnx.load_tensor(name))),
    ],
)
def test_outputs(command, name, read):
    command(f"run m.tfit --input {INPUT} --output @{name}")
    np.testing.assert_array_equal(read(name), X + W, strict=True)


def save_two_results():
    nodes = [helper.make_node("Sub", ["a", "b:0"], ["d"]), helper.make_node("Neg", ["a"], ["n"])]
    tilefit.compile(model_of(nodes, ["a", "b:0"], "dn")).save("two.tfit")


def test_archives(command):
    save_two_results()
    write("order.npz", saved(np.savez, X, W))
    write("other names.npz", saved(np.savez, z=X, y=W))
    write("all.npz", saved(np.savez_compressed, **{"n": -X, "b:0": W, "d": X - W, "a": X}))
    whole = ["@order.npz"], ["@other names.npz"], ["@all.npz"]
    parts = ["@all.npz:a", "@all.npz:b:0"], ["2x3xf32=@order.npz:arr_0", "@all.npz"]
    for values in (*whole, *parts):
        out = command(f"run two.tfit --input {shlex.join(values)} --expect @all.npz")
        assert out.count("matches") == 2
        flags = shlex.join(f"--input={value}" for value in values)
        line = f"iree run-module --module=two.tfit {flags} --expected_output=@all.npz"
        assert "[SUCCESS]" in command(line)
    command("iree run-module --module=two.tfit --input=*all.npz --output=@o.npz --output=+o.npz")
    np.testing.assert_equal(dict(np.load("o.npz")), {"d": X - W, "n": -X})
    assert command("run two.tfit --input @all.npz --output @results.npz") == ""
    np.testing.assert_equal(dict(np.load("results.npz")), {"d": X - W, "n": -X})
    write("slip.npz", saved(np.savez, a=X, b=W))
    assert "no array 'b:0', only 'a', 'b'" in command("run two.tfit --input @slip.npz", 2)
    assert "no array 'c', only 'a', 'b'" in command("run two.tfit --input @slip.npz:c", 2)
    assert "choose one" in command("run two.tfit --input 2x3xf32=@slip.npz", 2)
    assert "2 values for --input" in command("run m.tfit --input @order.npz", 2)


NPY = saved(np.save, X)
BAD_VALUES = {
    "a Git LFS pointer": LFS,
    "an HTML page": HTML,
    "a gzip archive": gzip.compress(NPY),
    "a safetensors file": FOREIGN["a safetensors file"],
    "pickled Python objects": saved(np.save, np.array([X, None], object)),
    "holds pickled": saved(np.savez, np.array([X, None], object)),
    "takes 24 bytes, and it has 23": NPY[:-1],
    "takes 12,000,000,000,000 bytes": NPY.replace(b"(2, 3), }" + b" " * 12, b"(%d, 3), }" % 10**12),
    "cut short or damaged": saved(np.savez, X)[:-30],
    "line ends": NPY.replace(b"\n", b"\r\n"),
    "PowerShell": redirected(NPY, "cp437", "utf-16"),
}


@pytest.mark.parametrize("words", BAD_VALUES)
def test_bad_value_files(command, words):
    write("x.npy", BAD_VALUES[words])
    for value in ("@x.npy", "2x3xf32=@x.npy"):
        assert words in command(f"run m.tfit --input {value}", 2)
        assert words in command(f"iree run-module --module=m.tfit --input={value}", 1)


def test_values_that_cannot_be(command):
    for value in ("1000000x1000000xf32", "1000000x1000000xf32=1"):
        assert "takes 4,000,000,000,000 bytes" in command(f"run m.tfit --input {value}", 2)
    assert "there is no end" in command("run m.tfit --input 2x3xf32=@/dev/zero", 2)
    assert "there is no end" in command("iree run-module --flagfile=/dev/zero", 1)
    assert "Git LFS pointer" in command(f"iree run-module --flagfile={write('flags', LFS)}", 1)
