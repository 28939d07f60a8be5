"""The per-channel factors of equalisation and of smoothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from qfuse.calibration.moments import Moments
from qfuse.calibration.observers import Observer
from qfuse.ir import Array, Node, Value
from qfuse.passes.equalize import Channels, by_input_channel

LARGEST_FACTOR = 1e5
# Unless asked for, equalisation must promise to cut the rounding noise to this share.
WORTHWHILE = 0.5
# A channel whose largest is so many times its usual peak has hardly been seen at all.
RAREST = 8
# Fewer rows than this say too little about a channel's spread to smooth it.
FEWEST_ROWS = 16


def equalizing_factors(
    channels: Channels, observers: Mapping[Value, Observer], later: Mapping[Node, Array]
) -> tuple[Array, float]:
    """Factors that let each channel fill its scale, and the share of rounding noise they leave.

    `later` has the factors already chosen for the outputs of layers.
    """
    importance = np.sqrt(sum(_column_energy(node, channels, later) for node in channels.readers))
    repeats = {o: channels.values[value].repeat for value, o in observers.items()}
    limits = [_room(o, importance.repeat(n)).reshape(-1, n).min(1) for o, n in repeats.items()]
    factors = np.clip(np.min(limits, 0), 1, LARGEST_FACTOR).astype(np.float32)
    widening = np.mean([_span(o.scaled(factors.repeat(n))) / _span(o) for o, n in repeats.items()])
    energy = np.sum(importance**2)
    noise = widening**2 * np.sum((importance / factors) ** 2) / energy if energy else 1
    return factors, float(noise)


def _column_energy(reader: Node, channels: Channels, later: Mapping[Node, Array]) -> Array:
    weight = by_input_channel(reader)
    energy = np.einsum("goit,goit->goi", weight, weight, dtype=np.float64)
    if reader in later:
        energy *= later[reader].reshape(len(weight), -1, 1) ** 2
    return np.asarray(energy.sum(1).reshape(channels.count, -1).sum(1))


def _span(observer: Observer) -> float:
    return max(observer.high, 0) - min(observer.low, 0) or 1


@np.errstate(divide="ignore", invalid="ignore")
def _room(observer: Observer, importance: Array) -> Array:
    """How far each channel can grow, and yet inputs that were never seen not be clipped."""
    largest = np.maximum(observer.highs, -observer.lows).astype(np.float64)
    # A channel that is seldom near its largest has probably not shown how large it gets.
    rarity = largest / (observer.peaks / observer.samples)
    bound = np.where(rarity < min(RAREST, observer.samples / 2), largest * rarity, np.inf)
    # Even so, it is unlikely to weigh much more than the weightiest does.
    bound = np.fmin(bound, 2 * (largest * importance).max() / importance)
    room = largest.max() / (bound * (1 + 3 / np.sqrt(observer.samples)))
    return np.where(bound > 0, room, 1)


def smoothing_factors(
    readers: Sequence[Node], observer: Observer, moments: Moments
) -> tuple[Array, Array] | None:
    """A gain and a shift that centre each channel, and share its size out with the weights."""
    if moments.count < FEWEST_ROWS or not observer.usable:
        return None
    mean = moments.mean[0]
    spread = _floored(np.maximum(observer.highs - mean, mean - observer.lows))
    weight = _floored(np.max([np.abs(by_input_channel(n)).max((0, 1, 3)) for n in readers], 0))
    gain = np.sqrt(weight / spread)
    gain /= np.median(gain)
    return gain.astype(np.float32), (-mean * gain).astype(np.float32)


def _floored(sizes: Array) -> Array:
    """A channel that calibration found quiet may not stay so."""
    sizes = sizes.astype(np.float64)
    return np.maximum(sizes, max(np.median(sizes) / 4, sizes.max() * 1e-4) or 1)
