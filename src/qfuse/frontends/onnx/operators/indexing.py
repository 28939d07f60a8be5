"""Operators that pick or replace elements by index."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qfuse.frontends.onnx.builder import Builder, axis_in, translates
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import count
from qfuse.ops import composites

# A smaller table is a constant like any other, and no weight worth rounding.
_SMALLEST_EMBEDDING = 64


def select(b: Builder, x: Value, axis: int, position: Dim) -> Value:
    return b.reshape(b.slice(x, axis, position, 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


@translates("Gather", moves=True)
def gather(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, indices = axis_in(axis, x.rank), b.cast(indices, "int64")
    if (view := _as_slice(b, x, axis, indices)) is not None:
        return b.reshape(view, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    is_table = x.is_float and x.data is not None and x.data.size >= _SMALLEST_EMBEDDING
    if is_table and x.rank == 2 and axis == 0 and indices.data is None:
        return b.op("embedding", x, _from_start(b, indices, x.shape[0]))
    return b.op("index", x, indices, axis=axis)


def _from_start(b: Builder, indices: Value, size: Dim) -> Value:
    """Negative indices count from the end."""
    return b.where(b.apply("lt", indices, 0), b.apply("add", indices, size), indices)


def _as_slice(b: Builder, x: Value, axis: int, indices: Value) -> Value | None:
    """Evenly spaced indices pick a view."""
    size = x.shape[axis]
    if count(indices.shape) == 1 and (known := b.known_sizes(indices)):
        return b.slice(x, axis, known[0] + size * b.symbols.assume("lt", known[0], 0), 1)
    if indices.data is None or indices.data.size < 2 or indices.data.min() < 0:
        return None
    step, *others = np.unique(np.diff(indices.data.ravel())).tolist()
    if others or step <= 0:
        return None
    return b.slice(x, axis, int(indices.data.flat[0]), indices.data.size, step)


@translates("GatherElements", moves=True)
def gather_elements(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return composites.gather_along(b, x, axis_in(axis, x.rank), indices)


def _coordinates(b: Builder, indices: Value) -> list[Value]:
    depth = b.fixed(indices.shape[-1], "number of indexed axes")
    return [select(b, b.cast(indices, "int64"), indices.rank - 1, at) for at in range(depth)]


@translates("GatherND", moves=True)
def gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch = [b.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return b.op("index", x, *batch, *_coordinates(b, indices))


@translates("ScatterElements Scatter")
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    along = axis_in(axis, x.rank)
    return _scattered(
        b,
        x,
        updates,
        reduction,
        lambda x, y, how: composites.scatter_along(b, x, along, indices, y, how),
    )


@translates("ScatterND")
def scatter_nd(
    b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    places = _coordinates(b, indices)
    return _scattered(
        b, x, updates, reduction, lambda x, y, how: b.op("scatter", x, y, *places, reduce=how)
    )


def _scattered(
    b: Builder,
    x: Value,
    updates: Value,
    reduction: str,
    scatter: Callable[[Value, Value, str], Value],
) -> Value:
    if reduction != "mean":
        return scatter(x, updates, reduction)
    dtype = "float32" if x.is_float else "int64"
    total = scatter(b.cast(x, dtype), b.cast(updates, dtype), "add")
    terms = scatter(b.full(x.shape, 1, dtype), b.full(updates.shape, 1, dtype), "add")
    return b.cast(b.op("div" if x.is_float else "floor_divide", total, terms), x.dtype)


@translates("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = axis_in(axis, cache.rank)
    places = b.positions(update.shape[: axis + 1], axis)
    if starts is not None:
        places = b.apply("add", places, b.reshape(starts, (*starts.shape, *[1] * axis)))
    if mode == "circular":
        places = b.apply("remainder", places, cache.shape[axis])
    leading = [b.positions(update.shape[: axis + 1], at) for at in range(axis)]
    return b.op("scatter", cache, update, *leading, places)


@translates("Trilu")
def trilu(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = (b.positions(x.shape[-2:], axis) for axis in (0, 1))
    edge = rows if k is None else b.apply("add", rows, b.reshape(k, ()))
    return b.where(b.apply("le", *((edge, columns) if upper else (columns, edge))), x, 0)


@translates("ReverseSequence", moves=True)
def reverse_sequence(
    b: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    time, batch = (b.positions(x.shape[:2], axis) for axis in (time_axis, batch_axis))
    last = b.reshape(b.sub(b.cast(lengths, "int64"), 1), batch.shape)
    source = b.where(b.apply("le", time, last), b.sub(last, time), time)
    return b.op("index", x, *((source, batch) if time_axis == 0 else (batch, source)))


@translates("TopK")
def top_k(
    b: Builder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    (length,) = b.sizes(k)
    return tuple(composites.top_k(b, x, axis_in(axis, x.rank), length, bool(largest)))


@translates("NonZero")
def nonzero(b: Builder, x: Value) -> Value:
    return composites.nonzero(b, x, str(b.symbols.unknown()))


@translates("Compress")
def compress(b: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    picks = composites.true_positions(b, condition, str(b.symbols.unknown()))
    if axis is None:
        return b.op("index", composites.flatten(b, x), picks)
    return b.op("index", x, picks, axis=axis_in(axis, x.rank))


@translates("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Any = None,
    overlap: Any = None,
    floor: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Rows of (image, class, box)."""
    first, second = (b.slice(boxes, 2, start, 2) for start in (0, 2))
    if center_point_box:
        corners = [b.op("add", first, second, weights=(1, side)) for side in (-0.5, 0.5)]
    else:
        corners = [b.op(extreme, first, second) for extreme in ("minimum", "maximum")]
    threshold = b.array(overlap or 0, "threshold of overlap").item()
    order, kept = composites.non_max_suppression(
        b, b.unsqueeze(b.cat(corners, 2), 1), scores, threshold, floor and b.reshape(floor, ())
    )
    rank = b.op("cumsum", b.cast(kept, "int64"), axis=2)
    kept = b.apply("and", kept, b.apply("le", rank, b.reshape(most, ()) if most else 0))
    picks = composites.true_positions(b, kept, str(b.symbols.unknown()))
    image, category, _ = composites.unravel(b, picks, scores.shape)
    box = b.op("index", composites.flatten(b, order), picks)
    return b.cat([b.unsqueeze(column, 1) for column in (image, category, box)], 1)
