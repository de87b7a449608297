"""TOSA 1.0 in terms of the op library. Its loops and branches are among StableHLO's."""

from tilefit.frontends.mlir.tosa import elementwise, layers, movement

__all__ = ["elementwise", "layers", "movement"]
