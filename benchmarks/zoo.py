"""The models of `check_models.py`, as people export or download them.

Run as `python zoo.py FOLDER NAME ...`. It writes `NAME.onnx` there, and its inputs as `NAME.N.npz`.
"""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Feed = dict[str, Any]
Build = Callable[[Path], list[Feed]]


class Entry(NamedTuple):
    build: Build
    attentions: int
    tolerance: float


MODELS: dict[str, Entry] = {}


def _model(attentions: int = 0, tolerance: float = 1e-3) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        MODELS[build.__name__] = Entry(build, attentions, tolerance)
        return build

    return register


def _export(
    path: Path,
    model: Any,
    forward: Callable[..., Any],
    feed: Feed,
    axes: dict[str, dict[int, str]],
    dynamo: bool = False,
    opset: int = 18,
) -> None:
    import torch

    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": lambda _, *xs: forward(*xs)})()
    wrapper.model = model
    how: dict[str, Any] = {"dynamic_axes": axes}
    if dynamo:
        shapes = (tuple(axes.get(name, {}) for name in feed),) if axes else None
        how = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
    inputs = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(
        wrapper.eval(), inputs, path, input_names=[*feed], opset_version=opset, dynamo=dynamo, **how
    )


def _normal(*shape: int) -> Any:
    return np.random.randn(*shape).astype(np.float32)


def _tokens(*shape: int) -> Any:
    return np.random.randint(100, 5000, shape)


def _causal(path: Path, model: Any, heads: int, head: int, dynamo: bool) -> list[Feed]:
    from transformers import DynamicCache

    pasts = [f"past{n}" for n in range(2 * model.config.num_hidden_layers)]

    def forward(ids: Any, mask: Any, *past: Any) -> Any:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, past[0].shape[2] :]
        out = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return out.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def feed(batch: int, new: int, old: int) -> Feed:
        mask = np.ones((batch, old + new), np.int64)
        mask[1:, 0] = 0
        cache = {name: _normal(batch, heads, old, head) for name in pasts}
        return {"input_ids": _tokens(batch, new), "attention_mask": mask, **cache}

    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "old"} for name in pasts}
    _export(path, model, forward, feed(2, 3, 4), axes, dynamo)
    return [feed(1, 9, 0)]


@_model(attentions=6)
def distilgpt2(path: Path) -> list[Feed]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return _causal(path, model, 12, 64, dynamo=False)


@_model(attentions=3)
def smollm2(path: Path) -> list[Feed]:
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", num_hidden_layers=3)
    return _causal(path, model, 3, 64, dynamo=True)


@_model(attentions=4)
def whisper_encoder(path: Path) -> list[Feed]:
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    feed = {"features": _normal(1, 80, 3000) / 2}
    _export(path, model, lambda x: model(x)[0], feed, {"features": {0: "batch"}})
    return [feed]


@_model(attentions=8)
def whisper_decoder(path: Path) -> list[Feed]:
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

    def forward(ids: Any, audio: Any) -> Any:
        hidden = model.model.decoder(ids, encoder_hidden_states=audio, use_cache=False)[0]
        return model.proj_out(hidden)

    feeds = [{"ids": _tokens(b, n), "audio": _normal(b, 1500, 384)} for b, n in ((2, 5), (1, 1))]
    axes = {"ids": {0: "batch", 1: "length"}, "audio": {0: "batch"}}
    _export(path, model, forward, feeds[0], axes, dynamo=True)
    return feeds


@_model(attentions=18)
def t5_small(path: Path) -> list[Feed]:
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")

    def forward(ids: Any, mask: Any, answer: Any) -> Any:
        return model(ids, mask, answer, use_cache=False).logits

    def feed(batch: int, length: int, answer: int) -> Feed:
        mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
        return {"ids": _tokens(batch, length), "mask": mask, "answer": _tokens(batch, answer)}

    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
    _export(path, model, forward, feed(2, 7, 3), axes | {"answer": {0: "batch", 1: "answer"}})
    return [feed(2, 21, 5), feed(1, 4, 1)]


def _as_in_transformers(name: str) -> str:
    """A weight of timm's ResNet."""
    name = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", name)
    name = re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", name)
    name = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


