"""Finds the best of our targets for a CPU that is described in LLVM's words."""

from __future__ import annotations

import re

from tilefit.errors import Error, warn
from tilefit.iree.flags import Given, choose
from tilefit.system import processor
from tilefit.targets.cpu import TARGETS, CpuTarget
from tilefit.wording import quote

_CPU, _FEATURES, _TRIPLE = (
    f"iree-llvmcpu-target-{name}" for name in ("cpu", "cpu-features", "triple")
)
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_V2, _V3, _V4 = (TARGETS[f"cpu:x86-64-v{level}"].features for level in (2, 3, 4))

_X86_CPUS = {
    name: features
    for features, names in (
        ((), "nocona core2 penryn bonnell atom k8 athlon64 opteron amdfam10 barcelona btver1"),
        (
            _V2,
            "x86-64 x86-64-v2 silvermont slm goldmont goldmont-plus tremont nehalem corei7 "
            "westmere",
        ),
        ((*_V2, "avx"), "sandybridge corei7-avx ivybridge core-avx-i btver2 bdver1 bdver2 bdver3"),
        (
            _V3,
            "x86-64-v3 haswell core-avx2 broadwell skylake knl knm bdver4 znver1 znver2 znver3",
        ),
        (
            (*_V3, "avxvnni"),
            "alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake gracemont "
            "pantherlake wildcatlake sierraforest grandridge clearwaterforest",
        ),
        (_V4, "x86-64-v4 skylake-avx512 skx cannonlake"),
        (
            (*_V4, "avx512vnni"),
            "cascadelake cooperlake icelake-client "
            "rocketlake icelake-server tigerlake sapphirerapids novalake graniterapids "
            "graniterapids-d emeraldrapids diamondrapids znver4 znver5 znver6",
        ),
    )
    for name in names.split()
}

# Users name a few telling features. Every CPU that has one of these has the rest of its level.
_IMPLIED = (
    (r"avx512(f|cd|er|pf|vpopcntdq)|avx2|avxvnni.*", _V3),
    (r"avx512.*|avx10.*", _V4),
    (r"sse4\.2|avx", _V2),
)


def _architecture(triple: str) -> str:
    if not triple:
        return processor.architecture()
    name = triple.partition("-")[0]
    return _ARCHITECTURES[choose(f"the architecture of --{_TRIPLE}", name, _ARCHITECTURES)]


def _features_of(cpu: str, candidates: list[CpuTarget]) -> set[str]:
    architecture = candidates[0].architecture
    if cpu in ("host", "native"):
        if architecture != processor.architecture():
            raise Error(
                f"the host is {processor.architecture()}, and --{_TRIPLE} is {architecture}"
            )
        return set(processor.features())
    if architecture == "x86_64" and cpu != "generic":
        return set(_X86_CPUS[choose(f"--{_CPU}", cpu, ["host", "generic", *_X86_CPUS])])
    if cpu in _X86_CPUS:
        raise Error(f"{cpu} is an x86_64 CPU, and the target is {architecture}; see --{_TRIPLE}")
    return set(candidates[0].features)


def _change(features: set[str], change: str) -> set[str]:
    if not re.fullmatch(r"[-+][\w.-]+", change):
        raise Error(f"--{_FEATURES} takes host or a list such as +avx2,-fma, not {quote(change)}")
    name = change[1:]
    if change.startswith("-"):
        return features - {name}
    implied = next((level for pattern, level in _IMPLIED if re.fullmatch(pattern, name)), ())
    return features | {name, *implied}


def cpu_target(given: Given, default_cpu: str) -> str:
    architecture = _architecture(given.text(_TRIPLE))
    candidates = [target for target in TARGETS.values() if target.architecture == architecture]
    if not candidates:
        raise Error(f"no target suits this {architecture} CPU; see `tilefit targets`")
    cpu, changes = given.text(_CPU), given.text(_FEATURES)
    if changes == "host":
        cpu, changes = "host", ""
    elif not cpu:
        cpu = "generic" if changes or given.text(_TRIPLE) else default_cpu
        if cpu == "generic" and not changes and len(candidates) > 1:
            problem = f"no CPU is named, so the code is for {candidates[0].name}, the slowest"
            warn(f"{problem}; --{_CPU}=host suits this machine")
    features = _features_of(cpu, candidates)
    # Removals come last, so that no implied feature brings one back.
    for change in sorted(filter(None, changes.split(",")), key=lambda text: text[0] == "-"):
        features = _change(features, change.strip())
    usable = [target for target in candidates if features.issuperset(target.features)]
    if not usable:
        lacking = ", ".join(name for name in candidates[0].features if name not in features)
        raise Error(f"such a CPU lacks {lacking}, which even {candidates[0].name} needs")
    return usable[-1].name
