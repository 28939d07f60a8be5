"""From what was observed to a scale and a zero point."""

from collections.abc import Sequence

import numpy as np

from qfuse.ir import Array, QuantParams
from qfuse.ir.quant import ACTIVATION_TYPES
from qfuse.passes.kinds import MASK_LEVEL
from qfuse.quantization.calibration.observers import Observer

SMALLEST_SCALE = 1e-30
# 16-bit codes can spare three bits, so that inputs beyond calibration's do not saturate them.
HEADROOM = 8
# The ends that the search for the least squared error tries, as parts of the observed ones.
SHRINKAGES = 2.0 ** -np.arange(0, 4, 1 / 8)


def quant_for(low: float, high: float, symmetric: bool = False, bits: int = 8) -> QuantParams:
    """The finest codes that hold zero exactly and span the range."""
    low, high, top = min(low, 0.0), max(high, 0.0), ACTIVATION_TYPES[bits].max
    if low == high:
        high = 1.0
    zero_point = min(max(round(top * -low / (high - low)), low < 0), top - (high > 0))
    if symmetric:
        zero_point = (top + 1) // 2
    below = -low / zero_point if low else 0
    above = high / (top - zero_point) if high else 0
    return QuantParams(max(below, above, SMALLEST_SCALE), zero_point, bits)


def extremes(observers: Sequence[Observer]) -> tuple[float, float]:
    return min(o.low for o in observers), max(o.high for o in observers)


def histogram(observers: Sequence[Observer]) -> tuple[Array, Array]:
    centres, counts = zip(*(observer.histogram() for observer in observers), strict=True)
    return np.concatenate(centres), np.concatenate(counts)


def objection(observers: Sequence[Observer]) -> str | None:
    """Why no fixed range should be chosen for what the observers saw."""
    if not all(observer.usable for observer in observers):
        return "calibration saw an infinity or a NaN in its operand, which no range holds"
    low, high = extremes(observers)
    if low <= MASK_LEVEL and high < -low / 100:
        centres, counts = histogram(observers)
        # A mask is far below, or else near zero: data of that size would also lie between.
        if not counts[(centres < low / 50) & (centres > low / 2.5)].any():
            return f"its operand holds a mask of {low:.3g}, which must not set a range"
    return None


def choose_quant(
    observers: Sequence[Observer],
    method: str,
    percentile: float = 99.99,
    symmetric: bool = False,
    bits: int = 8,
) -> QuantParams:
    """One scale for all that the observers saw, by "minmax", "headroom", "percentile" or "mse"."""
    low, high = extremes(observers)
    if method == "headroom":
        low, high = low * HEADROOM, high * HEADROOM
    elif method != "minmax":
        centres, counts = histogram(observers)
        if method == "percentile":
            low, high = _percentiles(centres, counts, low, high, percentile)
        else:
            low, high = _least_error(centres, counts, min(low, 0), max(high, 0), symmetric, bits)
    return quant_for(low, high, symmetric, bits)


def _percentiles(
    centres: Array, counts: Array, low: float, high: float, percentile: float
) -> tuple[float, float]:
    """The range that leaves `100 - percentile` percent of the elements beyond each end."""
    order = np.argsort(centres)
    centres, counts = centres[order], counts[order]
    spare = counts.sum() * (1 - percentile / 100)
    below = int(np.searchsorted(np.cumsum(counts), spare, "right"))
    above = int(np.searchsorted(np.cumsum(counts[::-1]), spare, "right"))
    if below + above >= len(centres):
        return low, high
    ends = float(centres[below] if below else low), float(centres[-1 - above] if above else high)
    # Of a sparse tensor, nothing but its zeros may be left.
    return ends if max(map(abs, ends)) > SMALLEST_SCALE else (low, high)


def _least_error(
    centres: Array, counts: Array, low: float, high: float, symmetric: bool, bits: int
) -> tuple[float, float]:
    """The range in which rounding and clipping together have the least squared error."""
    lows, highs = low * SHRINKAGES[:, None], high * SHRINKAGES[:, None]
    clipped_low = np.square(np.minimum(centres - lows, 0)) @ counts
    clipped_high = np.square(np.maximum(centres - highs, 0)) @ counts
    top = ACTIVATION_TYPES[bits].max
    halves = np.maximum(-lows / (top - top // 2), highs.T / (top // 2))
    steps = halves if symmetric else (highs.T - lows) / top
    # What is nearer to zero than half a step loses itself, not a twelfth of a step squared.
    order = np.argsort(np.abs(centres))
    sizes, counts = np.abs(centres[order]), counts[order]
    small = np.searchsorted(sizes, steps / 2)
    lost = np.append(0, np.cumsum(counts * sizes**2))[small]
    rounded = (counts.sum() - np.append(0, np.cumsum(counts))[small]) * steps**2 / 12
    errors = clipped_low[:, None] + clipped_high + lost + rounded
    i, j = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[i, 0]), float(highs[j, 0])
