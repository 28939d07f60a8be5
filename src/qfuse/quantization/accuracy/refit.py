"""Fits each layer, in order, to the float model's result from the quantized model's input.

A layer then makes up for what it can predict of the error before it, as in Qronos and AdaRound.
Its float weight gets a least-squares change and is rounded again, and its bias is set anew.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, GroupQuantParams, Node, Value, constant
from qfuse.ir.sizes import count, evaluate, symbols_in
from qfuse.ops import bind_inputs
from qfuse.ops.codes import real
from qfuse.ops.interpreter import array_of, resolved
from qfuse.ops.weights import as_rows
from qfuse.quantization import lower
from qfuse.quantization.accuracy.converter import Candidate
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.accuracy.rounding import round_layer
from qfuse.quantization.calibration.moments import Moments
from qfuse.quantization.calibration.rows import Rows
from qfuse.quantization.calibration.sample import Piece
from qfuse.quantization.weights import float_rows

# A layer is fitted on so many elements of its input's rows, within these numbers of rows.
ELEMENTS, FEWEST_ROWS, MOST_ROWS = 2**23, 4096, 2**15
# Both models' activations are held for all samples at once. The largest may take so many bytes.
LARGEST_ACTIVATION = 2**27
# With fewer rows for each column, a change of the weight fits chance more than error.
ROWS_PER_COLUMN = 6
# A mean error is taken over so many further rows of zeros.
PRIOR_ROWS = 8


class _Sample(NamedTuple):
    """Rows of the quantized model's input, and what the float weight's result lacks on each.

    An error `counts` unless a ReLU erases it.
    """

    x: Array
    errors: Array
    counts: Array


def refit(
    candidate: Candidate, layers: Sequence[Node], pieces: Sequence[Piece], threads: int | None
) -> Candidate:
    """The candidate with new weights and biases for those `layers` that no control flow hides."""
    pieces = _affordable(candidate.graph, pieces)
    if len(pieces) < 2:
        return candidate
    result = replace(candidate, weights=dict(candidate.weights), biases=dict(candidate.biases))
    lowered = lower(candidate.qdq())
    steps = {id(n["weight"].data): n for n in lowered.body.nodes if n.operator.is_layer}
    inputs = [piece.arrays for piece in pieces]
    exact, rounded = Lockstep(candidate.graph, inputs, threads), Lockstep(lowered, inputs, threads)
    for node in layers:
        step = steps.get(id(candidate.weights[node].data)) if node in candidate.weights else None
        if step is None:
            continue
        layer = candidate.mapped(node)
        try:
            exact.run_up_to(layer, inclusive=True)
            rounded.run_up_to(step)
        except QfuseError:  # A value in the middle of the model holds NaN.
            return candidate
        smoothing = candidate.smoothing.get(node["x"]) if step.operand("row_scale") else None
        pairs = zip(pieces, exact.known, rounded.known, strict=True)
        matrix = float_rows(layer)
        most = np.clip(ELEMENTS // matrix.shape[1], FEWEST_ROWS, MOST_ROWS) // len(pieces)
        random, samples = np.random.default_rng(0), []
        for piece, floats, codes in pairs:
            attrs = resolved(layer, bind_inputs(candidate.graph, piece.arrays))
            rows = Rows(layer, attrs, array_of(layer["x"], floats).shape)
            if rows.count:
                chosen = rows.some(int(most) + 1, random)
                samples.append(_sample(layer, matrix, step, rows, chosen, floats, codes, smoothing))
        if len(samples) > 1 and (fitted := _fit(layer, result.weights[node], samples, smoothing)):
            weight, result.biases[node] = fitted
            result.weights[node] = weight
            step["weight"] = constant(np.asarray(weight.data), weight.quant)
            step["bias"] = constant(result.biases[node])
    return result


def _affordable(graph: Graph, pieces: Sequence[Piece]) -> list[Piece]:
    """As many as memory allows. None, if the data decides a size: the two models might differ."""
    kept, total = [], 0
    values = [value for node in graph.body.nodes for value in node.outputs]
    needed = symbols_in(tuple(value.shape for value in values))
    for piece in pieces:
        sizes = bind_inputs(graph, piece.arrays)
        if needed - sizes.keys() or any(node.op == "bind" for node in graph.body.nodes):
            return []
        total += 4 * max((evaluate(count(value.shape), sizes) for value in values), default=0)
        if total <= LARGEST_ACTIVATION:
            kept.append(piece)
    return kept


def _sample(
    layer: Node,
    matrix: Array,
    step: Node,
    rows: Rows,
    chosen: Array,
    floats: dict[Value, Array],
    codes: dict[Value, Array],
    smoothing: tuple[Array, Array] | None,
) -> _Sample:
    x = real(step["x"], array_of(step["x"], codes))
    if step.operand("row_scale"):
        scale, zero = (codes[step[name]][..., None] for name in ("row_scale", "row_zero_point"))
        x = (x - zero).astype(np.float32) * scale
    if smoothing is not None:
        x = (x - smoothing[1]) / smoothing[0]
    weight = matrix.reshape(rows.groups, -1, matrix.shape[1])
    errors = rows.take(array_of(layer["x"], floats) - x, chosen) @ weight.transpose(0, 2, 1)
    if residual := step.operand("residual"):
        gap = array_of(layer["residual"], floats) - real(residual, array_of(residual, codes))
        errors += rows.take_outputs(gap, chosen)
    counts = np.ones(errors.shape, bool)
    if (layer.attrs["clamp"] or (None,))[0] == 0:
        counts = rows.take_outputs(floats[layer.output], chosen) != 0
    return _Sample(rows.take(x, chosen), errors, counts)


def _fit(
    layer: Node, weight: Value, samples: Sequence[_Sample], smoothing: tuple[Array, Array] | None
) -> tuple[Value, Array] | None:
    """The layer's new weight and bias. With few rows for its width, it keeps `weight`."""
    # Two halves of the samples each give an estimate, and only what they agree on is trusted.
    middle = sum(sample.x.shape[1] for sample in samples[::2])
    halves, ordered = (slice(middle), slice(middle, None)), [*samples[::2], *samples[1::2]]
    x, errors, counts = (np.concatenate(arrays, 1) for arrays in zip(*ordered, strict=True))
    groups, rows, width = x.shape
    moments = Moments(layer, covariance=rows >= ROWS_PER_COLUMN * width)
    moments.update(x)
    if not moments.finish() or not np.isfinite(errors).all():
        return None
    mean = moments.mean.astype(np.float32)[:, None]
    x -= mean
    if moments.blocks:
        change = np.zeros((groups, width, errors.shape[2]), np.float32)
        left = (errors - _mean(errors, counts)) * counts
        for index, columns in enumerate(moments.blocks):
            part = x if len(columns) == width else x.take(columns, 2)
            change[:, columns] = _regress(moments, index, part, left, halves)
            left -= (part @ change[:, columns]) * counts
        by_row = change.transpose(0, 2, 1).reshape(-1, width)
        group = weight.quant.group if isinstance(weight.quant, GroupQuantParams) else None
        weight = round_layer(
            layer, moments, smoothing=smoothing, feedback=True, change=by_row, group=group
        ).weight
    gain, shift = smoothing or (np.float32(1), np.zeros(width, np.float32))
    stored = as_rows(real(weight, np.asarray(weight.data)))
    lost = (float_rows(layer) - stored * gain).reshape(groups, -1, width).transpose(0, 2, 1)
    # The bias takes up the mean of what is left, where that counts.
    errors += x @ lost
    trust = np.sqrt(counts.mean(1, keepdims=True)) + 1e-3
    left = _agreed(*(trust * _mean(errors[:, half], counts[:, half]) for half in halves)) / trust
    bias, own = (left + mean @ lost).ravel() - stored @ shift, layer.operand("bias")
    return weight, np.asarray(bias if own is None else bias + own.data, np.float32)


