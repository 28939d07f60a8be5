"""Operators that write at positions that a tensor gives."""

import math
from typing import Any

import numpy as np

from qfuse.frontends.torch.aten.arithmetic import div, mul, where
from qfuse.frontends.torch.aten.indexing import advanced_indices, diagonal_indices
from qfuse.frontends.torch.builder import Builder, Operand, axis_of, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value
from qfuse.ir.sizes import count
from qfuse.ops.composites import flatten, indices_along, scatter_along
from qfuse.ops.movement import index_shape

_REDUCTIONS = {
    None: "none", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul",
    "amax": "max", "amin": "min",
}  # fmt: skip


def _write(
    b: Builder, x: Value, axis: int, indices: list[Value], updates: Operand, reduce: str = "none"
) -> Value:
    shape = index_shape({"axis": axis}, x.shape, *(index.shape for index in indices))
    updates = b.cast(updates, x.dtype)
    updates = b.reshape(updates, updates.shape[max(updates.rank - len(shape), 0) :])
    return b.op("scatter", x, b.expand(updates, shape), *indices, axis=axis, reduce=reduce)


def _neutral(reduce: str, dtype: str) -> float:
    if reduce in ("add", "mul"):
        return reduce == "mul"
    if dtype == "bool":
        return reduce == "min"
    if dtype == "float32":
        return math.inf if reduce == "min" else -math.inf
    return int(getattr(np.iinfo(dtype), "max" if reduce == "min" else "min"))


def _reduce(
    b: Builder, x: Value, place: tuple[int, list[Value]], updates: Operand, how: Any, own: bool
) -> Value:
    """Without `own`, an element that is written to does not count itself."""
    reduce = _REDUCTIONS[how]
    x = x if own else _write(b, x, *place, _neutral(reduce, x.dtype))
    y = _write(b, x, *place, updates, reduce)
    if how != "mean":
        return y
    terms = _reduce(b, b.expand(b.cast(1, x.dtype), x.shape), place, 1, "sum", own)
    return div(b, y, terms, None if x.is_float else "floor")


@translates("scatter scatter_add scatter_reduce")
def scatter(
    b: Builder,
    x: Value,
    dim: int,
    picks: Value,
    updates: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if count(picks.shape) == 0:
        return x
    axis, how = axis_of(x, dim), "add" if b.name == "scatter_add" else reduce
    need(picks.rank == x.rank, "its index has another rank")
    for a in range(updates.rank if isinstance(updates, Value) else 0):
        updates = b.slice(b.cast(updates, x.dtype), a, 0, picks.shape[a])
    rows = _picked_rows(b, x, axis, picks)
    place = (axis, [rows]) if rows else (0, indices_along(b, picks, axis))
    return _reduce(b, x, place, updates, how, include_self)


def _picked_rows(b: Builder, x: Value, axis: int, picks: Value) -> Value | None:
    """The vector that `picks` repeats along every other axis, as graph networks' indices do."""
    others = [a for a in range(x.rank) if a != axis]
    if picks.producer is None or picks.producer.op != "expand":
        return None
    source = picks.producer["x"]
    sizes = (*[1] * (x.rank - source.rank), *source.shape)
    repeats = all(sizes[a] == 1 and picks.shape[a] == x.shape[a] for a in others)
    fits = repeats and sizes[axis] == picks.shape[axis]
    return flatten(b, b.cast(source, "int64")) if fits else None


def _rows(b: Builder, x: Value, dim: int, picks: Value) -> tuple[int, list[Value]]:
    return axis_of(x, dim), [flatten(b, b.cast(picks, "int64"))]


@translates("index_copy index_fill")
def index_copy(b: Builder, x: Value, dim: int, picks: Value, updates: Operand) -> Value:
    return _write(b, x, *_rows(b, x, dim, picks), updates)


@translates("index_add")
def index_add(
    b: Builder, x: Value, dim: int, picks: Value, updates: Value, alpha: Any = 1
) -> Value:
    scaled = updates if alpha == 1 else mul(b, updates, alpha)
    return _write(b, x, *_rows(b, x, dim, picks), scaled, "add")


@translates("index_reduce")
def index_reduce(
    b: Builder,
    x: Value,
    dim: int,
    picks: Value,
    updates: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    return _reduce(b, x, _rows(b, x, dim, picks), updates, reduce, include_self)


@translates("index_put _unsafe_index_put")
def index_put(b: Builder, x: Value, indices: list[Any], values: Value, accumulate: bool) -> Value:
    *skipped, mask = indices
    if mask is not None and mask.dtype == "bool" and not any(skipped) and not accumulate:
        trailing = x.rank - len(skipped) - mask.rank
        leading = max(values.rank - trailing, 0)
        if count(values.shape[:leading]) == 1:  # One value for all: no need to count them.
            mask = b.reshape(mask, (*mask.shape, *[1] * trailing))
            return where(b, mask, b.reshape(values, values.shape[leading:]), x)
    order, axis, given = advanced_indices(b, x, indices)
    y = _write(b, b.permute(x, order), axis, given, values, "add" if accumulate else "none")
    return b.permute(y, [order.index(a) for a in range(x.rank)])


@translates("diagonal_scatter")
def diagonal_scatter(b: Builder, x: Value, part: Value, offset: int, *axes: int) -> Value:
    order, indices = diagonal_indices(b, x, offset, (axes[0], axes[1]), part.shape[-1])
    y = _write(b, b.permute(x, order), x.rank - 2, indices, part)
    return b.permute(y, [order.index(a) for a in range(x.rank)])


@translates("put")
def put(b: Builder, x: Value, picks: Value, updates: Value, accumulate: bool) -> Value:
    flat = flatten(b, x)
    y = _write(
        b,
        flat,
        *_rows(b, flat, 0, picks),
        flatten(b, updates),
        _REDUCTIONS["add" if accumulate else None],
    )
    return b.reshape(y, x.shape)


@translates("masked_scatter")
def masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Value:
    """The n-th true element takes the n-th of the source, so no size depends on the data."""
    flags = flatten(b, b.expand(b.cast(mask, "int64"), b.shape))
    ordinals = b.op("mul", b.op("cumsum", flags, axis=0), flags)
    from_one = b.op("pad", flatten(b, source), padding=((1, 0),))
    return where(b, mask, b.reshape(b.op("index", from_one, ordinals), b.shape), x)


@translates("max_unpool2d max_unpool3d")
def max_unpool(b: Builder, x: Value, places: Value, size: Any, *window: Any) -> Value:
    first = x.rank - len(size)
    x, places = (b.reshape(v, (*v.shape[:first], count(v.shape[first:]))) for v in (x, places))
    zeros = b.expand(b.cast(0, x.dtype), (*x.shape[:first], count(b.shape[first:])))
    return b.reshape(scatter_along(b, zeros, first, places, x), b.shape)


@translates("one_hot")
def one_hot(b: Builder, x: Value, classes: Any) -> Value:
    """A scatter, since that refuses a class that does not exist."""
    zeros = b.expand(b.cast(0, "int64"), b.shape)
    return scatter_along(b, zeros, x.rank, b.unsqueeze(x, x.rank), b.cast(1, "int64"))
