"""Whisper as Optimum exports it, and a sentence for it. Run as `python speech.py FOLDER`.

It needs espeak-ng, which speaks the sentence.
"""

from __future__ import annotations

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx

_REPOSITORY = "Xenova/whisper-tiny"
_SENTENCE = (
    "The committee met on Tuesday morning to discuss the new bridge across the river. "
    "After a long debate, they agreed that the work should begin in the spring, "
    "and that the old road would stay open until the end of the following year."
)
_RATE = 16_000


def export(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import WhisperFeatureExtractor

    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["espeak-ng", "-s", "150", "-w", folder / "speech.wav", _SENTENCE], check=True)
    with wave.open(str(folder / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        times = np.arange(0, len(samples), file.getframerate() / _RATE)
    audio = np.interp(times, np.arange(len(samples)), samples)
    features = WhisperFeatureExtractor()(audio, sampling_rate=_RATE, return_tensors="np")
    np.savez(folder / "speech.npz", input_features=features.input_features)
    for name in ("encoder_model", "decoder_model_merged"):
        model = onnx.load(hf_hub_download(_REPOSITORY, f"onnx/{name}.onnx"))
        # This export also gives the attention weights, which Optimum's does not by default.
        wanted = [n for n, x in enumerate(model.graph.output) if "attentions" not in x.name]
        branches = (
            x.g for node in model.graph.node if node.op_type == "If" for x in node.attribute
        )
        for graph in (model.graph, *branches):
            del graph.output[len(wanted) :]
        for node in model.graph.node:
            del node.output[len(wanted) if node.op_type == "If" else len(node.output) :]
        onnx.save(model, folder / f"{name}.onnx")


if __name__ == "__main__":
    export(Path(sys.argv[1]))
