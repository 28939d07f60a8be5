"""Sorting, and the operators whose results' sizes depend on the data."""

from typing import Any

from qfuse.frontends.torch.builder import Builder, axis_of, floats, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Dim, Value
from qfuse.ops import composites
from qfuse.ops.composites import flatten, gather_along
from qfuse.ops.registry import broadcast


@translates("topk")
def topk(b: Builder, x: Value, k: Dim, dim: int, largest: bool, in_order: bool) -> list[Value]:
    return composites.top_k(b, x, axis_of(x, dim), k, largest)


@translates("sort")
def sort(
    b: Builder, x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Value]:
    return topk(b, x, x.shape[axis_of(x, dim)], dim, descending, True)


@translates("argsort")
def argsort(b: Builder, *args: Any, **options: Any) -> Value:
    return sort(b, *args, **options)[1]


def _kth(b: Builder, x: Value, axis: int, k: Dim) -> Value:
    """The index of the element that `k` others precede."""
    return b.slice(b.op("argsort", x, axis=axis, length=k + 1), axis, k, 1)


def _picked(b: Builder, x: Value, axis: int, place: Value) -> list[Value]:
    return [b.reshape(part, b.shape) for part in (gather_along(b, x, axis, place), place)]


@translates("kthvalue")
def kthvalue(b: Builder, x: Value, k: Dim, dim: int, keepdim: bool) -> list[Value]:
    axis = axis_of(x, dim)
    return _picked(b, x, axis, _kth(b, x, axis, k - 1))


@translates("median")
def median(b: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    x, axis = (flatten(b, x), 0) if dim is None else (x, axis_of(x, dim))
    place = _kth(b, x, axis, (x.shape[axis] - 1) // 2)
    if x.is_float:
        missing, along = b.op("ne", x, x), {"axes": (axis,), "keepdim": True}
        first = b.op("argmax", missing, **along)
        place = b.op("where", first, place, b.op("amax", missing, **along))
    return _picked(b, x, axis, place)


@translates("nonzero argwhere")
def nonzero(b: Builder, x: Value) -> Value:
    return b.swap(composites.nonzero(b, x, b.new_symbol()), 0, 1)


@translates("nonzero_numpy")
def nonzero_by_axis(b: Builder, x: Value) -> list[Value]:
    return composites.unravel(b, composites.true_positions(b, x, b.new_symbol()), x.shape or (1,))


@translates("nonzero_static")
def nonzero_static(b: Builder, x: Value, size: Dim, fill_value: int = -1) -> Value:
    need(x.rank > 0, "its operand has no axis")
    positions = b.op("nonzero", flatten(b, b.cast(x, "bool")), length=size)
    positions = b.unsqueeze(positions, 1)
    found = b.op("le", b.cast(0, "int64"), positions)
    indices = b.cat(composites.unravel(b, positions, x.shape), 1)
    return b.op("where", indices, b.cast(fill_value, "int64"), found)


@translates("masked_select")
def masked_select(b: Builder, x: Value, mask: Value) -> Value:
    shape = broadcast(x.shape, mask.shape)
    positions = composites.true_positions(b, b.expand(mask, shape), b.new_symbol())
    return b.op("index", flatten(b, b.expand(x, shape)), positions)


def _histogram(b: Builder, bins: Dim, picks: Value, weights: Value) -> Value:
    empty = b.expand(b.cast(0, weights.dtype), (bins,))
    return b.op("scatter", empty, b.expand(weights, picks.shape), picks, reduce="add")


@translates("bincount")
def bincount(b: Builder, x: Value, weights: Value | None, minlength: Dim) -> Value:
    x = b.cast(x, "int64")
    highest = b.op(
        "amax", b.cat([x, b.reshape(b.cast(minlength - 1, "int64"), (1,))], 0), axes=(0,)
    )
    bins = composites.bind(b, b.op("add", highest, b.cast(1, "int64")), b.new_symbol())
    return _histogram(b, bins, x, b.cast(weights or 1, b.dtype))


@translates("histc")
def histc(b: Builder, x: Value, bins: Dim, low: Any, high: Any) -> Value:
    floats(x)
    bins, low, high = number(bins, "size"), number(low, "range"), number(high, "range")
    need(low < high, "its range depends on the data")
    x, (first, last, end) = flatten(b, x), (b.cast(n, "float32") for n in (low, high, bins - 1))
    inside = b.op("and", b.op("le", first, x), b.op("le", x, last))
    place = b.op("div", b.mul(b.add(x, -low), bins), b.cast(high - low, "float32"))
    picks = b.cast(b.op("where", b.op("minimum", place, end), end, inside), "int64")
    return b.cast(_histogram(b, bins, picks, b.cast(inside, "int64")), "float32")


def repeated_positions(b: Builder, repeats: Value) -> Value:
    """Each position of a vector, as many times as its element says."""
    repeats = b.cast(repeats, "int64")
    total = composites.bind(b, b.op("sum", repeats, axes=(0,)), b.new_symbol())
    ends = _histogram(b, total + 1, b.op("cumsum", repeats, axis=0), b.cast(1, "int64"))
    return b.op("cumsum", b.slice(ends, 0, 0, total), axis=0)


@translates("_unique2")
def unique(b: Builder, x: Value, in_order: bool, inverse: bool, counts: bool) -> list[Value]:
    flat = flatten(b, x)
    length = flat.shape[0]
    ranked, order = composites.top_k(b, flat, 0, length, largest=False)
    place, one = b.op("arange", length=length), b.cast(1, "int64")
    before = b.op("index", ranked, b.op("add", place, one, weights=(1, -1)))
    starts = b.op("or", b.op("ne", ranked, before), b.op("lt", place, one))
    values = b.op("index", ranked, composites.true_positions(b, starts, b.new_symbol()))
    groups = b.op("add", b.op("cumsum", b.cast(starts, "int64"), axis=0), one, weights=(1, -1))
    nothing = b.op("arange", length=0)
    return [
        values,
        b.reshape(b.op("scatter", groups, groups, order), x.shape) if inverse else nothing,
        _histogram(b, values.shape[0], groups, one) if counts else nothing,
    ]


@translates("nms", namespace="torchvision")
def nms(b: Builder, boxes: Value, scores: Value, threshold: Any) -> Value:
    floats(boxes, scores)
    order, kept = composites.non_max_suppression(b, boxes, scores, number(threshold, "threshold"))
    return b.op("index", order, composites.true_positions(b, kept, b.new_symbol()))
