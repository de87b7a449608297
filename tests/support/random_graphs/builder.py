"""A graph under construction. Each node is evaluated as it is added, for every call.

So shapes need no rules of their own, and a step can look at the values that it builds on. An extent
is a number, or a tuple with its value at each call.
"""

import math
import random
from contextlib import contextmanager

import numpy as np

from support.models import Net
from support.random_graphs.arrays import I64, random_array
from support.random_graphs.oracle import InvalidError, Oracle, evaluate
from support.random_graphs.rules import is_too_extreme

SMALL = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9]
AWKWARD = [*SMALL, 12, 13, 16, 16, 17, 24, 31, 32, 33, 64, 67, 130, 257, 1030]


def extent_of(values):
    values = tuple(map(int, values))
    return values[0] if len(set(values)) == 1 else values


def need(condition):
    if not condition:
        raise InvalidError("does not apply")


class Value(str):
    """A tensor's name, with its array at each call."""

    def __new__(cls, name, arrays):
        value = super().__new__(cls, name)
        value.arrays, value.dtype, value.rank = arrays, arrays[0].dtype, arrays[0].ndim
        value.shape = tuple(map(extent_of, zip(*(x.shape for x in arrays), strict=True)))
        value.most = max(x.size for x in arrays)
        return value


class Builder:
    """`builder.Relu(x)` adds a node, as `Net` does."""

    def __init__(self, seed, opset):
        self.random, self.net = random.Random(seed), Net(opset, seed)
        self.rng = self.net.rng
        self.call_count, self.most_elements, self.empty_chance, self.edge_chance = 1, 1000, 0, 0
        self.is_tame = False
        self.values, self.names = {}, {}  # by name; the names of dynamic extents
        self.pool, self.oracles = [], []  # what later steps may read; one for each evaluation

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def spread(self, extent):
        return extent if isinstance(extent, tuple) else (extent,) * self.call_count

    def each(self, function, *extents):
        return extent_of(map(function, *map(self.spread, extents)))

    def least(self, extent):
        return min(self.spread(extent))

    def shapes(self, shape):
        return [tuple(self.spread(n)[call] for n in shape) for call in range(self.call_count)]

    def size(self, shape):
        return extent_of(map(math.prod, self.shapes(shape)))

    def fixed_extent(self, options=SMALL):
        return 0 if self.chance(self.empty_chance / 4) else self.pick(*options)

    def extent(self, options=SMALL):
        if self.call_count == 1 or self.chance(0.55):
            return self.fixed_extent(options)
        last = 0 if self.chance(self.empty_chance * 2) else self.pick(1, 1, 2)
        return extent_of([self.pick(*options), self.pick(*SMALL, 19), last])

    def shape(self, rank):
        while True:
            shape = [self.extent(self.pick(SMALL, AWKWARD, AWKWARD)) for _ in range(rank)]
            if math.prod(max(*self.spread(n), 1) for n in shape) <= self.most_elements:
                return shape

    def axis(self, x):
        """Counted from either end."""
        need(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def register(self, name, arrays):
        need(len({x.ndim for x in arrays}) == 1)
        self.values[name] = Value(name, arrays)
        return self.values[name]

    def constant(self, array):
        array = np.asarray(array)
        return self.register(self.net.constant(array), [array] * self.call_count)

    def number(self, value, dtype):
        return self.constant(np.array(value).astype(dtype))

    def given(self, arrays):
        """An input with these values. Equal extents mostly have one name."""
        value, dimensions = self.register(f"x{len(self.net.inputs)}", arrays), []
        for extent in value.shape:
            if isinstance(extent, tuple):
                if extent not in self.names or (not self.is_tame and self.chance(0.1)):
                    self.names[extent] = f"d{len(self.net.inputs)}_{len(dimensions)}"
                extent = self.names[extent]
            dimensions.append(extent)
        self.net.input(str(value), dimensions, value.dtype)
        return value

    def made(self, shape, make, constant_chance=0.5):
        """A constant or an input, whose arrays `make` gives from their shape."""
        need(max(self.spread(self.size(shape))) <= 8 * self.most_elements)
        if all(isinstance(n, int) for n in shape) and self.chance(constant_chance):
            return self.constant(make(tuple(shape)))
        return self.given([np.asarray(make(each)) for each in self.shapes(shape)])

    def operand(self, shape, dtype, scale=1.0, constant_chance=0.5):
        edges = self.chance(self.edge_chance)
        return self.made(
            shape, lambda each: random_array(self.rng, each, dtype, scale, edges), constant_chance
        )

    def input(self, shape, dtype):
        return self.operand(shape, dtype, constant_chance=0)

    def measure(self, extent):
        """A vector of one element: a constant, some tensor's extent, or a number in the data."""
        if isinstance(extent, int) and (self.is_tame or self.chance(0.85)):
            return self.constant(np.array([extent], I64))
        places = [(x, axis) for x in self.pool for axis, n in enumerate(x.shape) if n == extent]
        if places and (self.is_tame or self.chance(0.9)):
            x, axis = self.pick(*places)
            if self.chance(0.5):
                return self.Shape(x, start=axis, end=axis + 1)
            return self.Gather(self.Shape(x), [axis])
        need(not self.is_tame)
        return self.given([np.array([n], I64) for n in self.spread(extent)])

    def vector(self, extents):
        if all(isinstance(n, int) for n in extents) and (not extents or self.chance(0.9)):
            return self.constant(np.array(extents, I64))
        return self.Concat(*map(self.measure, extents), axis=0)

    def evaluate(self, node, known):
        results, oracle = evaluate(node, known, self.net.opset)
        need(all(x.size <= 4 * self.most_elements and x.ndim <= 6 for x in results))
        if is_too_extreme(node, [known[name] for name in node.input if name], results):
            raise InvalidError("too extreme")
        self.oracles.append(oracle)
        return results

    def at_call(self, call):
        return {name: value.arrays[call] for name, value in self.values.items()}

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*inputs, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(np.array(x, I64)) for x in inputs]
            getattr(self.net, op)(*map(str, inputs), **attributes)
            node = self.net.nodes[-1]
            calls = [self.evaluate(node, self.at_call(call)) for call in range(self.call_count)]
            results = list(map(self.register, node.output, map(list, zip(*calls, strict=True))))
            return results[0] if len(results) == 1 else results

        return add

    @contextmanager
    def undone_if_invalid(self):
        lists = self.net.nodes, self.net.inputs, self.net.constants, self.pool, self.oracles
        before, names = [list(each) for each in lists], dict(self.names)
        try:
            yield
        except InvalidError:
            for each, kept in zip(lists, before, strict=True):
                each[:] = kept
            self.names = names
            raise

    @property
    def oracle(self):
        return max(self.oracles, default=Oracle.ONNX_RUNTIME)
