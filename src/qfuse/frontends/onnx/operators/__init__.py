"""The translations of ONNX's operators, by family. Importing one registers it."""

from qfuse.frontends.onnx.operators import (
    arithmetic,
    attention,
    blocks,
    control,
    convolution,
    creation,
    fourier,
    fused,
    indexing,
    matrix,
    movement,
    normalization,
    pooling,
    quantized,
    recurrent,
    reduction,
    sampling,
    sequences,
)

__all__ = [
    "arithmetic", "attention", "blocks", "control", "convolution", "creation", "fourier",
    "fused", "indexing", "matrix", "movement", "normalization", "pooling", "quantized",
    "recurrent", "reduction", "sampling", "sequences",
]  # fmt: skip
