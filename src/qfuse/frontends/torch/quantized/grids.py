"""The values that a quantized activation can take, and the operator that rounds to them."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch

from qfuse.errors import QfuseError
from qfuse.frontends.torch.builder import TRANSLATIONS, Builder
from qfuse.ir import QuantParams, Value
from qfuse.ops.codes import dequantize

ROUNDS = ContextVar("rounds", default=True)
# What turns each type's codes into uint8.
_OFFSETS = {torch.uint8: 0, torch.quint8: 0, torch.int8: 128, torch.qint8: 128}


class Grid(NamedTuple):
    """The uint8 codes from `low` to `high`. The source's own codes are less by `offset`."""

    scale: float
    zero_point: int
    offset: int = 0
    low: int = 0
    high: int = 255

    @classmethod
    def of(cls, scale: Any, zero_point: Any, dtype: torch.dtype, *limits: int) -> Grid:
        if dtype not in _OFFSETS:
            raise QfuseError(
                f"The model quantizes an activation to {dtype}. Only int8 and uint8 can be "
                "imported: quantize the float model with qfuse.quantize instead."
            )
        offset = _OFFSETS[dtype]
        return cls(1.0, 0, offset, *(limit + offset for limit in limits)).moved(scale, zero_point)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> Grid:
        return cls.of(tensor.q_scale(), tensor.q_zero_point(), tensor.dtype)

    def moved(self, scale: Any, zero_point: Any) -> Grid:
        """The same type of codes with another scale, and zero point in the source's terms."""
        if not (isinstance(scale, int | float) and isinstance(zero_point, int)):
            raise QfuseError(
                "The model chooses a scale while it runs (dynamic quantization), and only fixed "
                "ones can be imported. Quantize the float model with qfuse.quantize instead."
            )
        if not (1e-37 < scale < 1e37 and 0 <= zero_point + self.offset <= 255):
            raise QfuseError(
                f"The model has the scale {scale} with the zero point {zero_point}, which no "
                "8-bit tensor can have. Calibrate it again."
            )
        return self._replace(scale=float(scale), zero_point=zero_point + self.offset)

    def snap(self, x: torch.Tensor) -> torch.Tensor:
        """The nearest values on the grid, as floats."""
        if not ROUNDS.get():
            return x.clone(memory_format=torch.contiguous_format)
        snapped: torch.Tensor = _snap(x, self.scale, self.zero_point, self.low, self.high)
        return snapped

    def codes(self, snapped: torch.Tensor) -> torch.Tensor:
        codes = (snapped / self.scale).round() + (self.zero_point - self.offset)
        return codes.to(torch.int8 if self.offset else torch.uint8)

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        return self.snap((codes.float() - (self.zero_point - self.offset)) * self.scale)


@torch.library.custom_op("qfuse::snap", mutates_args=())
def _snap(x: torch.Tensor, scale: float, zero_point: int, low: int, high: int) -> torch.Tensor:
    step = torch.tensor(scale, dtype=torch.float32)
    steps = (x.float() * (1 / step)).round().clamp(low - zero_point, high - zero_point)
    return (steps * step).to(x.dtype).contiguous()


@_snap.register_fake
def _(x: torch.Tensor, scale: float, zero_point: int, low: int, high: int) -> torch.Tensor:
    return x.new_empty(x.shape)


def _translate(b: Builder, x: Value, scale: float, zero_point: int, low: int, high: int) -> Value:
    """A reduced range is a clamp of the codes, which their producer can later take in."""
    quant = QuantParams(scale, zero_point)
    x = b.op("dequantize", b.op("quantize", x, quant=quant))
    if (low, high) == (0, 255):
        return x
    bounds = dequantize(np.array([low, high], np.uint8), quant).tolist()
    return b.op("dequantize", b.op("quantize", b.op("clamp", x, clamp=tuple(bounds)), quant=quant))


TRANSLATIONS["qfuse.snap"] = _translate
