"""What the CUDA and ROCm back ends share: one emitter of LLVM text."""
