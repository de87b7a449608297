"""What becomes of each flag that iree-compile has had since 2023.

The families that choose a target or change a signature are spelt out, so that a slip in one of
them is an error. Those of IREE's passes, which change with every release, match by pattern.
"""

from __future__ import annotations

from tilefit.cli.iree.flags import Flag, Ignored, Refused, Row
from tilefit.ir.dtypes import BF16, F16, F32, F64, I32, I64, U32, U64, DType

# In the order in which IREE applies them: what changes, and whether it does so by default.
TYPE_CHANGES: dict[str, tuple[dict[DType, DType], bool]] = {
    "demote-i64-to-i32": ({I64: I32, U64: U32}, False),
    "demote-f64-to-f32": ({F64: F32}, True),
    "demote-f32-to-f16": ({F32: F16}, False),
    "promote-f16-to-f32": ({F16: F32}, False),
    "promote-bf16-to-f32": ({BF16: F32}, False),
}
REPRODUCER = "mlir-pass-pipeline-crash-reproducer"
DUMPS = {
    "sources": "each kernel as a model of its own",
    "configurations": "those models, with their plans in a comment",
    "benchmarks": "those models, to compile and time",
    "intermediates": "the IR of each stage and kernel",
    "binaries": "each kernel's .o, .spv, .ptx or .hsaco file",
    "files": "all of these",
}


def dump_flag(kind: str) -> str:
    return f"iree-hal-dump-executable-{kind}-to"


def _under(prefixes: str, endings: str) -> str:
    return " ".join(f"{first}-{last}" for first in prefixes.split() for last in endings.split())


def _cpu(endings: str) -> str:
    return _under("iree-llvmcpu iree-llvm", endings)


def _rocm(endings: str) -> str:
    return _under("iree-rocm iree-hip", endings)


_HONOURED = (
    Flag("o=", "where to write the module; the default is standard output"),
    Flag("iree-hal-target-backends=", "the backend: llvm-cpu, cuda, rocm or vulkan-spirv"),
    Flag("iree-hal-target-device=", "the backend, by its device: local, cuda, hip or vulkan"),
    Flag("iree-hal-local-target-device-backends=", "the local device's backend: llvm-cpu"),
    Flag(_cpu("target-cpu="), "host, generic, or LLVM's name for a CPU"),
    Flag(_cpu("target-cpu-features="), "host, or a list such as +avx2,-avx512f"),
    Flag(_cpu("target-triple="), "a triple that starts with x86_64 or aarch64"),
    Flag(_cpu("stack-allocation-limit="), "the most bytes that a stack frame may take"),
    Flag(
        "iree-cuda-target= iree-hal-cuda-llvm-target-arch= iree-cuda-llvm-target-arch=",
        "the chip, for the cuda backend",
    ),
    Flag(_rocm("target= target-chip="), "the chip, for the rocm backend"),
    Flag(_rocm("waves-per-eu="), "how many waves must fit each SIMD unit's registers at once"),
    Flag("iree-vulkan-target= iree-vulkan-target-triple=", "the chip, for the vulkan backend"),
    *(
        Flag(
            _under("iree-input iree-opt iree-flow", name),
            f"{name.replace('-', ' ')}, in signatures too; the default is {str(default).lower()}",
        )
        for name, (_, default) in TYPE_CHANGES.items()
    ),
    Flag("iree-util-zero-fill-elided-attrs", "read weights that the file leaves out as zeros"),
    Flag("iree-input-type=", "not needed, since the content tells the format"),
    Flag(f"{REPRODUCER}=", "where to save the small model that repeats an internal fault"),
    Flag("mlir-pass-pipeline-local-reproducer", "not needed, since that model is always shrunk"),
    *(Flag(f"{dump_flag(kind)}=", f"a folder for {what}") for kind, what in DUMPS.items()),
)

