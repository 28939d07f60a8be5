"""Per-channel int8 weights that the fastest kernel sums exactly, at the least cost in error."""

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, ChannelQuantParams, Graph, GroupQuantParams, Kind, Node, Value, constant
from qfuse.ir.quant import ACTIVATION_TYPES, BLOCK, WEIGHT_TYPE
from qfuse.ops.weights import PAIR_LIMIT, as_rows, from_rows, largest_sum
from qfuse.passes import journal
from qfuse.quantization.groups import GroupRounder
from qfuse.recipe import Recipe, Settings

LARGEST_CODE = WEIGHT_TYPE.max
SMALLEST_SCALE = 1e-30
SCALE_CANDIDATES = 12
_GROUPABLE = ("linear", "embedding", "embedding_bag")
_ROWS_AT_ONCE = 2048


def weight_group(node: Node, settings: Settings) -> int | None:
    """The size of the groups, if the node's weight is to have 4 bits."""
    if settings.weight_bits != 4 or node.op not in _GROUPABLE:
        return None
    return BLOCK if settings.group_size == "auto" else settings.group_size


def weight_bits(node: Node) -> int | None:
    """The bits of a lowered node's weight, if that is quantized."""
    quant = node["weight"].quant if node.operator.has_weight else None
    if not isinstance(quant, ChannelQuantParams):
        return None
    return 4 if isinstance(quant, GroupQuantParams) else 8


def note_ungroupable(lowered: Graph, recipe: Recipe) -> None:
    """Tells the report which layers were asked for 4 bits, and cannot have them."""
    names = [
        node.name
        for node in lowered.walk()
        if weight_bits(node) and node.op not in _GROUPABLE
        if recipe.settings(node).weight_bits == 4
    ]
    if names:
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        why = "only linear layers and tables take 4, not convolutions or recurrences"
        journal.note(lowered, f"The weights of {listed} keep 8 bits: {why}.")


def quantize_weight(node: Node, name: str = "weight", group: int | None = None) -> Value:
    """A layer's weight rounded to the nearest codes, with no knowledge of its input.

    With a `group`, it has 4 bits.
    """
    rows, paired = float_rows(node, name), has_pair_limit(node)
    if group:
        rounder = GroupRounder(rows, choose_scales(rows, paired=False), group)
        return constant(rounder.round_nearest(), rounder.quant, node[name].name)
    scales, codes = choose_scales(rows, paired), np.empty(rows.shape, WEIGHT_TYPE.dtype)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        codes[part] = round_nearest(rows[part] / scales[part, None], paired)
    return as_constant(node, codes, scales, name)


def float_rows(node: Node, name: str = "weight") -> Array:
    """The float weight with one row per output channel, in the order of summation."""
    weight = node[name]
    assert weight.data is not None
    if not np.isfinite(weight.data).all():
        raise QfuseError(
            f"The weight of {node.name} holds NaN or infinity. Check the float model's weights."
        )
    return as_rows(weight.data)


def as_constant(node: Node, codes: Array, scales: Array, name: str = "weight") -> Value:
    """Rows of codes in the form of the node's weight."""
    weight = node[name]
    assert weight.data is not None
    data = from_rows(codes.astype(WEIGHT_TYPE.dtype), weight.data.shape)
    return constant(data, ChannelQuantParams(scales.astype(np.float32)), weight.name)


def has_pair_limit(node: Node) -> bool:
    """Embeddings sum nothing, and depthwise kernels widen before they multiply."""
    if not node.operator.is_layer:
        return node.operator.kind is Kind.RECURRENT
    outputs, inputs = node["weight"].shape[:2]
    return not (node.op == "conv" and inputs == 1 and outputs == node.attrs["groups"] != 1)


def choose_scales(rows: Array, paired: bool, energy: Array | None = None) -> Array:
    """Each row's scale. `energy` is the mean square of the input that each column meets."""
    scales = np.maximum(rows.max(1), -rows.min(1)) / np.float32(LARGEST_CODE)
    # Any scale suits a row of zeros. A usual one keeps exporters' integer biases in range.
    scales[scales == 0] = scales.max() or 1 / LARGEST_CODE
    scales = np.maximum(scales, np.float32(SMALLEST_SCALE))
    if paired and rows.shape[1] > 1:
        scales = scales * _coarsening(rows / scales[:, None], energy)
    if ACTIVATION_TYPES[8].max * LARGEST_CODE * rows.shape[1] >= 2**31:
        # Rounding at most doubles a magnitude.
        totals = 2 * np.abs(rows).sum(1, dtype=np.float64)
        while largest_sum(np.rint(rows / scales[:, None])) >= 2**31:
            scales = np.maximum(scales, np.minimum(scales * 1.25, totals * 256 / 2**31))
    return np.asarray(scales, np.float32)


def _coarsening(steps: Array, energy: Array | None) -> Array:
    """For each row, the factor on its scale at which rounding and trimming cost least together.

    A scale that no pair exceeds can be twice as coarse, for the sake of one pair in thousands.
    """
    count, width = steps.shape
    weight = np.ones(width) if energy is None else energy / (energy.mean() or 1) + 0.1
    sums = np.abs(steps[:, 0 : width - 1 : 2] + steps[:, 1::2])
    row, pair = np.nonzero(sums > PAIR_LIMIT)
    peaks = sums[row, pair]
    trim_cost = (weight[2 * pair] + weight[2 * pair + 1]) / 4
    safe = np.maximum(sums.max(1) / PAIR_LIMIT, 1)
    factors = safe ** np.linspace(0, 1, SCALE_CANDIDATES)[:, None]
    costs = [
        factor**2 / 12 * weight.sum()
        + np.bincount(row, trim_cost * np.maximum(peaks - PAIR_LIMIT * factor[row], 0) ** 2, count)
        for factor in factors
    ]
    return np.asarray(factors[np.argmin(costs, 0), np.arange(count)], np.float32)


def round_nearest(steps: Array, paired: bool) -> Array:
    """The nearest codes, as floats. The two of a pair past the limit each give up half."""
    codes = np.clip(np.rint(steps), -LARGEST_CODE, LARGEST_CODE)
    if paired:
        width = steps.shape[1]
        sums = codes[:, 0 : width - 1 : 2] + codes[:, 1::2]
        row, pair = np.nonzero(np.abs(sums) > PAIR_LIMIT)
        total = np.copysign(PAIR_LIMIT, sums[row, pair])
        first = np.rint((total + steps[row, 2 * pair] - steps[row, 2 * pair + 1]) / 2)
        first = np.copysign(np.clip(np.abs(first), PAIR_LIMIT - LARGEST_CODE, LARGEST_CODE), total)
        codes[row, 2 * pair], codes[row, 2 * pair + 1] = first, total - first
    return np.asarray(codes)
