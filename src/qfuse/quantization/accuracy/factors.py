"""The per-channel factors of equalisation and of smoothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from qfuse.ir import Array, Node, Value
from qfuse.passes.equalize import Channels, by_input_channel
from qfuse.quantization.calibration.moments import Moments
from qfuse.quantization.calibration.observers import Observer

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
    energies = [_column_energy(node, later.get(node)) for node in channels.readers]
    importance = np.sqrt(sum(energy.reshape(channels.count, -1).sum(1) for energy in energies))
    repeats = {o: channels.values[value].repeat for value, o in observers.items()}
    limits = [_room(o, importance.repeat(n)).reshape(-1, n).min(1) for o, n in repeats.items()]
    factors = np.clip(np.min(limits, 0), 1, LARGEST_FACTOR).astype(np.float32)
    widening = np.mean([_span(o.scaled(factors.repeat(n))) / _span(o) for o, n in repeats.items()])
    energy = np.sum(importance**2)
    noise = widening**2 * np.sum((importance / factors) ** 2) / energy if energy else 1
    return factors, float(noise)


def _column_energy(reader: Node, output_factors: Array | None = None) -> Array:
    """For each input channel, the sum of the squares of the weights that read it."""
    weight = by_input_channel(reader)
    rows = (
        np.ones(weight.shape[:2]) if output_factors is None else output_factors.astype(float) ** 2
    )
    return np.ravel(np.einsum("goit,goit,go->gi", weight, weight, rows.reshape(weight.shape[:2])))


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


def smoothing_factors(readers: Sequence[Node], moments: Moments) -> tuple[Array, Array] | None:
    """A gain and a shift that centre each channel, and share its spread out with the weights."""
    if moments.count < FEWEST_ROWS:
        return None
    mean, spread = moments.mean[0], _floored(np.sqrt(moments.variance[0]))
    weight = _floored(np.sqrt(sum(_column_energy(node) for node in readers)))
    gain = np.sqrt(weight / spread)
    gain /= np.median(gain)
    return gain.astype(np.float32), (-mean * gain).astype(np.float32)


def _floored(sizes: Array) -> Array:
    """A channel that calibration found quiet may not stay so."""
    return np.maximum(sizes, max(np.median(sizes) / 4, sizes.max() * 1e-4) or 1)
