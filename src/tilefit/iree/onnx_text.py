"""Writes an ONNX graph as `torch.operator` ops, and its tensors as resource blobs."""

from __future__ import annotations

import binascii
import itertools
import math
import re
import struct
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, TensorProto, helper

from tilefit.errors import Error
from tilefit.iree.onnx_model import DEFAULT_DOMAINS, TypedModel
from tilefit.wording import quote

_BLOB_ALIGNMENT = struct.pack("<I", 8)  # a blob starts with it
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class _Value:
    name: str
    type: str


_NONE = _Value("%none", "!torch.none")
_Scope = ChainMap[str, _Value]


def module_text(model: TypedModel) -> Iterator[bytes]:
    """The text in pieces, so that no more than a piece of the weights is held as digits."""
    writer = _Writer(model)
    yield "\n".join(["module {", *_indented(writer.function()), "}", ""]).encode()
    if not writer.blobs:
        return
    yield b"\n{-#\n  dialect_resources: {\n    builtin: {"
    for number, (key, tensor) in enumerate(writer.blobs.items()):
        yield f'{"," * (number > 0)}\n      {key}: "0x{_BLOB_ALIGNMENT.hex()}'.encode()
        content = model.content(tensor)
        for start in range(0, len(content), _CHUNK_BYTES):
            yield binascii.hexlify(content[start : start + _CHUNK_BYTES]).upper()
        yield b'"'
    yield b"\n    }\n  }\n#-}\n"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _string(text: str | bytes) -> str:
    data = text.encode() if isinstance(text, str) else text
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%02X" % match[0][0], data)
    return f'"{escaped.decode()}"'


def _identifier(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w.$]*", name, re.ASCII) else _string(name)


def _dictionary(entries: dict[str, str]) -> str:
    pairs = (f"{_identifier(key)} = {value}" for key, value in sorted(entries.items()))
    return f"{{{', '.join(pairs)}}}"


def _scalar(value: int | float | str | bytes) -> str:
    if isinstance(value, str | bytes):
        return _string(value)
    if isinstance(value, int):
        return f"{value} : si64"
    if math.isfinite(value):
        return f"{value:.8e} : f32"  # nine digits tell any two f32 apart
    return f"0x{struct.pack('>f', value).hex().upper()} : f32"


