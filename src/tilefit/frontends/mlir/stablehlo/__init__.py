"""StableHLO and CHLO, which JAX and TensorFlow print."""
