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
# Of a larger array, the histogram takes evenly spread elements. The extremes are always exact.
MAX_COUNTED = 2**16


class Observer:
    """The extremes and the histogram of all finite elements seen.

    With `axis`, it also has the extremes of each channel along it.
    """

    def __init__(self, axis: int | None = None) -> None:
        self.axis = axis
        self.lows: Array = np.asarray(np.inf, np.float32)
        self.highs: Array = np.asarray(-np.inf, np.float32)
        self.counts = np.zeros(2**BIN_BITS)

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def empty(self) -> bool:
        return self.low > self.high

    def update(self, array: Array) -> None:
        if array.size == 0:
            return
        others = tuple(axis for axis in range(array.ndim) if axis != self.axis)
        lows, highs = array.min(others), array.max(others)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            finite = np.isfinite(array)
            lows = array.min(others, initial=np.inf, where=finite)
            highs = array.max(others, initial=-np.inf, where=finite)
        self.lows, self.highs = np.minimum(self.lows, lows), np.maximum(self.highs, highs)
        stride = spread_stride(array.size, MAX_COUNTED)
        bits = array.ravel("K")[::stride].view(np.uint32) >> np.uint32(32 - BIN_BITS)
        self.counts += stride * np.bincount(bits, minlength=len(self.counts))

    def merged(self, other: Observer) -> Observer:
        """What one observer of both streams would hold."""
        both = Observer(self.axis)
        both.lows, both.highs = (
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
        )
        both.counts = self.counts + other.counts
        return both

    def histogram(self) -> tuple[Array, Array]:
        """The occupied bins' centres, ascending, and their counts."""
        used = np.flatnonzero(self.counts)
        used = used[np.isfinite(BIN_CENTRES[used])]
        used = used[np.argsort(BIN_CENTRES[used])]
        centres = np.clip(BIN_CENTRES[used].astype(np.float64), self.low, self.high)
        return centres, self.counts[used]


def spread_stride(size: int, most: int) -> int:
    """A step that takes at most `most` elements, and falls in with no axis of the array."""
    stride = -(-size // most)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
