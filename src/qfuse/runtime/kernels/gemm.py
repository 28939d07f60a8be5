"""What convolutions, linear layers and matrix products share: weights, epilogue, `gemm` step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfuse import _native
from qfuse.ir import Array, Dim, GroupQuantParams, Node, Shape
from qfuse.ir.sizes import count
from qfuse.ops import operand, quant_of
from qfuse.ops.matrix import output_gain, sum_scales
from qfuse.ops.registry import require
from qfuse.ops.weights import PAIR_LIMIT, as_rows, from_rows, largest_sum, pair_peaks
from qfuse.runtime.kernels import packing
from qfuse.runtime.kernels.nibbles import pack_nibbles
from qfuse.runtime.planning.planner import Planner, activation, reals, written
from qfuse.runtime.planning.steps import Fields, code
from qfuse.runtime.planning.views import Ints, View, constant_view

Unpack = Callable[[], Array]
_SHALLOW_TERMS = 4 * _native.CONSTANTS["SHALLOW_STEPS"]
_SPARSE_BLOCK = 128  # The columns and the terms that `gemm_sparse.h` takes at once.


@dataclass(frozen=True)
class Packed:
    """A node's weights for one kernel. `gemm_type` names the microkernel that reads them.

    `order` and `limits` are for the two kinds of int16 accumulation: see `gemm_int16.h` and
    `gemm_spans.h` in `csrc/microkernels`. With `nibbles`, the weights have 4 bits.
    `peaks` are for `gemm_sparse.h`, and `column_terms` for `gemm_paired.h`.
    """

    weights: View
    channels: View
    gemm_type: str
    order: View | None = None
    limits: View | None = None
    nibbles: Fields | None = None
    peaks: View | None = None
    column_terms: View | None = None


@dataclass(frozen=True, kw_only=True)
class PackedWeight(Packed):
    """A packed constant. `unpack` gives it back, so the graph need not keep it too."""

    unpack: Unpack


def _float_terms(node: Node) -> list[Array]:
    """Each output channel's scale, bias and last factor."""
    terms = [operand(node, "bias"), operand(node, "gain")]
    constant = all(term is None or (term.data is not None and term.is_float) for term in terms)
    require(constant, "its bias or gain is no constant")
    bias, gain = (None if term is None else term.data for term in terms)
    x, weight = node.operands[:2]
    channels: Any = weight.shape[0]
    given = (sum_scales(x, weight), bias, output_gain(node.output, gain))
    return [
        np.full(channels, neutral if term is None else term, np.float32)
        for term, neutral in zip(given, (1, 0, 1), strict=True)
    ]


def channel_terms(p: Planner, weight: Array, groups: int = 1) -> View:
    """What the epilogue reads for each output channel of the planner's node."""
    sums = np.zeros(len(weight), np.int32)
    if weight.dtype == np.int8:
        short = 255 * 128 * weight[0].size < 2**31
        require(short or largest_sum(weight) < 2**31, "its sums could overflow: keep it float")
        sums = weight.reshape(len(weight), -1).sum(1, dtype=np.int32)
    # A transposed convolution may compute each channel for several pixels at once.
    terms = [np.resize(term, len(weight)) for term in _float_terms(p.node)]
    return p.keep(packing.channel_panels([sums, *terms], groups, p.isa.panel))


def weight_of(p: Planner, x: View) -> Array:
    weight = p.node.operands[1]
    data = weight.data  # Each read of a released weight unpacks it.
    require(data is not None, "its weight is no constant")
    valid = x.dtype in {"float32": ("float32",), "int8": ("uint8", "uint16")}.get(weight.dtype, ())
    require(valid and (weight.is_float or weight.quant), "its factors have the wrong dtypes")
    assert data is not None
    return data


def _saturates(p: Planner, rows: Array) -> bool:
    return p.isa.gemm["U8S8"].pair_limited and bool(pair_peaks(rows).max() > PAIR_LIMIT)


