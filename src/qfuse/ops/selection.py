"""Operators that order elements, find them, or write them at computed positions."""

from typing import Any

import numpy as np

from qfuse.ir import Array, Axes, Kind, Node, Shape
from qfuse.ops.attributes import BOUND, DIM, FLAG, INTEGER, one_of
from qfuse.ops.dtypes import require_alike
from qfuse.ops.movement import checked_indices, index_shape
from qfuse.ops.registry import (
    Attrs,
    Scales,
    at_least,
    operator,
    require,
    require_axis,
    require_shape,
)

_UNROUNDED: dict[str, Any] = {"axes": Axes.OTHER, "scales": Scales.NONE, "exact": True}


def _argsort_shape(attrs: Attrs, x: Shape) -> Shape:
    axis, length = attrs["axis"], attrs["length"]
    require_axis(axis, x)
    fits = at_least(length, 0) and at_least(x[axis], length)
    require(fits, f"it cannot pick {length} of {x[axis]} elements")
    return (*x[:axis], length, *x[axis + 1 :])


@operator(
    "argsort",
    "x:any",
    _argsort_shape,
    attrs={"axis": INTEGER, "length": DIM, "descending": FLAG(False)},
    kind=Kind.DECISION,
    dtypes=("int64",),
    **_UNROUNDED,
)
def argsort(node: Node, attrs: Attrs, x: Array) -> Array:
    """The first `length` indices of a stable sort along `axis`: also top-k. NaN is the largest."""
    axis = attrs["axis"]
    if attrs["descending"]:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, stable=True), axis)
    else:
        order = x.argsort(axis, stable=True)
    return np.asarray(order.take(np.arange(attrs["length"]), axis), np.int64)


def _nonzero_shape(attrs: Attrs, mask: Shape) -> Shape:
    require(len(mask) == 1 and at_least(attrs["length"], 0), "it takes a vector and a length")
    return (attrs["length"],)


@operator(
    "nonzero",
    "mask:bool",
    _nonzero_shape,
    attrs={"length": DIM},
    kind=Kind.DECISION,
    dtypes=("int64",),
    **_UNROUNDED,
)
def nonzero(node: Node, attrs: Attrs, mask: Array) -> Array:
    """The first `length` positions at which a vector is true, filled up with -1."""
    found = np.flatnonzero(mask)[: attrs["length"]].astype(np.int64)
    return np.pad(found, (0, attrs["length"] - len(found)), constant_values=-1)


_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter_shape(attrs: Attrs, x: Shape, updates: Shape, *indices: Shape) -> Shape:
    require_shape(updates, index_shape(attrs, x, *indices), "the update")
    return x


@operator(
    "scatter",
    "x:any updates:any indices*:int64",
    _scatter_shape,
    attrs={"axis": INTEGER(0), "reduce": one_of(("none", *_REDUCTIONS))("none")},
    kind=Kind.OTHER,
    check=lambda node: require_alike(node.operands[:2]),
    why_float="a scatter runs in float: it mixes values of different ranges",
    **_UNROUNDED,
)
def scatter(node: Node, attrs: Attrs, x: Array, updates: Array, *indices: Array) -> Array:
    """Writes where `index` reads, in order, replacing or by `add`, `mul`, `max` or `min`."""
    y, key = x.copy(), checked_indices(node, attrs["axis"], x, indices)
    if attrs["reduce"] == "none":
        y[key] = updates
    else:
        _REDUCTIONS[attrs["reduce"]].at(y, key, updates)
    return y


def _nms_shape(attrs: Attrs, boxes: Shape, candidates: Shape) -> Shape:
    require(candidates, "the boxes have no axis")
    require_shape(boxes, (*candidates, 4), "the list of boxes")
    return candidates


@operator(
    "nms",
    "boxes candidates:bool",
    _nms_shape,
    attrs={"threshold": BOUND},
    kind=Kind.DECISION,
    dtypes=("bool",),
    **_UNROUNDED,
)
def nms(node: Node, attrs: Attrs, boxes: Array, candidates: Array) -> Array:
    """Non-maximum suppression: the candidates that no earlier kept box overlaps by more."""
    kept = candidates.copy()
    for *group, i in np.ndindex(kept.shape):
        if kept[*group, i]:
            box, later = boxes[*group, i], boxes[*group, i + 1 :]
            sides = np.minimum(box[2:], later[:, 2:]) - np.maximum(box[:2], later[:, :2])
            shared = np.maximum(sides, 0).prod(1)
            union = (box[2:] - box[:2]).prod() + (later[:, 2:] - later[:, :2]).prod(1) - shared
            kept[*group, i + 1 :] &= ~(shared / union > float32_below(attrs["threshold"]))
    return kept


def float32_below(threshold: float) -> np.float32:
    """A float32 exceeds the result exactly if it exceeds `threshold`."""
    with np.errstate(over="ignore"):
        nearest = np.float32(threshold)
    return np.nextafter(nearest, np.float32(-np.inf)) if float(nearest) > threshold else nearest
