"""Write an ONNX model as torch-onnx MLIR text, as iree-import-onnx does."""

from __future__ import annotations

from pathlib import Path

from tilefit.cli.iree import streams
from tilefit.cli.iree.flags import Flag, Given, Ignored, Refused, Syntax, note_ignored
from tilefit.errors import Error

_IR_VERSION_TAG = b"\x08"  # every writer puts this field first
_ROWS = (
    Flag("o=", "where to write the text; the default is standard output"),
    Flag("opset-version=", "first convert the model to this opset, if its own is older"),
    Flag("data-dir=", "the folder of the external data; the default is the model's"),
    Flag("data-prop", "follow constant values while inferring shapes, as is the default"),
    Flag("no-data-prop", "do not"),
    Refused("externalize-params", "weights are kept in the module, not in parameter archives"),
    Ignored(
        "no-verify large-model no-large-model no-externalize-params save-params no-save-params "
        "externalize-inputs-threshold= num-elements-threshold= params-scope= "
        "param-gb-threshold= save-params-to="
    ),
)
SYNTAX = Syntax("import-onnx", "MODEL", _ROWS)


def execute(given: Given) -> int:
    from tilefit.cli.iree.onnx_model import TypedModel
    from tilefit.cli.iree.onnx_text import module_text
    from tilefit.frontends.onnx import reader

    name, output = given.operand, given.text("o", streams.STANDARD)
    if not name:
        raise Error(f"name the ONNX file; {SYNTAX.see_help}")
    streams.check_distinct(name, output)
    opset = given.count("opset-version", 0)
    follows_data = given.switch("data-prop", not given.switch("no-data-prop"))
    folder = Path(given.text("data-dir") or Path(name).parent)
    content = streams.read_all(name)
    if not content.startswith(_IR_VERSION_TAG):
        raise Error(f"{streams.display_name(name)}: the file is not an ONNX model")
    source = reader.parse(memoryview(content), streams.display_name(name), folder)
    note_ignored(given.ignored, "steer IREE's importer")
    streams.write_all(output, module_text(TypedModel(source, opset, follows_data)))
    return 0
