"""The `quantized::` operators, each as float arithmetic and one rounding."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from qfuse.errors import QfuseError
from qfuse.frontends.torch.quantized.grids import Grid
from qfuse.frontends.torch.quantized.weights import Weights
from qfuse.torch_internals import outside_tracing

_NAME = re.compile(r"(?P<base>.+?)(?P<relu>(?<!leaky)_relu)?(?P<out>_out)?")


def grid_of(item: Any) -> Grid | None:
    """The grid of a tensor that the script holds quantized."""
    return getattr(item, "_qfuse_grid", None)


def on_grid(x: torch.Tensor, grid: Grid) -> torch.Tensor:
    x._qfuse_grid = grid  # type: ignore[attr-defined]
    return x


def snapped(x: torch.Tensor, grid: Grid) -> torch.Tensor:
    return on_grid(grid.snap(x), grid)


def stored(x: torch.Tensor, out: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Writes to `out` itself, so that whoever else holds it reads the result too."""
    return on_grid(out.copy_(grid.snap(x)), grid)


def unsupported(kind: str) -> QfuseError:
    return QfuseError(
        f"The model calls {kind}, which cannot be imported: only static int8 quantization can. "
        "Quantize the float model with qfuse.quantize instead."
    )


def apply(name: str, args: list[Any], weights: Weights) -> torch.Tensor:
    parts = _NAME.fullmatch(name)
    assert parts is not None
    base, out = parts["base"].removesuffix("_scalar"), None
    if parts["out"] or (base in ("add", "mul") and len(args) == 3):
        *args, out = args
    if base in ("add", "mul") and not torch.is_tensor(args[0]):
        args = args[::-1]
    # Behind a branch that depends on the data, a tensor's grid may be unknown.
    given = grid_of(args[0][0] if base == "cat" else args[0])
    grid: Grid | None
    if base in ("add", "mul") and ("_scalar" in name or not torch.is_tensor(args[1])):
        result, grid = _with_scalar(base, args[0], args[1], given)
    elif base in _SAME_GRID:
        result, grid = _SAME_GRID[base](*args), given
    elif out is not None:
        result, grid = _OWN_GRID[base][0](*args), grid_of(out)
    elif base in _OWN_GRID:
        function, position = _OWN_GRID[base]
        start = position % len(args)
        scale, zero_point = args[start : start + 2]
        rest = [*args[:start], *args[start + 2 :]]
        result = function(*[_unpacked(base, item, weights) for item in rest])
        grid = given if scale is None else (given or Grid(1, 0)).moved(scale, zero_point)
    else:
        raise unsupported(f"quantized::{name}")
    result = functional.relu(result) if parts["relu"] else result
    if base == "relu6" and args[1]:
        out = args[0]
    if grid is None:
        return result if out is None else out.copy_(result)
    return snapped(result, grid) if out is None else stored(result, out, grid)


def _with_scalar(
    base: str, x: torch.Tensor, number: Any, grid: Grid | None
) -> tuple[torch.Tensor, Grid | None]:
    """The result's grid follows from the input's, so that no code need change if that can be."""
    if grid is None:
        return x + number if base == "add" else x * number, None
    if not isinstance(number, int | float):
        raise unsupported(f"quantized::{base} with a number that it computes")
    scale, zero_point = grid.scale, grid.zero_point
    if base == "mul":
        flipped = zero_point if number > 0 else 255 - zero_point
        moved = (scale * abs(number), flipped) if number else (1.0, grid.offset)
        return x * number, grid._replace(scale=moved[0], zero_point=moved[1])
    steps = round(number / scale)
    shifted = zero_point - steps
    span = max(255 - shifted, shifted, 255)
    wider = grid._replace(scale=span / 255 * scale, zero_point=min(max(shifted, 0), 255))
    return x + steps * scale, wider


def _unpacked(base: str, item: Any, weights: Weights) -> Any:
    """For packed parameters: the weight's floats, the bias and, of a convolution, its window."""
    if not isinstance(item, torch.ScriptObject):
        return item
    with outside_tracing():
        window = {}
        if base.startswith("linear"):
            weight, bias = torch.ops.quantized.linear_unpack(item)
        else:
            weight, bias = item.unpack()  # type: ignore[attr-defined]
            names = ["stride", "padding", "dilation", *["output_padding"] * ("transpose" in base)]
            axes = int(base.partition("d")[0][-1])
            window = {name: getattr(item, name)()[-axes:] for name in names}
            window["groups"] = item.groups()  # type: ignore[attr-defined]
        if not weight.is_quantized:
            raise unsupported(f"quantized::{base} on {weight.dtype} weights")
        codes = weight.int_repr().numpy()
        if weight.qscheme() is torch.per_tensor_affine:
            floats = weights.add(
                codes, np.asarray(weight.q_scale()), np.asarray(weight.q_zero_point())
            )
        else:
            scales, zero_points = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
            axis = weight.q_per_channel_axis()
            floats = weights.add(codes, scales.numpy(), zero_points.numpy(), axis)
        # A convolution over one axis is packed as one over two.
        floats = floats.squeeze(2) if "1d" in base else floats
        return floats, None if bias is None else bias.detach().clone(), window


def _layer(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An old form repeats the window after the packed parameters."""
    return lambda x, packed, *window: function(x, *packed[:2], **packed[2])


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Any:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


_linear = _layer(functional.linear)
# Each function, and where among its operator's arguments the scale and zero point stand.
_OWN_GRID: dict[str, tuple[Callable[..., torch.Tensor], int]] = {
    **{
        f"{kind}{axes}d": (_layer(getattr(functional, f"{kind}{axes}d")), -2)
        for kind in ("conv", "conv_transpose")
        for axes in (1, 2, 3)
    },
    **{f"batch_norm{axes}": (_batch_norm, -2) for axes in ("", "1d", "2d", "3d")},
    "add": (torch.add, -2),
    "cat": (torch.cat, -2),
    "celu": (functional.celu, 1),
    "conv2d_add": (lambda x, other, packed: _layer(functional.conv2d)(x, packed) + other, -2),
    "dropout": (lambda x, *rest: x, 1),
    "elu": (torch.ops.aten.elu, 1),
    "group_norm": (functional.group_norm, -2),
    "hardswish": (functional.hardswish, -2),
    "instance_norm": (
        lambda x, w, b, eps: functional.instance_norm(x, weight=w, bias=b, eps=eps),
        -2,
    ),
    "layer_norm": (functional.layer_norm, -2),
    "leaky_relu": (lambda x, slope, in_place: functional.leaky_relu(x, slope), -2),
    "linear": (_linear, -2),
    "linear_leaky_relu": (lambda x, w, slope: functional.leaky_relu(_linear(x, w), slope), 2),
    "linear_tanh": (lambda x, packed: _linear(x, packed).tanh(), -2),
    "matmul": (torch.matmul, -2),
    "mul": (torch.mul, -2),
    "prelu": (functional.prelu, -2),
    "sigmoid": (torch.sigmoid, -2),
    "softmax": (torch.softmax, -2),
}
_SAME_GRID: dict[str, Callable[..., torch.Tensor]] = {
    "clamp": torch.clamp,
    "max_pool1d": torch.max_pool1d,
    "max_pool2d": torch.max_pool2d,
    "relu6": lambda x, in_place: functional.relu6(x),
    "threshold": torch.threshold,
}
