"""Convolutions, plain and transposed, over one to three axes."""

from typing import Any

import numpy as np

from qfuse.frontends.torch.builder import Builder, data, floats, per_axis, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value, constant


@translates("convolution _convolution")
def convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    *backend_flags: bool,
) -> Value:
    rank = weight.rank - 2
    b.name = f"conv{'_transpose' if transposed else ''}{rank}d"
    floats(x, weight)
    kernel = data(weight, "weight")
    need(bias is None or bias.data is not None, "its bias is computed at run time")
    dilation = per_axis(dilation, rank, "dilation")
    attrs = {
        "stride": per_axis(stride, rank, "stride"),
        "padding": _padding(padding, kernel.shape[2:], dilation),
        "dilation": dilation,
        "groups": groups,
    }
    need(isinstance(groups, int), "its number of groups is computed at run time")
    if transposed:
        attrs["output_padding"] = per_axis(output_padding, rank, "output padding")
        blocks = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        weight = constant(np.ascontiguousarray(blocks).reshape(-1, *blocks.shape[2:]))
    batched = x if x.rank == weight.rank else b.unsqueeze(x, 0)
    y = b.op("conv_transpose" if transposed else "conv", batched, weight, bias, **attrs)
    return y if batched is x else b.reshape(y, y.shape[1:])


def _padding(padding: Any, kernel: tuple[int, ...], dilation: tuple[int, ...]) -> Any:
    if padding == "same":
        totals = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
        return tuple((total // 2, total - total // 2) for total in totals)
    sides = per_axis(0 if padding == "valid" else padding, len(kernel), "padding")
    return tuple((side, side) for side in sides)


@translates("conv1d conv2d conv3d _convolution_mode")
def conv(b: Builder, *args: Any) -> Value:
    x, weight, bias, stride, padding, dilation, groups = args
    return convolution(b, x, weight, bias, stride, padding, dilation, False, 0, groups)


@translates("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(b: Builder, *args: Any) -> Value:
    x, weight, bias, stride, padding, output_padding, groups, dilation = args
    return convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)
