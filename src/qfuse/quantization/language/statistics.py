"""What the layers that read one value need to know of it, in the quantized and the float model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from qfuse.ir import Array, Node, Value
from qfuse.quantization.accuracy.factors import DENSE, SPARSE

# A few tokens, such as the first, can be thousands of times larger than the rest. One counts for at
# most so many ordinary ones.
LOUDEST = 64

# For each value, a row for each token.
Rows: TypeAlias = Mapping[Value, Array]


class InputStatistics:
    """Weighted moments of the quantized model's input, and of how far the float model is from it.

    That is its *drift*, of which there is one for the input and one for each layer's residual, if
    the float model is `followed`.
    """

    def __init__(self, layer: Node, residuals: Sequence[Value], followed: bool) -> None:
        self.x, self._residuals = layer["x"], residuals
        self.count, self._weight = 0, 0.0
        self._origin: Array = np.zeros((), np.float32)
        widths: dict[Value, Any] = {value: value.shape[-1] for value in residuals}
        width: Any = layer["weight"].shape[1]
        widths = {self.x: width, **widths} if followed else {}
        self._sums, self._squares = np.zeros(width), np.zeros(width)
        self._nonzero = np.zeros(width, np.int64)
        self._products = np.zeros((width, width), np.float32)
        self._drifts = {v: np.zeros(size) for v, size in widths.items()}
        self._crosses = {v: np.zeros((size, width), np.float32) for v, size in widths.items()}

    @np.errstate(all="ignore")
    def update(self, rounded: Rows, exact: Rows) -> None:
        x = rounded[self.x]
        if not len(x):
            return
        loudness = _loudness(x) / LOUDEST
        for residual in self._residuals:
            # A norm follows, after which an error counts for its share of the token.
            loudness = np.maximum(loudness, _loudness(rounded[residual]))
        roots = 1 / np.sqrt(np.maximum(loudness, 1))
        if not self.count:
            # Sums are taken about this, so that a large mean cancels nothing.
            self._origin = np.average(x, 0, roots**2)
        self._nonzero += np.count_nonzero(x, 0)
        x = x - self._origin
        self.count += len(x)
        self._weight += float(roots @ roots)
        self._squares += np.einsum("rc,rc->c", x, x)
        x *= roots[:, None]
        self._sums += roots @ x
        self._products += x.T @ x
        for value, total in self._drifts.items():
            drift = exact[value] - rounded[value]
            drift *= roots[:, None]
            total += roots @ drift
            self._crosses[value] += drift.T @ x

    @property
    def usable(self) -> bool:
        sums = (self._squares, self._products, *self._crosses.values())
        return self.count > 1 and all((np.abs(array) < 1e37).all() for array in sums)

    @property
    def mean(self) -> Array:
        return np.asarray(self._origin + self._offset, np.float32)

    @property
    def spread(self) -> Array:
        """Each channel's deviation, with the large tokens in full: they too must be quantized."""
        return np.sqrt(self._squares / self.count)

    @property
    def sparse(self) -> Array:
        """Which channels are often zero, if the input as a whole is, as after a ReLU."""
        shares = self._nonzero / self.count
        return np.asarray((shares < DENSE) & (shares.mean() < SPARSE))

    def covariance(self) -> Array:
        offset = self._offset
        return np.asarray(self._products / np.float32(self._weight) - np.outer(offset, offset))

    def drift(self, value: Value | None) -> tuple[Array, Array] | None:
        """Its mean, and its covariance with the input."""
        if value not in self._drifts:
            return None
        mean = np.asarray(self._drifts[value] / self._weight, np.float32)
        return mean, self._crosses[value] / np.float32(self._weight) - np.outer(mean, self._offset)

    @property
    def _offset(self) -> Array:
        """The mean, seen from the origin."""
        return np.asarray(self._sums / self._weight, np.float32)


def _loudness(rows: Array) -> Array:
    """Each row's energy, as a multiple of the usual one."""
    energy = np.einsum("rc,rc->r", rows, rows)
    return np.asarray(energy / (np.median(energy) or 1))
