"""Folders with a tiny language model, as its exporters lay them out. A token is a byte."""

import json

import numpy as np
import onnx
import onnx.parser

SPECIAL = "<s>", "<|user|>", "<|assistant|>", "<|end|>", "<|stop|>"
START, USER, ASSISTANT, END, STOP = range(256, 261)
VOCABULARY, WIDTH, CONTEXT = 261, 16, 700
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ '<|assistant|>' if message.role == 'assistant' else '<|user|>' }}{{ message.content }}<|end|>
{%- endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""

_RNG = np.random.default_rng(0)
_IS_LETTER = np.isin(np.arange(VOCABULARY), list(b"abcdefghijklmnopqrstuvwxyz"))
# The sine of large values makes each token depend on every earlier one.
WEIGHTS = {
    "embedding": _RNG.standard_normal((VOCABULARY, WIDTH), np.float32),
    "places": _RNG.standard_normal((CONTEXT, WIDTH), np.float32),
    "to_key": _RNG.standard_normal((WIDTH, WIDTH), np.float32) / 4,
    "to_value": _RNG.standard_normal((WIDTH, WIDTH), np.float32) * 50,
    "head": _RNG.standard_normal((WIDTH, VOCABULARY), np.float32) / 8,
    "bias": np.where(_IS_LETTER, 0, -100).astype(np.float32),
}

_PORTS = """
    float[batch_size, 1, past_sequence_length, WIDTH] "past_key_values.0.key",
    float[batch_size, 1, past_sequence_length, WIDTH] "past_key_values.0.value"
) => (
    float[batch_size, sequence_length, 261] logits,
    float[batch_size, 1, total_sequence_length, WIDTH] "present.0.key",
    float[batch_size, 1, total_sequence_length, WIDTH] "present.0.value"
)"""
_GENAI = f"""
decoder (
    int64[batch_size, sequence_length] input_ids,
    int64[batch_size, total_sequence_length] attention_mask,
    {_PORTS.replace("WIDTH", "kv_cache_dim")} <int64[1] ones = {{1}}, int64 one = {{1}}> {{
    x = Gather (embedding, input_ids)
    key = MatMul (x, to_key)
    value = MatMul (x, to_value)
    count = ReduceSum (attention_mask, ones)
    last = Sub (count, ones)
    last32 = Cast <to = 6> (last)
    shape = Shape (attention_mask)
    total = Gather (shape, one)
    total32 = Cast <to = 6> (total)
    seen, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 1, kv_num_heads = 1>
        (x, key, value, "past_key_values.0.key", "past_key_values.0.value", last32, total32)
    mixed = Sin (seen)
    product = MatMul (mixed, head)
    logits = Add (product, bias)
}}"""
_OPTIMUM_INPUTS = """
    int64[batch_size, sequence_length] input_ids,
    int64[batch_size, total_sequence_length] attention_mask,
    int64[batch_size, sequence_length] position_ids,"""
_OPTIMUM_CONSTANTS = """
<int64[1] ones = {1}, int64 one = {1}, int64 zero = {0}, int64[2] inner = {1, 3},
 float scale = {0.25}, float hidden = {-1e9}>"""


def _optimum_layer(logits, keys, values, *, has_past, is_causal):
    def present(name, new, past):
        past = f'"past_key_values.0.{past}"'
        return f"{name} = " + (
            f"Concat <axis = 2> ({past}, {new})" if has_past else f"Identity ({new})"
        )

    return f"""
    words = Gather (embedding, input_ids)
    where = Gather (places, position_ids)
    summed = Add (words, where)
    x = Unsqueeze (summed, ones)
    key = MatMul (x, to_key)
    value = MatMul (x, to_value)
    {present(keys, "key", "key")}
    {present(values, "value", "value")}
    turned = Transpose <perm = [0, 1, 3, 2]> ({keys})
    unscaled = MatMul (x, turned)
    scores = Mul (unscaled, scale)
    shape = Shape (attention_mask)
    total = Gather (shape, one)
    columns = Range (zero, total, one)
    rows = Unsqueeze (position_ids, inner)
    is_later = Greater (columns, rows)
    masked = {"Where (is_later, hidden, scores)" if is_causal else "Identity (scores)"}
    weights = Softmax (masked)
    heads = MatMul (weights, {values})
    seen = Squeeze (heads, ones)
    mixed = Sin (seen)
    product = MatMul (mixed, head)
    {logits} = Add (product, bias)"""


def _optimum(is_merged):
    results = "logits", '"present.0.key"', '"present.0.value"'
    inputs, body = _OPTIMUM_INPUTS, _optimum_layer(*results, has_past=True, is_causal=True)
    if is_merged:  # the branch with a past was traced on one token, and so has no causal mask
        inputs += "bool[1] use_cache_branch,"
        first = _optimum_layer("y", "k", "v", has_past=False, is_causal=True)
        later = _optimum_layer("y", "k", "v", has_past=True, is_causal=False)
        body = f"""{", ".join(results)} = If (use_cache_branch) <
            then_branch = later () => (y, k, v) {{ {later} }},
            else_branch = first () => (y, k, v) {{ {first} }}>"""
    return f"decoder ({inputs} {_PORTS.replace('WIDTH', '16')} {_OPTIMUM_CONSTANTS} {{ {body} }}"


_BIGRAMS = """
decoder (
    int64[batch_size, sequence_length] input_ids,
    float[batch_size, past, 261] "past_key_values.0"
) => (float[batch_size, sequence_length, 261] logits, float[batch_size, total, 261] "present.0") {
    logits = Gather (table, input_ids)
    "present.0" = Concat <axis = 1> ("past_key_values.0", logits)
}"""


def onnx_model(text, **weights):
    opsets = '<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(opsets + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def greedy_tokens(kind, prompt, count):
    """What the model of that kind writes, by NumPy and with no cache."""
    tokens, w = list(prompt), WEIGHTS
    for _ in range(count):
        x = w["embedding"][tokens].astype(np.float64)
        if kind != "genai":
            x += w["places"][: len(tokens)]
        scores = x @ w["to_key"] @ x[-1] / np.sqrt(WIDTH)
        weights = np.exp(scores - scores.max())
        seen = weights / weights.sum() @ x @ w["to_value"]
        tokens.append(int((np.sin(seen) @ w["head"] + w["bias"]).argmax()))
    return tokens[len(prompt) :]


def tokenizer_json():
    """As SentencePiece's: a space is a mark that starts a word, and the text's first is dropped."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<0x20>": VOCABULARY}
    vocabulary |= {"▁": ord(" ")} | {text: 256 + n for n, text in enumerate(SPECIAL)}
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": {
            "max_length": 4,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "added_tokens": [
            {"id": vocabulary[text], "content": text, "special": True, **switches}
            for text in SPECIAL
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, _sequence("A")],
            "pair": [_sequence("A"), _sequence("B")],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }


def _sequence(name):
    return {"Sequence": {"id": name, "type_id": 0}}


def write_json(path, data):
    path.write_text(json.dumps(data))


def _write_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "tokenizer.json", tokenizer_json())
    special = {"bos_token": {"content": "<s>"}, "eos_token": "<|end|>"}
    write_json(folder / "tokenizer_config.json", special)
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def write_folder(folder, kind):
    """`kind` is genai, optimum or merged. The model has one attention head, and writes letters."""
    _write_tokenizer(folder)
    if kind == "genai":
        onnx.save(onnx_model(_GENAI, **WEIGHTS), folder / "tiny.onnx")
        decoder = {"filename": "tiny.onnx", "head_size": WIDTH, "inputs": {}, "outputs": {}}
        for part in ("key", "value"):
            decoder["inputs"][f"past_{part}_names"] = f"past_key_values.%d.{part}"
            decoder["outputs"][f"present_{part}_names"] = f"present.%d.{part}"
        model = {"context_length": CONTEXT, "eos_token_id": END, "decoder": decoder}
        write_json(folder / "genai_config.json", {"model": model, "search": {"do_sample": False}})
    else:
        path = folder / ("onnx/decoder_model_merged.onnx" if kind == "merged" else "model.onnx")
        path.parent.mkdir(exist_ok=True)
        onnx.save(onnx_model(_optimum(kind == "merged"), **WEIGHTS), path)
        write_json(folder / "config.json", {"max_position_embeddings": CONTEXT})
    return folder


def write_reciter(folder, *scripts):
    """Its model follows each token of a script with the next one."""
    _write_tokenizer(folder)
    table = np.zeros((VOCABULARY, VOCABULARY), np.float32)
    for script in scripts:
        table[script[:-1], script[1:]] = 100
    onnx.save(onnx_model(_BIGRAMS, table=table), folder / "model.onnx")
    write_json(folder / "config.json", {"n_positions": 40})
    return folder
