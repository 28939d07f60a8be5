"""Each float input's range in calibration, and the warning of an input that is far from it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qfuse import _native
from qfuse.errors import QfuseError, warn
from qfuse.ir import Array

KEY = "qfuse.input_ranges"
# An input is far outside if it passes an end of the range by this many times the range's width.
_WIDTHS = 2
# One channel has shown fewer values than the whole, so it must pass its own range by more.
_CHANNEL_WIDTHS = 8
# A longer axis holds positions, and not different quantities.
_MOST_CHANNELS = 1024
# An input is far too small if it spans this share of what the narrowest calibration sample did.
_SHRUNK = 1 / 32
# Fewer values than this say little about the width.
_FEW_VALUES = 64
# A channel is constant if it had one value in at least so many rows.
_CONSTANT_ROWS = 16
# It may then pass the whole input's range by this share of the width, if all share their unit.
_CONSTANT_WIDTHS = 1 / 4
# Otherwise it may move by this share of its value, unless it may be a flag.
_CONSTANT_SLACK, _FLAG_LIMITS = 1e-4, (-1 / 16, 17 / 16)
# An additive mask holds zero, and this or less.
_MASKED = -1e4
_LARGEST = 3.4e38


class _ChannelObserver:
    """The range at each index of one axis, and how often the value there changes."""

    def __init__(self, axis: int, size: int, may_be_time: bool) -> None:
        self.axis, self.size, self._rows, self._may_be_time = axis, size, 0, may_be_time
        self._lows, self._highs = np.full(size, np.inf), np.full(size, -np.inf)
        self._changes, self._last = np.zeros(size, np.int64), np.zeros(size, np.float32)

    def observe(self, array: Array) -> None:
        rows = np.moveaxis(array, self.axis, 0).reshape(self.size, -1)
        self._lows = np.minimum(self._lows, rows.min(1))
        self._highs = np.maximum(self._highs, rows.max(1))
        self._changes += (rows[:, 1:] != rows[:, :-1]).sum(1) + (rows[:, 0] != self._last)
        self._last, self._rows = rows[:, -1].copy(), self._rows + rows.shape[1]

    @np.errstate(invalid="ignore")
    def narrow(self, width: float) -> list[list[float]]:
        """The index and the range of each channel that limits for the whole would not guard."""
        # A flag or a sparse count has not shown its range.
        varies = self._changes >= max(self._rows, _FEW_VALUES) / 2
        narrow = _CHANNEL_WIDTHS * (self._highs - self._lows) < _WIDTHS * width
        indices = np.flatnonzero(varies & narrow).tolist()
        return [[index, float(self._lows[index]), float(self._highs[index])] for index in indices]

    def guarded(self, low: float, high: float) -> list[list[float]]:
        """The narrow channels, and the constant ones with how far each may go down and up.

        Beside narrow ones, a channel has a scale of its own, and a constant one's is a guess.
        Zeros at the end of a sequence are padding, and no channels.
        """
        narrow, margin = self.narrow(high - low), _CONSTANT_WIDTHS * (high - low)
        if self._rows < _CONSTANT_ROWS or not 0 < margin < _LARGEST / 8:
            return narrow
        constant, blank = [], (self._lows == 0) & (self._highs == 0)
        for index in np.flatnonzero(self._lows == self._highs).tolist():
            value = float(self._lows[index])
            slack = _CONSTANT_SLACK * abs(value)
            own = _FLAG_LIMITS if value in (0, 1) else (value - slack, value + slack)
            padding = self._may_be_time and blank[index:].all() and blank[-2:].all()
            ends = own if narrow and not padding else (low - margin, high + margin)
            constant.append([index, value, value, *ends])
        return narrow + constant


class _InputObserver:
    def __init__(self, first: Array) -> None:
        self._low, self._high, self._count = math.inf, -math.inf, 0
        self._span, self._samples = math.inf, 0
        axes = (1, -1)[: first.ndim - 1] if first.ndim else ()
        sizes = {axis: first.shape[axis] for axis in axes}
        self._axes = [
            _ChannelObserver(axis, size, may_be_time=first.ndim == 3)
            for axis, size in sizes.items()
            if 1 < size <= _MOST_CHANNELS
        ]

    @np.errstate(invalid="ignore", over="ignore")
    def observe(self, array: Array) -> None:
        self._low = min(self._low, float(array.min()))
        self._high = max(self._high, float(array.max()))
        self._count += array.size
        if array.ndim > 1:
            spans = np.ptp(array.reshape(len(array), -1), 1)
            self._span = min(self._span, float(spans.min(initial=np.inf, where=spans > 0)))
            self._samples += len(array)
        self._axes = [seen for seen in self._axes if _has_axis(array, seen.axis, seen.size)]
        for seen in self._axes:
            seen.observe(array)

    def record(self) -> list[Any]:
        """The arguments of `_Limits`."""
        low, high = max(self._low, -_LARGEST), max(self._high, -_LARGEST)
        span = self._span if self._samples >= 8 and self._span < _LARGEST else 0
        axes = [[seen.axis, seen.size, seen.guarded(low, high)] for seen in self._axes]
        return [low, high, self._count, span, [axis for axis in axes if axis[2]]]


class RangeObserver:
    def __init__(self, masks: Collection[str] = ()) -> None:
        self._masks = masks
        self._seen: dict[str, _InputObserver] = {}

    def observe(self, inputs: Iterable[tuple[str, Array]]) -> None:
        for name, array in inputs:
            if array.dtype == "float32" and array.size and name not in self._masks:
                if name not in self._seen:
                    self._seen[name] = _InputObserver(array)
                self._seen[name].observe(array)

    def metadata(self) -> dict[str, Any]:
        return {KEY: {name: seen.record() for name, seen in self._seen.items()}}


class _ChannelLimits:
    def __init__(self, axis: int, size: int, channels: Iterable[Any]) -> None:
        self._axis, self._size = {1: 1, -1: -1}[axis], range(_MOST_CHANNELS + 1).index(size)
        self._seen = np.full((2, self._size), [[-np.inf], [np.inf]])
        limits = self._seen.copy()
        with np.errstate(all="ignore"):
            for index, low, high, *ends in channels:
                margin = _CHANNEL_WIDTHS * (high - low)
                self._seen[:, index] = low, high
                limits[:, index] = ends or (low - margin, high + margin)
            self._floors, self._ceilings = limits.astype(np.float32)
        self._floor, self._ceiling = float(self._floors.max()), float(self._ceilings.min())

    def objection(self, array: Array, low: float, high: float) -> str | None:
        fits_all = self._floor <= low and high <= self._ceiling
        if fits_all or not _has_axis(array, self._axis, self._size):
            return None
        rows = array.swapaxes(self._axis, -1)
        outside = (rows < self._floors) | (rows > self._ceilings)
        if not np.count_nonzero(outside):
            return None
        index = np.nonzero(outside)[-1][0]
        runs = _outside(rows[..., index].min(), rows[..., index].max(), *self._seen[:, index])
        return f"at index {index} of axis {self._axis % array.ndim} {runs}"

    def confine(self, array: Array) -> Array:
        """Clips the channels that have a range of their own."""
        if not _has_axis(array, self._axis, self._size):
            return array
        return np.asarray(array.swapaxes(self._axis, -1).clip(*self._seen).swapaxes(self._axis, -1))


class _Limits:
    """What is ordinary for one input."""

    def __init__(
        self, low: float, high: float, count: int, span: float = 0, axes: Iterable[Any] = ()
    ) -> None:
        self._seen = low, high = float(low), float(high)
        width = high - low
        if count < _FEW_VALUES or not width:
            width = max(width, abs(low), abs(high)) or 1
        # A mask that hid nothing during calibration was all zero.
        may_be_mask = high <= 0 and (low == 0 or low <= _MASKED)
        self._floor = -math.inf if may_be_mask else low - _WIDTHS * width
        self._ceiling = high + _WIDTHS * width
        self._least_span = 0 if may_be_mask else _SHRUNK * float(span)
        self._axes = [_ChannelLimits(*axis) for axis in axes]

    def objection(self, array: Array, low: float, high: float) -> str | None:
        if low < self._floor or high > self._ceiling:
            return _outside(low, high, *self._seen)
        if 0 < high - low < self._least_span and array.size >= _FEW_VALUES:
            return (
                f"runs from {low:.3g} to {high:.3g}, a tiny part of the range of "
                f"{self._seen[0]:.3g} to {self._seen[1]:.3g} that calibration saw, so the "
                "quantized model may round it away"
            )
        for channels in self._axes:
            if objection := channels.objection(array, low, high):
                return objection
        return None

    def noise(self, shape: Sequence[int], rng: np.random.Generator) -> Array:
        """Values to which it has no objection. A mask hides nothing."""
        low, high = self._seen
        low = high if self._floor == -math.inf else low
        array = np.asarray(low + (high - low) * rng.random(shape))
        for channels in self._axes:
            array = channels.confine(array)
        return array.astype(np.float32, order="C")


class RangeCheck:
    """Warns once. `limits` has what is ordinary for each input, by name."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        try:
            records = dict(metadata.get(KEY, {}))
            self.limits = {name: _Limits(*record) for name, record in records.items()}
        except (TypeError, ValueError, OverflowError, LookupError):
            raise QfuseError(
                "The model's record of its inputs' ranges is damaged. Quantize and save it again."
            ) from None

    def check(self, name: str, array: Array, low: float, high: float) -> None:
        """`low` and `high` are the array's extremes."""
        limits = self.limits.get(name)
        if limits and (objection := limits.objection(array, low, high)):
            self.limits = {}
            warn(
                f"The input {name!r} {objection} and give a wrong result. Preprocess it as the "
                "calibration data was, or calibrate on inputs like it. This is said only once."
            )

    def scan(self, inputs: Iterable[tuple[str, Array]]) -> None:
        for name, array in inputs:
            if name in self.limits and array.dtype == "float32" and array.size:
                self.check(name, array, *_native.extremes(np.ascontiguousarray(array)))


def _has_axis(array: Array, axis: int, size: int) -> bool:
    return array.ndim > 1 and array.shape[axis] == size


def _outside(low: float, high: float, seen_low: float, seen_high: float) -> str:
    seen = f"far outside the range of {seen_low:.3g} to {seen_high:.3g} that calibration saw"
    if seen_low == seen_high:
        seen = f"where calibration saw nothing but {seen_low:.6g}"
    return f"runs from {low:.3g} to {high:.3g}, {seen}, so the quantized model may saturate"
