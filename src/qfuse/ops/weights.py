"""What integer kernels need to know of int8 weights to be exact."""

import numpy as np

from qfuse.ir import Array
from qfuse.ir.quant import ACTIVATION_TYPES, QuantType

# AVX2's fastest loop adds two products in a saturating int16, and 255 * 128 still fits.
PAIR_LIMIT = 128
_CACHED_BYTES = 1 << 15  # Larger temporaries would cost a page fault for every page.


def as_rows(weight: Array) -> Array:
    """One row per output channel, in the order of summation: input channels run fastest."""
    return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)


def from_rows(rows: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `as_rows`."""
    return np.ascontiguousarray(np.moveaxis(rows.reshape(shape[0], *shape[2:], shape[1]), -1, 1))


def pair_peaks(rows: Array) -> Array:
    """For each row, the largest magnitude of the sum of elements `2i` and `2i + 1`."""
    paired = rows.shape[1] // 2 * 2
    peaks = np.empty(len(rows), np.int16 if rows.dtype == np.int8 else rows.dtype)
    block = max(_CACHED_BYTES // max(paired, 1), 1)
    for start in range(0, len(rows), block):
        part = rows[start : start + block, :paired].astype(peaks.dtype)
        peaks[start : start + block] = np.abs(part[:, ::2] + part[:, 1::2]).max(1, initial=0)
    return peaks


def largest_sum(codes: Array, factors: QuantType = ACTIVATION_TYPES[8]) -> int:
    """A bound on any output's sum of `(code - zero point) * weight`. It must fit an int32."""
    magnitudes = np.abs(codes.reshape(len(codes), -1).astype(np.int16))
    return factors.steps * int(magnitudes.sum(axis=1, dtype=np.int64).max(initial=0))
