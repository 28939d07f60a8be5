"""Operators that move elements. Most only change a view; the rest use the `copy` kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qfuse.ir import Array, ChannelQuantParams
from qfuse.ops.codes import store
from qfuse.ops.movement import PAD_MODES
from qfuse.ops.registry import broadcast, require
from qfuse.ops.resize import nearest_sources
from qfuse.runtime.kernels.elementwise import exact, map_into
from qfuse.runtime.planning.planner import Planner, check_size, plans, tensor
from qfuse.runtime.planning.tasks import split
from qfuse.runtime.planning.views import View, constant_view, last


@plans("reshape")
def reshape(p: Planner, x: View) -> View:
    if view := x.reshape(p.shapes[0]):
        return view
    if p.wants_channels_last and x.buffer.data is None:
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


@plans("cat")
def cat(p: Planner, *parts: View) -> View:
    axis, y, start = p.attrs["axis"], p.cats.get(p.node) or p.output_like(*parts), 0
    require(y.shape == p.shapes[0], "its parts do not fit together")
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


def _pick(p: Planner, x: View, sources: Sequence[Array | None]) -> View:
    """The output, whose position `i` along each axis comes from that axis's `sources[i]`."""
    y, offsets, kept = p.output_like(x), np.zeros([1] * len(x.shape), np.int64), x
    check_size(8 * y.elements)
    for axis, positions in enumerate(sources):
        if positions is not None:
            along = [-1 if other == axis else 1 for other in range(len(x.shape))]
            offsets = offsets + (positions * x.strides[axis]).reshape(along)
            kept = kept.slice(axis, 0, 1)
    p.copy(kept, y, constant_view(offsets))
    return y


@plans("resize_nearest")
def resize_nearest(p: Planner, x: View) -> View:
    spatial = [nearest_sources(p.attrs, *axis) for axis in enumerate(x.shape[2:])]
    return _pick(p, x, [None, None, *spatial])


@plans("pad")
def pad(p: Planner, x: View) -> View:
    padding = p.attrs["padding"]
    if p.attrs["mode"] != "constant":
        mode: Any = PAD_MODES[p.attrs["mode"]]
        axes = zip(x.shape, padding, strict=True)
        return _pick(p, x, [np.pad(np.arange(n), s, mode) if any(s) else None for n, s in axes])
    y = inside = p.output_like(x)
    filler = constant_view(store(p.node.output, p.attrs["value"]))
    for axis, (before, after) in enumerate(padding):
        p.copy(filler, inside.slice(axis, 0, before))
        p.copy(filler, inside.slice(axis, before + x.shape[axis], after))
        inside = inside.slice(axis, before, x.shape[axis])
    p.copy(x, inside)
    return y


@plans("index")
def index(p: Planner, x: View, *indices: View) -> View:
    require(all(view.dtype == "int64" for view in indices), "indices must be int64")
    first = p.attrs["axis"]
    after = first + len(indices)
    shape: Any = broadcast(*(view.shape for view in indices))
    offsets = constant_view(np.zeros((), np.int64)).expand(shape)
    for axis, view in enumerate(indices, first):
        bounds = {"limit": x.shape[axis], "b_weight": x.strides[axis]}
        offsets = exact(p, "int64", "offset", offsets, view.expand(shape), **bounds)
    rest = x.restride(x.shape[:first] + x.shape[after:], x.strides[:first] + x.strides[after:])
    y = p.output_like()
    p.copy(
        rest.unsqueeze(first, len(shape)), y, offsets.unsqueeze(len(shape), len(x.shape) - after)
    )
    return y


@plans("embedding")
def embedding(p: Planner, table: View, ids: View) -> View:
    quant = p.node.operands[0].quant
    scales = constant_view(quant.scales) if isinstance(quant, ChannelQuantParams) else None
    require(scales or table.dtype == "float32", "the table is neither float32 nor int8")
    require(ids.dtype == "int64", "ids must be int64")
    y = p.output()
    grid = split(ids.elements, table.shape[1], p.tasks(y.elements))
    fields = {
        "table": tensor(*p.rows(table)),
        "scales": scales,
        "ids": p.dense(ids),
        "y": y,
        "entries": table.shape[0],
        "grid": grid.fields,
    }
    p.emit("embedding", grid.tasks, fields)
    return y
