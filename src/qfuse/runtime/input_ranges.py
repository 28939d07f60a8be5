"""Each float input's range in calibration, and the warning of an input far outside it."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from qfuse import _native
from qfuse.errors import QfuseError, warn
from qfuse.ir import Array

KEY = "qfuse.input_ranges"
# An input is far outside if it passes an end of the range by this many times the range's width.
_WIDTHS = 2
# Fewer values than this say little about the width.
_FEW_VALUES = 64
# An additive mask holds zero, and this or less.
_MASKED = -1e4
_LARGEST = 3.4e38


class RangeObserver:
    def __init__(self, masks: Collection[str] = ()) -> None:
        self._masks = masks
        self._seen: dict[str, tuple[float, float, int]] = {}

    def observe(self, inputs: Iterable[tuple[str, Array]]) -> None:
        for name, array in inputs:
            if array.dtype == "float32" and array.size and name not in self._masks:
                low, high, count = self._seen.get(name, (math.inf, -math.inf, 0))
                least, most = float(array.min()), float(array.max())
                self._seen[name] = min(low, least), max(high, most), count + array.size

    def metadata(self) -> dict[str, Any]:
        return {
            KEY: {
                name: [max(low, -_LARGEST), max(high, -_LARGEST), count]
                for name, (low, high, count) in self._seen.items()
            }
        }


class RangeCheck:
    """Warns once. `limits` has, by name, the values between which an input is ordinary."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        try:
            self._seen = dict(metadata.get(KEY, {}))
            self.limits = {name: _limits(*seen) for name, seen in self._seen.items()}
        except (TypeError, ValueError, OverflowError):
            raise QfuseError(
                "The model's record of its inputs' ranges is damaged. Quantize and save it again."
            ) from None

    def check(self, name: str, low: float, high: float) -> None:
        limits = self.limits.get(name)
        if limits and (low < limits[0] or high > limits[1]):
            self.limits = {}
            seen_low, seen_high, _ = self._seen[name]
            warn(
                f"The input {name!r} runs from {low:.3g} to {high:.3g}, far outside the range of "
                f"{seen_low:.3g} to {seen_high:.3g} that calibration saw, so the quantized model "
                "saturates and its result may be wrong. Preprocess it as the calibration data "
                "was, or calibrate on inputs like it. This is said only once."
            )

    def scan(self, inputs: Iterable[tuple[str, Array]]) -> None:
        for name, array in inputs:
            if name in self.limits and array.dtype == "float32" and array.size:
                self.check(name, *_native.extremes(np.ascontiguousarray(array)))


def _limits(low: float, high: float, count: int) -> tuple[float, float]:
    low, high = float(low), float(high)
    width = high - low
    if count < _FEW_VALUES or not width:
        width = max(width, abs(low), abs(high)) or 1
    # A mask that hid nothing during calibration was all zero.
    may_be_mask = high <= 0 and (low == 0 or low <= _MASKED)
    return -math.inf if may_be_mask else low - _WIDTHS * width, high + _WIDTHS * width
