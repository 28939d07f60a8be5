"""Chooses how one value is quantized, and the weights and biases of the layers that read it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from qfuse.ir import Array, ChannelQuantParams, GroupQuantParams, Node, Value, constant
from qfuse.ops.quantization import ROTATIONS, rotate
from qfuse.quantization.accuracy.factors import FEWEST_ROWS, smoothing_gain
from qfuse.quantization.accuracy.rounding import MatrixRounder
from qfuse.quantization.language.statistics import InputStatistics
from qfuse.quantization.weights import float_rows
from qfuse.recipe import Settings

# No direction of the input is trusted to stay quieter than this share of the average one, since
# text of another kind sounds other directions.
DAMPING = 0.4
# Nor are channels trusted to move together: each gains this share of its variance, on its own.
INDEPENDENCE = 0.6
# The prediction of drift is damped by this further share. What it learns by chance adds up.
DRIFT_DAMPING = 2.0
# So many weights are rounded at once, by their bits.
CHUNK = {8: 2**20, 4: 3 * 2**20}


class Fitter:
    """The layers read `rotate(x * gain + shift)`, in blocks of `rotation`.

    `coarse` weights, of 4 bits, take on less of the input's spread.
    """

    def __init__(
        self, layers: Sequence[Node], seen: InputStatistics, smooth: bool, coarse: bool
    ) -> None:
        self.seen, width = seen, len(seen.mean)
        self.smooth = smooth and seen.count >= FEWEST_ROWS
        self.gain, self.rotation = np.ones(width, np.float32), 1
        self.shift = np.zeros(width, np.float32)
        if self.smooth:
            self.gain = smoothing_gain(layers, np.sqrt(seen.spread) if coarse else seen.spread)
            self.shift = -seen.mean * self.gain
            self.rotation = max((n for n in ROTATIONS if width % n == 0), default=1)
            if self.rotation == 1:
                # Zeros have no rounding error while they stay zero. A rotation ends that anyway.
                self.shift[seen.sparse] = 0
        self._hadamard = rotate(np.eye(self.rotation, dtype=np.float32), self.rotation)
        self._mean = self._rotated(seen.mean * self.gain + self.shift)
        covariance = seen.covariance()
        variances = np.maximum(np.diagonal(covariance), 0)
        # The average variance of what the layers read.
        self._level = float(np.mean(variances * self.gain**2, dtype=float)) * self.rotation
        covariance = _raised(covariance, INDEPENDENCE * variances)
        self._hessian = self._damped(self._as_inputs(self._as_inputs(covariance).T))
        self._drift = seen.drift(seen.x)

    def fit(
        self,
        layer: Node,
        settings: Settings,
        group: int | None,
        fixed: bool,
        start: Array | None,
    ) -> tuple[Value, Array]:
        """The layer's weight and bias. A `fixed` weight is rounded, but not changed before.

        Its codebooks `start` from those of an earlier layer.
        """
        rows, feedback = float_rows(layer), bool(settings.error_feedback)
        corrects = bool(settings.bias_correction)
        rounder = MatrixRounder(self._hessian, group, feedback, start)
        codes, offsets = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
        quants, added = [], self.seen.drift(layer.operand("residual"))
        mean = self.seen.mean + (self._drift[0] if self._drift else 0)
        for part in _parts(rows, group):
            wanted = self._rotated(rows[part] / (self.gain * self.rotation))
            if self._drift and corrects and feedback and not fixed:
                cross = rows[part] @ self._drift[1] + (added[1][part] if added else 0)
                # This makes up for the part of the drift that the layer can predict from its input.
                wanted += self._as_inputs(cross) @ self._inverse
            codes[part], quant = rounder.round(wanted)
            quants.append(quant)
            if corrects:
                sums = rows[part] @ mean + (added[0][part] if added else 0)
                offsets[part] = sums - (codes[part] @ self._mean) * quant.scales
            else:
                offsets[part] = rows[part] @ (-self.shift / self.gain)
        bias = layer.operand("bias")
        weight = constant(codes, _joined(quants), layer["weight"].name)
        return weight, offsets if bias is None else offsets + np.asarray(bias.data)

    @cached_property
    def _inverse(self) -> Array:
        return _inverted(_raised(self._hessian.copy(), DRIFT_DAMPING * self._level))

    def _damped(self, covariance: Array) -> Array:
        """With few tokens for the width, most correlations are chance."""
        # The covariance of a constant input is nothing but rounding, which this outweighs.
        floor = 1e-8 * self.rotation * np.square(self.seen.mean * self.gain).mean() + 1e-30
        share = DAMPING + len(covariance) / self.seen.count / 4
        return _raised(covariance, self._level * share + floor)

    def _as_inputs(self, rows: Array) -> Array:
        return self._rotated(rows * self.gain)

    def _rotated(self, rows: Array) -> Array:
        return np.asarray(rows.reshape(-1, self.rotation) @ self._hadamard).reshape(rows.shape)


def _parts(rows: Array, group: int | None) -> list[slice]:
    step = max(CHUNK[4 if group else 8] // rows.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _joined(quants: Sequence[ChannelQuantParams]) -> ChannelQuantParams:
    first, scales = quants[0], np.concatenate([quant.scales for quant in quants])
    if not isinstance(first, GroupQuantParams):
        return ChannelQuantParams(scales)
    selectors = np.concatenate([q.selectors for q in quants if isinstance(q, GroupQuantParams)])
    return GroupQuantParams(scales, first.codebooks, selectors, first.group)


def _raised(matrix: Array, amount: Array | float) -> Array:
    """Adds to its diagonal, in place."""
    matrix[np.diag_indices_from(matrix)] += amount
    return matrix


def _inverted(matrix: Array) -> Array:
    """The inverse of a positive definite matrix. NumPy's takes several times as long."""
    root = _inverted_triangle(np.linalg.cholesky(matrix))
    return np.asarray(root.T @ root)


def _inverted_triangle(lower: Array) -> Array:
    """By halves. On the whole matrix, that way would lose all of a float32's digits."""
    if len(lower) <= 128:
        return np.linalg.inv(lower)
    half = len(lower) // 2
    first, second = _inverted_triangle(lower[:half, :half]), _inverted_triangle(lower[half:, half:])
    corner = -second @ lower[half:, :half] @ first
    return np.block([[first, np.zeros_like(corner.T)], [corner, second]])
