"""Measures a quantized graph against the float one, on samples that nothing was fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, Graph, Kind, Value
from qfuse.passes.kinds import activation, behind_reshapes, behind_views, variables
from qfuse.quantization import lower
from qfuse.quantization.accuracy.templates import has_template
from qfuse.quantization.calibration.sample import Piece
from qfuse.runtime.executor import Executor

# A gain counts when it is so many standard errors over the samples.
CONFIDENCE = 2
LIMIT_DB = 200
# More parts than this are the steps of a sequence, unless most have a layer of their own.
MOST_PARTS = 12
# An output is mostly a fixed pattern if samples differ by less than this share of its energy.
PATTERNED = 0.1
# A last layer with so many outputs, on pooled features, is taken for a classifier's.
MANY_CLASSES = 100


def decibels(share: Array | float) -> Array:
    """The signal-to-noise ratio of an error that is this share of its signal."""
    limit = 10 ** (LIMIT_DB / 10)
    return np.asarray(-10 * np.log10(np.clip(share, 1 / limit, limit)))


class Score(NamedTuple):
    """`errors[part, sample]` is a squared error, as a share of that part's whole signal.

    `width` is the number of output elements that a sample has. `softmax` has each part's share of
    error in its probabilities, which is infinite unless it holds logits.
    """

    errors: Array
    width: float
    softmax: Array | float = np.inf

    @property
    def shares(self) -> Array:
        return np.asarray(self.errors.sum(1))

    @property
    def total(self) -> float:
        return float(self.errors.sum())

    def beats(self, other: "Score") -> bool:
        """Whether its error is lower by more than the luck of the samples would explain."""
        gains = (other.errors - self.errors).sum(0)
        # Clipping may ruin one sample alone. But a few logits also differ severalfold by chance.
        if self.total * (2 + 16 / self.width) < other.total:
            return True
        luck = gains.std(ddof=1) * np.sqrt(len(gains)) if len(gains) > 2 else np.inf
        return bool(gains.sum() > CONFIDENCE * luck)


class Evaluator:
    """Judges each output on its own scale, and so each part of one that is concatenated.

    `floats` marks the parts that hold floats.
    """

    def __init__(self, graph: Graph, pieces: Sequence[Piece], threads: int | None) -> None:
        self.pieces, self.threads = pieces, threads
        names = graph.signature.output_names()
        self._apart = list(map(_has_parts, graph.body.results))
        parts = self._parts(graph)
        self._owners, self._outputs = np.array([i for i, _ in parts]), len(graph.outputs)
        self._logits = [_holds_logits(part, names.get(i, "")) for i, part in parts]
        self.floats = np.array([part.is_float for _, part in parts], bool)
        executor = Executor(self._in_parts(graph), threads=threads)
        self._expected = [executor.run(piece.arrays) for piece in pieces]
        sizes = [piece.size for piece in pieces]
        by_part = list(zip(zip(*self._expected, strict=True), self._logits, strict=True))
        self._signals = np.array([_signal(arrays, sizes, logits) for arrays, logits in by_part])
        differences = np.array([_differences(arrays, sizes) for arrays, _ in by_part])
        patterned = differences < PATTERNED * self._signals
        if patterned.any() and has_template(graph, pieces, threads):
            self._signals = np.where(patterned, differences, self._signals)
        elements = sum(output.size for outputs in self._expected for output in outputs)
        self.samples = sum(sizes)
        self.width = max(elements / self.samples, 1)

    def score(self, qdq: Graph, pieces: int | None = None) -> Score:
        """With `pieces`, an estimate from only so many."""
        executor = Executor(lower(self._in_parts(qdq)), threads=self.threads)
        errors, softmax = [], np.zeros((len(self._logits), 2))
        for piece, expected in zip(self.pieces[:pieces], self._expected, strict=False):
            parts = list(zip(expected, executor.run(piece.arrays), self._logits, strict=True))
            errors.append(
                np.reshape([_errors(*part, piece.size) for part in parts], (-1, piece.size))
            )
            softmax += np.reshape([softmax_sums(*part) for part in parts], (-1, 2))
        seen = np.concatenate(errors, 1)
        shares = seen * (self.samples / seen.shape[1]) / self._signals.reshape(-1, 1)
        return Score(shares, self.width, softmax[:, 0] / np.maximum(softmax[:, 1], 1e-30))

    def snrs_db(self, score: Score) -> list[float]:
        """Each output's signal-to-noise ratio, which is that of its worst part."""
        snrs = decibels(score.shares)
        return [float(snrs[self._owners == index].min()) for index in range(self._outputs)]

    def _parts(self, graph: Graph) -> list[tuple[int, Value]]:
        """Each with the index of its result."""
        results = enumerate(zip(graph.body.results, self._apart, strict=True))
        return [(i, part) for i, (v, apart) in results for part in (_split(v) if apart else [v])]

    def _in_parts(self, graph: Graph) -> Graph:
        """A copy that also gives the parts, in place of the results that they make up."""
        copy = replace(graph, state=()).copy()
        copy.body.results = [part for _, part in self._parts(copy)]
        copy.body.prune()
        return copy


