"""tilefit behind the `onnx.backend` interface, so that ONNX's own test runner can drive it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from tilefit import api
from tilefit.errors import Error, check_argument
from tilefit.wording import quote

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: api.Model, output_names: Sequence[str]) -> None:
        self._model, self._outputs = model, namedtupledict("Outputs", output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        if isinstance(inputs, Mapping):
            for name in inputs:
                check_argument("inputs", name, str, "keyed by str")
            results = self._model(**inputs)
        else:
            results = self._model(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*(results if isinstance(results, tuple) else [results]))


def supports_device(device: str) -> bool:
    """Only ONNX's "CPU": the `target` of `prepare` chooses any other."""
    return isinstance(device, str) and device in ("CPU", "CPU:0")


def prepare(
    model: onnx.ModelProto, device: str = "CPU", *, target: str = "cpu", **_: Any
) -> BackendRep:
    """Compile and load. ONNX's runner passes options of its own, which are ignored."""
    check_argument("model", model, onnx.ModelProto, "an onnx.ModelProto")
    if not supports_device(device):
        raise Error(f"device {quote(device)} is not supported; choose a GPU with target=")
    return _Prepared(api.load(api.compile(model, target)), [x.name for x in model.graph.output])


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    try:
        array = np.asarray(value)
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    except (ValueError, KeyError):
        raise Error(f"input {quote(name)} must be an array of one of ONNX's types") from None
    return onnx.helper.make_tensor_value_info(name, element, array.shape)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """There is a value for each input of the node that has a name."""
    check_argument("node", node, onnx.NodeProto, "an onnx.NodeProto")
    check_argument("inputs", inputs, Sequence, "a list of arrays")
    check_argument("opset_version", opset_version, Integral | None, "a whole number")
    names = list(filter(None, node.input))
    if len(names) != len(inputs):
        raise Error(f"the node has {len(names)} inputs, and {len(inputs)} are given")
    arrays = dict(zip(names, inputs, strict=True))
    declared = [_declared(name, value) for name, value in arrays.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    version = opset_version or (1 if node.domain else onnx.defs.onnx_opset_version())
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "node", declared, outputs),
        opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
    )
    return run_model(model, arrays, device, **options)
