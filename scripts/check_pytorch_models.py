"""Checks architectures of transformers, diffusers and timm against PyTorch, at tiny sizes.

Weights are random, so nothing is downloaded. timm needs torchvision.
"""

import argparse
import logging
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tilefit
from tilefit.api import compile_quietly
from tilefit.errors import InternalError
from tilefit.generation.decoder import Decoder, request_for
from tilefit.generation.folder import read_folder
from tilefit.runtime.loading import open_module

Case = tuple[torch.nn.Module, dict[str, Any], Any]  # with its inputs and their dynamic extents

TEXT = """bert roberta distilbert albert electra deberta-v2 mpnet modernbert mobilebert roformer
convbert fnet gpt2 gpt_neox gptj opt bloom falcon llama mistral qwen2 qwen3 gemma2 gemma3_text phi
phi3 olmo2 stablelm starcoder2 granite mixtral qwen3_moe mamba t5 bart marian"""
IMAGES = """vit deit beit dinov2 swin convnext convnextv2 resnet regnet mobilenet_v2 mobilevit
poolformer segformer clip_vision_model siglip_vision_model"""
SOUND = "wav2vec2 hubert whisper"
TIMM = """resnet10t efficientnet_b0 mobilenetv3_small_050 convnext_atto vit_tiny_patch16_224
ghostnet_050 edgenext_xx_small test_nfnet test_byobnet test_mambaout"""
TINY = {
    "vocab_size": 128,
    "pad_token_id": 0,
    "sliding_window": 8,
    "image_size": 32,
    "use_cache": False,
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff"], 64),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim"], 8),
}
STAGES = {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32], "num_stages": 4}
SPECIAL = {
    **dict.fromkeys(["convnext", "convnextv2", "resnet", "poolformer"], STAGES),
    **dict.fromkeys(["wav2vec2", "hubert"], {"conv_dim": [16] * 7}),  # noqa: RUF024
    "regnet": STAGES | {"groups_width": 8},
    "segformer": STAGES | {"num_attention_heads": [1, 1, 2, 2]},
    "swin": {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.3},
    "mobilevit": {"hidden_sizes": [16, 16, 16], "initializer_range": 0.2},
    "whisper": {"max_source_positions": 10, "decoder_start_token_id": 1},
    "marian": {"decoder_vocab_size": 128},
}


def transformer(kind: str) -> Case:
    import transformers

    defaults = transformers.AutoConfig.for_model(kind)
    names = {key: defaults.attribute_map.get(key, key) for key in TINY}
    sizes = {names[key]: n for key, n in TINY.items() if names[key] in vars(defaults)}
    config = transformers.AutoConfig.for_model(kind, **sizes | SPECIAL.get(kind, {}))
    net, ids = transformers.AutoModel.from_config(config), torch.randint(3, 100, (2, 12))
    inputs: dict[str, Any] = {"decoder_input_ids": ids[:, :5].clone()}
    inputs = inputs if getattr(config, "is_encoder_decoder", False) else {}
    if kind in TEXT.split():
        mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
        inputs |= {"input_ids": ids} | ({} if kind == "fnet" else {"attention_mask": mask})
        return net, inputs, {name: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for name in inputs}
    if kind in IMAGES.split():
        return net, {"pixel_values": torch.randn(2, 3, 32, 32)}, None
    if kind == "whisper":
        return net, inputs | {"input_features": torch.randn(2, 80, 20)}, None
    return net, {"input_values": torch.randn(2, 2000)}, None


