"""Language models at 4 bits, for ONNX Runtime GenAI and for llama.cpp.

Run as `python language_models.py FOLDER NAME`. It writes `FOLDER/NAME/genai` with GenAI's builder,
and `FOLDER/NAME/model.gguf`, in which every matrix is Q4_0. Both have blocks of 32 weights.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"

# The larger ones have random weights, in the shapes of Qwen2.5.
MODELS = {
    "smollm2_135m": None,
    "decoder_500m": (896, 4864, 24, 14),
    "decoder_1500m": (1536, 8960, 28, 12),
}


def _save_checkpoint(name: str, folder: Path) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    if sizes := MODELS[name]:
        torch.manual_seed(0)
        config = LlamaConfig(
            **dict(zip(_SIZES, sizes, strict=True)),
            num_key_value_heads=2,
            vocab_size=151_936,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
        )
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(_REPOSITORY, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(_REPOSITORY).save_pretrained(folder)
    return model


def _write_gguf(model: Any, tokenizer_file: Path, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    bpe = json.loads(tokenizer_file.read_text(encoding="utf-8"))["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*tokens, *(f"[{n}]" for n in range(len(tokens), config.vocab_size))])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        array = tensor.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            halves = array.reshape(-1, 2, config.head_dim // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        kind = gguf.GGMLQuantizationType["Q4_0" if array.ndim == 2 else "F32"]
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export(folder: Path, name: str) -> None:
    (folder / name).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpoint = Path(scratch, "checkpoint")
        model = _save_checkpoint(name, checkpoint)
        _write_gguf(model, checkpoint / "tokenizer.json", folder / name / "model.gguf")
        del model
        paths = "-i", checkpoint, "-o", folder / name / "genai", "-c", Path(scratch, "cache")
        options = "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"
        builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
        subprocess.run([*builder, *paths, *options], check=True)


if __name__ == "__main__":
    export(Path(sys.argv[1]), sys.argv[2])
