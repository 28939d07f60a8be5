"""Quantized weights as PyTorch's tensors."""

import torch

from qfuse.frontends.quantized import weights
from qfuse.ir import Array


class Weights(weights.Weights):
    def add(self, codes: Array, scales: Array, zero_points: Array, axis: int = 0) -> torch.Tensor:
        return torch.from_numpy(self.floats(codes, scales, zero_points, axis))
