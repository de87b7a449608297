"""Packages on ONNX Runtime and on tilefit: `python benchmarks/check_packages.py [NAME ...]`.

Install the packages first. Optimum needs an older transformers, so give it an environment of its
own. Each package runs unmodified on both engines, in new processes, and the answers are compared.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Answers = dict[str, Any]

SENTENCE = "The committee met on Tuesday morning."
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ENCODER = "Xenova/all-MiniLM-L6-v2"
TOLERANCE = 2e-3  # as a share of the largest value


def rapidocr(folder: Path) -> Answers:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    image = Image.new("RGB", (640, 160), "white")
    font = ImageFont.load_default(32)
    ImageDraw.Draw(image).text((20, 20), f"{SENTENCE}\nRoom 12, at 9:30", "black", font, spacing=30)
    found = RapidOCR()(np.asarray(image))
    return {"texts": found.txts, "scores": found.scores, "boxes": found.boxes}


def piper(folder: Path) -> Answers:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(hf_hub_download(*VOICE), hf_hub_download(VOICE[0], f"{VOICE[1]}.json"))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = voice.synthesize(SENTENCE, without_noise)
    return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks])}


def silero(folder: Path) -> Answers:
    """It listens to Piper. Both runs hear the speech that the first one made."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    if not (path := folder / "speech.npy").exists():
        speech = piper(folder)["audio"]
        resampled = np.interp(np.arange(0, len(speech), 22050 / 16000), range(len(speech)), speech)
        np.save(path, np.tile(np.pad(resampled, 8000), 2).astype(np.float32))
    audio, model = torch.from_numpy(np.load(path)), load_silero_vad(onnx=True)
    spans = [(span["start"], span["end"]) for span in get_speech_timestamps(audio, model)]
    return {"spans": spans, "probabilities": model.audio_forward(audio, 16000).numpy()}


def _encoder() -> str:
    from huggingface_hub import hf_hub_download

    names = "config", "tokenizer", "tokenizer_config", "special_tokens_map"
    files = [
        hf_hub_download(ENCODER, x) for x in (*(f"{n}.json" for n in names), "onnx/model.onnx")
    ]
    return str(Path(files[0]).parent)


def fastembed(folder: Path) -> Answers:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(ENCODER, PoolingType.MEAN, True, ModelSource(hf=ENCODER), 384)
    model = TextEmbedding(ENCODER, str(folder), specific_model_path=_encoder())
    return {"embeddings": list(model.embed([SENTENCE, "A bridge."]))}


def optimum(folder: Path) -> Answers:
    """An encoder, with and without an I/O binding, and a small decoder that Optimum exports."""
    import torch
    import transformers
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction

    tokenizer = transformers.AutoTokenizer.from_pretrained(_encoder())
    tokens = tokenizer([SENTENCE, "A bridge."], padding=True, return_tensors="pt")
    if not (folder / "exported").exists():
        torch.manual_seed(0)
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(
            folder / "gpt"
        )
        exported = ORTModelForCausalLM.from_pretrained(folder / "gpt", export=True)
        exported.save_pretrained(folder / "exported")
    answers = {}
    for binds in (False, True):
        encoder = ORTModelForFeatureExtraction.from_pretrained(
            _encoder(), subfolder="onnx", file_name="model.onnx", use_io_binding=binds
        )
        decoder = ORTModelForCausalLM.from_pretrained(folder / "exported", use_io_binding=binds)
        answers[f"states, {binds=}"] = encoder(**tokens).last_hidden_state.numpy()
        written = decoder.generate(tokens["input_ids"][:1], max_new_tokens=12, do_sample=False)
        answers[f"tokens, {binds=}"] = written.numpy()
    return answers


CHECKS: dict[str, Callable[[Path], Answers]] = {
    check.__name__: check for check in (rapidocr, silero, piper, fastembed, optimum)
}


def answer(name: str, folder: Path, engine: str) -> None:
    np.savez(folder / f"{engine}.npz", **CHECKS[name](folder))
    is_real = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    assert is_real == (engine == "onnxruntime"), "the wrong engine has run"


def agree(name: str, folder: Path) -> bool:
    for engine, flags in {"onnxruntime": [], "tilefit": ["-m", "tilefit.onnxruntime"]}.items():
        command = [sys.executable, *flags, __file__, "--answer", name, str(folder), engine]
        subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    theirs, ours = np.load(folder / "onnxruntime.npz"), np.load(folder / "tilefit.npz")
    all_agree = True
    for key, expected in theirs.items():
        if expected.dtype.kind == "f" and ours[key].shape == expected.shape:
            error = abs(ours[key] - expected).max() / abs(expected).max()
            agrees, text = error <= TOLERANCE, f"off by {error:.0e} of the largest"
        else:
            agrees, text = np.array_equal(ours[key], expected), str(ours[key].tolist())[:200]
        print(f"{name}: {key} {expected.shape}: {'same' if agrees else 'DIFFERENT'}: {text}")
        all_agree &= bool(agrees and expected.size)
    return all_agree


def main() -> int:
    if sys.argv[1:2] == ["--answer"]:
        answer(sys.argv[2], Path(sys.argv[3]), sys.argv[4])
        return 0
    failures = 0
    for name in sys.argv[1:] or CHECKS:
        with tempfile.TemporaryDirectory() as folder:
            failures += not agree(name, Path(folder))
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
