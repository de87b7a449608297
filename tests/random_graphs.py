"""Random chains of ops on awkward shapes, drawn from a seed."""

import math
import random

import numpy as np
from support import Net

EXTENTS = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 24, 31, 32, 67, 257]
MOST_ELEMENTS = 60_000


class RandomGraph:
    """Tracks each tensor's shape. A name stands for a dynamic extent."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.net = Net(18, seed)
        self.shapes = {}
        self.sizes = {}
        shape = self.shape(self.random.randint(1, 4))
        if self.random.random() < 0.4:
            for axis in self.random.sample(range(len(shape)), min(len(shape), 2)):
                self.sizes[f"d{axis}"] = shape[axis]
                shape[axis] = f"d{axis}"
        x = self.new(self.net.input("x", shape), shape)
        for _ in range(self.random.randint(1, 7)):
            older = self.random.random() < 0.15
            source = self.random.choice(list(self.shapes)) if older else x
            step = getattr(self, self.random.choice(self.STEPS))
            result = step(source, list(self.shapes[source]))
            x = result if result and self.count(self.shapes[result]) <= 4 * MOST_ELEMENTS else x
        extra = self.random.choice(list(self.shapes))
        self.outputs = list(dict.fromkeys([x, extra] if self.random.random() < 0.3 else [x]))

    STEPS = (
        *("unary", "binary", "binary", "transpose", "reshape", "slice", "pad", "concat", "gather"),
        *("reduce", "softmax", "normalize", "matmul", "matmul", "conv", "conv", "pool", "resize"),
    )

    def calls(self):
        """The values of the dynamic extents at each call: those drawn, others, and 1."""
        if not self.sizes:
            return [{}]
        others = {name: self.random.choice([2, 3, 5, 9, 19]) for name in self.sizes}
        return [self.sizes, others, dict.fromkeys(self.sizes, 1)]

    def new(self, name, shape):
        self.shapes[name] = shape
        return name

    def count(self, shape):
        return math.prod(n if isinstance(n, int) else max(self.sizes.get(n, 40), 19) for n in shape)

    def shape(self, rank):
        while True:
            shape = [self.random.choice(EXTENTS) for _ in range(rank)]
            if math.prod(shape) <= MOST_ELEMENTS:
                return shape

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def derived(self, extent, value):
        """An extent that follows from another: a number, or a name that no input has."""
        return value(extent) if isinstance(extent, int) else f"e{len(self.net.nodes)}_{extent}"

    def operand(self, shape):
        """A constant or a further input, of a shape whose derived extents become 1."""
        shape = [n if isinstance(n, int) or n in self.sizes else 1 for n in shape]
        if all(isinstance(n, int) for n in shape) and self.random.random() < 0.6:
            return self.net.weights(*shape)
        return self.net.input(f"x{len(self.net.inputs)}", shape)

    def unary(self, x, shape):
        op = self.random.choice(["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "HardSwish"])
        return self.new(getattr(self.net, op)(x), shape)

    def binary(self, x, shape):
        same = [name for name, other in self.shapes.items() if other == shape]
        narrow = [n if self.random.random() < 0.6 else 1 for n in shape[self.axis(shape) :]]
        other = self.random.choice(same) if self.random.random() < 0.5 else self.operand(narrow)
        op = self.random.choice(["Add", "Sub", "Mul", "Max"])
        return self.new(getattr(self.net, op)(*self.random.sample([x, other], 2)), shape)

    def transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.new(self.net.Transpose(x, perm=order), [shape[axis] for axis in order])

    def reshape(self, x, shape):
        axis = self.axis(shape)
        tail = shape[axis:]
        if not all(isinstance(n, int) for n in tail):
            target = [0] * axis + [-1]
            return self.new(self.net.Reshape(x, target), [*shape[:axis], f"e{len(self.net.nodes)}"])
        size = math.prod(tail)
        factor = self.random.choice([n for n in range(1, 33) if size % n == 0])
        parts = self.random.choice([[size], [factor, size // factor], [size // factor, factor]])
        if axis + len(parts) > 5:
            return None
        return self.new(self.net.Reshape(x, [0] * axis + parts), shape[:axis] + parts)

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.random.choice([1, 1, 2, 3, -1])
        start, stop = (-1, -(2**62)) if step < 0 else (0, self.random.choice([2, 9, 2**62]))
        if step > 0 and isinstance(shape[axis], int):
            start = self.random.randrange(min(shape[axis], stop))
        shape[axis] = self.derived(shape[axis], lambda n: len(range(n)[start:stop:step]))
        return self.new(self.net.Slice(x, [start], [stop], [axis], [step]), shape)

    def pad(self, x, shape):
        axis, before, after = self.axis(shape), self.random.randint(0, 9), self.random.randint(0, 3)
        mode = self.random.choice(["constant", "constant", "edge"])
        fill = self.random.choice([0.0, 0.5])
        shape[axis] = self.derived(shape[axis], lambda n: before + n + after)
        return self.new(self.net.Pad(x, [before, after], fill, [axis], mode=mode), shape)

    def concat(self, x, shape):
        axis = self.axis(shape)
        other = self.random.choice([name for name, other in self.shapes.items() if other == shape])
        shape[axis] = self.derived(shape[axis], lambda n: 2 * n)
        return self.new(self.net.Concat(x, other, axis=axis), shape)

    def gather(self, x, shape):
        axis, count = self.axis(shape), self.random.choice([1, 3, 11])
        extent = shape[axis] if isinstance(shape[axis], int) else 1
        indices = self.net.constant(self.net.rng.integers(-extent, extent, count))
        if extent >= 7 and self.random.random() < 0.5:
            indices = self.net.input(f"x{len(self.net.inputs)}", [count], np.int32)
        shape[axis] = count
        return self.new(self.net.Gather(x, indices, axis=axis), shape)

    def reduce(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))
        op = self.random.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"])
        result = getattr(self.net, op)(x, axes)
        if self.random.random() < 0.5:
            return self.new(self.net.Sub(x, result), shape)
        return self.new(result, [1 if axis in axes else n for axis, n in enumerate(shape)])

    def softmax(self, x, shape):
        op = self.random.choice([self.net.Softmax, self.net.LogSoftmax])
        return self.new(op(x, axis=self.axis(shape)), shape)

    def normalize(self, x, shape):
        # A large epsilon keeps rounding errors from growing where a row is nearly constant.
        if len(shape) > 2 and isinstance(shape[1], int) and self.random.random() < 0.5:
            scale, shift = self.net.weights(shape[1]), self.net.weights(shape[1])
            return self.new(self.net.InstanceNormalization(x, scale, shift, epsilon=0.5), shape)
        if not isinstance(shape[-1], int):
            return None
        return self.new(
            self.net.LayerNormalization(x, self.net.weights(shape[-1]), epsilon=0.5), shape
        )

    def matmul(self, x, shape):
        if len(shape) >= 2 and self.random.random() < 0.3 and self.count(shape[-2:-1]) < 70:
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            other = self.net.Transpose(self.net.Tanh(x), perm=order)
            return self.new(
                self.net.Tanh(self.net.MatMul(self.net.Mul(x, 0.01), other)),
                [*shape[:-1], shape[-2]],
            )
        if not isinstance(shape[-1], int) and shape[-1] not in self.sizes:
            return None
        columns = self.random.choice(EXTENTS)
        batch = shape[:-2] if self.random.random() < 0.3 else []
        product = self.net.MatMul(x, self.operand([*batch, shape[-1], columns]))
        return self.new(
            self.net.Mul(product, self.count(shape[-1:]) ** -0.5), [*shape[:-1], columns]
        )

    def window(self, shape, dilate):
        """Attributes for a window that fits any extent, and the extents that it gives."""
        sizes = [self.random.choice([1, 2, 3, 3, 5]) for _ in shape[2:]]
        strides = [self.random.choice([1, 1, 2, 3]) for _ in sizes]
        dilations = [self.random.choice([1, 1, 2]) if dilate else 1 for _ in sizes]
        before, after, extents = [], [], []
        for extent, size, stride, dilation in zip(
            shape[2:], sizes, strides, dilations, strict=True
        ):
            span = (size - 1) * dilation + 1
            is_roomy = isinstance(extent, int) and extent >= span
            total = self.random.randint(0, span - 1) if is_roomy else span - 1
            before.append(self.random.randint(0, total))
            after.append(total - before[-1])
            extents.append(
                self.derived(extent, lambda n, a=total - span, s=stride: (n + a) // s + 1)
            )
        attributes = {"kernel_shape": sizes, "strides": strides, "pads": before + after}
        return attributes | ({"dilations": dilations} if dilate else {}), extents

    def conv(self, x, shape):
        if len(shape) < 3 or not isinstance(shape[1], int):
            return None
        attributes, extents = self.window(shape, dilate=True)
        groups = self.random.choice([1, 1, shape[1], *(n for n in (2, 4) if shape[1] % n == 0)])
        channels = groups * self.random.choice([1, 1, 2, 5, 8] if groups > 1 else EXTENTS[:-1])
        weights = self.net.weights(channels, shape[1] // groups, *attributes["kernel_shape"])
        result = self.net.Conv(x, weights, self.net.weights(channels), group=groups, **attributes)
        return self.new(result, [shape[0], channels, *extents])

    def pool(self, x, shape):
        if len(shape) < 3:
            return None
        attributes, extents = self.window(shape, dilate=False)
        op = self.random.choice([self.net.MaxPool, self.net.AveragePool])
        return self.new(op(x, **attributes), [*shape[:2], *extents])

    def resize(self, x, shape):
        if len(shape) != 4:
            return None
        mode = self.random.choice(["nearest", "linear"])
        result = self.net.Resize(x, "", [1.0, 1.0, 2.0, 2.0], mode=mode)
        return self.new(
            result, [*shape[:2], *(self.derived(n, lambda n: 2 * n) for n in shape[2:])]
        )
