"""For each operator, the rule that picks its kernels, packs its weights and cuts its work."""

from qfuse.runtime.kernels import convolution, elementwise, matrix, movement, pooling, rows

__all__ = ["convolution", "elementwise", "matrix", "movement", "pooling", "rows"]
