"""MLIR programs that keep state from call to call."""

CONTROL = """
util.global private mutable @log : tensor<2x?xf32>
util.global private mutable @steps : i32
util.global private @first : f32
util.initializer {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c20 = arith.constant 20 : index
  scf.for %i = %c0 to %c20 step %c1 { func.call @step() : () -> () }
  %half = arith.constant 0.5 : f32
  util.global.store %half, @first : f32
  %start = tensor.splat %half : tensor<2x1xf32>
  %any = tensor.cast %start : tensor<2x1xf32> to tensor<2x?xf32>
  util.global.store %any, @log : tensor<2x?xf32>
  util.return
}
func.func private @step() {
  %one = arith.constant 1 : i32
  %old = util.global.load @steps : i32
  %new = arith.addi %old, %one : i32
  util.global.store %new, @steps : i32
  return
}
func.func @main(%x: tensor<2x1xf32>, %n: index, %limit: i32) -> (tensor<2x?xf32>, i32, f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  scf.for %i = %c0 to %n step %c1 {
    %rest = arith.remui %i, %c2 : index
    %even = arith.cmpi eq, %rest, %c0 : index
    scf.if %even {
      %old = util.global.load @log : tensor<2x?xf32>
      %new = tensor.concat dim(1) %old, %x : (tensor<2x?xf32>, tensor<2x1xf32>) -> tensor<2x?xf32>
      util.global.store %new, @log : tensor<2x?xf32>
    } else {
      func.call @step() : () -> ()
    }
  }
  scf.while : () -> () {
    func.call @step() : () -> ()
    %steps = util.global.load @steps : i32
    %more = arith.cmpi slt, %steps, %limit : i32
    scf.condition(%more)
  } do {
    func.call @step() : () -> ()
    scf.yield
  }
  %log = util.global.load @log : tensor<2x?xf32>
  %steps = util.global.load @steps : i32
  %first = util.global.load @first : f32
  return %log, %steps, %first : tensor<2x?xf32>, i32, f32
}"""


OVERWRITING = """!v = !torch.vtensor<[?],f32>
!m = !torch.tensor<[?],f32>
func.func private @scale(%sum: !m, %x: !v) {
  %old = torch.copy.to_vtensor %sum : !v
  %new = torch.aten.mul.Tensor %old, %x : !v, !v -> !v
  torch.overwrite.tensor.contents %new overwrites %sum : !v, !m
  return
}
func.func @main(%arg0: !m, %arg1: !v) -> (!v, !v) {
  %before = torch.copy.to_vtensor %arg0 : !v
  func.call @scale(%arg0, %arg1) : (!m, !v) -> ()
  %after = torch.copy.to_vtensor %arg0 : !v
  return %before, %after : !v, !v
}
func.func @other(%arg0: !torch.tensor<[],si64>, %arg1: !torch.vtensor<[],si64>) {
  torch.overwrite.tensor.contents %arg1 overwrites %arg0 : !torch.vtensor<[],si64>, !torch.tensor
  return
}"""


