"""Between codes and real numbers, in the float32 order of operations that kernels follow."""

import numpy as np

from qfuse.ir import Array, ChannelQuantParams, QuantParams, QuantType, Value


def inverse(quant: QuantParams) -> np.float32:
    return np.float32(1) / np.float32(quant.scale)


def round_to_codes(steps: Array, zero_point: int | Array, codes: QuantType) -> Array:
    """Rounds ties to even and saturates. NaN becomes the highest code."""
    rounded = np.fmax(np.fmin(np.rint(steps) + zero_point, codes.max), codes.min)
    return np.asarray(rounded, codes.dtype)


def quantize(x: Array, quant: QuantParams) -> Array:
    return round_to_codes(np.asarray(x, np.float32) * inverse(quant), quant.zero_point, quant.type)


def centred(codes: Array, quant: QuantParams) -> Array:
    return codes.astype(np.int32) - quant.zero_point


def dequantize(codes: Array, quant: QuantParams | ChannelQuantParams) -> Array:
    if isinstance(quant, ChannelQuantParams):
        return codes.astype(np.float32) * quant.scales.reshape(-1, *[1] * (codes.ndim - 1))
    return np.asarray(centred(codes, quant).astype(np.float32) * np.float32(quant.scale))


def real(value: Value | None, array: Array) -> Array:
    """The numbers that an operand's array stands for."""
    return array if value is None or value.quant is None else dequantize(array, value.quant)


def store(value: Value, array: Array) -> Array:
    """Real numbers as the array of an output."""
    if isinstance(value.quant, QuantParams):
        return quantize(array, value.quant)
    return np.asarray(array, value.dtype)


def quant_of(value: Value | None) -> QuantParams | None:
    """The scale and zero point, if the value is an activation's codes."""
    return value.quant if value is not None and isinstance(value.quant, QuantParams) else None
