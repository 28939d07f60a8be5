"""Translations of ATen operators, a file per family. Importing them fills the table."""

from qfuse.frontends.torch.aten import (
    arithmetic,
    complex_arithmetic,
    convolution,
    creation,
    fourier,
    indexing,
    matrix,
    movement,
    normalization,
    ordering,
    pooling,
    ragged,
    recurrent,
    reduction,
    sampling,
    scattering,
    strided,
)

__all__ = [
    "arithmetic", "complex_arithmetic", "convolution", "creation", "fourier", "indexing", "matrix",
    "movement", "normalization", "ordering", "pooling", "ragged", "recurrent", "reduction",
    "sampling", "scattering", "strided",
]  # fmt: skip
