"""Rounds a layer's weights so that its output, rather than each weight, stays close."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, ChannelQuantParams, Node, Value, constant
from qfuse.ops.weights import PAIR_LIMIT, as_rows, largest_sum
from qfuse.quantization.calibration.moments import Moments
from qfuse.quantization.codebooks import Codebooks, fit_codebooks
from qfuse.quantization.groups import Feedback, GroupRounder, rounding_order
from qfuse.quantization.weights import (
    LARGEST_CODE,
    as_constant,
    choose_scales,
    float_rows,
    has_pair_limit,
    round_nearest,
)

# Feedback trusts no input direction to stay quieter than this share of the average one.
DAMPING = 0.01
# The errors of so many columns are passed on together, in one matrix product.
PANEL = 32
# Where an input is smooth, the errors of a channel's taps add up, and pooling does not average them
# out. So their sum counts so many times more than the covariance alone says.
SMOOTHNESS = 4


class Rounded(NamedTuple):
    """An int8 weight, what the bias needs for smoothing, and what would correct it further."""

    weight: Value
    offset: Array
    correction: Array


def round_layer(
    node: Node,
    moments: Moments,
    *,
    equalized: Array | None = None,
    smoothing: tuple[Array, Array] | None = None,
    feedback: bool = False,
    corrected: bool = True,
    given: Value | None = None,
    change: Array | None = None,
    group: int | None = None,
) -> Rounded:
    """`equalized` holds the factors that the layer's input gained since `moments` saw it.

    `smoothing` is the gain and the shift that it is yet to get, which the weight must undo.
    With `corrected`, the bias will take up the mean error, so rounding need not.
    With a `given` int8 weight, only that mean error is left to find.
    `change` is added to the float weight's rows first. With a `group`, the weight has 4 bits.
    """
    rows, paired = float_rows(node), has_pair_limit(node)
    rows = rows if change is None else rows + change
    factors = np.ones_like(moments.mean) if equalized is None else moments.by_column(equalized)
    mean = moments.mean * factors
    offset: Array = np.zeros(len(rows), np.float32)
    if smoothing is not None:
        gain, shift = smoothing
        rows, factors, mean = rows / gain, factors * gain, mean * gain + shift
        offset = -(rows @ shift)
    left = mean if feedback and not corrected else np.zeros_like(mean)
    energy = (moments.variance * factors**2 + left**2).mean(0)
    if given is None and group:
        rounder = GroupRounder(rows, choose_scales(rows, paired=False), group, energy)
        if feedback and moments.blocks:
            codes = rounder.round_with_feedback(_group_feedback(moments, factors, left, group))
        else:
            codes = rounder.round_nearest()
        given = constant(codes, rounder.quant, node["weight"].name)
    if given is not None:
        assert given.data is not None
        assert isinstance(given.quant, ChannelQuantParams)
        codes, scales = as_rows(given.data), given.quant.scales
        steps = rows / scales[:, None]
    else:
        scales = choose_scales(rows, paired, energy)
        steps = rows / scales[:, None]
        if feedback:
            codes = _feed_back(steps, moments, factors, left, paired)
        if not feedback or (steps.shape[1] > 2**16 and largest_sum(codes) >= 2**31):
            codes = round_nearest(steps, paired)
    errors = (steps - codes).reshape(moments.groups, -1, steps.shape[1])
    correction = (errors @ mean[..., None].astype(np.float32)).ravel() * scales
    correction *= _certainty(mean, moments.variance * factors**2, moments.count)
    return Rounded(given or as_constant(node, codes, scales), offset, correction)


class MatrixRounder:
    """Rounds a linear layer's rows, given the `hessian` that says how their errors add up.

    They may come in parts, which all take the codebooks of the first. Those begin at `start`.
    """

    def __init__(
        self, hessian: Array, group: int | None, feedback: bool, start: Array | None = None
    ) -> None:
        self._start = start
        self._group, self._energy = group, np.diagonal(hessian).copy()
        self._feedback: Feedback | None = None
        self._books: Codebooks | None = None
        if feedback:
            self._feedback = _ordered_feedback(np.arange(len(hessian)), hessian, group)

    def round(self, rows: Array) -> tuple[Array, ChannelQuantParams]:
        feedback = self._feedback
        if self._group:
            scales = choose_scales(rows, False)
            rounder = GroupRounder(rows, scales, self._group, self._energy, self._fit)
            if feedback:
                return rounder.round_with_feedback(iter([feedback])), rounder.quant
            return rounder.round_nearest(), rounder.quant
        scales = choose_scales(rows, True, self._energy)
        steps = rows / scales[:, None]
        # Feedback could take the sums of a very long row past an int32.
        if feedback and rows.shape[1] <= 2**16:
            codes = _round_block(np.ascontiguousarray(steps.T)[None], feedback.shares[None], True)
            return codes[0].T, ChannelQuantParams(scales)
        return round_nearest(steps, True), ChannelQuantParams(scales)

    def _fit(self, steps: Array, group: int, importance: Array) -> Codebooks:
        self._books = self._books or fit_codebooks(steps, group, importance, self._start)
        return self._books


def _certainty(mean: Array, variance: Array, samples: int) -> float:
    """The share of a measured mean that is not the luck of the samples."""
    if samples < 2 or not mean.any():
        return 0
    return max(0, 1 - float(variance.sum() / (samples - 1) / np.square(mean).sum()))


def _feed_back(steps: Array, moments: Moments, factors: Array, mean: Array, paired: bool) -> Array:
    """Rounds column by column, each making up for the errors of those that its input follows."""
    columns = steps.reshape(moments.groups, -1, steps.shape[1]).transpose(0, 2, 1)
    codes = np.empty(columns.shape, np.float32)
    for index, block in enumerate(moments.blocks):
        shares, _ = _shares(_hessian(moments, index, factors, mean))
        codes[:, block] = _round_block(np.ascontiguousarray(columns[:, block]), shares, paired)
    return codes.transpose(0, 2, 1).reshape(steps.shape)


def _group_feedback(
    moments: Moments, factors: Array, mean: Array, group: int
) -> Iterator[Feedback]:
    for index, block in enumerate(moments.blocks):
        (hessian,) = _hessian(moments, index, factors, mean)
        yield _ordered_feedback(block, hessian, group)


def _ordered_feedback(columns: Array, hessian: Array, group: int | None) -> Feedback:
    if group:
        order = rounding_order(columns, np.diagonal(hessian), group)
        columns, hessian = columns[order], hessian[np.ix_(order, order)]
    (shares,), (costs,) = _shares(hessian[None])
    return Feedback(columns, shares, np.asarray(costs / costs.max(), np.float32))


def _hessian(moments: Moments, index: int, factors: Array, mean: Array) -> Array:
    """How the errors of one block's columns add up in the output, with damping."""
    block = moments.blocks[index]
    f, m, width = factors[:, block], mean[:, block], len(block)
    hessian = moments.covariance(index) * f[..., None] * f[:, None] + m[..., None] * m[:, None]
    if moments.taps > 1:
        channels = block % (factors.shape[1] // moments.taps)
        spread = np.sqrt(moments.variance[:, block]) * f
        hessian += (
            SMOOTHNESS * (channels[:, None] == channels) * spread[..., None] * spread[:, None]
        )
    # The covariance of a constant input is nothing but rounding, which this outweighs.
    floor = 1e-8 * np.square(moments.mean[:, block] * f).mean(1, keepdims=True)
    floor += 1e-36 * np.square(f).max()
    diagonal = np.maximum(np.diagonal(hessian, axis1=1, axis2=2), 0)
    level = diagonal.mean(1, keepdims=True)
    # With few samples for the width, most correlations are chance, and fitting them does harm.
    damping = floor + DAMPING * level + diagonal * (width / moments.count / 2)
    hessian[:, range(width), range(width)] += damping
    return np.asarray(hessian)


def _shares(hessian: Array) -> tuple[Array, Array]:
    """`shares[j, i]` is the part of column `i`'s error that the later column `j` takes on.

    With it comes the cost of the squared error that is then left in each column.
    """
    lower = np.linalg.cholesky(hessian[:, ::-1, ::-1])
    diagonal = np.diagonal(lower, axis1=1, axis2=2).copy()
    lower /= diagonal[:, None]
    shares = np.ascontiguousarray(lower[:, ::-1, ::-1].transpose(0, 2, 1), np.float32)
    return shares, np.square(diagonal[:, ::-1])


def _round_block(steps: Array, shares: Array, paired: bool) -> Array:
    """The codes for `steps[group, column, output]`."""
    codes, errors = np.empty_like(steps), np.empty_like(steps)
    for start in range(0, steps.shape[1], PANEL):
        panel = slice(start, start + PANEL)
        wanted = steps[:, panel] + shares[:, panel, :start] @ errors[:, :start]
        for j in range(start, start + wanted.shape[1]):
            passed = shares[:, j : j + 1, start:j] @ errors[:, start:j]
            code = np.rint(wanted[:, j - start] + passed[:, 0])
            code = np.maximum(np.minimum(code, LARGEST_CODE), -LARGEST_CODE)
            if paired and j % 2:
                first = codes[:, j - 1]
                code = np.maximum(np.minimum(code, PAIR_LIMIT - first), -PAIR_LIMIT - first)
            codes[:, j], errors[:, j] = code, steps[:, j] - code
    return codes
