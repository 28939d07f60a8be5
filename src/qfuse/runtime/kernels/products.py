"""What convolutions, linear layers and matrix products share: weights, epilogue, `gemm` step."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfuse.ir import Array, Node
from qfuse.ir.sizes import count
from qfuse.ops import WEIGHTED, operand, quant_of
from qfuse.ops.matrix import output_gain, sum_scales
from qfuse.ops.registry import require
from qfuse.ops.weights import PAIR_LIMIT, as_rows, largest_sum, pair_peaks
from qfuse.runtime.kernels import packing
from qfuse.runtime.machine import Isa
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.planner import Planner, activation, reals, written
from qfuse.runtime.planning.steps import Fields, code
from qfuse.runtime.planning.tasks import Grid, block_size, pieces, wanted_tasks
from qfuse.runtime.planning.views import Ints, View, constant_view

DOT_BYTES = {"bytes": 1, "wide": 2, "real": 4}
# A vector's multiply-add, where it is not one instruction of two a cycle. Arm's are not timed but
# counted from the loops, for a core with two vector units.
_VECTOR_CYCLES = {
    "avx2": {"bytes": 1.0, "wide": 0.7},
    "neon": {"bytes": 2.2, "wide": 1.6},
    "neondot": {"bytes": 0.7, "wide": 1.6},
}
# The part of each cache that an operand may fill.
_FIRST_LEVEL, _SECOND_LEVEL = 16 << 10, 256 << 10


@dataclass(frozen=True)
class Packed:
    """A node's weights for one kernel. `dot` is what four bytes of them hold.

    With `order`, their steps are sorted into runs, as `csrc/kernels/runs.h` describes.
    """

    weights: View
    channels: View
    dot: str
    order: View | None = None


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
    return p.keep(packing.channel_panels([sums, *_float_terms(p.node)], groups, p.isa.panel))


def weight_of(p: Planner, x: View) -> Array:
    weight = p.node.operands[1]
    require(weight.data is not None, "its weight is no constant")
    valid = (x.dtype, weight.dtype) in (("float32", "float32"), ("uint8", "int8"))
    require(valid and (weight.is_float or weight.quant), "its factors have the wrong dtypes")
    assert weight.data is not None
    return weight.data


def pack_rows(p: Planner, weight: Array, groups: int) -> Packed:
    """Weights for `gemm`. Those that could saturate the fastest loop go to the wide one."""
    rows, dot = as_rows(weight), "real" if weight.dtype == np.float32 else "bytes"
    if dot == "bytes" and p.isa.pair_limited and pair_peaks(rows).max() > PAIR_LIMIT:
        rows, dot = rows.astype(np.int16), "wide"
    channels, panels = channel_terms(p, weight, groups), packing.panels(rows, groups, p.isa.panel)
    if dot == "bytes" and p.isa.runs and (runs := packing.in_runs(panels)):
        return Packed(p.keep(runs[0]), channels, dot, constant_view(runs[1].view(np.uint8)))
    return Packed(p.keep(panels), channels, dot)


def epilogue(
    p: Planner, packed: Packed, y: View, residual: View | None, order: Ints
) -> dict[str, Any]:
    """The fields that turn sums into `y`, whose channels are the last axis of `order`."""
    return {
        "y": written(y, y.pitch(order) or 0),
        "residual": residual and reals(*p.rows(residual, order)),
        "activation": activation(p.attrs),
        "channels": packed.channels,
        "dot": code(packed.dot),
        "bounded": p.cached("bounded", lambda: _is_bounded(p.node)),
    }


def _is_bounded(node: Node) -> bool:
    """Whether every result lies within an int32's worth of the output's steps."""
    (x, weight), residual = node.operands[:2], operand(node, "residual")
    codes = all(value is None or value.quant for value in (x, residual, node.output))
    if (
        not codes
        or node.op not in WEIGHTED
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


def pointwise(rows: int, channels: int) -> dict[str, int]:
    """The window of a product that reads each row once."""
    ones = ("height", "out_height", "kernel_height", "kernel_width")
    steps = ("stride_y", "stride_x", "dilation_y", "dilation_x")
    sizes = {"width": rows, "out_width": rows, "channels": channels, "top": 0, "left": 0}
    return {**dict.fromkeys(ones + steps, 1), **sizes}


def cycles(isa: Isa, dot: str, macs: int) -> float:
    """About how long the inner loop takes for so many multiply-adds."""
    vectors = macs * DOT_BYTES[dot] / 4 / isa.lanes
    return vectors * _VECTOR_CYCLES.get(isa.name, {}).get(dot, 0.5)


def gemm(
    p: Planner,
    x: Fields,
    packed: Packed,
    finish: dict[str, Any],
    window: dict[str, int],
    shape: Ints,
    *,
    direct: bool,
    macs: int | None = None,
    **strides: int,
) -> None:
    """`shape` is groups, rows and columns. With `direct`, the input's rows are the windows."""
    groups, rows, columns = shape
    terms = window["kernel_height"] * window["kernel_width"] * window["channels"]
    row_bytes = round_up(terms * DOT_BYTES[packed.dot], 4)
    direct = direct and packed.dot != "wide" and row_bytes == terms * DOT_BYTES[packed.dot]
    isa = p.isa._replace(tile_rows=code("run_rows")) if packed.order else p.isa
    grid = _grid(isa, p.threads, packed.dot, groups, rows, columns, row_bytes, direct)
    # Rows a large power of two apart would share cache sets.
    gathered = 0 if direct else row_bytes + 64 * (row_bytes % 512 == 0)
    if packed.dot == "bytes":
        finish["code_bias"] = p.isa.code_offset - x["zero_point"]
    fields = {
        "x": x,
        "weights": packed.weights,
        "order": packed.order,
        "epilogue": finish,
        "window": window,
        "grid": grid.fields,
        "depth": row_bytes // 4,
        "gathered_bytes": gathered,
        **strides,
    }
    scratch = grid.row_block * (4 * p.isa.tile_columns + gathered) + gathered
    macs = macs or groups * rows * columns * terms
    variant = "gemm runs" if packed.order else f"gemm {packed.dot}"
    p.emit("gemm", groups * grid.tasks, fields, scratch, variant, macs)


@functools.lru_cache(maxsize=1024)
def _grid(
    isa: Isa, threads: int, dot: str, groups: int, rows: int, columns: int, depth: int, direct: bool
) -> Grid:
    """Small weights stay in cache while blocks of rows pass; large ones pass the rows once."""
    tile = isa.tile_rows
    if isa.lanes == 1:  # A microcontroller has no cache to block for, and little memory.
        return Grid(rows, columns, min(rows, 2 * tile), round_up(columns, isa.panel))
    weights_stay = columns * depth <= _SECOND_LEVEL
    most_rows = min(60, _FIRST_LEVEL // depth) if weights_stay else min(200, _SECOND_LEVEL // depth)
    down = pieces(rows, max(most_rows, 4 * tile))
    work = cycles(isa, dot, rows * columns * depth // DOT_BYTES[dot]) + rows * columns / 2
    tasks = pieces(wanted_tasks(groups * work, threads), groups)
    if rows >= columns and down * groups > 1:
        down = round_up(down, threads)
    row_block = min(block_size(rows, down, tile), rows)
    across = pieces(tasks, pieces(rows, row_block))
    # Threads share out the larger operand. Gathered rows serve neighbouring tasks, if they can.
    columns_first = direct and columns > rows
    column_block = block_size(columns, across, isa.tile_columns)
    return Grid(rows, columns, row_block, column_block, columns_first)
