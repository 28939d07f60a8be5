"""For each operator, the rule that picks its kernels and packs its weights."""

from qfuse.runtime.kernels import (
    convolution,
    elementwise,
    matrix,
    movement,
    pooling,
    ragged,
    recurrent,
    rows,
)

__all__ = [
    "convolution",
    "elementwise",
    "matrix",
    "movement",
    "pooling",
    "ragged",
    "recurrent",
    "rows",
]
