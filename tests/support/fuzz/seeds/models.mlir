func.func @main(%x0: !torch.vtensor<[3,7],f32>) -> (!torch.vtensor<[3],f32>)  {
%v0 = torch.constant.float 2.5
%v1 = torch.constant.int 1
%v2 = torch.prim.ListConstruct %v1 : (!torch.int) -> !torch.list<any>
%v3 = torch.constant.bool false
%v4 = torch.constant.none
%r0 = torch.aten.linalg_vector_norm %x0, %v0, %v2, %v3, %v4 : !torch.vtensor<[3,7],f32>, !torch.float, !torch.list<any>, !torch.bool, !torch.none -> !torch.vtensor<[3],f32>
  return %r0 : !torch.vtensor<[3],f32>
}
// -----
hal.executable public @d {
      hal.executable.variant public @v target(<"llvm-cpu", "embedded-elf-x86_64", {cpu = ""}>) {
        hal.executable.export public @f ordinal(0) layout(#hal.pipeline.layout<bindings = []>) {
        ^bb0(%device: !hal.device):
          %x, %y, %z = flow.dispatch.workgroup_count_from_slice
          hal.return %x, %y, %z : index, index, index
        }
        builtin.module {
          func.func @f() {
            %c0 = arith.constant 0 : index
      %count = hal.interface.constant.load layout(<constants = 1, bindings = []>) ordinal(0) : i32
      %n = arith.index_castui %count : i32 to index
      %0 = hal.interface.binding.subspan binding(0) offset(%c0) : !iree_tensor_ext.dispatch.tensor<writeonly:tensor<?xi32>>{%n}
      %d = tensor.splat %count[%n] : tensor<?xi32>
      iree_tensor_ext.dispatch.tensor.store %d, %0, offsets = [0], sizes = [%n], strides = [1] : tensor<?xi32> -> !iree_tensor_ext.dispatch.tensor<writeonly:tensor<?xi32>>{%n}
            return
          }
        }
      }
    }
