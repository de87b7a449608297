"""The benchmark models, exported from PyTorch, each with one seeded input.

Run as `python models.py NAME FOLDER [FORM ...]`. It writes `NAME.npz` there, and `NAME.onnx` or,
for the forms linalg, torch and raw, `NAME.FORM.mlir`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Example = tuple[Any, dict[str, Any]]


def mobilenet_v2() -> Example:
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = MobileNetV2ForImageClassification(config)
    # Untrained batch norms let activations die out; real statistics keep them alive.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return _one_output(model, "logits", pixel_values=torch.randn(1, 3, 224, 224))


def resnet50() -> Example:
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return _one_output(model, "logits", pixel_values=torch.randn(1, 3, 224, 224))


def minilm() -> Example:
    import torch
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return _one_output(
        AutoModel.from_pretrained(name, attn_implementation="eager"),
        "last_hidden_state",
        input_ids=torch.randint(1000, 30000, (1, 128)),
        attention_mask=(torch.arange(128) < 120).long()[None],
        token_type_ids=torch.zeros(1, 128, dtype=torch.long),
    )


def vit_base() -> Example:
    import torch
    from transformers import ViTForImageClassification

    name = "google/vit-base-patch16-224"
    model = ViTForImageClassification.from_pretrained(name, attn_implementation="eager")
    return _one_output(model, "logits", pixel_values=torch.randn(1, 3, 224, 224))


def vae_decoder() -> Example:
    import torch
    from diffusers import AutoencoderKL
    from diffusers.models.attention_processor import AttnProcessor

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    model.set_attn_processor(AttnProcessor())
    model.forward = model.decode
    return _one_output(model, "sample", z=torch.randn(1, 4, 32, 32))


MODELS: dict[str, Callable[[], Example]] = {
    build.__name__: build for build in (mobilenet_v2, resnet50, minilm, vit_base, vae_decoder)
}


def _one_output(model: Any, field: str, **inputs: Any) -> Example:
    import torch

    def forward(_: Any, *values: Any) -> Any:
        return getattr(model(**dict(zip(inputs, values, strict=True))), field)

    wrapper = type("OneOutput", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = model
    return wrapper, inputs


def to_onnx(model: Any, inputs: dict[str, Any], path: Path) -> None:
    import torch

    names = {"input_names": list(inputs), "output_names": ["output"]}
    torch.onnx.export(
        model, tuple(inputs.values()), str(path), opset_version=17, dynamo=False, **names
    )


def _to_mlir(model: Any, inputs: dict[str, Any], form: str, path: Path) -> None:
    from torch_mlir import fx

    for layer in model.modules():  # torch-mlir finds only the buffers that are saved
        layer._non_persistent_buffers_set.clear()
    level = "linalg-on-tensors" if form == "linalg" else form
    module = fx.export_and_import(model, *inputs.values(), output_type=level)
    path.write_text(str(module))


def export(name: str, folder: Path, forms: list[str]) -> None:
    import torch

    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{name}.npz", **{key: value.numpy() for key, value in inputs.items()})
    unfinished = folder / f"{name}.partial"
    with torch.no_grad():
        for form in forms:
            if form == "onnx":
                to_onnx(model.eval(), inputs, unfinished)
            else:
                _to_mlir(model.eval(), inputs, form, unfinished)
            unfinished.replace(folder / f"{name}.{form if form == 'onnx' else form + '.mlir'}")


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or ["onnx"])