def pack_weights(
    p: Planner,
    rows: Array,
    groups: int,
    *,
    choices: Sequence[str] = ("U8S8_INT16",),
    widened: bool = False,
) -> tuple[View, str, View | None]:
    """Panels, their microkernel and their order. Weights that could saturate U8S8 go to S16.

    Other int8 weights take the first of the `choices` that the CPU has and that suits them.
    """
    gemm_type = "F32" if rows.dtype == np.float32 else "U8S8"
    if widened or (gemm_type == "U8S8" and _saturates(p, rows)):
        rows, gemm_type = rows.astype(np.int16), "S16"
    panels = packing.panels(rows, groups, p.isa.panel)
    for kind in choices if gemm_type == "U8S8" else ():
        if kind not in p.isa.gemm:
            continue
        if kind == "U8S8_MATRIX":
            return p.keep(packing.paired_steps(panels)), kind, None
        if kind != "U8S8_INT16":
            return p.keep(panels), kind, None
        grouped, order = _in_groups(panels)
        if order:
            return p.keep(grouped), kind, order
    return p.keep(panels), gemm_type, None


def _in_groups(panels: Array) -> tuple[Array, View | None]:
    """The panels as U8S8_INT16 reads them, and their order. Without one, groups do not pay."""
    if grouped := packing.int16_groups(panels):
        return grouped[0], constant_view(grouped[1].view(np.uint8))
    return panels, None


def unpack_weights(
    weights: View, gemm_type: str, order: View | None, shape: tuple[int, int]
) -> Array:
    """The inverse of `pack_weights`."""
    stored = {"F32": np.float32, "S16": np.int16}.get(gemm_type, np.int8)
    panels = weights.array()
    if gemm_type == "U8S8_MATRIX":
        panels = packing.paired_steps(panels, undo=True)
    rows = packing.unpacked(panels, stored, shape, order and order.array())
    return rows.astype(np.int8) if gemm_type == "S16" else rows


