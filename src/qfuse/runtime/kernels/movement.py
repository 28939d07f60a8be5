"""Operators that move elements. Most only change a view; the rest use the `copy` kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qfuse.ir import ChannelQuantParams, Dim, GroupQuantParams, Shape
from qfuse.ir.assumptions import agree
from qfuse.ir.sizes import call
from qfuse.ops.codes import store
from qfuse.ops.registry import broadcast, require
from qfuse.runtime.kernels.elementwise import integer_op, map_into
from qfuse.runtime.kernels.nibbles import pack_nibbles
from qfuse.runtime.kernels.packing import panels, unpacked
from qfuse.runtime.kernels.pooling import sampling
from qfuse.runtime.planning.planner import Planner, plans, tensor
from qfuse.runtime.planning.steps import Fields, code
from qfuse.runtime.planning.views import (
    View,
    constant_view,
    dense,
    last,
    numbers,
    row_major,
)


@plans("reshape")
def reshape(p: Planner, x: View) -> View:
    if view := x.reshape(p.shapes[0]):
        return view
    if p.wants_channels_last and not x.is_static:
        y = p.output(last(1, len(p.shapes[0])))
        if seen_as_input := y.reshape(x.shape):
            p.copy(x, seen_as_input)
            return y
    view = p.dense(x).reshape(p.shapes[0])
    assert view is not None
    return view


@plans("permute")
def permute(p: Planner, x: View) -> View:
    return x.permute(p.attrs["axes"])


@plans("expand")
def expand(p: Planner, x: View) -> View:
    return x.expand(p.shapes[0])


@plans("slice")
def slice_(p: Planner, x: View) -> View:
    return x.slice(*(p.attrs[key] for key in ("axis", "start", "length", "step")))


@plans("cat", takes_empty=True)
def cat(p: Planner, *parts: View) -> View:
    axis, y = p.attrs["axis"], p.cats.get(p.node) or p.output_like(*parts)
    start: Dim = 0
    require(all(map(agree, y.shape, p.shapes[0])), "its parts do not fit together")
    for part in parts:
        place = y.slice(axis, start, part.shape[axis])
        start += part.shape[axis]
        if part == place:
            continue
        if part.quant == y.quant:
            p.copy(part, place)
        elif part.elements:
            map_into(p, place, "cast", part)
    return y


def _pick(p: Planner, x: View, axes: Mapping[int, tuple[str, Fields, Dim]]) -> View:
    """The output, read along each of `axes` by an operation, its sampling, and where it starts."""
    y, kept = p.output_like(x), x
    offsets = constant_view(np.zeros([1] * len(x.shape), np.int64))
    for axis, (operation, along, first) in sorted(axes.items()):
        shape = (*offsets.shape[:axis], y.shape[axis], *offsets.shape[axis + 1 :])
        table = dense("int64", shape, row_major(len(shape)))
        fields = {"y": table, "outer": offsets, "rows": offsets.elements, "axis": along}
        p.emit(
            "positions",
            fields | {"operation": code(operation), "first": first, "stride": x.strides[axis]},
        )
        offsets, kept = table, kept.slice(axis, 0, 1)
    p.copy(kept, y, offsets)
    return y


@plans("resize_nearest")
def resize_nearest(p: Planner, x: View) -> View:
    sizes, exact = p.attrs["size"], p.attrs["exact"]
    # PyTorch ignores the factors for a small map whose size stays or doubles.
    integral = len(sizes) == 2 and not exact and call("le", sum(sizes), 128)
    options = {"centred": exact, "integral": integral}
    spatial = range(2, len(x.shape))
    return _pick(p, x, {a: ("nearest", sampling(p, x, a) | options, 0) for a in spatial})


@plans("pad", takes_empty=True)
def pad(p: Planner, x: View) -> View:
    padding, mode = p.attrs["padding"], p.attrs["mode"]
    if mode != "constant":
        axes = {
            axis: (mode, {"size": x.shape[axis], "outputs": p.shapes[0][axis]}, -sides[0])
            for axis, sides in enumerate(padding)
            if any(sides)
        }
        return _pick(p, x, axes)
    y = inside = p.output_like(x)
    filler = constant_view(store(p.node.output, p.attrs["value"]))
    for axis, (before, after) in enumerate(padding):
        p.copy(filler, inside.slice(axis, 0, before))
        p.copy(filler, inside.slice(axis, before + x.shape[axis], after))
        inside = inside.slice(axis, before, x.shape[axis])
    p.copy(x, inside)
    return y


def checked_offsets(p: Planner, indices: Sequence[View], sizes: Shape, strides: Shape) -> View:
    """Where indices on axes of these sizes and strides lead. One out of range fails the call."""
    shape = broadcast(*(view.shape for view in indices))
    offsets = constant_view(np.zeros((), np.int64)).expand(shape)
    for view, size, stride in zip(indices, sizes, strides, strict=True):
        bounds = {"limit": size, "b_weight": stride}
        offsets = integer_op(p, "int64", "offset", offsets, view.expand(shape), **bounds)
    return offsets


@plans("index")
def index(p: Planner, x: View, *indices: View) -> View:
    require(all(view.dtype == "int64" for view in indices), "indices must be int64")
    first = p.attrs["axis"]
    after = first + len(indices)
    offsets = checked_offsets(p, indices, x.shape[first:after], x.strides[first:after])
    shape = offsets.shape
    rest = x.restride(x.shape[:first] + x.shape[after:], x.strides[:first] + x.strides[after:])
    y = p.output_like()
    p.copy(
        rest.unsqueeze(first, len(shape)), y, offsets.unsqueeze(len(shape), len(x.shape) - after)
    )
    return y


def table_fields(p: Planner, table: View, ids: View) -> dict[str, Any]:
    """What the kernels that read a table's rows share."""
    weight = p.node["weight"]
    quant = weight.quant
    scales = constant_view(quant.scales) if isinstance(quant, ChannelQuantParams) else None
    require(scales or table.dtype == "float32", "the table is neither float32 nor int8")
    require(ids.dtype == "int64", "ids must be int64")
    stored: dict[str, Any]
    if isinstance(quant, GroupQuantParams) and quant.selectors.size:
        # An embedding is packed as a linear layer is, so that one which is tied to it shares it.
        by_row = p.node.op == "embedding_bag"
        packed = p.cached(
            "table", lambda: pack_nibbles(p, np.asarray(weight.data), quant, by_row=by_row)
        )
        p.release("weight", packed.unpack)
        stored = {"table": {"type": code("int8")}, "nibbles": packed.fields}
    elif weight in p.tied and p.node.op == "embedding":
        rows = p.cached("table", lambda: p.keep(panels(np.asarray(weight.data), 1, p.isa.panel)))
        entries, width = numbers(weight.shape)
        p.release("weight", lambda: unpacked(rows.array(), np.int8, (entries, width)))
        stored = {"table": {"data": rows, "type": code("int8")}, "in_panels": True}
    else:
        stored = {"table": tensor(*p.rows(table))}
    return {
        **stored,
        "scales": scales,
        "ids": p.dense(ids),
        "entries": table.shape[0],
        "count": ids.elements,
        "width": table.shape[1],
    }


@plans("embedding")
def embedding(p: Planner, table: View, ids: View) -> View:
    y = p.output()
    p.emit("embedding", {**table_fields(p, table, ids), "y": y})
    return y


@plans("arange")
def arange(p: Planner) -> View:
    return _counting(p, 0)


@plans("size")
def size(p: Planner) -> View:
    return _counting(p, p.attrs["value"])


def _counting(p: Planner, first: Dim) -> View:
    y = p.output()
    fields = {"y": y, "axis": {"outputs": y.elements}, "first": first, "stride": 1}
    p.emit("positions", {**fields, "operation": code("arange")})
    return y
