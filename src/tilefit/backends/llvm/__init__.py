"""What the CPU, PTX and AMDGPU back ends share: writing LLVM text, and running LLVM on it."""
