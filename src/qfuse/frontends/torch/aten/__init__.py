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
    reduction,
)

__all__ = [
    "arithmetic", "convolution", "creation", "indexing", "matrix", "movement", "normalization",
    "pooling", "reduction",
]  # fmt: skip
