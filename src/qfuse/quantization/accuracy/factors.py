"""The per-channel factors of equalisation and of smoothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from qfuse.ir import Array, Node, Value
from qfuse.ir.quant import ACTIVATION_TYPES
from qfuse.passes.equalize import Channels, by_input_channel
from qfuse.quantization.calibration.moments import Moments
from qfuse.quantization.calibration.observers import Observer
from qfuse.quantization.weights import LARGEST_CODE

LARGEST_FACTOR = 1e5
# Unless asked for, equalisation must promise to cut the rounding noise to this share.
WORTHWHILE = 0.8
# A channel whose largest is so many times its usual peak has hardly been seen at all.
RAREST = 8
# With so many elements seen in a channel, rounding and clipping at its largest cost about alike.
BALANCE = 3e5
# Fewer rows than this say too little about a channel's spread to smooth it.
FEWEST_ROWS = 16
# An input is sparse if fewer than this share of its elements are not zero, as after a ReLU.
SPARSE = 0.7
# Even there, a channel with at least this share is dense, as a measurement beside flags is.
DENSE = 0.98
# A sparse channel's size is taken over so many further elements of the usual size.
PRIOR_ELEMENTS = 8


def equalizing_factors(
    channels: Channels,
    observers: Mapping[Value, Observer],
    moments: Mapping[Node, Moments],
    later: Mapping[Node, Array],
) -> tuple[Array, float]:
    """Factors that let small channels fill their scale, and the share of the noise they leave.

    A larger channel has smaller weights, which are rounded more coarsely. Of several ways to use
    the room, this takes the one that leaves least noise of both kinds in the readers' results.
    `later` has the factors already chosen for the outputs of layers.
    """
    readers = [_Reader(n, channels.count, moments.get(n), later.get(n)) for n in channels.readers]
    energy, variance = sum(r.energy for r in readers), sum(r.variance for r in readers)
    repeats = {o: channels.values[value].repeat for value, o in observers.items()}
    limits = [_room(o, np.sqrt(energy).repeat(n)).reshape(-1, n).min(1) for o, n in repeats.items()]
    room = np.clip(np.min(limits, 0), 1, LARGEST_FACTOR)

    def noise(factors: Array) -> float:
        steps = [_step_noise(o, factors.repeat(n)) for o, n in repeats.items()]
        activations = np.mean(steps) * np.sum(energy / factors**2)
        return float(activations + sum(reader.weight_noise(factors) for reader in readers))

    # Each channel's two kinds of noise are equal at some multiple of this.
    balance = (energy / np.maximum(variance, 1e-12 * np.max(variance) or 1)) ** 0.25
    levels = np.quantile(balance, [0.02, 0.1, 0.25, 0.5, 0.75])
    options = [room, np.sqrt(room), *(np.clip(balance / t, 1, room) for t in levels if t > 0)]
    best, before = min(options, key=noise), noise(np.ones_like(room))
    return best.astype(np.float32), noise(best) / before if before else 1


class _Reader:
    """For each of `count` channels, a layer's squared weights and its input's variance."""

    def __init__(
        self, layer: Node, count: int, moments: Moments | None, output_factors: Array | None
    ) -> None:
        weight = by_input_channel(layer)
        self.energy = column_energy(layer, output_factors).reshape(count, -1).sum(1)
        gains = 1 if output_factors is None else output_factors.reshape(len(weight), -1, 1)
        self._peaks = np.maximum(weight.max(3), -weight.min(3)) * gains
        self._variances = np.zeros(self._peaks[:, 0].shape)
        if moments is not None:
            by_tap = moments.variance.reshape(len(weight), moments.taps, -1)
            # Error feedback hides most of the noise, if it has many rows for each column.
            self._variances = by_tap.sum(1) * (
                0.2 + 0.6 * min(weight[0, 0].size / moments.count, 1)
            )
        self.variance = self._variances.reshape(count, -1).sum(1)

    def weight_noise(self, factors: Array) -> float:
        """The noise that rounding the weights adds to the results, over all output channels."""
        by_group = factors.repeat(self._variances.size // len(factors)).reshape(
            len(self._peaks), -1
        )
        steps = (self._peaks / by_group[:, None].astype(np.float32)).max(2) / LARGEST_CODE
        inputs = (self._variances * by_group**2).sum(1)
        return float(np.square(steps, dtype=np.float64).sum(1) @ inputs / 12)


def _step_noise(observer: Observer, factors: Array) -> float:
    """An element's mean squared rounding error. Zeros have none."""
    nonzero = 1 - observer.counts[0] / observer.counts.sum()
    return float(nonzero * (_span(observer.scaled(factors)) / ACTIVATION_TYPES[8].steps) ** 2 / 12)


def column_energy(reader: Node, output_factors: Array | None = None) -> Array:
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
    seen = rarity < min(RAREST, observer.samples / 2)
    bound = np.where(seen, largest + _headroom(observer, largest), np.inf)
    # Even so, it is unlikely to weigh much more than the weightiest does.
    bound = np.fmin(bound, 2 * (largest * importance).max() / importance)
    room = largest.max() / bound
    return np.where(bound > 0, room, 1)


def _headroom(observer: Observer, largest: Array) -> Array:
    """The margin above each channel's largest at which clipping costs what a coarser scale would.

    The samples' peaks are taken to have an exponential tail. The more elements share the rounding
    error, the less one clipped peak matters.
    """
    mean = observer.peaks / observer.samples
    spread = np.sqrt(np.maximum(observer.peak_squares / observer.samples - mean**2, 0))
    tail = np.maximum(spread, (largest - mean) / np.log(observer.samples + 1))
    return np.asarray(
        tail * max(np.log(BALANCE / observer.elements), 1) + largest / observer.samples
    )


def smoothing_factors(readers: Sequence[Node], moments: Moments) -> tuple[Array, Array] | None:
    """A gain and a shift that centre each channel, and share its spread out with the weights.

    Sparse channels are not centred, since zeros have no rounding error as long as they stay zero.
    """
    if moments.count < FEWEST_ROWS:
        return None
    spread, centre = np.sqrt(moments.variance[0]), moments.mean[0]
    if moments.nonzero.mean() < SPARSE * moments.count:
        dense = moments.nonzero[0] >= DENSE * moments.count
        spread, centre = np.where(dense, spread, _active_sizes(moments)), centre * dense
    gain = smoothing_gain(readers, spread)
    return gain, (-centre * gain).astype(np.float32)


def _active_sizes(moments: Moments) -> Array:
    """How large each channel is where it is not zero. One that is seldom so need not be small."""
    counts = moments.nonzero[0]
    energy = (moments.variance + moments.mean**2)[0] * moments.count
    usual = np.median(energy[counts > 0] / counts[counts > 0]) if counts.any() else 1
    return np.asarray(np.sqrt((energy + PRIOR_ELEMENTS * usual) / (counts + PRIOR_ELEMENTS)))


def smoothing_gain(readers: Sequence[Node], spread: Array) -> Array:
    weight = _floored(np.sqrt(sum(column_energy(node) for node in readers)))
    gain = np.sqrt(weight / _floored(spread))
    return np.asarray(gain / np.median(gain), np.float32)


def _floored(sizes: Array) -> Array:
    """A channel that calibration found quiet may not stay so."""
    return np.maximum(sizes, max(np.median(sizes) / 4, sizes.max() * 1e-4) or 1)
