"""Interpolation at computed positions, and the Fourier transform."""

from qfuse.ir.sizes import count
from qfuse.ops.sampling import MAX_SAMPLES
from qfuse.runtime.kernels.movement import checked_offsets
from qfuse.runtime.kernels.pooling import around
from qfuse.runtime.planning.planner import Planner, plans, single, tensor
from qfuse.runtime.planning.steps import code
from qfuse.runtime.planning.views import View, last


@plans("resample")
def resample(p: Planner, x: View, taps: View, weights: View) -> View:
    axis = p.attrs["axis"]
    x, order, (outer, length, inner) = around(p, x, (axis,))
    y = p.output(order)
    fields = {
        "x": x,
        "taps": p.dense(checked_offsets(p, [taps], (length,), (inner,))),
        "weights": p.dense(weights),
        "y": y,
        "outer": outer,
        "length": length,
        "inner": inner,
        "outputs": taps.shape[0],
        "window": taps.shape[1],
    }
    p.emit("resample", fields)
    return y


@plans("grid_sample")
def grid_sample(p: Planner, x: View, grid: View) -> View:
    order = last(1, len(x.shape))
    y = p.output(order)
    fields = {
        "x": tensor(*p.rows(x, order)),
        "coordinates": p.dense(grid),
        "y": y,
        "images": x.shape[0],
        "channels": x.shape[1],
        "points": count(y.shape[2:]),
        "rank": len(x.shape) - 2,
        "sizes": [*reversed(x.shape[2:]), 1][:3],
        "mode": code(p.attrs["mode"]),
        "padding": code(p.attrs["padding"]),
        "align_corners": p.attrs["align_corners"],
    }
    p.emit("grid_sample", fields)
    return y


@plans("roi_align")
def roi_align(p: Planner, x: View, boxes: View) -> View:
    order = last(1, 4)
    y = p.output(order)
    fields = {
        "x": tensor(*p.rows(x, order)),
        "boxes": p.dense(boxes),
        "y": y,
        **dict(zip(("images", "channels", "height", "width"), x.shape, strict=True)),
        "count": y.shape[0],
        "out_height": y.shape[2],
        "out_width": y.shape[3],
        "scale": single(p.attrs["scale"]),
        "samples": p.attrs["samples"],
        "max_samples": MAX_SAMPLES,
        "aligned": p.attrs["aligned"],
    }
    p.emit("roi_align", fields)
    return y


@plans("dft")
def dft(p: Planner, x: View, imaginary: View | None) -> View:
    y = p.output()
    sizes = {"rows": count(x.shape[:-1]), "length": x.shape[-1], "bins": p.attrs["bins"]}
    p.emit("dft", {"x": p.dense(x), "imaginary": p.floats(imaginary), "y": y, **sizes})
    return y
