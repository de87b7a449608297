"""Tensors that lie in files beside the model. A model must not be able to read any other file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import Message

from tilefit.errors import Error
from tilefit.files import foreign
from tilefit.files.ledger import will_read
from tilefit.files.reading import read_file
from tilefit.wording import quote, reason

_KIND = "the model's external data"
_FEW_FILES = 16


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    # protobuf gives bytes for a string that is not UTF-8.
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def _number(entries: dict[str, str], key: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{0,20}\s*", text := entries.get(key, "")):
        raise ValueError(f"its {key} is {quote(text)}")
    return int(text.strip() or 0)


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: in initializers, attributes, subgraphs and functions."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for part in [value] if isinstance(value, Message) else value:
                yield from [part] if isinstance(part, onnx.TensorProto) else _tensors(part)


class ExternalData:
    def __init__(self, model: onnx.ModelProto, file_name: str, folder: Path | None) -> None:
        self._model, self._file_name = model, file_name
        self._folder = folder and _real(folder)
        if re.fullmatch(r"/dev(/fd)?|/proc/.*/fd", str(self._folder)):  # the model is in a pipe
            self._folder = None
        self._files: dict[str, memoryview] = {}

    def announce(self) -> None:
        """No output may replace one of the files, even if this command needs none of it."""
        for location in {_entries(x).get("location", "") for x in _tensors(self._model)} - {""}:
            try:
                path = self._find(location, "")
            except (Error, ValueError):  # it is reported if a tensor is read from there
                continue
            if os.path.exists(path):
                will_read(path, _KIND)

    def read(self, tensor: onnx.TensorProto, size: int, subject: str) -> memoryview:
        entries = _entries(tensor)
        location = entries.get("location", "")
        if not location or "\0" in location:
            raise ValueError("it is external, but names no file")
        subject += f" is stored in {quote(location)}"
        if location not in self._files:
            self._files[location] = self._open(location, subject)
        content, offset = self._files[location], _number(entries, "offset")
        length = _number(entries, "length") or size
        if offset + length > len(content):
            counts = f"it has {len(content):,} bytes, and the tensor ends at {offset + length:,}"
            raise Error(f"{subject}, which is cut short: {counts}")
        return content[offset : offset + length]

    def _open(self, location: str, subject: str) -> memoryview:
        path = self._find(location, subject)
        try:
            links = path.stat().st_nlink
        except OSError as error:
            advice = "the model's external data is missing; copy or download it too"
            is_missing = isinstance(error, FileNotFoundError)
            raise Error(f"{subject}: {reason(error)}" + f"\n  {advice}" * is_missing) from None
        if not path.is_file():
            raise Error(f"{subject}, which is not a regular file")
        if links > 1:  # nothing tells where its other names are, so it may be any file on the disk
            risk = f"which has {links} hard links, and may be a file from elsewhere"
            raise Error(f"{subject}, {risk}; replace it with a copy")
        try:
            content = read_file(path, _KIND, one_of_many=len(self._files) >= _FEW_FILES)
        except Error as error:
            raise Error(f"{subject}: {error}") from None
        problem = foreign.stand_in(content)
        # Damage makes a file longer, so every tensor would still be found, with wrong values.
        if not problem and len(content) > self._known_end(location):
            problem = foreign.damage(content, is_raw=True)
        if problem:
            raise Error(f"{subject}, which {problem}")
        return content

    def _known_end(self, location: str) -> int:
        tensors = (x for x in map(_entries, self._model.graph.initializer) if x)
        here = (x for x in tensors if x.get("location") == location)
        return max((_number(x, "offset") + _number(x, "length") for x in here), default=0)

    def _find(self, location: str, subject: str) -> Path:
        if self._folder is None:
            raise Error(f"{subject}; give the model's path, so that this file can be found")
        relative = PureWindowsPath(location)  # which takes both kinds of slash
        if relative.root or ".." in relative.parts:
            raise Error(f"{subject}, outside the model's folder")
        literal = self._folder / location
        named = literal if os.path.lexists(literal) else self._folder / location.replace("\\", "/")
        path = _real(named)
        if not path.is_relative_to(self._folder) and path.parent not in self._stores(self._folder):
            raise Error(
                f"{subject}, a link that leads outside the model's folder; copy the file in"
            )
        return path

    def _stores(self, folder: Path) -> Iterator[Path]:
        """Where the files of a folder of links really are."""
        if (model := folder / self._file_name).is_symlink():
            yield _real(model).parent
        for level in folder.parents:  # Hugging Face keeps snapshots/REVISION/... beside blobs/
            if level.name == "snapshots":
                yield level.with_name("blobs")
