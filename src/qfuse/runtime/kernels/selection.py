"""Sorting, finding, scattering and non-maximum suppression."""

from qfuse.ir.sizes import count
from qfuse.ops.selection import float32_below
from qfuse.runtime.kernels.movement import checked_offsets
from qfuse.runtime.kernels.pooling import around
from qfuse.runtime.planning.planner import Planner, plans, tensor
from qfuse.runtime.planning.steps import code
from qfuse.runtime.planning.views import View, dense_strides, row_major

_COMBINATIONS = {"none": "cast", "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


@plans("argsort")
def argsort(p: Planner, x: View) -> View:
    x, order, (outer, length, inner) = around(p, x, (p.attrs["axis"],))
    y = p.output(order)
    sizes = {"outer": outer, "length": length, "inner": inner, "picks": p.attrs["length"]}
    p.emit("argsort", {"x": tensor(x), "y": y, "descending": p.attrs["descending"], **sizes})
    return y


@plans("nonzero")
def nonzero(p: Planner, mask: View) -> View:
    y = p.output()
    p.emit("nonzero", {"mask": p.dense(mask), "y": y, "length": mask.elements, "picks": y.elements})
    return y


@plans("scatter", takes_empty=True)
def scatter(p: Planner, x: View, updates: View, *indices: View) -> View:
    y, first = x if p.node["x"] in p.in_place else p.output(), p.attrs["axis"]
    if y is not x:
        p.copy(x, y)
    if not updates.elements:
        return y
    indexed = x.shape[first : first + len(indices)]
    places = checked_offsets(p, indices, indexed, dense_strides(indexed, row_major(len(indexed))))
    fields = {
        "y": tensor(y),
        "updates": tensor(p.dense(updates)),
        "places": p.dense(places),
        "operation": code(_COMBINATIONS[p.attrs["reduce"]]),
        "outer": count(x.shape[:first]),
        "length": count(indexed),
        "inner": count(x.shape[first + len(indices) :]),
        "picks": places.elements,
    }
    p.emit("scatter", fields)
    return y


@plans("nms")
def nms(p: Planner, boxes: View, candidates: View) -> View:
    y = p.output()
    fields = {
        "boxes": p.dense(boxes),
        "candidates": p.dense(candidates),
        "y": y,
        "threshold": float(float32_below(p.attrs["threshold"])),
        "groups": count(y.shape[:-1]),
        "length": y.shape[-1],
    }
    p.emit("nms", fields)
    return y
