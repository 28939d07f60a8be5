"""Interpolation at computed positions, and the Fourier transform."""

import numpy as np

from qfuse.export.onnx.movement import reshaped
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node
from qfuse.ir.sizes import count


@translates("resample")
def resample(scope: Scope, node: Node, x: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    axis = node.attrs["axis"]
    weights = weights.unsqueeze(*range(2, node.output.rank - axis + 1))
    return (x.apply("Gather", taps, axis=axis) * weights).reduce("ReduceSum", [axis + 1])


@translates("grid_sample")
def grid_sample(scope: Scope, node: Node, x: Tensor, grid: Tensor) -> Tensor:
    mode, padding, corners = (node.attrs[key] for key in ("mode", "padding", "align_corners"))
    return x.apply("GridSample", grid, mode=mode, padding_mode=padding, align_corners=int(corners))


@translates("roi_align")
def roi_align(scope: Scope, node: Node, x: Tensor, boxes: Tensor) -> Tensor:
    attrs = node.attrs
    return x.apply(
        "RoiAlign",
        boxes.apply("Gather", np.arange(1, 5, dtype=np.int64), axis=1),
        boxes.apply("Gather", np.int64(0), axis=1).cast("int64"),
        coordinate_transformation_mode="half_pixel" if attrs["aligned"] else "output_half_pixel",
        output_height=attrs["size"][0],
        output_width=attrs["size"][1],
        sampling_ratio=attrs["samples"],
        spatial_scale=float(attrs["scale"]),
    )


@translates("dft")
def dft(scope: Scope, node: Node, x: Tensor, imaginary: Tensor | None) -> Tensor:
    shape = node["x"].shape
    parts = [reshaped(scope, p, (count(shape[:-1]), shape[-1], 1)) for p in (x, imaginary) if p]
    spectrum = scope.emit("Concat", *parts, axis=2).apply("DFT")
    bins = spectrum.apply("Slice", *(scope.sizes([n]) for n in (0, node.attrs["bins"], 1)))
    return reshaped(scope, bins.apply("Transpose", perm=[2, 0, 1]), node.output.shape)
