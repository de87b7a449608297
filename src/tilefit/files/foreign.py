"""Tells what a file is when it is not what was asked for, and what to do about it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from tilefit.errors import Error

MODEL, MODULE, ARRAY = "an ONNX or MLIR model", "a tilefit module", "an array"
_NPZ = rb"PK\x03\x04.{26}[^\0]{0,900}?\.npy"
_WIDE_TEXT = rb"(\xff\xfe\0\0|\0\0\xfe\xff)?\0{0,3}([\t-~]\0{1,3}){4}"
_START, _SAMPLE = 1024, 1 << 20


class _Kind(NamedTuple):
    start: bytes  # a pattern
    name: str
    advice: str = ""
    advice_is_for: tuple[str, ...] = (MODEL, MODULE, ARRAY)


def _other_format(start: bytes, name: str, advice: str) -> _Kind:
    return _Kind(start, name, advice, (MODEL, MODULE))


# What a download leaves in place of a file. These are text, which may have been saved again.
_STAND_INS = (
    _Kind(
        rb"version https://(git-lfs|hawser)\.",
        "a Git LFS pointer",
        "`git lfs pull` fetches the real file",
    ),
    _Kind(
        rb"(?i)\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)?<(!doctype\s+html|html\b|head>)",
        "an HTML page",
        "download the raw file, not the page that shows it",
    ),
)
_KINDS = (
    _Kind(rb"\x89TFIT\r\n\x1a", MODULE, "`tilefit run` runs it", (MODEL,)),
    # A FlatBuffer with a length in front, bare or as the first file of a zip.
    _other_format(
        rb".{6}\0\0IREE|PK.{28}module\.fb",
        "a module that IREE compiled (.vmfb)",
        "compile its source with `tilefit iree compile`",
    ),
    _other_format(
        rb"ML\xefR", "MLIR bytecode", "`iree-opt FILE -o model.mlir`, or mlir-opt, makes it text"
    ),
    _Kind(rb"IRPA\0", "an IREE parameter archive"),
    _Kind(rb"\x93NUMPY", "a NumPy array"),
    _Kind(_NPZ, "a NumPy .npz archive"),
    _other_format(
        rb"PK\x03\x04.{26}[^\0]{0,200}?data\.pkl|\x80\x02\x8a\x0al\xfc\x9c",
        "a PyTorch checkpoint",
        "`torch.export.save` writes a model",
    ),
    _Kind(rb"PK\x03\x04", "a zip archive", "unpack it first"),
    _Kind(rb"\x1f\x8b\x08", "a gzip archive", "`gunzip` unpacks it"),
    _Kind(rb"\xfd7zXZ\0", "an xz archive", "`unxz` unpacks it"),
    _Kind(rb"\x28\xb5\x2f\xfd", "a Zstandard archive", "`unzstd` unpacks it"),
    _Kind(rb"BZh\d1AY", "a bzip2 archive", "`bunzip2` unpacks it"),
    _Kind(rb".{257}ustar(\x0000|  \0)", "a tar archive", "`tar xf` unpacks it"),
    _other_format(rb'.{4}\0{4}\{\s*"', "a safetensors file", "it has weights, but no graph"),
    _other_format(rb"GGUF", "a GGUF file", "it has weights, but no graph"),
    _other_format(rb"..\0\0TFL3", "a TensorFlow Lite model", "tf2onnx converts it"),
    _other_format(rb"..\0\0ORTM", "an ONNX Runtime .ort file", "give the .onnx that it came from"),
    _other_format(rb"\x89HDF\r\n", "an HDF5 file, as Keras saves them", "export the model to ONNX"),
    _Kind(rb"\x80[\x02-\x05][\x95c}\](]", "a Python pickle"),
    _Kind(rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]", "an image"),
)

_AS_TEXT = "was damaged by being saved as text, as PowerShell's `>` does"
_AS_TEXT += "; write it with -o or --output, or copy it again"
LINE_ENDS = "was damaged by a conversion of line ends (CRLF)"
LINE_ENDS += "; copy it again as binary, and mark it `binary` in .gitattributes"


def _start_as_text(content: memoryview) -> bytes:
    return bytes(content[:_START]).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")


def is_npz(content: memoryview) -> bool:
    return bool(re.match(_NPZ, content, re.DOTALL))


def stand_in(content: memoryview) -> str | None:
    """What the file is, if it only stands for the real one. Raw data is safe to ask about."""
    start = _start_as_text(content)
    kind = next((kind for kind in _STAND_INS if re.match(kind.start, start, re.DOTALL)), None)
    return f"is {kind.name}; {kind.advice}" if kind else None


def refuse_foreign(content: memoryview, name: Path | str, wanted: str) -> None:
    """Raises if the file is of a known kind other than `wanted`."""
    if problem := stand_in(content):
        raise Error(f"{name}: the file {problem}")
    start = bytes(content[:_START])
    kind = next((kind for kind in _KINDS if re.match(kind.start, start, re.DOTALL)), None)
    if kind and kind.name != wanted:
        advice = f"; {kind.advice}" if kind.advice and wanted in kind.advice_is_for else ""
        raise Error(f"{name}: the file is {kind.name}, not {wanted}{advice}")
    if wanted != ARRAY and re.match(_WIDE_TEXT, start):  # small integers look the same
        problem = "is UTF-32, or UTF-16 without a byte-order mark"
        raise Error(f"{name}: the file {problem}; save it as UTF-8")


def _is_recoded(sample: bytes, end: bytes, is_raw: bool) -> bool:
    """Binary data that was decoded by some code page, and written again as lines of Unicode."""
    if sample.startswith(b"\xff\xfe") and end == b"\r\0\n\0":
        return bool(re.search("[\0-\x08]", sample.decode("utf-16", "replace")))
    if re.match(rb"(\xef\xbb\xbf)?([\xc2-\xef][\x80-\xbf]{1,2}|\?)(TFIT|NUMPY)", sample):
        return True
    if not end.endswith(b"\r\n" if is_raw else b"\n"):
        return False
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(sample)
    except UnicodeError:
        return False
    return not text.isascii() and bool(re.search("[\0-\x08]", text))


def damage(content: memoryview, *, is_raw: bool = False) -> str | None:
    """How a binary file seems to have been spoilt. Raw data may be sound, so needs more proof."""
    sample = bytes(content[:_SAMPLE])
    if _is_recoded(sample, bytes(content[-4:]), is_raw):
        return _AS_TEXT
    # By chance, one line feed in 256 follows a carriage return.
    lines = sample.removeprefix(b"\x89TFIT\r\n")
    is_converted = lines.count(b"\n") == lines.count(b"\r\n") >= (4 if is_raw else 1)
    if is_converted and re.search(rb"[\0-\x08]", sample):
        return LINE_ENDS
    return LINE_ENDS if re.match(rb"\x89TFIT(\n|\r\r\n)\x1a", sample) else None


def explain(content: memoryview, name: Path | str, wanted: str) -> None:
    """For a binary file that could not be read: raises if there is more to say than that."""
    refuse_foreign(content, name, wanted)
    if problem := damage(content):
        raise Error(f"{name}: the file {problem}")
