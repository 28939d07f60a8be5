"""Measures a quantized graph against the float one, on samples that nothing was fitted to."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, Graph
from qfuse.quantization import lower
from qfuse.quantization.calibration.sample import Piece
from qfuse.runtime.executor import Executor

# A gain counts when it is so many standard errors over the samples.
CONFIDENCE = 2
LIMIT_DB = 200


class Score(NamedTuple):
    """`errors[output, sample]` is a squared error, as a share of that output's whole signal.

    `width` is the number of output elements that a sample has.
    """

    errors: Array
    width: float

    @property
    def total(self) -> float:
        return float(self.errors.sum())

    @property
    def snrs_db(self) -> list[float]:
        """Each output's signal-to-noise ratio."""
        shares = np.clip(self.errors.sum(1), 10 ** (-LIMIT_DB / 10), 10 ** (LIMIT_DB / 10))
        return [float(-10 * np.log10(share)) for share in shares]

    def beats(self, other: "Score") -> bool:
        """Whether its error is lower by more than the luck of the samples would explain."""
        gains = (other.errors - self.errors).sum(0)
        # Clipping may ruin one sample alone. But a few logits also differ severalfold by chance.
        if self.total * (2 + 16 / self.width) < other.total:
            return True
        luck = gains.std(ddof=1) * np.sqrt(len(gains)) if len(gains) > 2 else np.inf
        return bool(gains.sum() > CONFIDENCE * luck)


class Evaluator:
    def __init__(
        self,
        pieces: Sequence[Piece],
        run_float: Callable[[Sequence[Array]], list[Array]],
        threads: int | None,
    ) -> None:
        self.pieces, self.threads = pieces, threads
        self.expected = [run_float(piece.arrays) for piece in pieces]
        signals = [
            [_signal(output, piece.size) for output in outputs]
            for piece, outputs in zip(pieces, self.expected, strict=True)
        ]
        self.signals = np.sum(signals, 0).reshape(-1, 1)
        self.signals[self.signals == 0] = 1
        elements = sum(output.size for outputs in self.expected for output in outputs)
        self.width = max(elements / sum(piece.size for piece in pieces), 1)

    def score(self, qdq: Graph) -> Score:
        executor, errors = Executor(lower(qdq), threads=self.threads), []
        for piece, expected in zip(self.pieces, self.expected, strict=True):
            pairs = zip(expected, executor.run(piece.arrays), strict=True)
            errors.append(np.reshape([_errors(*p, piece.size) for p in pairs], (-1, piece.size)))
        return Score(np.concatenate(errors, 1) / self.signals, self.width)


def _by_sample(output: Array, size: int) -> Array:
    """One row per sample, or a single row if the output has no such axis."""
    rows = size if output.shape[:1] == (size,) else 1
    return output.reshape(rows, output.size // rows).astype(np.float64)


def _signal(output: Array, size: int) -> float:
    """The energy about each sample's mean, which is all that a softmax sees of logits."""
    if output.dtype != np.float32 or output.size == 0:
        return output.size
    rows = _by_sample(np.where(np.isfinite(output), output, 0), size)
    energy, spread = np.square(rows).sum(), np.square(rows - rows.mean(1, keepdims=True)).sum()
    return float(spread if spread > 1e-6 * energy else energy)


@np.errstate(invalid="ignore")
def _errors(expected: Array, actual: Array, size: int) -> Array:
    """Each sample's squared error. Of indices and booleans, how many differ."""
    if expected.shape != actual.shape:
        return np.full(size, _signal(expected, size) / size)
    wanted, got = _by_sample(expected, size), _by_sample(actual, size)
    if expected.dtype == np.float32:
        squares = np.where(np.isfinite(wanted), np.square(got - wanted), 0)
        errors = np.nan_to_num(squares, nan=1e100, posinf=1e100).sum(1)
    else:
        errors = (got != wanted).sum(1)
    return np.broadcast_to(errors * len(errors) / size, size)
