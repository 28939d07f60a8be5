"""Attention whose two products are exact sums of integers, step for step as the kernel takes them.

Each query, key and value gets symmetric codes and a scale of its own. A value's scale goes into
its weights, which are quantized for each query and block of keys. So a query's result owes
nothing, not even a rounding, to other queries or to the keys that are hidden from it.
"""

import math
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array
from qfuse.ops.functions import F, fma

KEY_BLOCK = 128


class Limits(NamedTuple):
    """The largest codes. No sum of their products passes an int32."""

    key: int
    value: int
    weight: int


def limits(bits: int, key_size: int) -> Limits:
    key = min(math.isqrt((2**31 - 1) // max(key_size, 1)), 2 ** (bits - 1) - 1)
    return Limits(key, 127, 255) if bits == 8 else Limits(key, 2047, 8191)


def rough_exp(x: Array) -> Array:
    """Within 2e-4 of `e ** x` for x up to 0, and 0 rather than less than 2 ** -64."""
    x, log2_e, rounder = np.maximum(x, F(-44.4)), F(1.44269504), F(1.5 * 2**23)
    power = fma(x, log2_e, rounder) - rounder
    rest = fma(x, log2_e, -power)
    cubic = fma(fma(fma(F(0.05500893), rest, F(0.24221098)), rest, F(0.69328293)), rest, F(1))
    return np.where(power == -64, F(0), np.ldexp(cubic, np.nan_to_num(power).astype(np.int32)))


def _quantize(x: Array, limit: int) -> tuple[Array, Array]:
    """Each row's codes, as doubles, and its scale, which is NaN unless the row is finite."""
    peak = np.abs(x).max(-1, keepdims=True, initial=1e-30)
    peak = peak + (peak - peak)
    return np.rint(x * (F(limit) / peak)).astype(np.float64), peak / F(limit)


def integer_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    scale: float,
    causal: bool,
    bits: int,
) -> Array:
    """Softmax goes through the blocks with a running peak, and rescales what it has so far."""
    most = limits(bits, key.shape[-1])
    query, query_scale = _quantize(query, most.key)
    key, key_scale = (x.swapaxes(-1, -2) for x in _quantize(key, most.key))
    value, value_scale = _quantize(value, most.value)
    value_scale = value_scale.swapaxes(-1, -2)
    scores = (query @ key).astype(F) * key_scale * (query_scale * F(scale))
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, F(-np.inf))
    peak = np.full_like(query_scale, np.finfo(F).min)
    total, result = np.zeros_like(peak), np.zeros((*peak.shape[:-1], value.shape[-1]), F)
    for start in range(0, scores.shape[-1], KEY_BLOCK):
        block = slice(start, start + KEY_BLOCK)
        earlier, peak = peak, np.maximum(peak, scores[..., block].max(-1, keepdims=True))
        decay, weights = rough_exp(earlier - peak), rough_exp(scores[..., block] - peak)
        total = np.concatenate([total * decay, weights], -1).cumsum(-1, F)[..., -1:]
        codes, step = _quantize(weights * value_scale[..., block], most.weight)
        result = result * decay + (codes @ value[..., block, :]).astype(F) * step
    taint = ((key_scale + value_scale) * F(0)).sum(-1, keepdims=True)
    return np.asarray(result * (F(1) / np.maximum(total + taint, F(1))))
