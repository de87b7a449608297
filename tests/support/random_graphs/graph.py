"""Draws a whole graph."""

from collections import Counter

import numpy as np

from support.random_graphs import control, elementwise, hazards, layers, movement
from support.random_graphs.arrays import BF16, COMMON, F16, F32, FLOAT8S, I8, NIBBLES, U8, is_float
from support.random_graphs.builder import Builder, need
from support.random_graphs.oracle import InvalidError

# How often each step is drawn. The smooth ones turn small errors into small errors.
_SMOOTH = {
    elementwise.unary: 8, elementwise.binary: 14, movement.transpose: 6, movement.reshape: 6,
    movement.squeeze: 2, movement.expand: 3, movement.slice_: 5, movement.pad: 4,
    movement.concat: 4, movement.split: 2, movement.gather: 5, layers.reduce: 8, layers.softmax: 3,
    layers.normalize: 3, layers.matmul: 8, layers.conv: 7, layers.pool: 3, layers.resize: 2,
}  # fmt: skip
_ALL = _SMOOTH | {
    elementwise.power: 2, elementwise.compare: 2, elementwise.where: 4, elementwise.clip: 2,
    elementwise.cast: 7, elementwise.quantize: 2, movement.rearrange: 2, movement.scatter: 3,
    movement.select: 1, movement.from_shape: 4, layers.position: 4, layers.cumsum: 3,
    layers.einsum: 2, layers.attention: 4, layers.one_hot: 2, control.branch: 1, control.loop: 1,
    hazards.narrow_readers: 7, hazards.float_extent: 5, hazards.near_limits: 4,
}  # fmt: skip
_MOST_ELEMENTS = [60, 60, 300, 300, 300, 300, 1500, 1500, 1500, 6000, 20_000]
_LONG = [1, 2, 3], [600, 1030, 4099, 9000]
_LARGE = {  # the extents to choose from
    layers.conv: ([1, 1, 2], [8, 16, 17, 32], [8, 9, 12, 14], [8, 11, 12, 16]),
    layers.attention: ([1, 2, 3], [8, 9, 16, 33, 70], [4, 8, 16, 20, 64]),
    layers.matmul: ([1, 3, 16, 40, 70], [64, 72, 128, 260]),
    layers.reduce: _LONG,
    layers.position: _LONG,
    layers.cumsum: _LONG,
}


class RandomGraph(Builder):
    """A tame graph is finite, smooth, not all zeros and in f32, on any values from `net.feed`."""

    def __init__(self, seed, tame=True, winograd_chance=0.0):
        super().__init__(seed, 18 if tame else 22)
        self.is_tame, self.winograd_chance, self.dropped = tame, winograd_chance, Counter()
        self.call_count = 3 if self.chance(0.4) else 1
        self.most_elements = 40_000 if tame else self.pick(*_MOST_ELEMENTS)
        if not tame:
            self.empty_chance, self.edge_chance = self.pick(0, 0, 0, 0.4), self.pick(0, 0.3, 0.8)
        with np.errstate(all="ignore"):
            self._grow()
        self.outputs = self._outputs()
        self.sizes = self.calls()[0]

    def dtype(self):
        return F32 if self.is_tame else self.pick(*COMMON)

    def _start(self):
        """The first input. Some suit a step whose best kernels chance would seldom reach."""
        if not self.is_tame and self.chance(self.winograd_chance):
            self.most_elements, self.empty_chance = 45_000, 0
            shape = [1, self.pick(64, 64, 77), self.extent([20, 23, 24]), self.pick(20, 24, 26)]
            return self.input(shape, F32), hazards.outlier_conv
        if self.is_tame or self.chance(0.88):
            rank = self.pick(1, 2, 2, 2, 3, 3, 3, 4, 4, 4, *[0, 5] * (not self.is_tame))
            return self.input(self.shape(rank), self.dtype()), None
        step = self.pick(*_LARGE, layers.conv, layers.attention, layers.matmul)
        self.most_elements, self.empty_chance = 20_000, 0
        shape = [self.extent(options) for options in _LARGE[step]]
        if step is layers.conv:
            shape[1], self.edge_chance = self.pick(*_LARGE[step][1]), self.pick(0, 0, 0.3)
        if max(self.spread(self.size(shape))) > 8 * self.most_elements:
            shape[0] = 1
        return self.input(shape, self.pick(*[F32] * 5, F16, F16, BF16, I8, U8)), step

    def _grow(self):
        self.extras, steps = [], _SMOOTH if self.is_tame else _ALL
        x, favoured = self._start()
        self.pool.append(x)
        wanted = self.pick(2, 2, 3) if favoured else self.pick(2, 2, 3, 3, 3, 4, 4, 4, 5, 6, 9)
        while wanted:
            [step] = self.random.choices(list(steps), list(steps.values()))
            if favoured is hazards.outlier_conv:
                step, favoured = favoured, None
            elif favoured and self.chance(0.7):
                step, favoured = favoured, self.pick(favoured, None, None)
            source = self.pick(*self.pool) if self.chance(0.2) else x
            try:
                with self.undone_if_invalid():
                    results = step(self, source)
                    results = results if isinstance(results, list) else [results]
                    need(all(self._is_telling(y, source) for y in results))
            except InvalidError as error:
                self.dropped[step.__name__, str(error)] += 1
                continue
            self.extras += [y for y in results if y.dtype in (*FLOAT8S, *NIBBLES)]
            usable = [y for y in results if y not in self.extras]
            self.pool += usable
            x, wanted = self.pick(*usable), wanted - 1

    def _is_telling(self, y, source):
        """Little can be learnt from what is mostly NaN, or from many empty or tiny tensors."""
        if self.is_tame:  # what cancels to nothing is all rounding error
            return all(abs(each).max(initial=0) > 1e-4 for each in y.arrays)
        if y.most <= 1 < source.most and self.chance(0.9 if y.most == 0 else 0.5):
            return False
        first = y.arrays[0]
        return not is_float(y.dtype) or np.isnan(first).sum() <= max(first.size * 0.6, 1)

    def _outputs(self):
        read = {name for node in self.net.nodes for name in node.input}
        outputs = [y for y in self.pool[1:-1] if y not in read and self.chance(0.85)]
        outputs += [self.pool[-1], *(y for y in self.extras if self.chance(0.3))]
        if self.chance(0.25):
            outputs.append(self.pick(*self.pool))
        outputs = list(dict.fromkeys(outputs))
        if not self.is_tame and self.chance(0.08):
            outputs.append(self.pick(*outputs, self.operand(self.shape(1), self.dtype())))
        return outputs

    def calls(self):
        """The values of the dynamic extents at each call."""
        named = {
            dimension.dim_param: self.values[port.name].shape[axis]
            for port in self.net.inputs
            for axis, dimension in enumerate(port.type.tensor_type.shape.dim)
            if dimension.dim_param
        }
        calls = range(self.call_count)
        return [{name: extent[call] for name, extent in named.items()} for call in calls]

    def inputs_at(self, call):
        return [self.values[port.name].arrays[call] for port in self.net.inputs]

    def expected_at(self, call):
        return [y.arrays[call] for y in self.outputs]