_NO_PHASES = "tilefit has none of IREE's phases; `tilefit compile --dump-ir` shows its own"
_ONE_FORMAT = "tilefit writes only its own modules"
_REFUSED = (
    Refused("compile-to=", _NO_PHASES, ("end",)),
    Refused("compile-from=", _NO_PHASES, ("start",)),
    Refused("compile-mode=", _NO_PHASES, ("std",)),
    Refused(
        "dump-compilation-phases-to= mlir-print-ir-before= mlir-print-ir-after= "
        "mlir-print-ir-before-all mlir-print-ir-after-all mlir-print-ir-tree-dir= "
        "iree-flow-dump-dispatch-graph iree-codegen-dump-tuning-specs-to= "
        "iree-util-hoist-into-globals-print-constexpr-dotgraph-to=",
        _NO_PHASES,
    ),
    Refused("output-format=", _ONE_FORMAT, ("vm-bytecode",)),
    Refused("iree-vm-bytecode-module-output-format=", _ONE_FORMAT, ("flatbuffer-binary",)),
    Refused(
        "emit-mlir-bytecode iree-vm-bytecode-source-listing= iree-tflite-bindings-support "
        + _cpu("link-static static-library-output-path="),
        _ONE_FORMAT,
    ),
    Refused(
        _under("iree-opt iree-flow", "demote-*-to-* promote-*-to-*"),
        f"the changes of type are {', '.join(TYPE_CHANGES)}",
    ),
    Refused("split-input-file", "a file holds one model"),
    Refused("iree-scheduling-dump-statistics-file=", "`tilefit inspect` reports on a module"),
    Refused(
        "iree-hal-substitute-executable-*= iree-hal-preprocess-executables-with= "
        "iree-link-bitcode= iree-load-plugin=",
        "tilefit generates every kernel itself",
    ),
    Refused(
        _under("iree-opt", "export-parameters= import-parameters= splat-parameters=")
        + " iree-opt-*-archive-*= iree-parameter-*=",
        "weights are kept in the module, not in parameter archives",
    ),
    Refused(
        "iree-execution-model=",
        "calls are synchronous",
        ("async-internal", "host-only", "inline-static", "inline-dynamic"),
    ),
    Refused(
        "iree-flow-export-benchmark-funcs iree-torch-externalize-transients",
        "a module has the functions of its source, with their own arguments",
    ),
    Refused(
        "iree-flow-trace-dispatch-tensors iree-flow-trace-dispatch= iree-flow-break-dispatch= "
        "iree-hal-instrument-dispatches= " + _cpu("sanitize= instrument-memory-accesses"),
        "tilefit does not instrument kernels",
    ),
    Refused(
        "iree-hal-list-target-backends iree-list-plugins iree-print-plugin-info "
        + _cpu("list-targets"),
        "`tilefit targets` lists what there is",
    ),
)

_PASSES = (
    "iree-codegen iree-config iree-consteval iree-dispatch-creation iree-experimental iree-flow "
    "iree-global-opt iree-global-optimization iree-gpu iree-linalgext iree-llvmgpu iree-metal "
    "iree-mhlo iree-opt iree-preprocessing iree-rocdl iree-scheduling iree-spirv iree-stablehlo "
    "iree-stream iree-torch iree-vm iree-vmvx iree-webgpu mlir"
)
# Which of them may be written as `--flag value` is told by how they end.
_ENDINGS_WITH_VALUES = (
    "*along= *alignment= *bits= *device= *display= *elements= *favor= *file= *format= "
    "*if-larger= *iterations= *length= *level= *library= *limit= *-max= *mode= *model= *name= "
    "*operations= *path= *pass-pipeline= *platform= *range= *-allocation-size= *-tile-size= "
    "*stages= *strategy= *target= *threshold= *type= *value= "
    "*matmul-reduction= topk-split-reduction= *tiling-ops="
)
_IGNORED = (
    Ignored(_under(_PASSES, _ENDINGS_WITH_VALUES)),
    Ignored(_under(_PASSES, "*")),
    Ignored(
        "verify iree-enable-* iree-plugin= iree-native-bindings-support "
        + _under(
            "iree-hal",
            "benchmark-dispatch-repeat-count= default-device= executable-debug-level= "
            "local-host-device-backends= external-resources-mappable *indirect-command-buffers "
            "link-executables memoization cuda-llvm-target-feature= cuda-use-ptxas-*= "
            "cuda-use-ptxas cuda-disable-* cuda-enable-* executable-object-search-path=",
        )
    ),
    Ignored(
        _cpu(
            "*-linker-path= *-level= *-size= *-strategy= *vscale*= enable-*ukernels= "
            "matmul-tile-*= max-*= number-of-threads= target-abi= target-data-layout= "
            "target-float-abi= target-vector-width-in-bytes= check-* debug-* disable-* enable-* "
            "experimental-* fail-on-* force-* keep-* link-* loop-* narrow-* reassociate-* riscv-* "
            "skip-* slp-* tile-* use-*"
        )
    ),
    Ignored(_under("iree-cuda", "target-feature= target-features= use-ptxas-*= use-ptxas")),
    Ignored(
        _rocm(
            "bc-dir= container-type= denormal-*= enable-ukernels= encoding-*= index-bits= "
            "target-features= emit-* enable-* legacy-sync link-bc llvm-* "
            "specialize-* use-*"
        )
    ),
    Ignored(_under("iree-vulkan", "dispatch-abi= target-env= target-features= experimental-*")),
)

ROWS: tuple[Row, ...] = (*_HONOURED, *_REFUSED, *_IGNORED)
