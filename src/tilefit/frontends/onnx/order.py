"""ONNX asks for nodes in order of use, but some converters append theirs at the end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

from tilefit.frontends.onnx.functions import all_nodes


def in_order_of_use(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Sorted nodes keep their order. In a cycle, one comes before its input, and fails there."""
    listed = list(nodes)
    producers = {name: n for n, node in reversed(list(enumerate(listed))) for name in node.output}
    producers.pop("", None)
    started: set[int] = set()
    pending = [(number, False) for number in reversed(range(len(listed)))]
    while pending:
        number, is_ready = pending.pop()
        if is_ready:
            yield listed[number]
        elif number not in started:
            started.add(number)
            inside = list(all_nodes([listed[number]]))
            own = {name for node in inside for name in node.output}
            used = (name for node in inside for name in node.input if name not in own)
            pending.append((number, True))
            pending += [(producers[name], False) for name in used if name in producers]
