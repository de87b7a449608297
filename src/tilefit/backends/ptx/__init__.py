"""CUDA: PTX text, and the figures that ptxas gives for it."""
