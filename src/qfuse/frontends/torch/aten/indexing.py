"""Operators that pick or replace parts of a tensor."""

import math
from typing import Any

from qfuse.frontends.torch.aten.arithmetic import where
from qfuse.frontends.torch.builder import Builder, axis_of, per_axis, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import call, count
from qfuse.ops.composites import flatten, gather_along, true_positions, unravel
from qfuse.ops.registry import require_shape


def _wrapped(position: Dim, size: Dim) -> Dim:
    """A position that counts from the end if it is negative."""
    return position + size * call("lt", position, 0)


def _start(start: Dim | None, size: Dim) -> Dim:
    """The first position of a slice, which PyTorch clamps to the axis."""
    return call("min", call("max", _wrapped(start, size), 0), size) if start else 0


@translates("slice slice_copy")
def slice_(b: Builder, x: Value, dim: int, start: Dim | None, end: Any, step: Any) -> Value:
    need(isinstance(step, int), "its step is computed at run time")
    axis = axis_of(x, dim)
    return b.slice(x, axis, _start(start, x.shape[axis]), b.shape[axis], step)


@translates("narrow narrow_copy")
def narrow(b: Builder, x: Value, dim: int, start: Any, length: Dim) -> Value:
    need(not isinstance(start, Value), "its start is a tensor")
    axis = axis_of(x, dim)
    return b.slice(x, axis, _wrapped(start, x.shape[axis]), length)


@translates("select select_copy")
def select(b: Builder, x: Value, dim: int, position: Dim) -> Value:
    return b.reshape(narrow(b, x, dim, position, 1), b.shape)


@translates("unbind unbind_copy")
def unbind(b: Builder, x: Value, dim: int) -> list[Value]:
    return [select(b, x, dim, position) for position in range(len(b.expected))]