def _names(values: Sequence[_Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[_Value]) -> str:
    return ", ".join(value.type for value in values)


def _result_types(values: Sequence[_Value]) -> str:
    return _types(values) if len(values) == 1 else f"({_types(values)})"


def _declared(values: Sequence[_Value]) -> str:
    return ", ".join(f"{value.name}: {value.type}" for value in values)


@dataclass(frozen=True)
class _Block:
    arguments: list[_Value]
    lines: list[str]
    results: list[_Value]

    def ended_by(self, terminator: str) -> list[str]:
        return [*self.lines, f"{terminator} {_names(self.results)} : {_types(self.results)}"]


class _Writer:
    def __init__(self, model: TypedModel) -> None:
        self._model = model
        self._arguments, self._results = itertools.count(), itertools.count()
        self.blobs: dict[str, TensorProto] = {}

    def function(self) -> list[str]:
        proto = self._model.proto
        block = self._block(proto.graph, ChainMap({"": _NONE}), list(self._model.weights.values()))
        facts = {
            "ir_version": _scalar(proto.ir_version),
            "producer_name": _scalar(proto.producer_name),
            "producer_version": _scalar(proto.producer_version),
        }
        opsets = {each.domain: _scalar(each.version) for each in proto.opset_import}
        for domain in opsets.keys() & DEFAULT_DOMAINS:
            facts["opset_version"] = opsets.pop(domain)
        if opsets:
            facts["opset_versions"] = _dictionary(opsets)
        attributes = _dictionary({f"torch.onnx_meta.{key}": fact for key, fact in facts.items()})
        signature = f"({_declared(block.arguments)}) -> {_result_types(block.results)}"
        name = _identifier(proto.graph.name or "main")
        body = [f"{_NONE.name} = torch.constant.none", *block.ended_by("return")]
        return [f"func.func @{name}{signature} attributes {attributes} {{", *_indented(body), "}"]

    def _block(
        self, graph: onnx.GraphProto, outer: _Scope, weights: Sequence[TensorProto] = ()
    ) -> _Block:
        if graph.sparse_initializer:
            raise Error(f"{self._model.name}: sparse tensors are not supported")
        scope, lines, arguments = outer.new_child(), [], []
        described = (*graph.value_info, *graph.output)
        types = {each.name: each.type for each in described if each.type.WhichOneof("value")}
        for tensor in (*graph.initializer, *weights):
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            attributes = {"torch.onnx.value": self._blob(tensor)}
            lines += self._operator("Constant", [], attributes, [], [tensor.name], types, scope)
        for value in graph.input:
            if value.name not in scope.maps[0]:
                arguments.append(_Value(f"%arg{next(self._arguments)}", self._type(value.type)))
                scope[value.name] = arguments[-1]
        for node in graph.node:
            lines += self._node(node, types, scope)
        return _Block(arguments, lines, [self._find(value.name, scope) for value in graph.output])

    def _find(self, name: str, scope: _Scope) -> _Value:
        if name not in scope:
            raise Error(f"{self._model.name}: nothing defines {quote(name)} before it is used")
        return scope[name]

    def _node(
        self, node: onnx.NodeProto, types: dict[str, onnx.TypeProto], scope: _Scope
    ) -> list[str]:
        attributes, regions = {}, []
        # Regions have no names, so their order is that of the attributes' names.
        for attribute in sorted(node.attribute, key=lambda each: each.name):
            if attribute.type == AttributeProto.GRAPH:
                regions.append(self._block(attribute.g, scope))
            else:
                attributes[f"torch.onnx.{attribute.name}"] = self._attribute(attribute)
        if node.domain not in DEFAULT_DOMAINS:  # the op's name has no place for it
            attributes["torch.onnx_meta.domain"] = _string(node.domain)
        operands = [self._find(name, scope) for name in node.input]
        return self._operator(
            node.op_type, operands, attributes, regions, node.output, types, scope
        )

    def _operator(
        self,
        op_type: str,
        operands: Sequence[_Value],
        attributes: dict[str, str],
        regions: Sequence[_Block],
        outputs: Sequence[str],
        types: dict[str, onnx.TypeProto],
        scope: _Scope,
    ) -> list[str]:
        name, count = f"%{next(self._results)}", len(outputs)
        results = [
            _Value(
                f"{name}#{number}" if count > 1 else name,
                self._type(types.get(output, onnx.TypeProto())) if output else _NONE.type,
            )
            for number, output in enumerate(outputs)
        ]
        scope.update((key, value) for key, value in zip(outputs, results, strict=True) if key)
        words = [f"{name}:{count} =" if count > 1 else f"{name} ="] if count else []
        words.append(f"torch.operator {_string(f'onnx.{op_type}')}({_names(operands)})")
        words += [_dictionary(attributes)] if attributes else []
        lines = [" ".join([*words, f": ({_types(operands)}) -> {_result_types(results)}"])]
        for number, region in enumerate(regions):
            lines[-1] += ", {" if number else " {"
            lines += [f"^bb0({_declared(region.arguments)}):"] if region.arguments else []
            lines += [*_indented(region.ended_by("torch.operator_terminator")), "}"]
        return lines

    def _attribute(self, attribute: AttributeProto) -> str:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._blob(attribute.t)
            case AttributeProto.INT | AttributeProto.FLOAT | AttributeProto.STRING:
                return _scalar(helper.get_attribute_value(attribute))
            case AttributeProto.INTS | AttributeProto.FLOATS | AttributeProto.STRINGS:
                return f"[{', '.join(map(_scalar, helper.get_attribute_value(attribute)))}]"
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        problem = f"attribute {quote(attribute.name)} is a {kind}, which is not supported"
        raise Error(f"{self._model.name}: {problem}")

    def _blob(self, tensor: TensorProto) -> str:
        # The number keeps apart the names that differ only in what MLIR does not allow.
        key = f"_{re.sub(r'[^A-Za-z0-9_.]', '_', str(tensor.name))}_{len(self.blobs)}"
        self.blobs[key] = tensor
        shape = "x".join([*map(str, tensor.dims), self._model.element_name(tensor.data_type)])
        return f"dense_resource<{key}> : tensor<{shape}>"

    def _type(self, described: onnx.TypeProto) -> str:
        return f"!torch.{self._bare_type(described)}"

    def _bare_type(self, described: onnx.TypeProto) -> str:
        match described.WhichOneof("value"):
            case "sequence_type":
                return f"list<{self._bare_type(described.sequence_type.elem_type)}>"
            case "optional_type":
                return f"optional<{self._bare_type(described.optional_type.elem_type)}>"
            case "tensor_type" | None:
                return self._tensor_type(described.tensor_type)
            case kind:
                raise Error(f"{self._model.name}: a value's type is {kind}, which is not supported")

    def _tensor_type(self, tensor: onnx.TypeProto.Tensor) -> str:
        if not tensor.elem_type:
            return "vtensor"
        extents = (
            str(dim.dim_value) if dim.HasField("dim_value") and dim.dim_value >= 0 else "?"
            for dim in tensor.shape.dim
        )
        shape = f"[{','.join(extents)}]" if tensor.HasField("shape") else "*"
        return f"vtensor<{shape},{self._model.element_name(tensor.elem_type)}>"
