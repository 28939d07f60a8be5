"""Operators that interpolate at computed positions."""

import functools
import itertools
from typing import Any, TypeAlias

import numpy as np

from qfuse.ir import Array, Axes, Kind, Node, Shape
from qfuse.ops.attributes import FINITE, FLAG, INTEGER, POSITIVE, one_of, pair
from qfuse.ops.movement import checked_indices, index_error
from qfuse.ops.registry import (
    Attrs,
    Scales,
    at_least,
    operator,
    require,
    require_axis,
    require_shape,
)

F = np.float32
# Along one axis: the inputs that each output reads, and their weights.
Taps: TypeAlias = list[tuple[Array, Array]]
# A bin of `roi_align` is sampled no more often along an axis, however large the box.
MAX_SAMPLES = 4096

_IN_FLOAT: dict[str, Any] = {
    "kind": Kind.OTHER,
    "scales": Scales.NONE,
    "exact": False,
    "why_float": "sampling at computed positions runs in float",
}


def _resample_shape(attrs: Attrs, x: Shape, taps: Shape, weights: Shape) -> Shape:
    axis = attrs["axis"]
    require_axis(axis, x)
    require(len(taps) == 2, "the taps are not a matrix")
    require_shape(weights, taps, "the table of weights")
    return (*x[:axis], taps[0], *x[axis + 1 :])


@operator(
    "resample",
    "x taps:int64 weights",
    _resample_shape,
    attrs={"axis": INTEGER},
    axes=Axes.KEPT,
    **_IN_FLOAT,
)
def resample(node: Node, attrs: Attrs, x: Array, taps: Array, weights: Array) -> Array:
    """Along `axis`, output `i` sums the inputs `taps[i]` times `weights[i]`: cubic resizing."""
    axis = attrs["axis"]
    windows = x[checked_indices(node, axis, x, [taps])]
    return np.asarray(
        (windows * np.expand_dims(weights, (*range(2, x.ndim - axis + 1),))).sum(axis + 1)
    )


def _grid_sample_shape(attrs: Attrs, x: Shape, grid: Shape) -> Shape:
    require(len(x) in (4, 5) and len(grid) == len(x), "it samples 2 or 3 axes")
    require_shape(grid, (x[0], *grid[1:-1], len(x) - 2), "the grid")
    require(all(at_least(size, 1) for size in x[2:]), "an axis is empty")
    return (*x[:2], *grid[1:-1])


def _padded(attrs: Attrs, position: Array, size: int) -> Array:
    if attrs["padding"] == "zeros":
        return position
    if attrs["padding"] == "reflection":
        edge = F(0 if attrs["align_corners"] else 0.5)
        period = np.maximum(2 * (F(size - 1) + 2 * edge), F(1))
        distance = np.abs(position + edge)
        rest = distance - np.floor(distance / period) * period
        position = np.minimum(rest, period - rest) - edge
    return np.asarray(np.clip(position, 0, size - 1))


def _cubic(distance: Array) -> Array:
    """Keys' cubic filter with a = -3/4, within 2 of its centre."""
    near = (F(1.25) * distance - F(2.25)) * distance * distance + F(1)
    far = ((F(-0.75) * distance + F(3.75)) * distance - F(6)) * distance + F(3)
    return np.asarray(np.where(distance > 1, far, near))


def _grid_taps(attrs: Attrs, coordinate: Array, size: int) -> Taps:
    edge = F(0 if attrs["align_corners"] else 0.5)
    position = (coordinate + F(1)) * (F(size - 1) / F(2) + edge) - edge
    if attrs["mode"] == "cubic":
        places = [np.floor(position) + F(offset) for offset in (-1, 0, 1, 2)]
        return [(_padded(attrs, p, size), _cubic(np.abs(position - p))) for p in places]
    position = _padded(attrs, position, size)
    if attrs["mode"] == "nearest":
        return [(np.rint(position), np.ones_like(position))]
    first = np.floor(position)
    return [(first, F(1) - (position - first)), (first + F(1), position - first)]


