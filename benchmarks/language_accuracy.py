"""How far each engine's logits are from exact arithmetic, and its perplexity.

Run as `python language_accuracy.py FOLDER`. It prints JSON. The text is the start of Python's own
help on its statements. Exact arithmetic is ONNX Runtime's in f32, on the same 4-bit weights.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
from tokenizers import Tokenizer

_PIECES, _LENGTH = 4, 512

Logits = Callable[[np.ndarray], np.ndarray]


def _inputs(tokens: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": tokens[None], "attention_mask": np.ones((1, len(tokens)), np.int64)}


def _tilefit(folder: Path) -> Logits:
    import tilefit

    model = tilefit.load(folder / "genai/model.onnx", state={"past_key_values.*": "present.*"})
    return lambda tokens: model.session()(**_inputs(tokens))[0]


def _onnxruntime(folder: Path, accuracy_level: int) -> Logits:
    import onnxruntime

    model = onnx.load(folder / "genai/model.onnx")
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = accuracy_level
    session = onnxruntime.InferenceSession(model.SerializeToString())
    config = json.loads((folder / "genai/genai_config.json").read_bytes())["model"]["decoder"]
    empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_size"]), np.float32)
    caches = {x.name: empty for x in session.get_inputs() if x.name.startswith("past")}
    return lambda tokens: session.run(["logits"], _inputs(tokens) | caches)[0][0]


def _llama_cpp(folder: Path) -> Logits:
    import llama_cpp

    path = str(folder / "model.gguf")
    model = llama_cpp.Llama(path, n_ctx=_LENGTH, logits_all=True, flash_attn=True, verbose=False)

    def logits(tokens: np.ndarray) -> np.ndarray:
        model.reset()
        model.eval(tokens.tolist())
        return model.scores[: len(tokens)].copy()

    return logits


def _perplexity(logits: np.ndarray, tokens: np.ndarray) -> float:
    shifted = (logits - logits.max(-1, keepdims=True))[:, :-1]
    chosen = np.take_along_axis(shifted, tokens[:, 1:, None], -1)[..., 0]
    return float(np.exp(np.mean(np.log(np.exp(shifted).sum(-1)) - chosen)))


def main(folder: Path) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "genai/tokenizer.json"))
    tokens = np.reshape(
        tokenizer.encode(topics["compound"]).ids[: _PIECES * _LENGTH], (_PIECES, -1)
    )
    engines = {
        "Exact arithmetic": _onnxruntime(folder, 1),
        "tilefit": _tilefit(folder),
        "ONNX Runtime": _onnxruntime(folder, 4),
        "llama.cpp": _llama_cpp(folder),
    }
    figures, exact = {}, None
    for name, engine in engines.items():
        logits = np.stack(list(map(engine, tokens)))
        exact = logits if exact is None else exact
        distance = np.sqrt(np.mean((logits - exact) ** 2) / np.mean(exact**2))
        figures[name] = float(distance), _perplexity(logits, tokens)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
