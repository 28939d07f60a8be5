"""A convolution over three axes as one over two, whose images are the output's planes.

The input planes that each output plane reads are first copied side by side. Every kernel for two
axes then serves, Winograd's too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, Dim
from qfuse.ir.sizes import call, ceil_div
from qfuse.runtime.planning.planner import Planner
from qfuse.runtime.planning.views import View, constant_view, dense, last


class Axis(NamedTuple):
    """The windows along one axis. The first starts `before` the input."""

    stride: int
    dilation: int
    before: Dim


def planes(p: Planner, volume: View) -> View:
    """`[batch, channels, depth, height, width]` as `[batch * depth, channels, height, width]`."""
    volume, pitch = p.rows(volume, last(1, 5))
    batch, channels, depth, height, width = volume.shape
    strides = (height * width * pitch, 1, width * pitch, pitch)
    return volume.restride((batch * depth, channels, height, width), strides)


def _stacks_lines(p: Planner, shape: tuple[int, ...], down: Axis) -> bool:
    """As neighbouring lines, the planes leave a depthwise convolution depthwise."""
    return shape[:2] == (p.attrs["groups"], 1) and down.dilation == 1


def unstacker(p: Planner, shape: tuple[int, ...], axes: list[Axis]) -> Callable[[Array], Array]:
    """What undoes the change that `stack_planes` makes to a weight of this shape."""
    first = 2 if _stacks_lines(p, shape, axes[1]) else 1
    swapped = (*shape[:first], shape[first + 1], shape[first], *shape[first + 2 :])
    return lambda weight: weight.reshape(swapped).swapaxes(first, first + 1)


def stack_planes(
    p: Planner, x: View, weight: Array, axes: list[Axis], outputs: Dim
) -> tuple[View, Array, list[Axis]]:
    """The input, the weight and the axes of the convolution over height and width."""
    (batch, channels, size, height, width), (depth, down, across) = x.shape, axes
    filters, inputs, taps, *kernel = weight.shape
    groups = p.attrs["groups"]
    if (taps, depth.stride, depth.before, size) == (1, 1, 0, outputs):
        return planes(p, x), weight[:, :, 0], [down, across]
    # The view of the copy is [batch, group, channel, output plane, height, width, tap].
    if _stacks_lines(p, weight.shape, down):
        order, image = (0, 3, 4, 6, 5, 1, 2), (channels, height * taps, width)
        weight = weight.swapaxes(2, 3).reshape(filters, 1, -1, kernel[1])
        down = Axis(down.stride * taps, 1, down.before * taps)
    else:
        order, image = (0, 3, 4, 5, 1, 6, 2), (channels * taps, height, width)
        weight = weight.swapaxes(1, 2).reshape(filters, -1, *kernel)
    shape = (batch, groups, inputs, outputs, height, width)
    stacked = dense(x.dtype, (*shape, taps), order, x.quant)
    by_group = (x.strides[0], inputs * x.strides[1], *x.strides[1:])
    source = x.restride((*shape[:3], size, height, width), by_group)
    for tap in range(taps):
        place = stacked.restride(shape, stacked.strides[:6], tap * stacked.strides[6])
        _copy_planes(p, source, place, tap * depth.dilation - depth.before, depth.stride)
    strides = (image[0] * image[1] * width, 1, image[0] * width, image[0])
    return stacked.restride((batch * outputs, *image), strides), weight, [down, across]


def _copy_planes(p: Planner, x: View, place: View, first: Dim, step: int) -> None:
    """Plane `i` of `place` is plane `first + i * step` of `x`, or zeros if that is outside."""
    size, outputs = x.shape[3], place.shape[3]
    start = call("min", ceil_div(call("max", -first, 0), step), outputs)
    end = call("max", call("min", ceil_div(call("max", size - first, 0), step), outputs), start)
    zero = constant_view(np.asarray(x.quant.zero_point if x.quant else 0, x.dtype))
    p.copy(zero, place.slice(3, 0, start))
    p.copy(x.slice(3, first + start * step, end - start, step), place.slice(3, start, end - start))
    p.copy(zero, place.slice(3, end, outputs - end))
