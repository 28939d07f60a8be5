"""Measures a quantized language model's results against the float ones, a few tokens at a time."""

from collections.abc import Mapping, Sequence

import numpy as np

from qfuse.ir import Array, ChannelQuantParams, Graph, Node, Value
from qfuse.quantization.accuracy.evaluator import softmax_sums
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.calibration.sample import Piece
from qfuse.quantization.language.tokens import real_tokens, rows_of

# So many logits exist at once.
LOGITS = 2**21
COLUMNS = 2048


def result_errors(
    heads: Sequence[Node],
    floats: Sequence[Mapping[Value, Array]],
    outputs: Sequence[Value],
    lowered: Graph,
    pieces: Sequence[Piece],
    threads: int | None,
) -> list[float]:
    """The squared error of the probabilities and then of each output, as a share of the signal.

    For each piece, `floats` has what the float model's last layers, the `heads`, read, and its
    `outputs` other than the logits.
    """
    layers = [node for node in lowered.body.nodes if node.operator.is_layer]
    lasts, last = layers[-len(heads) :], layers[-len(heads)]
    run = Lockstep(lowered, [piece.arrays for piece in pieces], threads, spills=True)
    run.run_up_to(last)
    step = max(LOGITS // sum(len(np.asarray(head["weight"].data)) for head in heads), 1)
    sums = np.zeros((1 + len(outputs), 2))
    for piece, own, known in zip(pieces, floats, run.known, strict=True):
        codes, scale, zero = (known[last[name]] for name in ("x", "row_scale", "row_zero_point"))
        pair = [own[heads[0]["x"]], (codes - zero[..., None]).astype(np.float32) * scale[..., None]]
        real = real_tokens(lowered, piece.arrays, last["x"])
        exact, rounded = (rows_of(array, real) for array in pair)
        for start in range(0, len(exact), step):
            part = slice(start, start + step)
            expected, actual = _logits(heads, exact[part]), _logits(lasts, rounded[part])
            sums[0] += softmax_sums(expected, actual, logits=True)
            sums[1] += _energies(expected, actual)
        for total, value, twin in zip(sums[2:], outputs[1:], lowered.outputs[1:], strict=True):
            real = real_tokens(lowered, piece.arrays, twin)
            total += _energies(rows_of(own[value], real), rows_of(known[twin], real))
    return [*map(float, np.nan_to_num(sums[:, 0] / np.maximum(sums[:, 1], 1e-30), nan=1e20))]


def _energies(expected: Array, actual: Array) -> list[float]:
    return [float(np.vdot(a, a)) for a in (actual - expected, expected)]


def _logits(layers: Sequence[Node], rows: Array) -> Array:
    """About each row's mean, which a softmax ignores."""
    logits = np.concatenate([_applied(layer, rows) for layer in layers], 1)
    logits -= logits.mean(1, keepdims=True)
    return logits


def _applied(layer: Node, rows: Array) -> Array:
    weight, bias = layer["weight"], layer.operand("bias")
    matrix = np.asarray(weight.data)
    logits = np.empty((len(rows), len(matrix)), np.float32)
    for start in range(0, len(matrix), COLUMNS):
        part = slice(start, start + COLUMNS)
        logits[:, part] = rows @ matrix[part].astype(np.float32, copy=False).T
    if isinstance(weight.quant, ChannelQuantParams):
        logits *= weight.quant.scales
    if bias is not None:
        logits += np.asarray(bias.data)
    return logits
