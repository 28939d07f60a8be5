"""For each operator, the rule that picks its kernels and packs its weights."""

from qfuse.runtime.kernels import (
    cache,
    convolution,
    elementwise,
    matrix,
    movement,
    pooling,
    ragged,
    recurrent,
    rows,
    sampling,
    selection,
)

__all__ = [
    "cache", "convolution", "elementwise", "matrix", "movement", "pooling", "ragged", "recurrent",
    "rows", "sampling", "selection",
]  # fmt: skip
