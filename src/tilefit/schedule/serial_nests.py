"""Scans, scatters and sorts as nests of three axes."""

from __future__ import annotations

from tilefit.ir.graph import Serial, Tensor
from tilefit.ir.index import Axis, Index, product
from tilefit.ir.kernel import Buffer
from tilefit.ir.scalar import Dynamic, Scalar, within
from tilefit.ir.serial import Argument, Scan, Scatter
from tilefit.ir.term import rewrite
from tilefit.schedule.nest import Nest


def _axes(*extents: Index) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{number}", extent) for number, extent in enumerate(extents))


def _combined(combine: Scalar, *values: Scalar) -> Scalar:
    return rewrite(
        combine, lambda term: values[term.number] if isinstance(term, Argument) else None
    )


def flatten_serial(node: Serial) -> tuple[Nest, list[Tensor]]:
    tensors = [node.result, *(tensor for tensor in node.operands if tensor is not node.base)]
    buffers = tuple(
        Buffer(f"in{n - 1}" if n else "out", t.dtype.bits) for n, t in enumerate(tensors)
    )
    out, source, shape = buffers[0], buffers[-1], tensors[-1].shape
    if isinstance(node, Scan):
        length, width = shape[node.axis], product(shape[node.axis + 1 :])
        row, step, column = axes = _axes(product(shape[: node.axis]), length, width)
        address = (row * length + step) * width + column
        new = source.at(address)
        body = within(
            [(step - 1, length)], _combined(node.combine, out.at(address - width), new), new
        )
        return Nest("ordered", buffers, axes, out.at(address), body, None), tensors
    if isinstance(node, Scatter):
        offsets = tensors[1]
        counts = (offsets.size, 1) if node.is_disjoint else (1, offsets.size)
        row, step, column = axes = _axes(*counts, product(shape[offsets.rank :]))
        run = row if node.is_disjoint else step
        store = out.at(Dynamic(buffers[1].at(run), node.result.size) + column)
        body = _combined(node.combine, store, source.at(run * column.extent + column))
        return Nest("ordered", buffers, axes, store, body, None), tensors
    row, rank, position = axes = _axes(product(shape[:-1]), node.result.shape[-1], shape[-1])
    store, key = out.at(row * rank.extent + rank), source.at(row * position.extent + position)
    return Nest("sort", buffers, axes, store, key, None), tensors
