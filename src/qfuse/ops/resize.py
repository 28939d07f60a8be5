"""Upsampling and downsampling of the one to three axes after the channels."""

import numpy as np

from qfuse.ir import Array, Axes, Kind, Node, Shape
from qfuse.ops.attributes import (
    DIM,
    FINITE,
    FLAG,
    optional,
    spatial,
)
from qfuse.ops.codes import real, store
from qfuse.ops.registry import Attrs, Scales, at_least, operator, require

# `factors` are the scale factors that the user gave, if they, not the sizes, set the sampling.
_RESIZE = {"size": spatial(DIM), "factors": optional(spatial(FINITE))}
F = np.float32


def _resize_shape(attrs: Attrs, x: Shape) -> Shape:
    require(3 <= len(x) <= 5 and len(attrs["size"]) == len(x) - 2, "resizing has 1 to 3 axes")
    require(all(at_least(size, 1) for size in (*x[2:], *attrs["size"])), "an axis is empty")
    require(all(factor > 0 for factor in attrs["factors"] or ()), "a factor is not positive")
    return (*x[:2], *attrs["size"])


def _step(attrs: Attrs, axis: int, size: int) -> np.float32:
    return F(1 / attrs["factors"][axis]) if attrs["factors"] else F(size) / F(attrs["size"][axis])


def nearest_sources(attrs: Attrs, axis: int, size: int) -> Array:
    """For each output along a spatial axis, the input that it copies."""
    wanted = attrs["size"][axis]
    small_map = len(attrs["size"]) == 2 and sum(attrs["size"]) <= 128
    if small_map and not attrs["exact"] and wanted in (size, 2 * size):
        # PyTorch ignores the factor here.
        return np.asarray(np.arange(wanted) // (wanted // size))
    outputs = np.arange(wanted, dtype=F) + F(0.5 if attrs["exact"] else 0)
    return np.asarray(np.fmin(np.floor(outputs * _step(attrs, axis, size)), size - 1), np.int64)


def linear_sources(attrs: Attrs, axis: int, size: int) -> tuple[Array, Array, Array]:
    """For each output along a spatial axis: its two inputs, and the second's weight."""
    outputs = np.arange(attrs["size"][axis], dtype=F)
    if len(outputs) == size:
        position = outputs
    elif attrs["align_corners"]:
        position = outputs * (F(size - 1) / F(max(len(outputs) - 1, 1)))
    else:
        position = np.maximum((outputs + F(0.5)) * _step(attrs, axis, size) - F(0.5), F(0))
    first = np.fmin(np.floor(position), size - 1).astype(np.int64)
    return first, np.minimum(first + 1, size - 1), np.clip(position - first.astype(F), 0, 1)


@operator(
    "resize_nearest",
    "x:any|codes",
    _resize_shape,
    attrs={**_RESIZE, "exact": FLAG(False)},
    kind=Kind.COPY,
    axes=Axes.SPATIAL,
    scales=Scales.SHARED,
    exact=True,
)
def resize_nearest(node: Node, attrs: Attrs, x: Array) -> Array:
    """Nearest-neighbour resizing; with `exact`, from the pixels' centres."""
    for axis, size in enumerate(x.shape[2:]):
        x = x.take(nearest_sources(attrs, axis, size), axis + 2)
    return x


@operator(
    "resize_linear",
    "x:codes",
    _resize_shape,
    attrs={**_RESIZE, "align_corners": FLAG(False)},
    kind=Kind.INTERPOLATION,
    axes=Axes.SPATIAL,
    scales=Scales.OBSERVED,
    exact=False,
)
def resize_linear(node: Node, attrs: Attrs, x: Array) -> Array:
    """Linear, bilinear or trilinear resizing, the last axis first."""
    x = real(node["x"], x)
    for axis in reversed(range(2, x.ndim)):
        first, second, weight = linear_sources(attrs, axis - 2, x.shape[axis])
        weight = weight.reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.take(first, axis) * (F(1) - weight) + x.take(second, axis) * weight
    return store(node.output, x)
