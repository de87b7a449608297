"""ONNX files and their tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import numpy_helper

from tilefit.errors import Error
from tilefit.files import foreign
from tilefit.files.pipes import display_name
from tilefit.files.text import decode_text, text_start
from tilefit.frontends.encoded import decoded
from tilefit.frontends.onnx.external import ExternalData, all_tensors
from tilefit.frontends.onnx.table import element_type
from tilefit.frontends.onnx.types import as_text
from tilefit.frontends.onnx.wire import other_message, split_weights
from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import Array
from tilefit.ir.graph import Tensor, constant
from tilefit.ir.limits import MOST_NESTED_GRAPHS, MOST_RANK
from tilefit.ir.packing import check_size, packed_size, unpack
from tilefit.wording import printable, quote, reason

_TYPED = "float_data", "int32_data", "int64_data", "double_data", "uint64_data"


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    name: str
    folder: Path | None
    raw_data: Sequence[memoryview | None] = ()  # of each initializer, if it was taken out

    def constants(self) -> dict[str, Tensor]:
        """The main graph's initializers."""
        graph, constants, unpacked = self.model.graph, dict[str, Tensor](), list[Tensor]()
        for x, raw in zip_longest(graph.initializer, self.raw_data):
            subject = f"{self.name}: tensor {quote(x.name)}"
            dtype = element_type(x.data_type, subject)
            if dtype.is_narrow and dtype.width < 8 and min(x.dims, default=0) > 0:
                unpacked.append(decoded(dtype, tuple(x.dims), self._decoder(x, raw), unpacked))
                constants[as_text(x.name)] = unpacked[-1]
            else:
                constants[as_text(x.name)] = constant(self.array(x, raw))
        return constants | {
            as_text(x.values.name): constant(self.dense(x)) for x in graph.sparse_initializer
        }

    def whole(self) -> onnx.ModelProto:
        """A copy with all its data inside."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for tensor, raw in zip(model.graph.initializer, self.raw_data, strict=False):
            if raw is not None:
                tensor.raw_data = bytes(raw)
        for tensor in all_tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self.array(tensor), tensor.name))
        return model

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
        return self._decoder(tensor, raw)()

    def _decoder(self, tensor: onnx.TensorProto, raw: memoryview | None) -> Callable[[], Array]:
        """The bytes are found and checked now, so that it cannot fail."""
        subject = f"{self.name}: tensor {quote(tensor.name)}"
        dtype = element_type(tensor.data_type, subject)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("an extent is negative")
            count = math.prod(tensor.dims)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raw = self.external.read(tensor, packed_size(count, dtype), subject)
            if raw is not None:
                check_size(raw, dtype, count)
                if dtype.is_narrow and dtype.width < 8 and count and len(tensor.dims) <= MOST_RANK:
                    data, shape = raw, tuple(tensor.dims)
                    return lambda: unpack(data, dtype, count).reshape(shape)
                array = unpack(raw, dtype, count).reshape(tensor.dims)
                return lambda: array
            if (
                count
                and not tensor.HasField("raw_data")
                and not any(getattr(tensor, x) for x in _TYPED)
            ):
                raise Error(f"{subject} has no data: it is elided; save the file with its weights")
            array = numpy_helper.to_array(tensor)
            return lambda: array
        except (ValueError, TypeError, OverflowError) as error:
            raise Error(f"{subject} is damaged: {reason(error)}") from None

    @cached_property
    def external(self) -> ExternalData:
        return ExternalData(self.model, Path(self.name).name, self.folder)


def serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (ValueError, EncodeError):
        raise Error("this needs the model in one piece, which must be under 2 GB") from None


def _from_text(content: memoryview, name: str) -> onnx.ModelProto | None:
    """ONNX's own syntax, or protobuf's text or JSON."""
    from google.protobuf import json_format, text_format
    from onnx import parser

    start = re.sub(r"(?m)^\s*#.*", "", decode_text(content[:8192], name, "replace")).lstrip()
    if not start.startswith(("<", "ir_version", "{")):
        return None
    text = decode_text(content, name)
    try:
        if re.match(r"<\s*(ir_version|opset_import|producer_name)\s*:", start):
            return parser.parse_model(text)
        if re.match(r"ir_version\s*:", start):
            return text_format.Parse(text, onnx.ModelProto())
        if start.startswith("{") and re.search(r'"(ir_?version|opset_?import)"', text, re.I):
            return json_format.Parse(text, onnx.ModelProto())
    except Exception as error:  # each parser has errors of its own, and lets others through
        detail = error.args[0] if error.args else ""
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
        problem = printable(" ".join(detail.split())[:200])
        raise Error(f"{name}: the file is ONNX as text, with a fault: {problem}") from None
    return None


def _refuse(content: memoryview, name: str) -> NoReturn:
    foreign.explain(content, name, foreign.MODEL)
    if kind := other_message(content):
        raise Error(f"{name}: the file is {kind}")
    # Every writer puts the IR version, field 1, first.
    is_onnx = bytes(content[:1]) == b"\x08"
    problem = "is cut short or damaged" if is_onnx else "is neither ONNX nor MLIR text"
    if start := (text_start(content) or "").strip():
        problem += f": it starts with {quote(start.splitlines()[0])}"
    raise Error(f"{name}: the file {problem}")


def _announced(source: Source) -> Source:
    source.external.announce()
    return source


def parse(content: memoryview, name: str, folder: Path | None) -> Source:
    name = display_name(name)
    if text_start(content) and (written := _from_text(content, name)):
        return _announced(Source(written, name, folder))
    model = onnx.ModelProto()
    try:
        structure, raw_data = split_weights(content)
        model.ParseFromString(structure)
    except (DecodeError, ValueError) as error:
        if "depth" in str(error).lower():
            raise Error(f"{name}: graphs are nested more than {MOST_NESTED_GRAPHS} deep") from None
        _refuse(content, name)
    if not model.HasField("graph") or (not model.graph.output and other_message(content)):
        _refuse(content, name)
    source = Source(model, name, folder, raw_data)
    return _announced(source) if b"location" in structure else source