def _split(value: Value) -> list[Value]:
    """What is concatenated to make the value."""
    node = behind_reshapes(value).producer
    if node is None or node.op != "cat" or not value.is_float:
        return [value]
    return [part for operand in node.operands if operand.data is None for part in _split(operand)]


def _has_parts(output: Value) -> bool:
    parts = _split(output)
    return 1 < len(parts) <= MOST_PARTS or len(set(map(_head, parts))) > max(len(parts) / 2, 1)


def _head(value: Value) -> int | None:
    """What identifies the last weight that a value comes from."""
    while (node := value.producer) and not node.operator.has_weight and variables(node):
        value = variables(node)[0]
    return id(node["weight"].data) if node and node.operator.has_weight else None


def _holds_logits(part: Value, name: str) -> bool:
    """Whether the last axis is for a softmax: by its name, or as a classifier's head makes it."""
    classes = part.shape[-1] if part.is_float and part.rank in (2, 3) else 1
    if "logits" in name:
        return classes != 1
    head = behind_views(part).producer
    if head is None or not head.operator.is_layer or activation(head) or head.attrs["clamp"]:
        return False
    pool = behind_views(head["x"]).producer
    pooled = pool is not None and pool.operator.kind is Kind.AVERAGE
    return pooled and part.rank == 2 and isinstance(classes, int) and classes >= MANY_CLASSES


def _by_sample(output: Array, size: int) -> Array:
    """One row per sample, or a single row if the output has no such axis."""
    rows = size if output.shape[:1] == (size,) else 1
    return output.reshape(rows, output.size // rows).astype(np.float64)


def _centred(array: Array) -> Array:
    return np.asarray(array - array.mean(-1, keepdims=True)) if array.size else array


def _signal(arrays: Sequence[Array], sizes: Sequence[int], logits: bool) -> float:
    """The energy about each sample's mean, or about the mean of all if samples have no spread."""
    if arrays[0].dtype != np.float32 or not any(array.size for array in arrays):
        return sum(array.size for array in arrays) or 1
    finite = [np.where(np.abs(array) < 1e30, array, 0).astype(np.float64) for array in arrays]
    samples = finite if logits else list(map(_by_sample, finite, sizes))
    everything = np.concatenate([array.ravel() for array in finite])
    energy = float(np.square(everything).sum())
    spreads = [sum(np.square(_centred(rows)).sum() for rows in samples)]
    # A few numbers say too little of how far they vary.
    spreads += [np.square(_centred(everything)).sum()] if everything.size >= 8 else []
    return next((float(spread) for spread in spreads if spread > 1e-10 * energy), energy or 1)


@np.errstate(invalid="ignore")
def _differences(arrays: Sequence[Array], sizes: Sequence[int]) -> float:
    """The energy about each element's mean over the samples. Infinite, if that says nothing."""
    samples = list(map(_by_sample, arrays, sizes))
    if arrays[0].dtype != np.float32 or len({rows.shape[1] for rows in samples}) > 1:
        return np.inf
    rows = np.concatenate(samples)
    if len(rows) < 2 or rows.size < 8:
        return np.inf
    energy = float(rows.var(0, ddof=1).sum() * len(rows))
    return energy if energy > 1e-10 * np.square(rows).sum() else np.inf


@np.errstate(invalid="ignore")
def _errors(expected: Array, actual: Array, logits: bool, size: int) -> Array:
    """Each sample's squared error. Of indices and booleans, how many differ."""
    if expected.shape != actual.shape:
        return np.full(size, _signal([expected], [size], logits) / size)
    if expected.dtype == np.float32:
        gaps = np.where(np.isfinite(expected), actual.astype(np.float64) - expected, 0)
        # A softmax ignores what a row's logits have in common.
        squares = np.square(_centred(gaps) if logits else gaps)
        errors = _by_sample(np.nan_to_num(squares, nan=1e100, posinf=1e100), size).sum(1)
    else:
        errors = _by_sample(actual != expected, size).sum(1)
    return np.broadcast_to(errors * len(errors) / size, size)


@np.errstate(invalid="ignore")
def softmax_sums(expected: Array, actual: Array, logits: bool) -> tuple[float, float]:
    """The squared error of the probabilities, and their energy."""
    if not logits or expected.shape != actual.shape:
        return np.inf, 1
    weights = [np.exp(x - x.max(-1, keepdims=True, initial=-np.inf)) for x in (expected, actual)]
    wanted, got = (weight / weight.sum(-1, keepdims=True) for weight in weights)
    return float(np.nan_to_num(np.square(got - wanted), nan=1).sum()), float(np.nansum(wanted**2))