def diffusion(kind: str) -> Case:
    import diffusers

    image, time, text = torch.randn(1, 4, 8, 8), torch.tensor([10]), torch.randn(1, 5, 16)
    blocks = {"block_out_channels": (16, 32), "norm_num_groups": 8, "layers_per_block": 1}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4, "num_layers": 1}
    joint = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
    prompt = {"encoder_hidden_states": text, "pooled_projections": text[:, 0], "timestep": time}
    options, inputs = {
        "UNet2DModel": (
            blocks
            | {"in_channels": 4, "down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
            | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
            {"sample": image, "timestep": time},
        ),
        "UNet2DConditionModel": (
            blocks
            | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
            | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "cross_attention_dim": 16},
            {"sample": image, "timestep": time, "encoder_hidden_states": text},
        ),
        "AutoencoderKL": (
            blocks
            | {"in_channels": 4, "down_block_types": ["DownEncoderBlock2D"] * 2}
            | {"up_block_types": ["UpDecoderBlock2D"] * 2},
            {"sample": image},
        ),
        "DiTTransformer2DModel": (
            heads | {"sample_size": 8},
            {"hidden_states": image, "timestep": time, "class_labels": time.clone()},
        ),
        "SD3Transformer2DModel": (
            heads | joint | {"sample_size": 8, "caption_projection_dim": 16},
            {"hidden_states": image} | prompt,
        ),
        "FluxTransformer2DModel": (
            heads | joint | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4)},
            {"hidden_states": torch.randn(1, 6, 4), "img_ids": torch.rand(6, 3)}
            | {"txt_ids": torch.rand(5, 3)}
            | prompt,
        ),
    }[kind]
    return getattr(diffusers, kind)(**options), inputs | {"return_dict": False}, None


def image_model(kind: str) -> Case:
    import timm

    options = {"img_size": 64, "depth": 2} if kind.startswith("vit") else {}
    return timm.create_model(kind, **options), {"x": torch.randn(1, 3, 64, 64)}, None


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    diffusers = "UNet2DModel UNet2DConditionModel AutoencoderKL DiTTransformer2DModel"
    diffusers += " SD3Transformer2DModel FluxTransformer2DModel"
    groups = (transformer, f"{TEXT} {IMAGES} {SOUND}"), (diffusion, diffusers), (image_model, TIMM)
    for make, names in groups:
        yield from ((name, partial(make, name)) for name in names.split())


def check(make: Callable[[], Case], through_dynamo: bool) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        net, inputs, dynamic = make()
        expected = pytree.tree_leaves(net.eval()(**inputs))
        if not through_dynamo:
            program = torch.export.export(net, (), inputs, dynamic_shapes=dynamic)
    except Exception as error:
        return "not exported", f"{type(error).__name__}: {error}"
    try:
        if through_dynamo:
            torch.compiler.reset()
            results = torch.compile(net, backend="tilefit")(**inputs)
        else:
            tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
            results = tilefit.load(tilefit.compile(program))(**tensors)
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        is_refusal = isinstance(cause, tilefit.Error) and not isinstance(cause, InternalError)
        return "refused" if is_refusal else "FAULT", str(cause)
    return judged(pytree.tree_leaves(results), [x.numpy() for x in expected])


def judged(results: Any, expected: Any) -> tuple[str, str]:
    pairs = zip(results, expected, strict=True)
    worst = max(np.abs(np.asarray(x) - y).max() / np.abs(y).max() for x, y in pairs)
    return "right" if worst < 1e-4 else "WRONG", f"{worst:.1e} of the largest value"


def check_checkpoint(make: Callable[[], Case]) -> tuple[str, str]:
    """Saves a decoder in bf16, and reads a prompt and then single tokens as `generate` does."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    net, tokens = AutoModelForCausalLM.from_config(make()[0].config), list(range(3, 23))
    with tempfile.TemporaryDirectory() as path:
        net.bfloat16().save_pretrained(path)
        net = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        expected, folder = net(torch.tensor([tokens])).logits[0].numpy(), read_folder(Path(path))
        try:
            contents = compile_quietly(request_for(folder, None, False))
            decoder = Decoder(open_module(contents, None, None), folder)
            results = [decoder.read(tokens[:count])[0] for count in (12, 13, 14, 20)]
        except tilefit.Error as error:
            return "FAULT" if isinstance(error, InternalError) else "refused", str(error)
    return judged(results, expected[[11, 12, 13, 19]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the architectures' names")
    parser.add_argument("--dynamo", action="store_true", help="go through `torch.compile`")
    parser.add_argument("--generate", action="store_true", help="for decoders, as checkpoints")
    options, totals = parser.parse_args(), Counter[str]()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_grad_enabled(False)
    for name, make in cases():
        if re.search(options.pattern, name):
            outcome, detail = (
                check_checkpoint(make) if options.generate else check(make, options.dynamo)
            )
            totals[outcome] += 1
            print(f"{outcome:13}{name}  {' '.join(detail.split())[:300]}", flush=True)
    print(dict(totals))
    return int(bool(totals["WRONG"] + totals["FAULT"]))


if __name__ == "__main__":
    raise SystemExit(main())
