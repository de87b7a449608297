func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = arith.mulf %x, %x : tensor<3xf32>
  return %y : tensor<3xf32>
}