LENGTH = 64
SPELLINGS = {
    "insert_slice": """
        %new = tensor.insert_slice %x into %old[0, %at, 0] [2, 1, 3] [1, 1, 1] : !x into !c""",
    "insert_slice twice, with a read between": """
        %one = tensor.insert_slice %x into %old[0, 5, 0] [2, 1, 3] [1, 1, 1] : !x into !c
        %part = tensor.extract_slice %one[0, 5, 0] [2, 1, 3] [1, 1, 1] : !c to !x
        %new = tensor.insert_slice %part into %one[0, %at, 0] [2, 1, 3] [1, 1, 1] : !x into !c""",
    "insert_slice in a loop": """
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %n = tensor.dim %any, %c0 : tensor<?x1x3x$>
        %new = scf.for %i = %c0 to %n step %c1 iter_args(%a = %old) -> !c {
          %row = tensor.extract_slice %x[%i, 0, 0] [1, 1, 3] [1, 1, 1] : !x to tensor<3x$>
          %b = tensor.insert_slice %row into %a[%i, %at, 0] [1, 1, 3] [1, 1, 1]
            : tensor<3x$> into !c
          scf.yield %b : !c
        }""",
    "flow.tensor.update": """
        %two = arith.constant 2 : index
        %three = arith.constant 3 : index
        %flat = flow.tensor.reshape %any : tensor<?x1x3x$>{%two} -> tensor<?x3x$>{%two}
        %rows = flow.tensor.slice %flat[%first, %first for %two, %three]
          : tensor<?x3x$>{%two} -> tensor<2x3x$>
        %part = flow.tensor.reshape %rows : tensor<2x3x$> -> !x
        %new = flow.tensor.update %part, %old[%first, %at, %first] : !x -> %old as !c""",
    "slice_scatter": """
        %tail = torch.aten.slice.Tensor %told, %zero, %zero, %end, %one : !T, !i, !i, !i, !i -> !T
        %stop = torch.aten.add.int %int, %one : !i, !i -> !i
        %part = torch.aten.slice_scatter %tail, %tx, %one, %int, %stop, %one
          : !T, !T, !i, !i, !i, !i -> !T
        %tnew = torch.aten.slice_scatter %told, %part, %zero, %zero, %end, %one
          : !T, !T, !i, !i, !i, !i -> !T
        %new = torch_c.to_builtin_tensor %tnew : !T -> !c""",
    "index_put": """
        %list = torch.prim.ListConstruct %none, %tat : (!torch.none, !T) -> !torch.list<any>
        %tnew = torch.aten.index_put %told, %list, %tx, %false
          : !T, !torch.list<any>, !T, !torch.bool -> !T
        %new = torch_c.to_builtin_tensor %tnew : !T -> !c""",
    "index_put through views": """
        %three = torch.constant.int 3
        %length = torch.constant.int 64
        %rest = torch.constant.int -1
        %flat = torch.prim.ListConstruct %rest, %three : (!i, !i) -> !torch.list<int>
        %whole = torch.prim.ListConstruct %rest, %length, %three : (!i, !i, !i) -> !torch.list<int>
        %starts = torch.vtensor.literal(dense<[[0], [64]]> : tensor<2x1xsi64>) : !T
        %places = torch.aten.add.Tensor %starts, %tat, %one : !T, !T, !i -> !T
        %list = torch.prim.ListConstruct %places : (!T) -> !torch.list<any>
        %rows = torch.aten.view %told, %flat : !T, !torch.list<int> -> !T
        %put = torch.aten.index_put %rows, %list, %tx, %false
          : !T, !torch.list<any>, !T, !torch.bool -> !T
        %tnew = torch.aten.view %put, %whole : !T, !torch.list<int> -> !T
        %new = torch_c.to_builtin_tensor %tnew : !T -> !c""",
    "concat": "%new = tensor.concat dim(1) %old, %x : (!c, !x) -> !c",
    "concat in a loop": """
        %c0 = arith.constant 0 : index
        %c2 = arith.constant 2 : index
        %n = tensor.dim %any, %c0 : tensor<?x1x3x$>
        %new = scf.for %i = %c0 to %n step %c2 iter_args(%a = %old) -> !c {
          %b = tensor.concat dim(1) %a, %x : (!c, !x) -> !c
          scf.yield %b : !c
        }""",
    "cat": """
        %list = torch.prim.ListConstruct %told, %tx : (!T, !T) -> !torch.list<vtensor>
        %tnew = torch.aten.cat %list, %one : !torch.list<vtensor>, !i -> !T
        %new = torch_c.to_builtin_tensor %tnew : !T -> !c""",
}  # fmt: skip
PROGRAM = """!x = tensor<2x1x3x$>
!c = tensor<2xLENGTHx3x$>
!T = !torch.vtensor
!i = !torch.int
util.global private mutable @cache : !c = dense<1.0> : tensor<2x64x3x$>
func.func @read() -> !c {
  %cache = util.global.load @cache : !c
  return %cache : !c
}
func.func @main(%any: tensor<?x1x3x$>, %ats: tensor<1xi64>) {
  %x = tensor.cast %any : tensor<?x1x3x$> to !x
  %first = arith.constant 0 : index
  %wide = tensor.extract %ats[%first] : tensor<1xi64>
  %at = arith.index_cast %wide : i64 to index
  %old = util.global.load @cache : !c
  %told = torch_c.from_builtin_tensor %old : !c -> !T
  %tx = torch_c.from_builtin_tensor %x : !x -> !T
  %tat = torch_c.from_builtin_tensor %ats : tensor<1xi64> -> !T
  %int = torch.aten.item %tat : !T -> !i
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %end = torch.constant.int 9223372036854775807
  %none = torch.constant.none
  %false = torch.constant.bool false
  BODY
  util.global.store %new, @cache : !c
  return
}"""


def program(spelling, element):
    text = PROGRAM.replace("BODY", SPELLINGS[spelling]).replace("$", element)
    return text.replace("LENGTH", "?" if spelling.startswith(("cat", "concat")) else str(LENGTH))
