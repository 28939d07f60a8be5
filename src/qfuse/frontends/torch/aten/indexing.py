"""Operators that pick or replace parts of a tensor."""

from typing import Any

from qfuse.frontends.torch.aten.arithmetic import where
from qfuse.frontends.torch.builder import Builder, axis_of, per_axis, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import call, count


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
    windows = b.shape[axis]
    if size == step:
        whole = b.slice(x, axis, 0, windows * size)
        y = b.reshape(whole, (*x.shape[:axis], windows, size, *x.shape[axis + 1 :]))
    else:
        y = b.op("index", x, _window_positions(b, windows, step, size, 1), axis=axis)
    return b.permute(y, [*(a for a in range(y.rank) if a != axis + 1), axis + 1])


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


@translates("embedding")
def embedding(b: Builder, table: Value, ids: Value, *training_options: Any) -> Value:
    is_weight = table.is_float and table.data is not None
    return b.op("embedding" if is_weight else "index", table, b.cast(ids, "int64"))


@translates("index _unsafe_index")
def index(b: Builder, x: Value, indices: list[Value | None]) -> Value:
    axes = [axis for axis, picks in enumerate(indices) if picks is not None]
    given = list(filter(None, indices))
    need(all(p.dtype not in ("bool", "uint8") for p in given), "a mask decides its result's size")
    first = axes[0]
    if axes[-1] - first >= len(axes):
        # Indices that are not neighbours put their axes in front.
        x, first = b.permute(x, [*axes, *(a for a in range(x.rank) if a not in axes)]), 0
    return b.op("index", x, *(b.cast(picks, "int64") for picks in given), axis=first)


@translates("index_select")
def index_select(b: Builder, x: Value, dim: int, picks: Value) -> Value:
    flat = b.reshape(b.cast(picks, "int64"), (count(picks.shape),))
    return b.op("index", x, flat, axis=axis_of(x, dim))


@translates("gather")
def gather(b: Builder, x: Value, dim: int, picks: Value, sparse_grad: bool = False) -> Value:
    axis = axis_of(x, dim)
    need(picks.rank == x.rank, "its index has another rank")
    indices = [picks if a == axis else b.positions(picks.shape, a) for a in range(x.rank)]
    return b.op("index", x, *(b.cast(positions, "int64") for positions in indices))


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


@translates("index_put")
def index_put(b: Builder, x: Value, indices: list[Any], values: Value, accumulate: bool) -> Value:
    *skipped, mask = indices
    is_fill = mask is not None and mask.dtype == "bool" and not any(skipped)
    need(is_fill and values.rank == 0 and not accumulate, "only filling through a mask is native")
    trailing = x.rank - len(skipped) - mask.rank
    return where(b, b.reshape(mask, (*mask.shape, *[1] * trailing)), values, x)


@translates("tril triu")
def triangle(b: Builder, x: Value, diagonal: Dim) -> Value:
    rows, columns = (b.positions(x.shape[-2:], axis) for axis in (0, 1))
    edge = b.op("add", rows, b.cast(diagonal, "int64"))
    return where(b, b.op("le", *((columns, edge) if b.name == "tril" else (edge, columns))), x, 0)
