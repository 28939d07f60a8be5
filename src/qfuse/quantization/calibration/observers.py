"""Streaming statistics of a float value, in memory that does not grow with the data."""

from __future__ import annotations

import math

import numpy as np

from qfuse.ir import Array

# A bin is the leading bits of a float32: its sign, its exponent and 5 more. So every bin is at
# most 3% wide whatever the range, and nothing is ever binned anew.
BIN_BITS = 14
_FIRST = np.arange(2**BIN_BITS, dtype=np.uint32) << np.uint32(32 - BIN_BITS)
BIN_CENTRES = (_FIRST + np.uint32(1 << (31 - BIN_BITS))).view(np.float32)
# Of a larger array, the histogram takes evenly spread elements, and the two extremes.
MAX_COUNTED = 2**15


class Observer:
    """The extremes and the histogram of all elements seen.

    With `axis`, the extremes are those of each channel along it. `peaks` sums each sample's largest
    magnitude in each channel, `peak_squares` their squares, and `elements` counts a channel's.
    """

    def __init__(self, axis: int | None = None) -> None:
        self.axis = axis
        self.lows: Array = np.asarray(np.inf, np.float32)
        self.highs: Array = np.asarray(-np.inf, np.float32)
        self.peaks: Array = np.zeros(())
        self.peak_squares: Array = np.zeros(())
        self.samples = self.elements = 0
        self.counts = np.zeros(2**BIN_BITS)

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def usable(self) -> bool:
        """Whether it saw something, and nothing but finite numbers."""
        return math.isfinite(self.low) and math.isfinite(self.high)

    def update(self, array: Array) -> None:
        if array.size == 0:
            return
        by_sample = array[None] if not self.axis else array
        kept = (0, None if self.axis is None else self.axis or 1)
        others = tuple(axis for axis in range(by_sample.ndim) if axis not in kept)
        lows, highs = by_sample.min(others), by_sample.max(others)
        self.lows = np.minimum(self.lows, lows.min(0))
        self.highs = np.maximum(self.highs, highs.max(0))
        peaks = np.maximum(highs, -lows).astype(np.float64)
        self.peaks = self.peaks + peaks.sum(0)
        self.peak_squares = self.peak_squares + np.square(peaks).sum(0)
        self.samples += len(lows)
        self.elements += array.size // self.lows.size
        stride = spread_stride(array.size, MAX_COUNTED)
        counts = np.bincount(_bins(array.ravel("K")[::stride]), minlength=len(self.counts))
        self.counts += stride * counts
        if stride > 1:
            ends = _bins(np.array([lows.min(), highs.max()]))
            self.counts[ends] += counts[ends] == 0

    def scaled(self, factors: Array) -> Observer:
        """The extremes after each channel is multiplied by its factor."""
        return self.spanning(self.lows * factors, self.highs * factors)

    def spanning(self, lows: Array, highs: Array) -> Observer:
        """As if the same samples had had other extremes. It has no histogram."""
        result = Observer(self.axis)
        result.lows, result.highs, result.samples = lows, highs, self.samples
        return result

    def histogram(self) -> tuple[Array, Array]:
        """The occupied bins' centres and their counts."""
        used = np.flatnonzero(self.counts)
        return np.clip(BIN_CENTRES[used].astype(np.float64), self.low, self.high), self.counts[used]


def _bins(values: Array) -> Array:
    return values.view(np.uint32) >> np.uint32(32 - BIN_BITS)


def spread_stride(size: int, most: int) -> int:
    """A step that takes at most `most` elements, and falls in with no axis of the array."""
    stride = -(-size // most)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