def _regress(
    moments: Moments, block: int, x: Array, errors: Array, halves: Sequence[slice]
) -> Array:
    """The weights whose product with one block's columns, `x`, comes nearest to the errors."""
    covariance, width = moments.covariance(block), x.shape[2]
    diagonal = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    level = diagonal.mean(1, keepdims=True)
    floor = 1e-8 * np.square(moments.mean).mean(1, keepdims=True) + 1e-36
    # The fewer the rows for the width, the less a quiet direction is trusted to stay so.
    damping = floor + (level + diagonal) * (width / moments.count) ** 2
    covariance[:, range(width), range(width)] += damping
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    products = [
        x[:, half].transpose(0, 2, 1) @ errors[:, half] / len(x[0, half]) for half in halves
    ]
    return np.asarray(whitening.transpose(0, 2, 1) @ _agreed(*(whitening @ p for p in products)))


def _mean(errors: Array, counts: Array) -> Array:
    """Of those that count, and nearer to zero if they are few."""
    total = np.sum(errors, 1, where=counts, keepdims=True)
    return np.asarray(total / (counts.sum(1, keepdims=True) + PRIOR_ROWS), np.float32)


def _agreed(first: Array, second: Array) -> Array:
    """The mean of two estimates, each group's shrunk by the share of it that is chance."""
    mean = (first + second) / 2
    shared = (first * second).sum((1, 2), keepdims=True, dtype=np.float64)
    energy = np.square(mean, dtype=np.float64).sum((1, 2), keepdims=True)
    return np.asarray(mean * np.clip(shared / np.maximum(energy, 1e-300), 0, 1), np.float32)
