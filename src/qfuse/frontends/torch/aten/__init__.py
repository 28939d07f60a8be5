"""Translations of ATen operators, a file per family. Importing them fills the table."""

from qfuse.frontends.torch.aten import (
    arithmetic,
    convolution,
    creation,
    indexing,
    matrix,
    movement,
    normalization,
    pooling,
    ragged,
    recurrent,
    reduction,
)

__all__ = [
    "arithmetic", "convolution", "creation", "indexing", "matrix", "movement", "normalization",
    "pooling", "ragged", "recurrent", "reduction",
]  # fmt: skip
