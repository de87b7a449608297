"""MLIR models whose weights are parameters."""

import numpy as np

from tilefit.ir.dtypes import type_text


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def tensor(array):
    return f"tensor<{type_text(array.shape, array.dtype).replace('ui', 'i')}>"


def declared(arrays, scope='"model"::', attribute="#flow.parameter.named"):
    return "".join(
        f'util.global private @{name} = {attribute}<{scope}"{name}"> : {tensor(x)}\n'
        for name, x in arrays.items()
    )


def product(result, left, right, m, k, n):
    shape = f"tensor<{m}x{n}xf32>"
    return f"""
      {result}_0 = arith.constant dense<0.0> : {shape}
      {result} = linalg.matmul ins({left}, {right} : tensor<{m}x{k}xf32>, tensor<{k}x{n}xf32>)
        outs({result}_0 : {shape}) -> {shape}"""


def transposed(result, source, rows, columns):
    shape = f"tensor<{columns}x{rows}xf32>"
    return f"""
      {result}_0 = tensor.empty() : {shape}
      {result} = linalg.transpose ins({source} : tensor<{rows}x{columns}xf32>)
        outs({result}_0 : {shape}) permutation = [1, 0]"""


WEIGHTS = {"w": random(21, 12), "b": random(5, 21), "v": random(21, 7, dtype=np.float16)}
LAYERS = f"""
    func.func @main(%x: tensor<5x12xf32>) -> tensor<5x7xf32> {{
      %w = util.global.load @w : tensor<21x12xf32>
      %b = util.global.load @b : tensor<5x21xf32>
      %v = util.global.load @v : tensor<21x7xf16>
      {transposed("%t", "%w", 21, 12)}
      {product("%p", "%x", "%t", 5, 12, 21)}
      %h = arith.addf %p, %b : tensor<5x21xf32>
      %wide = arith.extf %v : tensor<21x7xf16> to tensor<21x7xf32>
      {product("%y", "%h", "%wide", 5, 21, 7)}
      %half = arith.constant dense<"0x{random(5, 7).tobytes().hex()}"> : tensor<5x7xf32>
      %z = arith.mulf %y, %half : tensor<5x7xf32>
      return %z : tensor<5x7xf32>
    }}"""
MODEL, X = declared(WEIGHTS) + LAYERS, random(5, 12)