@translates("split split_with_sizes chunk unsafe_chunk unsafe_split unsafe_split_with_sizes")
@translates("split_copy split_with_sizes_copy")
def split(b: Builder, x: Value, sizes: Any, dim: int) -> list[Value]:
    axis = axis_of(x, dim)
    lengths = [b.shape_of(part)[axis] for part in b.expected]
    return [b.slice(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


@translates("unfold unfold_copy")
def unfold(b: Builder, x: Value, dim: int, size: Dim, step: Dim) -> Value:
    axis = axis_of(x, dim)
    y = frames(b, x, axis, b.shape[axis], size, step)
    return b.permute(y, [*(a for a in range(y.rank) if a != axis + 1), axis + 1])


def frames(b: Builder, x: Value, axis: int, windows: Dim, size: Dim, step: Dim) -> Value:
    """Puts [window, element] in the place of an axis."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    covered = b.slice(x, axis, 0, (windows - 1) * step + size)
    if size != step:
        pieces, unit = frame_pieces(b, windows, size, step)
        cut = b.reshape(covered, (*before, covered.shape[axis] // unit, unit, *after))
        covered = b.op("index", cut, pieces, axis=axis)
    return b.reshape(covered, (*before, windows, size, *after))


def frame_pieces(b: Builder, windows: Dim, size: Dim, step: Dim) -> tuple[Value, int]:
    """Which pieces of an axis each window has, and their length. Long pieces copy fast."""
    unit = math.gcd(size, step) if isinstance(size, int) and isinstance(step, int) else 1
    return _window_positions(b, windows, step // unit, size // unit, 1), unit


def _window_positions(b: Builder, rows: Dim, row_step: Dim, columns: Dim, step: Dim) -> Value:
    scaled = [
        b.op("mul", b.positions((rows, columns), axis), b.cast(factor, "int64"))
        for axis, factor in enumerate((row_step, step))
    ]
    return b.op("add", *scaled)


@translates("im2col")
def im2col(b: Builder, x: Value, *window: Any) -> Value:
    kernel, dilation, padding, stride = (per_axis(sizes, 2, "window") for sizes in window)
    first = x.rank - 2
    if any(padding):
        x = b.op("pad", x, padding=(*[(0, 0)] * first, *((side, side) for side in padding)))
    for i in (1, 0):
        outputs = (x.shape[first + i] - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1
        taps = _window_positions(b, kernel[i], dilation[i], outputs, stride[i])
        x = b.op("index", x, taps, axis=first + i)
    return b.reshape(b.swap(x, -2, -3), b.shape)


def largest_places(b: Builder, x: Value, *window: tuple[int, ...]) -> Value:
    """For max pooling to the traced shape: where in its flattened map each maximum lies."""
    rank = len(window[0])
    first, sizes = x.rank - rank, x.shape[-rank:]
    places = b.reshape(b.op("arange", length=count(sizes)), sizes)
    for i, (kernel, stride, padding, dilation) in reversed([*enumerate(zip(*window, strict=True))]):
        taps = _window_positions(b, b.shape[first + i], stride, kernel, dilation)
        taps = b.op("add", taps, b.cast(-padding, "int64"))
        # A tap in the padding repeats the nearest one inside.
        last, step = b.cast(sizes[i] - 1, "int64"), b.cast(dilation, "int64")
        overhang = b.op("remainder", b.op("add", last, taps, weights=(1, -1)), step)
        taps = b.op("maximum", taps, b.op("remainder", taps, step))
        taps = b.op("minimum", taps, b.op("add", last, overhang, weights=(1, -1)))
        places = b.op("index", places, taps, axis=i)
    places = b.permute(places, [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
    places = b.reshape(places, (count(b.shape[first:]), count(window[0])))
    values = b.op("index", b.reshape(x, (*x.shape[:first], count(sizes))), places, axis=first)
    best = b.op("argmax", values, axes=(first + 1,))
    return b.reshape(b.op("index", places, b.positions(best.shape, first), best), b.shape)


@translates("embedding")
def embedding(b: Builder, table: Value, ids: Value, *training_options: Any) -> Value:
    is_weight = table.is_float and table.data is not None
    return b.op("embedding" if is_weight else "index", table, b.cast(ids, "int64"))


def advanced_indices(
    b: Builder, x: Value, indices: list[Value | None]
) -> tuple[list[int], int, list[Value]]:
    """An order of the axes that makes the indexed ones neighbours, the first, and the indices."""
    by_axis: list[Value | None] = []
    for picks in indices:
        if picks is not None and picks.dtype in ("bool", "uint8"):
            need(picks.rank > 0, "its mask has no axis")
            masked = x.shape[len(by_axis) : len(by_axis) + picks.rank]
            require_shape(picks.shape, masked, "the mask")
            by_axis += unravel(b, true_positions(b, picks, b.new_symbol()), masked)
        else:
            by_axis.append(picks and b.cast(picks, "int64"))
    axes = [axis for axis, picks in enumerate(by_axis) if picks is not None]
    given = list(filter(None, by_axis))
    if axes[-1] - axes[0] < len(axes):
        return list(range(x.rank)), axes[0], given
    # Indices that are not neighbours put their axes in front.
    return [*axes, *(a for a in range(x.rank) if a not in axes)], 0, given


@translates("index _unsafe_index")
def index(b: Builder, x: Value, indices: list[Value | None]) -> Value:
    order, axis, given = advanced_indices(b, x, indices)
    return b.op("index", b.permute(x, order), *given, axis=axis)


@translates("index_select")
def index_select(b: Builder, x: Value, dim: int, picks: Value) -> Value:
    return b.op("index", x, flatten(b, b.cast(picks, "int64")), axis=axis_of(x, dim))


@translates("gather")
def gather(b: Builder, x: Value, dim: int, picks: Value, sparse_grad: bool = False) -> Value:
    need(picks.rank == x.rank, "its index has another rank")
    return gather_along(b, x, axis_of(x, dim), picks)


def diagonal_indices(
    b: Builder, x: Value, offset: int, axes: tuple[int, int], length: Dim
) -> tuple[list[int], list[Value]]:
    """An order with the two axes last, and the indices of their diagonal."""
    last = [axis_of(x, dim) for dim in axes]
    along = b.op("arange", length=length)
    indices = [b.op("add", along, b.cast(max(n, 0), "int64")) for n in (-offset, offset)]
    return [*(a for a in range(x.rank) if a not in last), *last], indices


@translates("diagonal diagonal_copy")
def diagonal(b: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    order, indices = diagonal_indices(b, x, offset, (first, second), b.shape[-1])
    return b.op("index", b.permute(x, order), *indices, axis=x.rank - 2)


@translates("slice_scatter")
def slice_scatter(b: Builder, x: Value, part: Value, dim: int, *bounds: Any) -> Value:
    start, _, step = bounds
    axis = axis_of(x, dim)
    size, first = x.shape[axis], _start(start, x.shape[axis])
    part = b.cast(part, x.dtype)
    if step == 1:
        end = first + part.shape[axis]
        return b.cat([b.slice(x, axis, 0, first), part, b.slice(x, axis, end, size - end)], axis)
    # Each position takes an element of the part if the slice hits it, else its old one.
    offset = b.op("add", b.op("arange", length=size), b.cast(-first, "int64"))
    stride, zero = b.cast(step, "int64"), b.cast(0, "int64")
    source = b.op("floor_divide", offset, stride)
    inside = b.op(
        "and", b.op("le", zero, source), b.op("lt", source, b.cast(part.shape[axis], "int64"))
    )
    hit = b.op("and", inside, b.op("eq", b.op("remainder", offset, stride), zero))
    old = b.op("add", b.op("arange", length=size), b.cast(part.shape[axis], "int64"))
    return b.op("index", b.cat([part, x], axis), b.op("where", source, old, hit), axis=axis)


@translates("select_scatter")
def select_scatter(b: Builder, x: Value, part: Value, dim: int, position: Dim) -> Value:
    return slice_scatter(b, x, b.unsqueeze(part, axis_of(x, dim)), dim, position, None, 1)


@translates("tril triu")
def triangle(b: Builder, x: Value, diagonal: Dim) -> Value:
    rows, columns = (b.positions(x.shape[-2:], axis) for axis in (0, 1))
    edge = b.op("add", rows, b.cast(diagonal, "int64"))
    return where(b, b.op("le", *((columns, edge) if b.name == "tril" else (edge, columns))), x, 0)