@operator(
    "grid_sample",
    "x grid",
    _grid_sample_shape,
    attrs={
        "mode": one_of(("linear", "nearest", "cubic"))("linear"),
        "padding": one_of(("zeros", "border", "reflection"))("zeros"),
        "align_corners": FLAG(False),
    },
    axes=Axes.SPATIAL,
    **_IN_FLOAT,
)
def grid_sample(node: Node, attrs: Attrs, x: Array, grid: Array) -> Array:
    """Samples 2 or 3 axes at a grid of points from -1 to 1, whose first coordinate is across."""
    x, sizes = np.moveaxis(x, 1, -1), x.shape[2:]
    images = np.arange(len(x)).reshape(-1, *[1] * len(sizes))
    axes = [_grid_taps(attrs, grid[..., -1 - axis], size) for axis, size in enumerate(sizes)]
    y = np.zeros((*grid.shape[:-1], x.shape[-1]), F)
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        inside = np.all([(p >= 0) & (p < n) for p, n in zip(places, sizes, strict=True)], 0)
        pixels = x[images, *(np.where(inside, p, 0).astype(np.int64) for p in places)]
        y += (
            np.where(inside[..., None], pixels, 0)
            * functools.reduce(np.multiply, weights)[..., None]
        )
    return np.moveaxis(y, -1, 1)


def _roi_align_shape(attrs: Attrs, x: Shape, boxes: Shape) -> Shape:
    require(len(x) == 4 and len(boxes) == 2, "it takes images and a list of boxes")
    require_shape(boxes, (boxes[0], 5), "the list of boxes")
    require(all(at_least(size, 1) for size in x[2:]), "an axis is empty")
    require(0 <= attrs["samples"] <= MAX_SAMPLES, "the number of samples is not valid")
    return (boxes[0], x[1], *attrs["size"])


def _bin_weights(attrs: Attrs, ends: Array, bins: int, size: int) -> Array:
    """Along one axis, how much each input counts in each bin of a box."""
    start, stop = ends * F(attrs["scale"]) - F(0.5 * attrs["aligned"])
    width = (stop - start if attrs["aligned"] else np.fmax(stop - start, F(1))) / F(bins)
    samples = attrs["samples"] or int(np.fmin(np.fmax(np.ceil(width), 0), MAX_SAMPLES))
    offsets = (np.arange(samples, dtype=F) + F(0.5)) * width / F(samples)
    places = ((start + np.arange(bins, dtype=F) * width)[:, None] + offsets)[..., None]
    tents = np.maximum(1 - np.abs(np.clip(places, 0, size - 1) - np.arange(size)), 0)
    return np.asarray(
        np.where((places >= -1) & (places <= size), tents, 0).sum(1) / max(samples, 1)
    )


@operator(
    "roi_align",
    "x boxes",
    _roi_align_shape,
    attrs={
        "size": pair(POSITIVE, POSITIVE),
        "scale": FINITE(1.0),
        "samples": INTEGER(0),
        "aligned": FLAG(False),
    },
    axes=Axes.SPATIAL,
    **_IN_FLOAT,
)
def roi_align(node: Node, attrs: Attrs, x: Array, boxes: Array) -> Array:
    """Pools each box (image, left, top, right, bottom) to `size` by means of bilinear samples."""
    y = np.zeros((len(boxes), x.shape[1], *attrs["size"]), F)
    for pooled, box in zip(y, boxes, strict=True):
        if not 0 <= box[0] < len(x):
            raise index_error(node.name)
        down = _bin_weights(attrs, box[2::2], attrs["size"][0], x.shape[2])
        across = _bin_weights(attrs, box[1::2], attrs["size"][1], x.shape[3])
        pooled[...] = down @ x[int(box[0])] @ across.T
    return y
