"""Write an ONNX model as torch-onnx MLIR text, as iree-import-onnx does."""

from __future__ import annotations

from pathlib import Path

from tilefit.errors import Error
from tilefit.files.foreign import refuse_foreign
from tilefit.files.reading import read_file
from tilefit.iree import streams
from tilefit.iree.flags import Flag, Given, Ignored, Refused, Syntax, note_ignored

_ROWS = (
    Flag("o=", "where to write the text; the default is standard output"),
    Flag("opset-version=", "first convert the model to this opset, if its own is older"),
    Flag("data-dir=", "the folder of the external data; the default is the model's"),
    Flag("data-prop", "follow constant values while inferring shapes, as is the default"),
    Flag("no-data-prop", "do not"),
    Refused(
        "externalize-params",
        "constants are kept in the module, not in parameter archives",
    ),
    Ignored(
        "no-verify large-model no-large-model no-externalize-params save-params no-save-params "
        "externalize-inputs-threshold= num-elements-threshold= params-scope= "
        "param-gb-threshold= save-params-to="
    ),
)
SYNTAX = Syntax("import-onnx", "MODEL", _ROWS)


def execute(given: Given) -> int:
    from tilefit.frontends.mlir.text import as_mlir
    from tilefit.frontends.onnx import reader
    from tilefit.frontends.onnx.channel_blocks import with_block_sizes
    from tilefit.iree.onnx_model import TypedModel
    from tilefit.iree.torch_onnx import module_text

    name, output = given.operand, given.text("o", streams.STANDARD)
    if not name:
        raise Error(f"name the ONNX file; {SYNTAX.see_help}")
    streams.will_write_to(output)
    opset = given.count("opset-version", 0)
    follows_data = given.switch("data-prop", not given.switch("no-data-prop"))
    folder = Path(given.text("data-dir") or Path(name).parent)
    content, shown = read_file(Path(name), "the model"), streams.display_name(name)
    if not content:
        raise Error(f"{shown}: the file is empty")
    refuse_foreign(content, shown, "an ONNX model")
    if as_mlir(content, shown) is not None:
        raise Error(f"{shown}: the file is not an ONNX model, but MLIR already")
    source = with_block_sizes(reader.parse(content, shown, folder))
    note_ignored(given.ignored, "steer IREE's importer")
    streams.write_all(output, module_text(TypedModel(source, opset, follows_data)))
    return 0