// -----
// a comment with a { and a "
#map = affine_map<(d0) -> (d0)>
#trait = {indexing_maps = [#map, #map], iterator_types = ["parallel"]}
!t = tensor<2xf32>
#loc1 = loc("a.py":1:2)
module @m attributes {note = "} // not a comment", flag} {
  func.func private @"odd name"(%a: f32 loc(unknown)) -> (f32, f32) {
    %0 = arith.mulf %a, %a : f32 loc(fused[#loc1, "b"])
    return %a, %0 : f32, f32
  }
  func.func @main(%x: !t {some.attribute = 1 : i32} loc(#loc1)) -> (!t {other = "x"}) {
    %r = linalg.generic #trait ins(%x : !t) outs(%x : !t) {  // another
    ^bb0(%in: f32 loc("x"), %out: f32):
      %p:2 = func.call @"odd name"(%in) : (f32) -> (f32, f32)
      %s = arith.subf %p#1, %p#0 : f32
      linalg.yield %s : f32
    } -> !t loc(callsite(#loc1 at #loc2))
    return %r : !t loc(#loc2)
  } loc(#loc1)
} loc(#loc1)
#loc2 = loc("name"("b.py":3:4 to :9))
// -----
func.func @main(%x: !torch.vtensor<[2,4,7],f32>) -> (!torch.vtensor<[2,4,7],f32>, !torch.vtensor<[4,7,2],f32>) attributes {torch.onnx_meta.opset_version = 11 : si64} {
%none = torch.constant.none
      %k = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0.5> : tensor<f32>}
        : () -> !torch.vtensor<[],f32>
      %c = torch.operator "onnx.Clip"(%x, %none, %k)
        : (!torch.vtensor<[2,4,7],f32>, !torch.none, !torch.vtensor<[],f32>) -> !torch.vtensor<[2,4,7],f32>
      %l = torch.operator "onnx.LeakyRelu"(%c) {torch.onnx.alpha = 2.500000e-01 : f32} : (!torch.vtensor<[2,4,7],f32>) -> !torch.vtensor<[2,4,7],f32>
      %r = torch.operator "onnx.Softmax"(%l) {torch.onnx.axis = 1 : si64} : (!torch.vtensor<[2,4,7],f32>) -> !torch.vtensor<[2,4,7],f32>
      %t = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [1 : si64, 2 : si64, 0 : si64]}
        : (!torch.vtensor<[2,4,7],f32>) -> !torch.vtensor<[4,7,2],f32>
  return %r, %t : !torch.vtensor<[2,4,7],f32>, !torch.vtensor<[4,7,2],f32>
}
// -----
!t = tensor<2xf32>
    util.global private @a {inlining_policy = #util.inline.never} = dense<[1.0, 2.0]> : !t
    ml_program.global private @b(dense<[3.0, 5.0]> : !t) : !t
    util.global private mutable @c : !t
    util.global private @d = 4 : i32
    util.initializer {
      %a = util.global.load @a : !t
      %n = arith.negf %a : !t
      util.global.store %n, @c : !t
      util.return
    }
    func.func @main() -> (!t, !t, !t, i32) {
      %a = util.global.load immutable @a : !t
      %b = ml_program.global_load_const @b : !t
      %c = util.global.load @c : !t
      %d = util.global.load @d : i32
      return %a, %b, %c, %d : !t, !t, !t, i32
    }
// -----
func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32>) {
%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
%c2 = arith.constant 2 : index
%c3 = arith.constant 3 : index
%c20 = arith.constant 20 : index
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %zero = arith.constant 0.0 : f32
      %r = tensor.generate %n {
      ^bb0(%i: index):
        %sum = scf.for %k = %c0 to %c3 step %c1 iter_args(%s = %zero) -> (f32) {
          %j = arith.addi %i, %k : index
          %inside = arith.cmpi slt, %j, %n : index
          %v = scf.if %inside -> (f32) {
            %e = tensor.extract %x[%j] : tensor<?xf32>
            scf.yield %e : f32
          } else {
            scf.yield %zero : f32
          }
          %t = arith.addf %s, %v : f32
          scf.yield %t : f32
        }
        tensor.yield %sum : f32
      } : tensor<?xf32>
      return %r : tensor<?xf32>
}
// -----
"builtin.module"() ({
  "func.func"() <{function_type = (tensor<2xf32>) -> tensor<2xf32>, sym_name = "main"}> ({
  ^bb0(%x: tensor<2xf32>):
    %0 = "arith.mulf"(%x, %x) <{fastmath = #arith.fastmath<none>}>
      : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
    %1 = "arith.subf"(%0, %x) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
    "func.return"(%1) : (tensor<2xf32>) -> ()
  }) : () -> ()
}) : () -> ()
// -----
func.func @main(%x: tensor<4xf32>) -> (tensor<8xf32>)  {
%e = tensor.empty() : tensor<8xf32>
%h = tensor.insert_slice %x into %e[0] [4] [1] : tensor<4xf32> into tensor<8xf32>
%j = tensor.concat dim(0) %x, %h : (tensor<4xf32>, tensor<8xf32>) -> tensor<12xf32>
%r = tensor.extract_slice %j[0] [8] [1] : tensor<12xf32> to tensor<8xf32>
  return %r : tensor<8xf32>
}
// -----
func.func @main(%x: !torch.vtensor<[4],f32>) -> (!torch.vtensor<[4],f32>)  {
%t = torch.copy.to_tensor %x : !torch.tensor<[4],f32>
      %u = torch.tensor_static_info_cast %t : !torch.tensor<[4],f32> to !torch.tensor
      %v = torch.aten.relu %u : !torch.tensor -> !torch.tensor
      %w = torch.tensor_static_info_cast %v : !torch.tensor to !torch.tensor<[4],f32>
      %r = torch.copy.to_vtensor %w : !torch.vtensor<[4],f32>
  return %r : !torch.vtensor<[4],f32>
}
// -----
func.func @main(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
      %0 = torch.constant.int 0
      %1 = torch.constant.int 1
      %two = torch.constant.float 2.0
      %n = torch.aten.size.int %x, %0 : !torch.vtensor<[?],f32>, !torch.int -> !torch.int
      %f = torch.aten.Float.Scalar %n : !torch.int -> !torch.float
      %ok = torch.aten.ge.float %f, %two : !torch.float, !torch.float -> !torch.bool
      torch.runtime.assert %ok, "too short"
      %half = torch.aten.div.float %f, %two : !torch.float, !torch.float -> !torch.float
      %up = torch.aten.ceil.float %half : !torch.float -> !torch.int
      %end = torch.aten.add %up, %1 : !torch.int, !torch.int -> !torch.number
      %part = torch.aten.slice.Tensor %x, %0, %0, %end, %1
        : !torch.vtensor<[?],f32>, !torch.int, !torch.int, !torch.number, !torch.int -> !torch.vtensor<[?],f32>
      %root = torch.aten.sqrt.int %n : !torch.int -> !torch.float
      %r = torch.aten.div.Scalar %part, %root : !torch.vtensor<[?],f32>, !torch.float -> !torch.vtensor<[?],f32>
      return %r : !torch.vtensor<[?],f32>
    }
// -----
"hal.executable"() <{sym_name = "d"}> ({
      "hal.executable.variant"() <{sym_name = "v"}> ({
        "hal.executable.export"() <{sym_name = "f"}> ({}, {}) : () -> ()
        "builtin.module"() ({
          "func.func"() <{function_type = () -> (), sym_name = "f"}> ({
            %c2 = "arith.constant"() <{value = 2 : index}> : () -> index
            %n = "hal.interface.constant.load"() <{ordinal = 0 : index}> : () -> index
            %0 = "hal.interface.binding.subspan"(%n) <{binding = 0 : index}> : (index) -> !flow.dispatch.tensor<readwrite:tensor<?xf32>>
            %a = "flow.dispatch.tensor.load"(%0, %n, %c2) <{static_offsets = array<i64: 0>, static_sizes = array<i64: -9223372036854775808>,
          static_strides = array<i64: 1>}> : (!flow.dispatch.tensor<readwrite:tensor<?xf32>>, index, index) -> tensor<?xf32>
            "flow.dispatch.tensor.store"(%a, %0, %n, %c2) <{static_offsets = array<i64: 3>, static_sizes = array<i64: -9223372036854775808>,
          static_strides = array<i64: 1>}>
              : (tensor<?xf32>, !flow.dispatch.tensor<readwrite:tensor<?xf32>>, index, index) -> ()
            "func.return"() : () -> ()
          }) : () -> ()
        }) : () -> ()
      }) : () -> ()
    }) : () -> ()
// -----
#map = affine_map<(d0)[s0] -> (-d0 * 2 + (s0 - 1) floordiv 3 + d0 mod 4 - s0 ceildiv 2)>
    func.func @main(%a: index, %b: index) -> (index, index, index) {
      %0 = affine.apply #map(%a)[%b]
      %1 = affine.min affine_map<(d0)[s0] -> (d0, s0 -1, 4)>(%a)[%b]
      %2 = affine.max affine_map<()[s0, s1] -> (s0, s1 * -2)>()[%a, %b]
      return %0, %1, %2 : index, index, index
    }
// -----
func.func @main(%x: tensor<4xi32>) -> (tensor<4xi32>)  {
%n = arith.trunci %x : tensor<4xi32> to tensor<4xi4>
      %r = linalg.copy {cast = #linalg.type_fn<cast_unsigned>}
        ins(%n : tensor<4xi4>) outs(%x : tensor<4xi32>) -> tensor<4xi32>
  return %r : tensor<4xi32>
}
// -----
func.func @main(%x0: !torch.vtensor<[4],si64>, %x1: !torch.vtensor<[4],si64>) -> (!torch.vtensor<[4],si64>)  {
%v0 = torch.constant.str "floor"
%r0 = torch.aten.div.Tensor_mode %x0, %x1, %v0 : !torch.vtensor<[4],si64>, !torch.vtensor<[4],si64>, !torch.str -> !torch.vtensor<[4],si64>
  return %r0 : !torch.vtensor<[4],si64>
}
// -----
func.func @main(%x: tensor<3x7xf32>, %l: tensor<3x7xi32>) -> (tensor<3x7xf32>, tensor<3x7xi32>)  {
%r, %s = tm_tensor.sort dimension(1) outs(%x, %l : tensor<3x7xf32>, tensor<3x7xi32>) {
      ^bb0(%a: f32, %b: f32, %c: i32, %d: i32):
        %t = arith.cmpf uge, %a, %b : f32
        tm_tensor.yield %t : i1
      } -> tensor<3x7xf32>, tensor<3x7xi32>
  return %r, %s : tensor<3x7xf32>, tensor<3x7xi32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.elemwise_unary {fun = #linalg.unary_fn<exp>}  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<4xi32>, %x1: tensor<4xi32>, %start: tensor<4xi32>) -> (tensor<4xi32>)  {
%r = linalg.elemwise_binary {fun = #linalg.binary_fn<max_signed>}  ins(%x0, %x1 : tensor<4xi32>, tensor<4xi32>) outs(%start : tensor<4xi32>) -> tensor<4xi32>
  return %r : tensor<4xi32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %x1: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.elementwise kind=#linalg.elementwise_kind<sub>  ins(%x0, %x1 : tensor<3x4xf32>, tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x: i32, %y: i32) -> (i32) {
%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
%c2 = arith.constant 2 : index
%c3 = arith.constant 3 : index
%c20 = arith.constant 20 : index
      %zero = arith.constant 0 : i32
      %r:2 = scf.while (%a = %x, %b = %y) : (i32, i32) -> (i32, i32) {
        %more = arith.cmpi ne, %b, %zero : i32
        scf.condition(%more) %b, %a : i32, i32
      } do {
      ^bb0(%b: i32, %a: i32):
        %rest = arith.remsi %a, %b : i32
        scf.yield %b, %rest : i32, i32
      }
      return %r#1 : i32
}
// -----
func.func @main(%x: tensor<3x7xf32>, %l: tensor<3x7xi32>) -> (tensor<3x7xf32>, tensor<3x7xi32>)  {
%e = tensor.empty() : tensor<3x7xf32>
      %f = tensor.empty() : tensor<3x7xi32>
      %r, %s = iree_linalg_ext.sort dimension(1) ins(%x, %l : tensor<3x7xf32>, tensor<3x7xi32>) outs(%e, %f : tensor<3x7xf32>, tensor<3x7xi32>) {
      ^bb0(%a: f32, %b: f32, %c: i32, %d: i32):
        %forward = arith.cmpf oge, %a, %b : f32
        %backward = arith.cmpf oge, %b, %a : f32
        %differ = arith.xori %forward, %backward : i1
        %tie = arith.cmpi slt, %c, %d : i32
        %t = arith.select %differ, %forward, %tie : i1
        iree_linalg_ext.yield %t : i1
      } -> tensor<3x7xf32>, tensor<3x7xi32>
  return %r, %s : tensor<3x7xf32>, tensor<3x7xi32>
}
// -----
func.func @main(%x: tensor<?xf32>, %size: index) -> (tensor<?x?xf32>, tensor<?xf32>) {
      %c0 = arith.constant 0 : index
      %nine = arith.constant 9.0 : f32
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %count = arith.ceildivui %n, %size : index
      %e = tensor.empty(%count, %size) : tensor<?x?xf32>
      %p = linalg.pack %x padding_value(%nine : f32) inner_dims_pos = [0] inner_tiles = [%size]
        into %e : tensor<?xf32> -> tensor<?x?xf32>
      %u = linalg.unpack %p inner_dims_pos = [0] inner_tiles = [%size]
        into %x : tensor<?x?xf32> -> tensor<?xf32>
      return %p, %u : tensor<?x?xf32>, tensor<?xf32>
    }
// -----
func.func @main(%x: tensor<?xf32>, %k: index) -> (tensor<?x2xf32>, tensor<?xf32>, tensor<?xf32>, tensor<?xi64>, tensor<?xf32>) {
      %c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      %one = arith.constant 1.0 : f32
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %half = arith.divui %n, %c2 : index
      %a = tensor.expand_shape %x [[0, 1]]  : tensor<?xf32> into tensor<?x2xf32>
      %b = tensor.extract_slice %x[%half] [%k] [1] : tensor<?xf32> to tensor<?xf32>
      %c = tensor.pad %x low[%k] high[%half] {
      ^bb0(%i: index):
        tensor.yield %one : f32
      } : tensor<?xf32> to tensor<?xf32>
      %d = tensor.generate %k {
      ^bb0(%i: index):
        %square = arith.muli %i, %i : index
        %v = arith.index_cast %square : index to i64
        tensor.yield %v : i64
      } : tensor<?xi64>
      %e = tensor.insert_slice %b into %x[0] [%k] [2] : tensor<?xf32> into tensor<?xf32>
      return %a, %b, %c, %d, %e : tensor<?x2xf32>, tensor<?xf32>, tensor<?xf32>, tensor<?xi64>, tensor<?xf32>
    }
// -----
func.func @main(%x: tensor<5x7xf32>, %nine: f32) -> (tensor<2x3x4x2xf32>, tensor<5x7xf32>)  {
      %e = tensor.empty() : tensor<2x3x4x2xf32>
      %p = tensor.pack %x padding_value(%nine : f32) outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [4, 2] into %e : tensor<5x7xf32> -> tensor<2x3x4x2xf32>
      %f = tensor.empty() : tensor<5x7xf32>
      %u = tensor.unpack %p outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [4, 2] into %f : tensor<2x3x4x2xf32> -> tensor<5x7xf32>
  return %p, %u : tensor<2x3x4x2xf32>, tensor<5x7xf32>
}
// -----
hal.executable public @d {
      hal.executable.variant public @v target(<"llvm-cpu", "embedded-elf-x86_64", {cpu = ""}>) {
        hal.executable.export public @f ordinal(0) layout(#hal.pipeline.layout<bindings = []>) {
        ^bb0(%device: !hal.device):
          %x, %y, %z = flow.dispatch.workgroup_count_from_slice
          hal.return %x, %y, %z : index, index, index
        }
        builtin.module {
          func.func @f() {
            %c0 = arith.constant 0 : index
      %low = hal.interface.constant.load layout(<constants = 2, bindings = []>) ordinal(0) : i32
      %size = arith.index_castui %low : i32 to index
      %known = util.assume.int %size<umin = 0, umax = 9007199254740991> : index
      %n = iree_tensor_ext.dispatch.workload.ordinal %known, 0 : index
      %1 = hal.interface.binding.subspan binding(1) offset(%c0) : !iree_tensor_ext.dispatch.tensor<writeonly:tensor<?xf32>>{%n}
      %0 = hal.interface.binding.subspan binding(0) offset(%c0) : !iree_tensor_ext.dispatch.tensor<readonly:tensor<?xf32>>{%n}
      %a = iree_tensor_ext.dispatch.tensor.load %0, offsets = [0], sizes = [%n], strides = [1] : !iree_tensor_ext.dispatch.tensor<readonly:tensor<?xf32>>{%n} -> tensor<?xf32>
      %d = arith.negf %a : tensor<?xf32>
      iree_tensor_ext.dispatch.tensor.store %d, %1, offsets = [0], sizes = [%n], strides = [1] : tensor<?xf32> -> !iree_tensor_ext.dispatch.tensor<writeonly:tensor<?xf32>>{%n}
            return
          }
        }
      }
    }
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.abs  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.log  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.exp  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.erf  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.tanh  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.sqrt  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.negf  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.ceil  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.floor  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.round  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.rsqrt  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
// -----
func.func @main(%x0: tensor<3x4xf32>, %start: tensor<3x4xf32>) -> (tensor<3x4xf32>)  {
%r = linalg.square  ins(%x0 : tensor<3x4xf32>) outs(%start : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
