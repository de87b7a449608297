"""Writes a small image classifier as ONNX, with inputs and with the answer that NumPy gives.

Run as `python small_cnn.py FOLDER`. The batch size is dynamic.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from numpy.lib.stride_tricks import sliding_window_view

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
cnn (float[batch, 3, 32, 32] images) => (float[batch, 10] probabilities) {
    features = Conv <pads = [1, 1, 1, 1]> (images, filters)
    active = Relu (features)
    pooled = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (active)
    flat = Flatten (pooled)
    scores = MatMul (flat, classes)
    probabilities = Softmax (scores)
}
"""


def main(folder: Path) -> None:
    generator = np.random.default_rng(0)
    images = generator.standard_normal((4, 3, 32, 32), np.float32)
    filters = generator.standard_normal((16, 3, 3, 3), np.float32) / 5
    classes = generator.standard_normal((1024, 10), np.float32) / 50

    model = onnx.parser.parse_model(MODEL)
    for name, weights in (("filters", filters), ("classes", classes)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "cnn.onnx")

    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    features = np.einsum("ncyxij,fcij->nfyx", sliding_window_view(padded, (3, 3), (2, 3)), filters)
    pooled = np.maximum(features, 0).reshape(4, 16, 8, 4, 8, 4).max(axis=(3, 5))
    odds = np.exp(pooled.reshape(4, -1) @ classes)
    np.save(folder / "images.npy", images)
    np.save(folder / "expected.npy", odds / odds.sum(axis=1, keepdims=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
