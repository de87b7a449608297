"""Tensors that lie in files beside the model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from tilefit.errors import Error
from tilefit.files import foreign
from tilefit.files.external import KIND, ModelFolder
from tilefit.files.ledger import will_read
from tilefit.files.reading import read_file
from tilefit.wording import quote

_FEW_FILES = 16


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    # protobuf gives bytes for a string that is not UTF-8.
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def _number(entries: dict[str, str], key: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{0,20}\s*", text := entries.get(key, "")):
        raise ValueError(f"its {key} is {quote(text)}")
    return int(text.strip() or 0)


def all_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: in initializers, attributes, subgraphs and functions."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for part in [value] if isinstance(value, Message) else value:
                yield from [part] if isinstance(part, onnx.TensorProto) else all_tensors(part)


class ExternalData:
    def __init__(self, model: onnx.ModelProto, file_name: str, folder: Path | None) -> None:
        self._model, self._folder = model, ModelFolder(folder, file_name)
        self._files: dict[str, memoryview] = {}

    def locations(self) -> list[str]:
        return sorted({_entries(x).get("location", "") for x in all_tensors(self._model)} - {""})

    def announce(self) -> None:
        """No output may replace one of the files, even if this command needs none of it."""
        for location in self.locations():
            try:
                path = self._folder.find(location, "")
            except (Error, ValueError):  # it is reported if a tensor is read from there
                continue
            if os.path.exists(path):
                will_read(path, KIND)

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
        path = self._folder.find_file(location, subject)
        try:
            content = read_file(path, KIND, one_of_many=len(self._files) >= _FEW_FILES)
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
