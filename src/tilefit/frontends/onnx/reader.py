"""ONNX files, their tensors and their external data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tilefit.errors import Error, quote, reason
from tilefit.frontends.onnx.table import element_type
from tilefit.frontends.onnx.wire import split_weights
from tilefit.ir.dtypes import Array, DType
from tilefit.ir.packing import packed_size, unpack


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    name: str
    folder: Path | None
    raw_data: Sequence[memoryview | None] = ()  # of each initializer, if it was taken out

    def initializers(self, subgraph: onnx.GraphProto | None = None) -> dict[str, Array]:
        graph, raw_data = (self.model.graph, self.raw_data) if subgraph is None else (subgraph, ())
        arrays = {x.name: self.array(x, raw) for x, raw in zip_longest(graph.initializer, raw_data)}
        return arrays | {x.values.name: self.dense(x) for x in graph.sparse_initializer}

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, places = self.array(sparse.values), self.array(sparse.indices)
        try:
            array = np.zeros(sparse.dims, values.dtype)
            is_flat = places.ndim == 1
            array.flat[places if is_flat else np.ravel_multi_index(places.T, array.shape)] = values
        except (ValueError, TypeError, IndexError) as error:
            subject = f"{self.name}: tensor {quote(sparse.values.name)}"
            raise Error(f"{subject} is damaged: {reason(error)}") from None
        return array

    def array(self, tensor: onnx.TensorProto, raw: memoryview | None = None) -> Array:
        subject = f"{self.name}: tensor {quote(tensor.name)}"
        dtype = element_type(tensor.data_type, subject)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype, subject)
            if raw is not None:
                return unpack(raw, dtype, math.prod(tensor.dims)).reshape(tensor.dims)
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise Error(f"{subject} is damaged: {reason(error)}") from None

    def _external(self, tensor: onnx.TensorProto, dtype: DType, subject: str) -> Array:
        # The helper in onnx refuses symbolic links, of which model caches are made.
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(entries.get("location", ""))
        subject += f" is stored in {quote(location)}"
        if self.folder is None:
            raise Error(f"{subject}; give the model's path, so that this file can be found")
        if location.is_absolute() or ".." in location.parts:
            raise Error(f"{subject}, outside the model's folder")
        path, offset = self.folder / location, int(entries.get("offset", 0))
        count = math.prod(tensor.dims)
        size = packed_size(count, dtype)
        try:
            if path.stat().st_size < offset + size:
                raise Error(f"{subject}, which is cut short")
            data = np.fromfile(path, np.uint8, size, offset=offset)
            return unpack(data, dtype, count).reshape(tensor.dims)
        except OSError as error:
            raise Error(f"{subject}: {reason(error)}") from None


def parse(content: memoryview, name: str, folder: Path | None) -> Source:
    model = onnx.ModelProto()
    try:
        structure, raw_data = split_weights(content)
        model.ParseFromString(structure)
    except (DecodeError, ValueError):
        # Every writer puts the IR version, field 1, first.
        problem = "is cut short or damaged" if content[0] == 8 else "is neither ONNX nor MLIR text"
        raise Error(f"{name}: the file {problem}") from None
    return Source(model, name, folder, raw_data)
