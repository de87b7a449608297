"""Finds the first node of an ONNX model whose result differs from ONNX Runtime's.

Both run a copy of the model that returns every tensor. Where a node's result differs, the peer runs
that node alone on our operands. If it then agrees, the node only amplifies an earlier difference.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
import onnx

from tilefit.errors import Error
from tilefit.frontends.onnx.importer import OnnxModel
from tilefit.frontends.onnx.parser import nodes_of
from tilefit.frontends.onnx.reader import Source, serialized
from tilefit.frontends.tree import Operation
from tilefit.ir.dtypes import Array
from tilefit.tools.comparing import (
    Tolerance,
    WrongValues,
    compare,
    distance,
    finite_magnitudes,
    type_of,
)
from tilefit.tools.debug.agreement import ScaledTolerance
from tilefit.tools.debug.debugger import FindingError
from tilefit.wording import quote, reason

Arrays: TypeAlias = Mapping[str, Array]
Run: TypeAlias = Callable[[bytes, Arrays], Arrays]  # compiles a model, and calls it

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# What the peer can hand over as arrays.
_COMPARABLE = {f"tensor({x})" for x in ("bool", "float16", "float", "double", *_INTEGERS)}
_DRAWING = ("Random", "Bernoulli", "Multinomial")
_MOST_OPERANDS = 4
_ONLY_FATAL = 4


def import_peer() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is to report nothing of the model
    try:
        peer = import_module("onnxruntime")
    except ImportError:
        raise Error("--against onnxruntime needs that package: pip install onnxruntime") from None
    if peer.__name__ != "onnxruntime":
        raise Error("--against onnxruntime needs the real one, and tilefit stands in for it here")
    return peer


def _reads(node: Operation) -> list[str]:
    """With all that its subgraphs read."""
    return list(dict.fromkeys(name for op in node.walk() for name in op.operands if name))


class PeerDebugger:
    def __init__(self, source: Source, inputs: Arrays, run: Run, tolerance: Tolerance) -> None:
        self._peer, self._inputs, self._run, self._tolerance = import_peer(), inputs, run, tolerance
        self._nodes, self._model = nodes_of(OnnxModel(source).graph), source.whole()
        self._makers = {name: node for node in self._nodes for name in node.results if name}
        self._weights = {x.name: x for x in self._model.graph.initializer}

    def check(self, results: Arrays) -> None:
        """Raises a `FindingError` unless our results are the peer's."""
        expected = self._on_peer(self._model, self._inputs)
        if missing := [x.name for x in self._model.graph.output if x.name not in expected]:
            raise Error(f"ONNX Runtime cannot give result {quote(missing[0])} as an array")
        wrong = {x: self._difference(results[x], expected[x]) for x in expected}
        if wrong := {name: text for name, text in wrong.items() if text}:
            finding = self._search(self._ancestors(wrong, ()))
            name, text = next(iter(wrong.items()))
            finding.details = [*finding.details, f"in the end, result {quote(name)} {text}"]
            raise finding

    def _search(self, nodes: Sequence[Operation]) -> FindingError:
        names = [x for node in nodes if node.role != "constant" for x in node.results if x]
        theirs = self._on_peer(self._part(nodes, names, self._model.graph.input), self._inputs)
        whole = serialized(self._part(nodes, theirs, self._model.graph.input))
        ours = self._run(whole, self._inputs) if theirs else {}
        differing = [x for x in nodes if self._first_difference(x, ours, theirs)]
        known = {**self._inputs, **ours}
        if not differing:
            remark = "so it arises where nodes are fused; `debug` without --against checks that"
            return FindingError("no node differs when all tensors are stored", [remark])
        first, *later = differing
        details = [self._first_difference(first, ours, theirs)]
        if alone := self._alone(first, known):
            details.append(f"on the same operands, {alone}")
            if first.location.op.startswith(_DRAWING):
                details.append("it draws random numbers, and the two have other generators")
            return FindingError("the difference is made here", details, [first.location])
        details.append("on our operands, ONNX Runtime gives our result")
        gaps = (_gap(x, ours[x], theirs[x]) for x in _reads(first) if x in theirs)
        details += list(filter(None, gaps))[:_MOST_OPERANDS]
        large = next((node for node in differing if _differs_much(node, ours, theirs)), first)
        if large is not first:
            details.append(f"it first grows past a tenth of the values at {large.location.label}")
        maker = next((node for node in later if self._alone(node, known)), None)
        details.append(
            f"the first node that makes a difference of its own is {maker.location.label}"
            if maker
            else "no later node makes a difference of its own"
        )
        return FindingError("a small difference is only amplified here", details, [first.location])

    def _alone(self, node: Operation, known: Arrays) -> str:
        """How the peer's result differs from ours if it has our operands."""
        given = {name: x for name, x in known.items() if name not in node.results}
        nodes = self._ancestors(node.results, given)
        inputs = {name: given[name] for each in nodes for name in _reads(each) if name in given}
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in inputs.items()
        ]
        model = self._part(nodes, filter(known.__contains__, node.results), declared)
        return self._first_difference(node, known, self._on_peer(model, inputs))

    def _ancestors(self, names: Iterable[str], given: Collection[str]) -> list[Operation]:
        """The nodes that make these values from the given ones, in their order."""
        found, pending = set[Operation](), list(names)
        for name in pending:
            if name not in given and (node := self._makers.get(name)) and node not in found:
                found.add(node)
                pending += _reads(node)
        return [node for node in self._nodes if node in found]

    def _part(
        self,
        nodes: Sequence[Operation],
        outputs: Iterable[str],
        inputs: Iterable[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        model, inputs = self._model, list(inputs)
        read = {name for node in nodes for name in _reads(node)} | {x.name for x in inputs}
        graph = onnx.GraphProto(
            name="part",
            node=[node.form for node in nodes],
            input=inputs,
            output=[onnx.ValueInfoProto(name=name) for name in outputs],
            initializer=[self._weights[name] for name in sorted(read & self._weights.keys())],
            sparse_initializer=model.graph.sparse_initializer,
        )
        version = max(model.ir_version, 4)  # before that, each initializer had to be an input
        return onnx.ModelProto(
            ir_version=version,
            opset_import=model.opset_import,
            functions=model.functions,
            graph=graph,
        )

    def _on_peer(self, model: onnx.ModelProto, inputs: Arrays) -> dict[str, Array]:
        """The model as it is written. The peer's own fusions may change results."""
        options, content = self._peer.SessionOptions(), serialized(model)
        options.graph_optimization_level = self._peer.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _ONLY_FATAL
        try:
            session = self._peer.InferenceSession(
                content, options, ["CPUExecutionProvider"], enable_fallback=False
            )
            names = [x.name for x in session.get_outputs() if x.type in _COMPARABLE]
            return dict(zip(names, session.run(names, inputs), strict=True)) if names else {}
        except Exception as error:  # its errors have no common base
            raise Error(f"ONNX Runtime cannot run the model: {reason(error)}") from None

    def _first_difference(self, node: Operation, ours: Arrays, theirs: Arrays) -> str:
        for name in filter(theirs.__contains__, node.results):
            if text := self._difference(ours[name], theirs[name]):
                return f"its result {quote(name)} {text}"
        return ""

    def _difference(self, ours: Array, theirs: Array) -> str:
        mismatch = compare(ours, theirs, self._tolerance)
        if isinstance(mismatch, WrongValues):
            return f"differs in {mismatch.count_text}, {mismatch.worst_text}"
        return str(mismatch or "")


def _differs_much(node: Operation, ours: Arrays, theirs: Arrays) -> bool:
    pairs = ((ours[name], theirs[name]) for name in node.results if name in theirs)
    return any(compare(*pair, ScaledTolerance(0, 0.1)) for pair in pairs)


def _gap(name: str, ours: Array, theirs: Array) -> str:
    """How far apart two operands are that count as equal."""
    if not (most := distance(ours, theirs).max(initial=0)):
        return ""
    largest = finite_magnitudes(np.asarray(theirs)).max()
    subject = f"operand {quote(name)} ({type_of(ours)})"
    return f"{subject} differs by at most {most:.2g}, in values of up to {largest:.2g}"
