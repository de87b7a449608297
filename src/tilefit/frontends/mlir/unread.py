"""The attributes and keywords that no lowering has to read, since they cannot change a result.

Any other that is left unread is an error. Those of a module, and of a function's arguments and
results, are notes for its callers, and all harmless. In these lists `*` stands for any text.
"""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import lru_cache

from tilefit.frontends.mlir.syntax import keywords
from tilefit.frontends.tree import Operation
from tilefit.ops.builder import fail
from tilefit.wording import bare, some_of

# How IREE is to schedule, place and name things, and what its passes note for one another.
_ON_ANY_OP = """
    lowering_config lowering.config compilation_info translation_info root_op __internal_*
    __root_op__ iree_codegen.* iree_gpu.* iree.opt.* iree.tensor.trace iree_linalg_ext.split_*
    iree.abi.affinity stream.* hal.* preprocessing_pipeline inlining_policy noinline no_inline
    linalg.memoized_indexing_maps operand_segment_sizes operandSegmentSizes resultSegmentSizes
    torch.debug_module_name onnx_node_name layer_name
    mhlo.sharding mhlo.frontend_attributes mhlo.is_dynamic sdy.* xla_shape result_layout
"""
_SYMBOL = "sym_name sym_visibility public private nested"
_BY_OP = {
    # These allow a looser result, or promise something of the operands. The exact one serves.
    "arith.* math.* complex.* index.* linalg.map linalg.reduce": (
        "fastmath overflow overflowFlags exact isExact nneg nonNeg"
    ),
    "util.assume.int": "assumptions umin umax udiv",
    "*.scatter": "unique_indices",
    "stablehlo.*": "indices_are_sorted known_*expanding_dimensions result_accuracy",
    "tosa.*": "acc_type local_bound",
    "stablehlo.dot* stablehlo.*conv*": "precision precision_config algorithm",
    "*.sort": "is_stable",
    "torch.symbolic_int torch.bind_symbolic_shape": (
        "symbol_name min_val max_val shape_expressions affine_map"
    ),
    # These repeat what the operands, the types or the indexing maps say.
    "linalg.generic": "iterator_types doc library_call",
    "linalg.pack linalg.unpack": "inner_tiles static_inner_tiles",
    "*.dispatch.workload.ordinal": "ordinal",
    "*attention": "decomposition_config",
    "stablehlo.composite": "name composite_attributes version",
    # Where data lies, and who may change it.
    "stablehlo.custom_call*": (
        "call_target_name api_version has_side_effect backend_config called_computations "
        "operand_layouts result_layouts output_operand_aliases"
    ),
    "stablehlo.custom_call?@lapack_*": "mhlo.backend_config",
    "sdy.*": "*",
    "bufferization.alloc_tensor": "memory_space",
    "hal.interface.*": "layout set binding type descriptor_* alignment offset flags values",
    "*.global.load *.global_load*": "immutable is_immutable",
    "*.global": (
        f"{_SYMBOL} type value initial_value mutable is_mutable iree.* ml_program.* initializer"
    ),
    "func.func util.initializer": (
        f"{_SYMBOL} attributes function_type arg_attrs res_attrs tied_operands iree.abi.stub "
        "iree.abi.model iree.abi.declaration iree.module.export iree.nonretained llvm.bareptr "
        "iree.reflection torch.assume_strict_symbolic_shapes "
        "torch.onnx_meta.* torch.args_schema torch.return_schema "
        "ml_program.identifier llvm.emit_c_interface tf.* tf_saved_model.* jax.* mhlo.* "
        "input_names output_names bufferization.* nosideeffects workgroup_size subgroup_size"
    ),
    "func.call": "tied_operands arg_attrs res_attrs",
    "onnx.*": "torch.onnx_meta.*",
    # The grammar of custom forms.
    "linalg.* tm_tensor.* iree_linalg_ext.*": "ins outs attrs",
    "arith.* index.* builtin.* tensor.* linalg.*pack torch.* torch_c.*": "to",
    "tensor.insert* tensor.*_shape linalg.*pack": "into output_shape padding_value",
    "torch.overwrite.tensor.contents": "overwrites",
    "flow.tensor.update": "as",
    "flow.tensor.transfer flow.tensor.barrier": "to on target #hal.* #stream.*",
    "affine.*linearize_index": "disjoint",
    "*.map_load *.map_store": "into",
    "cf.*": "default branch_weights weights case_values case_operand_segments",
    "tensor.pad": "low high nofold",
    "scf.*": "to step iter_args else do attributes",
    "stablehlo.* tosa.*": (
        "x across applies reducer cond do else attributes window batching_dims contracting_dims "
        "dim_numbers"
    ),
    "*.arg_compare": "index_base",
    "*.dispatch.tensor.*": "offsets sizes strides",
    "*constant* torch.*literal": "true false",
}


@lru_cache(maxsize=4096)
def _is_harmless(op: str, name: str) -> bool:
    def among(text: str, patterns: str) -> bool:
        return any(fnmatchcase(text, pattern) for pattern in patterns.split())

    lists = [_ON_ANY_OP, *(names for ops, names in _BY_OP.items() if among(op, ops))]
    return any(among(name, names) for names in lists)


def refuse_unread(op: str, operation: Operation, read: Collection[str] = ()) -> None:
    names = dict.fromkeys([*operation.attributes, *keywords(operation)])
    if unread := [name for name in names if name not in read and not _is_harmless(op, name)]:
        listed = some_of(f"`{bare(name)}`" for name in unread)
        fail(f"{listed} could change the result, and {'are' if unread[1:] else 'is'} not supported")
