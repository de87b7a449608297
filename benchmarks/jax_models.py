"""Models in JAX, spelt as Flax spells them, each with a twin in ONNX that has the same weights.

Run as `python jax_models.py FOLDER NAME`. It writes the StableHLO, the twin and an input.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


class Twin:
    """The ONNX graph, as text. Each op gives the name of its result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.random = np.random.default_rng(0)

    def weight(self, *shape: int, inputs: int = 100) -> Any:
        return self.random.standard_normal(shape, np.float32) * np.float32(inputs**-0.5)

    def name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        self.constants[name := f"w{len(self.constants)}"] = np.asarray(value)
        return name

    def __call__(self, op: str, *operands: Any) -> str:
        self.lines.append(f"v{len(self.lines)} = {op} ({', '.join(map(self.name, operands))})")
        return f"v{len(self.lines) - 1}"


Built = tuple[Callable[[Any], Any], tuple[int, ...], str]  # with its input's shape, and its twin


def transformer(twin: Twin) -> Built:
    """An encoder of MiniLM's size, on 128 tokens."""
    import jax
    import jax.numpy as jnp

    length, width, heads, hidden = 128, 384, 12, 1536
    sizes = [(width, width)] * 4 + [(width, hidden), (hidden, width)]
    layers = [
        (
            [(twin.weight(n, m, inputs=n), twin.weight(m)) for n, m in sizes],
            [(1 + twin.weight(width), twin.weight(width)) for _ in range(2)],
        )
        for _ in range(6)
    ]
    split, scale = (1, length, heads, width // heads), np.float32((width // heads) ** -0.5)

    def normalized(x: Any, gain: Any, bias: Any) -> Any:
        mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
        return (x - mean) * (jax.lax.rsqrt(variance + 1e-5) * gain) + bias

    def model(x: Any) -> Any:
        for (*projections, out, up, down), (first, second) in layers:
            q, k, v = ((x @ w + b).reshape(split) for w, b in projections)
            weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q * scale, k))
            mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
            x = normalized(x + (mixed @ out[0] + out[1]), *first)
            x = normalized(x + (jax.nn.gelu(x @ up[0] + up[1]) @ down[0] + down[1]), *second)
        return x

    def dense(x: str, layer: tuple[Any, Any]) -> str:
        return twin("Add", twin("MatMul", x, layer[0]), layer[1])

    x, swap = "x", "Transpose <perm = [0, 2, 1, 3]>"
    for (*projections, out, up, down), (first, second) in layers:
        q, k, v = (twin("Reshape", dense(x, each), split) for each in projections)
        q, k = twin(swap, twin("Mul", q, scale)), twin("Transpose <perm = [0, 2, 3, 1]>", k)
        mixed = twin(swap, twin("MatMul", twin("Softmax", twin("MatMul", q, k)), twin(swap, v)))
        mixed = dense(twin("Reshape", mixed, (1, length, width)), out)
        x = twin("LayerNormalization", twin("Add", x, mixed), *first)
        wide = twin('Gelu <approximate = "tanh">', dense(x, up))
        x = twin("LayerNormalization", twin("Add", x, dense(wide, down)), *second)
    return model, (1, length, width), x


def convnet(twin: Twin) -> Built:
    """ResNet-18, channels last, with its normalisations folded into the weights."""
    import jax

    def layer(size: int, inputs: int, outputs: int, stride: int = 1) -> tuple[Any, Any, int]:
        weights = twin.weight(size, size, inputs, outputs, inputs=size * size * inputs)
        return weights, twin.weight(outputs), stride

    stem, head, blocks, before = layer(7, 3, 64, 2), twin.weight(512, 1000), [], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // before
        shortcut = layer(1, before, width, 2) if stride > 1 else None
        blocks.append((layer(3, before, width, stride), layer(3, width, width), shortcut))
        before = width

    def conv(x: Any, weights: Any, bias: Any, stride: int) -> Any:
        padding, layouts = [(len(weights) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, weights, (stride, stride), padding, None, None, layouts)
        return y + bias

    def model(x: Any) -> Any:
        x, border = jax.nn.relu(conv(x, *stem)), [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), border)
        for first, second, shortcut in blocks:
            y = conv(jax.nn.relu(conv(x, *first)), *second)
            x = jax.nn.relu(y + (conv(x, *shortcut) if shortcut else x))
        return x.mean((1, 2)) @ head

    def conv_twin(x: str, weights: Any, bias: Any, stride: int) -> str:
        op = f"Conv <strides = {[stride] * 2}, pads = {[len(weights) // 2] * 4}>"
        return twin(op, x, weights.transpose(3, 2, 0, 1), bias)

    x = twin("Relu", conv_twin(twin("Transpose <perm = [0, 3, 1, 2]>", "x"), *stem))
    x = twin("MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    for first, second, shortcut in blocks:
        y = conv_twin(twin("Relu", conv_twin(x, *first)), *second)
        x = twin("Relu", twin("Add", y, conv_twin(x, *shortcut) if shortcut else x))
    return (
        model,
        (1, 224, 224, 3),
        twin("MatMul", twin("Flatten", twin("GlobalAveragePool", x)), head),
    )


def scan(twin: Twin) -> Built:
    """An LSTM of 256 units, on 8 sequences of 100 steps."""
    import jax
    import jax.numpy as jnp

    steps, batch, features, units = 100, 8, 128, 256
    w, r, b = (
        twin.weight(features, 4 * units),
        twin.weight(units, 4 * units),
        twin.weight(4 * units),
    )
    zeros = np.zeros((batch, units), np.float32)

    def cell(state: tuple[Any, Any], row: Any) -> Any:
        i, f, g, o = jnp.split(row @ w + state[0] @ r + b, 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    w0, r0, b0, start = map(twin.name, (w, r, b, zeros))
    twin.lines.append(f"""h3, c3, y = Scan ({start}, {start}, x) <num_scan_inputs = 1, body = step
        (h, c, row) => (h2, c2, out) {{
        xw = MatMul (row, {w0}) hr = MatMul (h, {r0}) sum = Add (xw, hr) z = Add (sum, {b0})
        z0, z1, z2, z3 = Split <axis = 1, num_outputs = 4> (z)
        i = Sigmoid (z0) f = Sigmoid (z1) g = Tanh (z2) o = Sigmoid (z3)
        kept = Mul (f, c) new = Mul (i, g) c2 = Add (kept, new) t = Tanh (c2) h2 = Mul (o, t)
        out = Identity (h2) }}>""")
    return lambda x: jax.lax.scan(cell, (zeros, zeros), x)[1], (steps, batch, features), "y"


MODELS = {f"jax_{build.__name__}": build for build in (transformer, convnet, scan)}


def export(folder: Path, name: str) -> None:
    import jax
    import onnx

    model, shape, result = MODELS[name](twin := Twin())
    x = twin.weight(*shape, inputs=1)
    lowered = jax.jit(model).lower(x)
    ports = f"(float{list(shape)} arg0) => (float{list(lowered.out_info.shape)} {result})"
    nodes = "\n".join(["x = Identity (arg0)", *twin.lines])
    graph = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> g {ports} {{{nodes}}}'
    )
    arrays = (onnx.numpy_helper.from_array(value, key) for key, value in twin.constants.items())
    graph.graph.initializer.extend(arrays)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{name}.npz", arg0=x)
    (folder / f"{name}.stablehlo.mlir").write_text(lowered.as_text())
    onnx.save(graph, folder / f"{name}.onnx")


if __name__ == "__main__":
    export(Path(sys.argv[1]), sys.argv[2])
