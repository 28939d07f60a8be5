"""Pooling, bilinear resizing and reductions."""

import math
from collections.abc import Sequence

import numpy as np

from qfuse.ops.pooling import Window, windows
from qfuse.ops.registry import require
from qfuse.ops.resize import linear_sources
from qfuse.runtime.kernels.rows import along_rows
from qfuse.runtime.planning.planner import Planner, is_real, plans, reals, tensor, written
from qfuse.runtime.planning.steps import code
from qfuse.runtime.planning.tasks import split
from qfuse.runtime.planning.views import Ints, View, constant_view, last

_SINGLE = [Window(range(1), 1)]
_MOST_POSITIONS = 2**24
# Up to here a sum of codes is exact in float32, and up to there in int32.
_EXACT_IN_FLOAT, _EXACT_IN_INT = 2**24 // 255, 2**31 // 255


def _pool(
    p: Planner,
    x: View,
    pitch: int,
    y: View,
    shape: Ints,
    axes: Sequence[Sequence[Window]],
    largest: bool,
) -> None:
    """`shape` is the input's images, height, width and channels."""
    images, height, width, channels = shape
    down, across = axes
    taps = max(len(w.taps) for w in down) * max(len(w.taps) for w in across)
    require(
        largest or not x.quant or taps <= _EXACT_IN_INT, "its sum would overflow: keep it float"
    )
    require(all(abs(w.divisor) < 2**31 for w in (*down, *across)), "a divisor is too large")
    tables = [
        constant_view(np.array([(w.taps.start, len(w.taps), w.divisor) for w in axis], np.int32))
        for axis in axes
    ]
    cycles = y.elements * (taps / (32 if largest and x.quant else 8) + 0.3)
    grid = split(images * len(down) * len(across), channels, p.tasks(cycles))
    window = {
        "height": height,
        "width": width,
        "out_height": len(down),
        "out_width": len(across),
        "dilation_y": down[0].taps.step,
        "dilation_x": across[0].taps.step,
    }
    fields = {
        "x": reals(x, pitch),
        "y": written(y, channels),
        "row_windows": tables[0],
        "column_windows": tables[1],
        "window": window,
        "operation": code("amax" if largest else "sum"),
        "grid": grid.fields,
    }
    p.emit("pool", grid.tasks, fields)


def _as_map(p: Planner, x: View) -> tuple[View, int, View, Ints]:
    """The input as pixels and their pitch, a like output, and the sizes that `_pool` takes."""
    require(max(*x.shape[2:], *p.shapes[0][2:]) < _MOST_POSITIONS, "an axis is too long")
    order = last(1, len(x.shape))
    height, width = (1, *x.shape[2:])[-2:]
    return *p.rows(x, order), p.output(order), (x.shape[0], height, width, x.shape[1])


@plans("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
def pool(p: Planner, x: View) -> View:
    settings = [n for key in ("kernel", "dilation") for n in p.attrs.get(key, ())]
    require(max(settings, default=0) < _MOST_POSITIONS, "the window is too large")
    x, pitch, y, shape = _as_map(p, x)
    axes = [windows(p.attrs, *axis) for axis in enumerate(x.shape[2:])]
    _pool(p, x, pitch, y, shape, [_SINGLE, *axes][-2:], "max" in p.node.op)
    return y


@plans("resize_linear")
def resize_linear(p: Planner, x: View) -> View:
    x, pitch, y, (images, height, width, channels) = _as_map(p, x)
    tables = [np.zeros((1, 3), np.int32)]
    for axis in enumerate(x.shape[2:]):
        first, second, weight = linear_sources(p.attrs, *axis)
        tables.append(np.stack([first, second, weight.view(np.int32)], 1).astype(np.int32))
    down, across = tables[-2:]
    grid = split(images * len(down), channels, p.tasks(2 * y.elements))
    sizes = {"height": height, "width": width, "out_height": len(down), "out_width": len(across)}
    fields = {
        "x": reals(x, pitch),
        "y": written(y, channels),
        "row_sources": constant_view(down),
        "column_sources": constant_view(across),
        "window": sizes,
        "grid": grid.fields,
    }
    p.emit("resize", grid.tasks, fields)
    return y


def _around(p: Planner, x: View, axes: Ints) -> tuple[View, Ints, Ints]:
    """The tensor dense as [outer, the axes, inner], its order, and those three sizes."""
    order = [axis for axis in x.order if x.shape[axis] > 1 or axis in axes]
    start = next(
        (i for i, axis in enumerate(order) if axis in axes and x.shape[axis] > 1), len(order)
    )
    inner = [axis for axis in order[start:] if axis not in axes]
    outer = [axis for axis in x.order if axis not in axes and axis not in inner]
    parts = (outer, [axis for axis in order if axis in axes], inner)
    full = tuple(axis for part in parts for axis in part)
    return p.dense(x, full), full, tuple(math.prod(x.shape[a] for a in part) for part in parts)


def _scan(p: Planner, x: View, y: View, sizes: Ints) -> View:
    outer, length, inner = sizes
    grid = split(outer, inner, p.tasks(6 * x.elements))
    fields = {"x": tensor(x), "y": tensor(y), "operation": code(p.node.op), "length": length}
    p.emit("scan", grid.tasks, {**fields, "grid": grid.fields})
    return y


@plans("cumsum")
def cumsum(p: Planner, x: View) -> View:
    x, order, sizes = _around(p, x, (p.attrs["axis"],))
    return _scan(p, x, p.output(order), sizes)


@plans("mean", "sum", "amax", "amin", "argmax")
def reduce(p: Planner, x: View) -> View:
    op, axes = p.node.op, p.attrs["axes"]
    x, order, (outer, length, inner) = _around(p, x, axes)
    kept = [axis for axis in range(len(order)) if p.attrs["keepdim"] or axis not in axes]
    y = p.output(tuple(kept.index(axis) for axis in order if axis in kept))
    sums = op == "mean" or (op == "sum" and is_real(x))
    divisor = length if op == "mean" else 1
    if sums and inner == 1 and (x.quant is None or length <= _EXACT_IN_FLOAT):
        rows = x.restride((outer, length), (length, 1))
        along_rows(p, rows, None, "sum", y=written(y, 1), divisor=float(divisor))
    elif sums or (op == "amax" and is_real(x) and inner > 1):
        require(length < 2**31, "an axis is too long")
        whole = [Window(range(length), divisor)]
        _pool(p, x, inner, y, (outer, 1, length, inner), [_SINGLE, whole], not sums)
    else:
        _scan(p, x, y, (outer, length, inner))
    return y