@_model(attentions=18)
def detr(path: Path) -> list[Feed]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    name = "facebook/detr-resnet-50"
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = DetrForObjectDetection.from_pretrained(name, config=config)
    backbone = {
        _as_in_transformers(key.partition("conv_encoder.model.")[2]): value
        for key, value in load_file(hf_hub_download(name, "model.safetensors")).items()
        if "conv_encoder" in key and "num_batches" not in key
    }
    model.model.backbone.model.load_state_dict(backbone)

    def forward(image: Any, mask: Any) -> Any:
        found = model(image, mask)
        return found.logits, found.pred_boxes

    def feed(height: int, width: int) -> Feed:
        mask = np.ones((1, height, width), np.int64)
        mask[..., -40:] = 0
        return {"image": _normal(1, 3, height, width), "mask": mask}

    axes = {"image": {0: "batch", 2: "h", 3: "w"}, "mask": {0: "batch", 1: "h", 2: "w"}}
    _export(path, model, forward, feed(64, 96), axes)
    return [feed(150, 203)]


def _resnet50(path: Path, opset: int) -> list[Feed]:
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    feed = {"image": _normal(1, 3, 224, 224)}
    _export(path, model, lambda image: model(image).logits, feed, {}, opset=opset)
    return [feed]


def _quantize(path: Path, feeds: Sequence[Feed]) -> None:
    from onnxruntime.quantization import quantize_static

    left = iter(feeds)
    reader = SimpleNamespace(get_next=lambda: next(left, None))
    quantize_static(path, path, reader, per_channel=True)


@_model()
def resnet50_opset7(path: Path) -> list[Feed]:
    return _resnet50(path, 7)


@_model(tolerance=0.05)
def resnet50_int8(path: Path) -> list[Feed]:
    feeds = _resnet50(path, 17)
    _quantize(path, feeds)
    return feeds


@_model(attentions=6, tolerance=0.05)
def minilm_int8(path: Path) -> list[Feed]:
    from models import minilm, to_onnx
    from onnxruntime.quantization import quantize_dynamic

    model, inputs = minilm()
    to_onnx(model.eval(), inputs, path)
    quantize_dynamic(path, path)
    return [{name: value.numpy() for name, value in inputs.items()}]


@_model(tolerance=0.05)
def flow_int8(path: Path) -> list[Feed]:
    from zoo_networks import Flow

    model, feed = Flow(), {"first": _normal(1, 3, 64, 96)}
    feed["second"] = np.roll(feed["first"], 3, axis=3)
    _export(path, model, model, feed, {}, opset=17)
    _quantize(path, [feed])
    return [feed]


@_model()
def unet(path: Path) -> list[Feed]:
    from zoo_networks import UNet

    model, feeds = UNet(), [{"image": _normal(2, 3, 36, 52)}, {"image": _normal(1, 3, 97, 70)}]
    _export(path, model, model, feeds[0], {"image": {0: "batch", 2: "h", 3: "w"}}, dynamo=True)
    return feeds


@_model()
def lstm_tagger(path: Path) -> list[Feed]:
    from zoo_networks import Tagger

    model = Tagger()
    feeds = [{"words": _tokens(len(n), max(n)), "lengths": np.array(n)} for n in ([3, 40, 9], [1])]
    axes = {"words": {0: "batch", 1: "length"}, "lengths": {0: "batch"}}
    _export(path, model, model, feeds[0], axes)
    return feeds


@_model()
def detector(path: Path) -> list[Feed]:
    from zoo_networks import Detector

    model, feeds = Detector(), [{"image": _normal(1, 3, 96, 128)}, {"image": _normal(1, 3, 40, 56)}]
    _export(path, model, model, feeds[0], {"image": {2: "h", 3: "w"}})
    return feeds


def _download(path: Path, repository: str, file: str) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


@_model()
def piper(path: Path) -> list[Feed]:
    _download(path, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    hello_world = [20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17]
    scales = np.array([0, 1, 0], np.float32)  # noise, length and the durations' noise
    ids = [[1, 0, *(x for id in hello_world[:n] for x in (id, 0)), 2] for n in (13, 2)]
    return [
        {"input": np.array([x]), "input_lengths": np.array([len(x)]), "scales": scales} for x in ids
    ]


def export(name: str, folder: Path) -> None:
    import torch

    torch.manual_seed(0)
    np.random.seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f"{name}.partial.onnx"
    with torch.no_grad():
        for number, feed in enumerate(MODELS[name].build(unfinished)):
            np.savez(folder / f"{name}.{number}.npz", **feed)
    unfinished.replace(folder / f"{name}.onnx")


if __name__ == "__main__":
    for each in sys.argv[2:]:
        export(each, Path(sys.argv[1]))
