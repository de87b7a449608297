"""Gives each tensor its place: in an input, an output, the weights, or the arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilefit.ir import index as ix
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Graph, Node, Tensor
from tilefit.ir.index import Index
from tilefit.ir.program import Place
from tilefit.transforms.constant_pool import ConstantPool


@dataclass(frozen=True)
class MemoryPlan:
    places: dict[Tensor, Place]
    arena_bytes: Index
    blocks: dict[Tensor, Block]  # of the tensors in the arena; some share one


class Weights:
    """The constants of a whole module, one after another. Equal ones share a place."""

    def __init__(self, alignment: int, pool: ConstantPool) -> None:
        self.alignment, self._pool = alignment, pool
        self.offsets: dict[Tensor, int] = {}
        self.size = 0

    def place(self, tensor: Tensor) -> Place:
        original = self._pool.canonical(tensor)
        if original not in self.offsets:
            self.offsets[original] = self.size
            self.size += estimate(_aligned_bytes(tensor, self.alignment))
        return Place("weights", self.offsets[original], tensor.bytes)


@dataclass(eq=False)
class Block:
    """Storage, from the step that first writes it to the last that reads it."""

    size: Index
    first: int
    last: int
    offset: Index = 0
    span: tuple[int, int] = (0, 0)  # where it lies at typical sizes


def _aligned_bytes(tensor: Tensor, alignment: int) -> Index:
    size = ix.ceildiv(tensor.bytes, alignment)
    if any(atom.interval[0] < 0 for atoms in ix.terms(size) for atom in atoms):
        size = ix.Max((0, size))  # `_cover` needs terms that are never negative
    return size * alignment


def _cover(extents: list[Index]) -> Index:
    """A polynomial that is at least each of these, whatever the symbols are."""
    polynomials = [ix.terms(extent) for extent in extents]
    monomials = dict.fromkeys(monomial for each in polynomials for monomial in each)
    return ix.polynomial({m: max(each.get(m, 0) for each in polynomials) for m in monomials})


def _arrange(blocks: list[Block], steps: int) -> Index:
    """Place the largest blocks first, each in the lowest gap. Returns the size of the arena.

    Typical sizes decide which block lies above which; offsets then follow for all sizes.
    """
    live: list[list[Block]] = [[] for _ in range(steps)]
    born: list[list[Block]] = [[] for _ in range(steps)]

    def neighbours(block: Block) -> list[Block]:
        later = born[block.first + 1 : block.last + 1]
        return live[block.first] + [other for step in later for other in step]

    for block in sorted(blocks, key=lambda block: -estimate(block.size)):
        size, start = max(estimate(block.size), 1), 0
        for low, high in sorted(other.span for other in neighbours(block)):
            if start + size <= low:
                break
            start = max(start, high)
        block.span = (start, start + size)
        born[block.first].append(block)
        for step in live[block.first : block.last + 1]:
            step.append(block)
    for block in sorted(blocks, key=lambda block: block.span):
        below = [other for other in neighbours(block) if other.span < block.span]
        block.offset = _cover([other.offset + other.size for other in below])
    return _cover([block.offset + block.size for block in blocks])


def owners(graph: Graph) -> dict[Tensor, Tensor]:
    """A node completes its base in place, so pieces have the memory of the last one."""
    owner: dict[Tensor, Tensor] = {}
    for node in reversed(graph.nodes):
        if node.base:
            owner[node.base] = owner.get(node.result, node.result)
    return owner


def plan_memory(
    graph: Graph, weights: Weights, launches: Sequence[Sequence[Node]] | None = None
) -> MemoryPlan:
    """`launches` are the nodes in groups that run at once, if each does not run alone."""
    places = {tensor: Place("input", n, tensor.bytes) for n, tensor in enumerate(graph.inputs)}
    places |= {tensor: Place("output", n, tensor.bytes) for n, tensor in enumerate(graph.outputs)}
    owner = owners(graph)
    launches = [[node] for node in graph.nodes] if launches is None else launches
    blocks: dict[Tensor, Block] = {}
    for step, nodes in enumerate(launches):
        for tensor in (x for node in nodes for x in (*node.operands, node.result)):
            tensor = owner.get(tensor, tensor)
            if tensor in places:
                continue
            if not tensor.is_constant:
                size = _aligned_bytes(tensor, weights.alignment)
                blocks.setdefault(tensor, Block(size, step, step)).last = step
            else:
                places[tensor] = weights.place(tensor)
    arena_bytes = _arrange(list(blocks.values()), len(launches))
    places |= {x: Place("arena", block.offset, x.bytes) for x, block in blocks.items()}
    places |= {piece: places[whole] for piece, whole in owner.items()}
    blocks |= {piece: blocks[whole] for piece, whole in owner.items() if whole in blocks}
    return MemoryPlan(places, arena_bytes, blocks)
