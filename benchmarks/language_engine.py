"""Holds one engine with one language model, in a process of its own, and times it when asked.

Run as `python language_engine.py ENGINE FOLDER`. It loads the model, and prints its peak memory
once it has a first token. Each line of input is the length of a prompt. It reads such a prompt,
writes some tokens, and prints the time for the prompt, the time for a token and its peak memory.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from engine import THREADS, peak_bytes

STEPS = 32
_LONGEST_CONTEXT = 4096 + 2 * STEPS

# Gives the likeliest tokens that follow a prompt.
Generate = Callable[[list[int]], Iterator[int]]


def tilefit(folder: Path) -> Generate:
    import tilefit

    decoder = tilefit.load_generator(folder / "genai", threads=THREADS)._decoder

    def generate(tokens: list[int]) -> Iterator[int]:
        while True:
            tokens.append(int(decoder.read(tokens)[0].argmax()))
            yield tokens[-1]

    return generate


def genai(folder: Path) -> Generate:
    import onnxruntime_genai as og

    config = og.Config(str(folder / "genai"))
    options = {"session_options": {"intra_op_num_threads": THREADS}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)
    og.Tokenizer(model)  # the others load theirs too

    def generate(tokens: list[int]) -> Iterator[int]:
        settings, length = og.GeneratorParams(model), len(tokens) + 2 * STEPS
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = og.Generator(model, settings)
        generator.append_tokens(tokens)
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return generate


def llama_cpp(folder: Path, *, flash: bool) -> Generate:
    import llama_cpp

    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    path = str(folder / "model.gguf")
    model = llama_cpp.Llama(
        path, n_ctx=_LONGEST_CONTEXT, flash_attn=flash, verbose=False, **threads
    )

    def generate(tokens: list[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield tokens[0]

    return generate


ENGINES: dict[str, Callable[[Path], Generate]] = {
    "tilefit": tilefit,
    "GenAI": genai,
    "llama.cpp": partial(llama_cpp, flash=False),
    "llama.cpp with flash attention": partial(llama_cpp, flash=True),
}


def main(engine: str, folder: str) -> None:
    generate, rng = ENGINES[engine](Path(folder)), np.random.default_rng(0)
    next(generate(list(range(100, 132))))
    print(json.dumps(peak_bytes()), flush=True)
    for line in sys.stdin:
        tokens, times = generate(rng.integers(100, 40_000, int(line)).tolist()), []
        for _ in range(1 + STEPS):
            start = time.perf_counter()
            next(tokens)
            times.append(time.perf_counter() - start)
        del tokens
        print(json.dumps([times[0], np.median(times[1:]), peak_bytes()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
