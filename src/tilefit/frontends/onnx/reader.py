"""ONNX files, their tensors and their external data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tilefit.errors import Error, quote, reason
from tilefit.frontends.onnx.table import element_type
from tilefit.ir.dtypes import Array


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    name: str
    folder: Path | None

    def array(self, tensor: onnx.TensorProto) -> Array:
        subject = f"{self.name}: tensor {quote(tensor.name)}"
        dtype = element_type(tensor.data_type, subject).numpy
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype, subject)
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise Error(f"{subject} is damaged: {reason(error)}") from None

    def _external(self, tensor: onnx.TensorProto, dtype: np.dtype, subject: str) -> Array:
        # The helper in onnx refuses symbolic links, of which model caches are made.
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(entries.get("location", ""))
        subject += f" is stored in {quote(location)}"
        if self.folder is None:
            raise Error(f"{subject}; give the model's path, so that this file can be found")
        if location.is_absolute() or ".." in location.parts:
            raise Error(f"{subject}, outside the model's folder")
        path, offset = self.folder / location, int(entries.get("offset", 0))
        count = int(np.prod(tensor.dims, dtype=object))
        try:
            if path.stat().st_size < offset + count * dtype.itemsize:
                raise Error(f"{subject}, which is cut short")
            return np.fromfile(path, dtype, count, offset=offset).reshape(tensor.dims)
        except OSError as error:
            raise Error(f"{subject}: {reason(error)}") from None


def parse(content: bytes, name: str, folder: Path | None) -> Source:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(content)
    except DecodeError:
        # Every writer puts the IR version, field 1, first.
        problem = "is cut short or damaged" if content[:1] == b"\x08" else "is not an ONNX model"
        raise Error(f"{name}: the file {problem}") from None
    return Source(model, name, folder)
