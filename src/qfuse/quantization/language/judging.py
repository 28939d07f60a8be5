"""Measures a quantized language model's logits against the float ones, a few tokens at a time."""

from collections.abc import Sequence

import numpy as np

from qfuse.ir import Array, ChannelQuantParams, Graph, Node
from qfuse.quantization.accuracy.evaluator import softmax_sums
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.calibration.sample import Piece
from qfuse.quantization.language.tokens import real_tokens, rows_of

# So many logits exist at once, and so many layers are packed.
LOGITS, LAYERS = 2**21, 4
COLUMNS = 2048


def logit_errors(
    heads: Sequence[Node],
    inputs: Sequence[Array],
    lowered: Graph,
    pieces: Sequence[Piece],
    threads: int | None,
) -> tuple[float, float]:
    """The squared error of the logits and of their probabilities, each as a share of the signal.

    `inputs` has what the float model's last layers, the `heads`, read for each piece.
    """
    layers = [node for node in lowered.body.nodes if node.operator.is_layer]
    lasts, last = layers[-len(heads) :], layers[-len(heads)]
    run = Lockstep(lowered, [piece.arrays for piece in pieces], threads, spills=True)
    for layer in (*layers[: -len(heads) : LAYERS], last):
        run.run_up_to(layer)
    step = max(LOGITS // sum(len(np.asarray(head["weight"].data)) for head in heads), 1)
    sums = np.zeros((2, 2))
    for piece, x, known in zip(pieces, inputs, run.known, strict=True):
        codes, scale, zero = (known[last[name]] for name in ("x", "row_scale", "row_zero_point"))
        pair = [x, (codes - zero[..., None]).astype(np.float32) * scale[..., None]]
        real = real_tokens(lowered, piece.arrays, last["x"])
        exact, rounded = (rows_of(array, real) for array in pair)
        for start in range(0, len(exact), step):
            part = slice(start, start + step)
            expected, actual = _logits(heads, exact[part]), _logits(lasts, rounded[part])
            sums[0] += [np.vdot(a, a) for a in (actual - expected, expected)]
            sums[1] += softmax_sums(expected, actual, logits=True)
    shares = np.nan_to_num(sums[:, 0] / np.maximum(sums[:, 1], 1e-30), nan=1e20)
    return float(shares[0]), float(shares[1])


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
