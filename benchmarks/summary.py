"""The figures of all parts, as one table and one chart."""

from __future__ import annotations

import statistics
from pathlib import Path

from measure import print_table
from parts import Figures

_SPEEDS = {
    "models": "Benchmark models",
    "others": "Other models",
    "int8": "Quantised",
    "decoder": "For each token",
    "call": "For each call",
}


def _spread(ratios: Figures) -> str:
    least = min(ratios, key=ratios.__getitem__)
    if len(ratios) == 1:
        return f"{ratios[least]:.2f}x"
    mean = statistics.geometric_mean(ratios.values())
    return f"geometric mean {mean:.2f}x, least {ratios[least]:.2f}x ({least})"


def print_summary(results: dict[str, Figures]) -> None:
    rows: list[list[object]] = [
        [f"{title}, over the faster of ONNX Runtime and OpenVINO", _spread(results[part])]
        for part, title in _SPEEDS.items()
        if part in results
    ]
    for part, title in (
        ("recurrent", "Recurrent models"),
        ("programs", "Other programs"),
        ("whisper", "Whisper"),
    ):
        if part in results:
            rows.append([f"{title}, over ONNX Runtime", _spread(results[part])])
    if "jax" in results:
        rows.append(["StableHLO, over `jax.jit`", _spread(results["jax"])])
    for part, title in (("compile", "Compile time"), ("gpu-compile", "Compile time for GPUs")):
        if part in results:
            rows.append([f"{title}, over IREE", _spread(results[part])])
    if load := results.get("load"):
        memory = {n.removesuffix(" memory"): x for n, x in load.items() if n.endswith(" memory")}
        rows.append(["Load and run, over ONNX Runtime", _spread({n: load[n] for n in memory})])
        rows.append(["ONNX Runtime's peak memory for that, over tilefit's", _spread(memory)])
    if depth := results.get("depth"):
        growth = f"{depth['time']:.1f}x the time, {depth['memory']:.1f}x the memory"
        rows.append(["Compiling ten times the layers", growth])
    for gigabytes in results.get("memory", {}).values():
        rows.append(["VAE decoder at 64x64 latents", f"{gigabytes:.2f} GB"])
    if rows:
        print_table("Work | Measured", rows)


def draw_chart(results: dict[str, Figures], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    groups = {title: results[part] for part, title in _SPEEDS.items() if part in results}
    figure = Figure((7.5, 1 + 0.26 * sum(map(len, groups.values()))), layout="constrained")
    axes = figure.subplots()
    for title, ratios in groups.items():
        bars = axes.barh(list(ratios), list(ratios.values()), label=title)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel("Speed-up over the faster of ONNX Runtime and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    # Text stays text, and equal figures give an equal file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilefit"}):
        figure.savefig(path, format="svg", metadata={"Date": None})
