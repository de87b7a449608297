"""An ONNX model's tree as `torch.operator` ops, with its tensors as resource blobs."""

from __future__ import annotations

import itertools
import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import onnx

from tilefit.errors import Error
from tilefit.frontends.mlir.printer import literal, print_operations, print_resources
from tilefit.frontends.mlir.syntax import Word
from tilefit.frontends.onnx.parser import Stored, is_initializer, nodes_of
from tilefit.frontends.onnx.types import ContainerType, element_code
from tilefit.frontends.tree import Operation, Region, TensorType, tensor_type
from tilefit.ir.dtypes import F32
from tilefit.iree.onnx_model import DEFAULT_DOMAINS, TypedModel
from tilefit.wording import quote

_NONE, _NONE_TYPE = "none", "!torch.none"
_Scope = ChainMap[str, str]  # MLIR's name for each of ONNX's


def module_text(model: TypedModel) -> Iterator[bytes]:
    converter = _Converter(model)
    module = Operation("builtin.module", regions=[Region([], [converter.function()])])
    yield print_operations([module]).encode()
    yield from print_resources(converter.blobs)


def _typed(value: float | str | bytes) -> object:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, int):
        return Word(f"{value} : si64")
    # Nine digits tell any two f32 apart.
    return Word(f"{value:.8e} : f32" if math.isfinite(value) else f"{literal(value, F32)} : f32")


def _sorted(attributes: dict[str, Any]) -> dict[str, Any]:
    return dict(sorted(attributes.items()))


class _Converter:
    def __init__(self, model: TypedModel) -> None:
        self._model = model
        self._arguments, self._results = itertools.count(), itertools.count()
        self.blobs: dict[str, Callable[[], memoryview]] = {}

    def function(self) -> Operation:
        proto, graph = self._model.proto, self._model.tree()
        body = self._region(graph, ChainMap({"": _NONE}), "func.return")
        body.operations.insert(0, Operation("torch.constant.none", [], [_NONE], [_NONE_TYPE]))
        facts = {
            "ir_version": _typed(proto.ir_version),
            "producer_name": proto.producer_name,
            "producer_version": proto.producer_version,
        }
        opsets = {each.domain: _typed(each.version) for each in proto.opset_import}
        for domain in opsets.keys() & DEFAULT_DOMAINS:
            facts["opset_version"] = opsets.pop(domain)
        if opsets:
            facts["opset_versions"] = _sorted(opsets)
        attributes = _sorted({f"torch.onnx_meta.{key}": fact for key, fact in facts.items()})
        name = graph.name or "main"
        return Operation("func.func", [], [], [], attributes, [body], "entry", name)

    def _region(self, graph: Region, outer: _Scope, terminator: str) -> Region:
        scope, region = outer.new_child(), Region()
        for constant in filter(is_initializer, graph.operations):
            region.operations.append(self._operator(constant, scope))
        for name, type_ in graph.inputs:
            scope[name] = f"arg{next(self._arguments)}"
            region.arguments.append((scope[name], self._type(type_)))
        region.operations += [self._operator(node, scope) for node in nodes_of(graph)]
        region.operations.append(Operation(terminator, self._find(graph.outputs, scope)))
        return region

    def _find(self, names: list[str], scope: _Scope) -> list[str]:
        for name in names:
            if name not in scope:
                raise Error(f"{self._model.name}: nothing defines {quote(name)} before it is used")
        return [scope[name] for name in names]

    def _operator(self, op: Operation, scope: _Scope) -> Operation:
        form = op.form or onnx.NodeProto(op_type="Constant")
        attributes: dict[str, Any] = {"name": f"onnx.{form.op_type}"}
        for name, value in sorted(op.attributes.items()):
            attributes[f"torch.onnx.{name}"] = self._attribute(name, value, form)
        if form.domain not in DEFAULT_DOMAINS:  # the op's name has no place for it
            attributes["torch.onnx_meta.domain"] = form.domain
        # MLIR's regions have no names, so their order is that of ONNX's names.
        graphs = sorted(op.regions, key=lambda graph: graph.name)
        regions = [self._region(graph, scope, "torch.operator_terminator") for graph in graphs]
        operands, first = self._find(op.operands, scope), next(self._results)
        results = [f"{first}#{n}" if n else str(first) for n in range(len(op.results))]
        scope.update((old, new) for old, new in zip(op.results, results, strict=True) if old)
        typed = zip(op.results, op.result_types, strict=True)
        types = [self._type(type_) if name else _NONE_TYPE for name, type_ in typed]
        return Operation("torch.operator", operands, results, types, attributes, regions)

    def _attribute(self, name: str, value: Any, node: onnx.NodeProto) -> object:
        if isinstance(value, Stored):
            return self._blob(value)
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, int | float | bytes) for item in items):
            code = next(each.type for each in node.attribute if each.name == name)
            kind = onnx.AttributeProto.AttributeType.Name(code).lower()
            problem = f"attribute {quote(name)} is a {kind}, which is not supported"
            raise Error(f"{self._model.name}: {problem}")
        return list(map(_typed, value)) if isinstance(value, list) else _typed(value)

    def _blob(self, elements: Stored) -> Word:
        if not isinstance(tensor := elements.tensor, onnx.TensorProto):
            raise Error(f"{self._model.name}: sparse tensors are not supported")
        # The number keeps apart the names that differ only in what MLIR does not allow.
        key = f"_{re.sub(r'[^A-Za-z0-9_.]', '_', str(tensor.name))}_{len(self.blobs)}"
        self.blobs[key] = partial(self._model.content, tensor)
        type_ = tensor_type(tensor.dims, self._model.element_name(tensor.data_type))
        return Word(f"dense_resource<{key}> : {type_}")

    def _type(self, type_: str) -> str:
        return f"!torch.{self._bare_type(type_)}"

    def _bare_type(self, type_: str) -> str:
        if isinstance(type_, ContainerType):
            kind = "list" if type_.kind == "sequence" else type_.kind
            return f"{kind}<{self._bare_type(type_.item)}>"
        if type_ and not isinstance(type_, TensorType):
            raise Error(f"{self._model.name}: a value's type is {type_}, which is not supported")
        if not isinstance(type_, TensorType) or not element_code(type_):
            return "vtensor"
        sizes = ",".join(str(n) if isinstance(n, int) else "?" for n in type_.extents or ())
        shape = "*" if type_.extents is None else f"[{sizes}]"
        return f"vtensor<{shape},{self._model.element_name(element_code(type_))}>"