def pack_rows(
    p: Planner, weight: Array, groups: int, *, widened: bool = False, small_tokens: bool = False
) -> PackedWeight:
    """A layer's weights for `gemm`. With `widened`, they become int16.

    With `small_tokens`, the input has a scale for each row, and codes that crowd near 0.
    """
    channels, rows = channel_terms(p, weight, groups), as_rows(weight)
    quant = p.node["weight"].quant
    if isinstance(quant, GroupQuantParams) and rows.size and not _saturates(p, rows):
        fields, restore = pack_nibbles(p, weight, quant, by_row=False)
        order = None
        if "U8S8_INT16" in p.isa.gemm:
            _, order = _in_groups(packing.panels(rows, 1, p.isa.panel))
        kind = "U8S8_INT16" if order else "U8S8"
        return PackedWeight(fields["codes"], channels, kind, order, nibbles=fields, unpack=restore)
    choices = _microkernels(p, len(rows) // groups, rows.shape[1], small_tokens)
    weights, gemm_type, order = pack_weights(p, rows, groups, choices=choices, widened=widened)
    limits = peaks = None
    if gemm_type in ("U8S8_SPANS", "U8S8_SHALLOW"):
        limits = p.keep(packing.weight_limits(weights.array(), centred=gemm_type == "U8S8_SHALLOW"))
        if groups == 1 and _may_be_sparse(p.node, rows):
            peaks = p.keep(packing.term_peaks(rows))
    shape, matrix = weight.shape, (len(rows), rows.shape[1])

    def unpack() -> Array:
        return from_rows(unpack_weights(weights, gemm_type, order, matrix), shape)

    return PackedWeight(weights, channels, gemm_type, order, limits, peaks=peaks, unpack=unpack)


def _is_rectified(node: Node) -> bool:
    return (quant := quant_of(node["x"])) is not None and not quant.zero_point


def _may_be_sparse(node: Node, rows: Array) -> bool:
    """Only the large layers deep in a network often are. Each block's own rows then decide."""
    whole = not any(size % _SPARSE_BLOCK for size in rows.shape)
    large = rows.shape[1] >= 1024 and rows.size > 2**18
    return whole and large and _is_rectified(node) and _is_bounded(node)


def may_skip_rows(p: Planner) -> bool:
    """Whether only some of a linear layer's rows may be needed. Spans would compute them all."""
    return p.live_rows is not None or any(user.op == "where" for user in p.node.output.users)


def _microkernels(p: Planner, columns: int, terms: int, small_tokens: bool) -> list[str]:
    """Those that may beat U8S8 on this layer, the best first."""
    node, usual = p.node, ["U8S8_MATRIX", "U8S8_INT16"]
    if node["weight"] in p.tied:  # A table reads its rows from the panels, so they stay in order.
        return []
    if small_tokens:
        return ["U8S8_SPANS", *usual]
    # Spans need codes that crowd near their zero point, and enough work to pay for measuring them.
    if node["x"].dtype != "uint8" or quant_of(node["x"]) is None or columns < 64:
        return usual
    if _is_rectified(node):
        return ["U8S8_SPANS", *usual] if terms >= 128 and terms * columns >= 2**14 else usual
    if terms > _SHALLOW_TERMS:
        return usual
    # The rows of a linear layer often lie too far from theirs, and an image's few colours do.
    if node.op == "linear":
        return usual if terms < 128 or may_skip_rows(p) else [*usual, "U8S8_SHALLOW"]
    return usual if node["weight"].shape[1] in range(8) else ["U8S8_SHALLOW", *usual]


def epilogue(
    p: Planner, packed: Packed, y: View, residual: View | None, order: Ints
) -> dict[str, Any]:
    """The fields that turn sums into `y`, whose channels are the last axis of `order`."""
    return {
        "y": written(y, y.pitch(order) or 0),
        "residual": residual and reals(*p.rows(residual, order)),
        "activation": activation(p.attrs),
        "channels": packed.channels,
        "gemm_type": code(packed.gemm_type),
        "bounded": p.cached("bounded", lambda: _is_bounded(p.node)),
    }


def _is_bounded(node: Node) -> bool:
    """Whether all tensors hold 8-bit codes, and every result is within an int32 of steps."""
    (x, weight), residual = node.operands[:2], operand(node, "residual")
    codes = all(value is None or value.dtype == "uint8" for value in (x, residual, node.output))
    if (
        not codes
        or not node.operator.is_layer
        or node.attrs["activation"]
        or operand(node, "row_scale")
    ):
        return False
    scale, bias, gain = _float_terms(node)
    terms: Any = count(weight.shape[1:])
    added = 255 * quant.scale if (quant := quant_of(residual)) else 0
    low, high = node.attrs["clamp"] or (0, 0)
    largest = np.maximum(255.0 * 128 * terms * scale + np.abs(bias) + added, max(low, -high))
    return bool((largest * np.abs(gain) < 2**30).all())


def pointwise(rows: Dim, channels: Dim) -> dict[str, Dim]:
    """The window of a product that reads each row once."""
    ones = ("height", "out_height", "kernel_height", "kernel_width")
    steps = ("stride_y", "stride_x", "dilation_y", "dilation_x")
    sizes: dict[str, Dim] = {
        "width": rows,
        "out_width": rows,
        "channels": channels,
        "top": 0,
        "left": 0,
    }
    return {**dict.fromkeys(ones + steps, 1), **sizes}


def byte_zero_point(x: Fields) -> int:
    """What sums of bytes take from each. Those of 16-bit codes do so later, as they are joined."""
    return 0 if x["type"] == code("uint16") else int(x["zero_point"])


def signed_code_bias(x: Fields) -> int:
    """What is left to take from 16-bit codes that a kernel has made signed."""
    return 2**15 - int(x["zero_point"])


def multiply(
    p: Planner,
    x: Fields,
    packed: Packed,
    finish: dict[str, Any],
    window: Mapping[str, Dim],
    shape: Shape,
    *,
    direct: bool,
    whole_codes: bool = False,
    chosen: View | None = None,
    macs: Dim | None = None,
    **strides: Dim,
) -> None:
    """`shape` is groups, rows and columns. With `direct`, the input's rows are the windows.

    With `chosen`, only those rows are written.
    """
    if whole_codes:
        finish["code_bias"] = signed_code_bias(x)
    elif p.isa.gemm[packed.gemm_type].kr == 4:
        finish["code_bias"] = p.isa.code_offset - byte_zero_point(x)
    fields = {
        "x": x,
        "weights": packed.weights,
        "nibbles": packed.nibbles,
        "order": packed.order,
        "limits": packed.limits,
        "peaks": packed.peaks,
        "skips_zeros": packed.peaks is not None,
        # Spans measure all rows at once.
        "live": chosen or (p.live_rows if packed.limits is None else None),
        "overlay": chosen is not None,
        "epilogue": finish,
        "window": dict(window),
        "direct": direct,
        "whole_codes": whole_codes,
        **dict(zip(("groups", "rows", "columns"), shape, strict=True)),
        **strides,
    }
    terms = window["kernel_height"] * window["kernel_width"] * window["channels"]
    product = "u8s4" if packed.nibbles else packed.gemm_type.removesuffix("_MATRIX").lower()
    p.emit("gemm", fields, f"gemm {product}", macs or count(shape) * terms)
