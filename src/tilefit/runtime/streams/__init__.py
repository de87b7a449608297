"""What CUDA and ROCm share: work goes to a stream, and memory has addresses."""
