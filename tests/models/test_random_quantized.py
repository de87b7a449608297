"""Seeded chains of quantised layers. Scales are powers of two, so ONNX Runtime's f32 is exact."""

import os
import random

import numpy as np
import pytest
from schedule.test_integer_products import QdqNet

from support.models import ALL_SCHEDULE_TARGETS, check

FIRST, END = map(int, os.environ.get("TILEFIT_SEEDS", "0:12").split(":"))
WIDTHS = (1, 2, 3, 4, 5, 8, 16, 18, 20, 33)


class Chain:
    """`x` has the shape (batch, channels, *image), of which the image is not tracked."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.net = QdqNet(draw.choice(["i8", "ui8"]))
        self.channels, self.rank = draw.choice(WIDTHS), draw.choice([1, 2, 2])
        self.sizes = {"n": draw.randint(1, 3), "h": draw.randint(1, 9), "w": draw.randint(1, 18)}
        named = [draw.choice([name, size, size]) for name, size in self.sizes.items()]
        x = self.level(self.net.input("x", (named[0], self.channels, *named[3 - self.rank :])))
        self.outputs = []
        layers = [self.conv] * 3 + [self.transposed, self.linear, self.pool, self.residual]
        for layer in draw.choices([*layers, self.joined, self.sliced, self.padded, self.gram], k=4):
            x = layer(x)
            x = self.level(x) if draw.random() < 0.9 or layer != self.pool else x
            self.outputs += [x] * (draw.random() < 0.15 and x not in self.outputs)
        self.outputs += [x] * (x not in self.outputs)

    def level(self, x):
        return self.net.level(x, 2.0**-5, self.random.choice([0, 128, 100, 131]))

    def each(self, *options):
        return self.random.choices(options, k=self.rank)

    def conv(self, x, outputs=None):
        draw, inputs = self.random, self.channels
        groups = 1 if outputs else draw.choice([g for g in (1, 1, 2, 3, inputs) if inputs % g == 0])
        self.channels = outputs or groups * draw.choice(WIDTHS[: 10 if groups < 4 else 4])
        sizes, dilations = self.each(1, 1, 3, 5), self.each(1, 1, 2)
        pads = [size // 2 * step for size, step in zip(sizes, dilations, strict=True)] * 2
        weights = self.net.dequantized(self.channels, inputs // groups, *sizes)
        strides = self.each(1) if outputs else self.each(1, 1, 2)
        return self.net.Conv(
            x, weights, group=groups, pads=pads, strides=strides, dilations=dilations
        )

    def transposed(self, x):
        inputs, self.channels = self.channels, self.random.choice(WIDTHS)
        weights = self.net.dequantized(inputs, self.channels, *self.each(2, 3), axis=1)
        return self.net.ConvTranspose(x, weights, strides=self.each(1, 2))

    def linear(self, x):
        net, inputs, self.channels = self.net, self.channels, self.random.choice(WIDTHS)
        last = [0, *range(2, self.rank + 2), 1]
        y = net.MatMul(net.Transpose(x, perm=last), net.dequantized(inputs, self.channels, axis=1))
        return net.Transpose(y, perm=np.argsort(last).tolist())

    def pool(self, x):
        return self.net.MaxPool(x, kernel_shape=self.each(2, 3), pads=self.each(1) * 2)

    def residual(self, x):
        return self.net.Add(x, self.level(self.conv(x, self.channels)))

    def joined(self, x):
        before = self.channels
        other = self.level(self.conv(x, self.random.choice(WIDTHS)))
        self.channels += before
        return self.net.Concat(x, other, axis=1)

    def sliced(self, x):
        start = self.random.randrange(self.channels)
        self.channels -= start
        return self.conv(self.net.Slice(x, [start], [999], [1]))

    def padded(self, x):
        pads = [0, 1, *self.each(0, 1), 0, 0, *self.each(0, 2)]
        self.channels += 1
        return self.conv(self.net.Pad(x, pads))

    def gram(self, x):
        flat = self.net.Reshape(x, [0, 0, -1])
        self.outputs.append(self.net.MatMul(self.net.Transpose(flat, perm=[0, 2, 1]), flat))
        return x


@pytest.mark.parametrize("seed", range(FIRST, END))
def test_random_chains(seed):
    chain, target = Chain(seed), ALL_SCHEDULE_TARGETS[seed % len(ALL_SCHEDULE_TARGETS)]
    check(chain.net, *chain.outputs, sizes=[chain.sizes], target=target, tolerance=0)
