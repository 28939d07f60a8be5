"""Cubic and antialiased resizing, and sampling at computed positions."""

import math
from typing import Any

from qfuse.frontends.torch.builder import Builder, floats, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import call
from qfuse.ops.composites import resample


def _step(b: Builder, old: Dim, new: Dim, factor: Any, corners: bool) -> tuple[Value, Dim]:
    """How far apart the outputs lie among the inputs, and a whole number that is no less."""
    if factor and not corners:
        step = 1 / number(factor, "scale factor")
        return b.cast(step, "float32"), math.ceil(step)
    if corners:
        old, new = (old - 1) * call("lt", 1, new), call("max", new - 1, 1)
    ratio = b.op("div", b.cast(old, "float32"), b.cast(new, "float32"))
    return ratio, call("max", (old + new - 1) // new, 1)


@translates("upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa")
def upsample(b: Builder, x: Value, size: Any, corners: bool, *scales: Any) -> Value:
    floats(x)
    factors = scales if len(scales) == 2 else scales[0] or (None, None)
    is_cubic, antialias = "cubic" in b.name, b.name.endswith("_aa")
    one = b.cast(1, "float32")
    for axis in (3, 2):
        old, new = x.shape[axis], b.shape[axis]
        step, bound = _step(b, old, new, factors[axis - 2], corners)
        if antialias:  # PyTorch skips an axis that keeps its size, whatever the factor.
            step = b.op("where", one, step, b.cast(call("eq", old, new), "bool"))
        outputs = b.op("arange", length=new)
        if corners and not antialias:
            positions = b.mul(outputs, step)
        else:
            positions = b.add(b.mul(b.add(outputs, 0.5), step), -0.5)
        x = resample(
            b,
            x,
            axis,
            positions,
            (1 + is_cubic) * (bound if antialias else 1),
            cubic=(-0.5 if antialias else -0.75) if is_cubic else None,
            stretch=b.op("maximum", step, one) if antialias else one,
            exclude_outside=antialias,
        )
    return x


@translates("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(b: Builder, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    return b.op(
        "grid_sample",
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding=("zeros", "border", "reflection")[padding],
        align_corners=bool(corners),
    )


@translates("roi_align", namespace="torchvision")
def roi_align(b: Builder, x: Value, boxes: Value, scale: Any, *options: Any) -> Value:
    height, width, samples, aligned = options
    need(isinstance(height, int) and isinstance(width, int), "its size is computed at run time")
    return b.op(
        "roi_align",
        x,
        boxes,
        size=(height, width),
        scale=float(number(scale, "scale")),
        samples=max(samples, 0),
        aligned=bool(aligned),
    )
