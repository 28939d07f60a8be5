"""Sums of products: convolutions, linear layers and matrix products.

A weight is a constant `[output channels, input channels / groups, *kernel]`: int8 if the input is
codes, else float32. The result is `activate(sum * scale + bias + residual) * gain`. With a
`slope` for each channel, the activation is a leaky ReLU that takes those for its parameter.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from qfuse.ir import Array, Axes, ChannelQuantParams, Dim, Kind, Node, Shape, Value
from qfuse.ir.sizes import count
from qfuse.ops.attributes import (
    DIM,
    FINITE,
    INTEGER,
    NUMBER,
    POSITIVE,
    optional,
    pair,
    spatial,
)
from qfuse.ops.codes import centred, inverse, quant_of, real, round_to_codes
from qfuse.ops.epilogue import EPILOGUE_ATTRS, activate
from qfuse.ops.quantization import token_codes
from qfuse.ops.registry import (
    Attrs,
    Scales,
    agree,
    at_least,
    broadcast,
    operator,
    require,
    require_shape,
)

# `inner_quant` is (scale, zero point) of the value before the residual is added. Only exporters
# read it, since other runtimes quantize that value.
_FUSED = {**EPILOGUE_ATTRS, "inner_quant": optional(pair(FINITE, INTEGER))}
# `padding` holds a pair (before, after) for each spatial axis.
_WINDOW = {
    "stride": spatial(POSITIVE),
    "padding": spatial(pair(DIM, DIM)),
    "dilation": spatial(POSITIVE),
    "groups": POSITIVE(1),
}
_LAYER = "weight:weight bias? residual?:codes gain?"


def _check_factors(node: Node) -> None:
    x, weight = node.operands[:2]
    require(x.is_float == weight.is_float, "only one factor is quantized")
    per_token = token_codes(node) is not None
    require(per_token == (not x.is_float and x.quant is None), "its input has no scale")
    wide = [quant for value in (x, weight) if (quant := quant_of(value)) and quant.bits > 8]
    require(node.operator.is_layer or not wide, "its factors have more than 8 bits")
    leaky = node.attrs["activation"] == "leaky_relu"
    require(leaky or not node.operand("slope"), "only a leaky ReLU has slopes")


# NumPy's sums of floats differ from CPU to CPU.
_PRODUCTS: dict[str, Any] = {"scales": Scales.OBSERVED, "exact": False, "check": _check_factors}


def sum_scales(x: Value, weight: Value) -> Array | None:
    """What one unit of each output channel's integer sum is worth, before any row's scale."""
    if not isinstance(weight.quant, ChannelQuantParams):
        return None
    quant = quant_of(x)
    return weight.quant.scales * np.float32(quant.scale if quant else 1)


def output_gain(output: Value, gain: Array | None) -> Array | None:
    """The last factor before the result is stored: the gain, in steps of the output's scale."""
    if quant := quant_of(output):
        return np.asarray(inverse(quant) if gain is None else gain * inverse(quant))
    return gain


def _summands(value: Value | None, array: Array) -> Array:
    """Floats as they are; codes as integers in float64, where their sums are exact."""
    quant = quant_of(value)
    array = centred(array, quant) if quant else array
    return array if array.dtype == np.float32 else array.astype(np.float64)


def _finish(
    node: Node,
    attrs: Attrs,
    sums: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    gain: Array | None = None,
    slope: Array | None = None,
    row_scale: Array | None = None,
) -> Array:
    """The epilogue, on sums and a residual whose last axis is the channels."""
    result = sums.astype(np.float32)
    if (scales := sum_scales(node["x"], node["weight"])) is not None:
        result = result * scales
    if row_scale is not None:
        result = result * row_scale[..., None]
    if bias is not None:
        result = result + bias
    if residual is not None:
        result = result + real(node["residual"], residual)
    if slope is not None:
        attrs = {**attrs, "parameter": slope}
    return _store(node, activate(attrs, result), gain)


def _store(node: Node, result: Array, gain: Array | None) -> Array:
    if (factor := output_gain(node.output, gain)) is not None:
        result = result * factor
    quant = quant_of(node.output)
    return round_to_codes(result, quant.zero_point, quant.type) if quant else result


def _finish_map(
    node: Node,
    attrs: Attrs,
    sums: Array,
    bias: Array | None,
    residual: Array | None,
    *factors: Array | None,
) -> Array:
    residual = None if residual is None else np.moveaxis(residual, 1, -1)
    return np.moveaxis(_finish(node, attrs, sums, bias, residual, *factors), -1, 1)


def _check_epilogue(
    out: Shape,
    channels: Dim,
    bias: Shape | None,
    residual: Shape | None,
    gain: Shape | None,
    slope: Shape | None,
) -> Shape:
    require_shape(bias, (channels,), "the bias")
    require_shape(residual, out, "the residual")
    require_shape(gain, (channels,), "the gain")
    require_shape(slope, (channels,), "the slope")
    return out


def _axes(attrs: Attrs, x: Shape, weight: Shape) -> Iterator[tuple[Any, ...]]:
    """For each spatial axis: its size, the kernel's reach, the stride and the total padding."""
    require(len(x) == len(weight) and 3 <= len(x) <= 5, "a convolution has 1 to 3 spatial axes")
    groups = attrs["groups"]
    require(all(at_least(size, 1) for size in (*weight, groups)), "the weight is empty")
    require(agree(weight[0] % groups, 0), "the groups do not divide the output channels")
    require(agree(x[1], weight[1] * groups), f"{x[1]} channels came, not {weight[1] * groups}")
    window = (attrs["stride"], attrs["padding"], attrs["dilation"])
    for size, kernel, stride, padding, dilation in zip(x[2:], weight[2:], *window, strict=True):
        require(stride > 0 and dilation > 0, "strides and dilations must be positive")
        require(at_least(size, 1), "the input is empty")
        require(all(at_least(side, 0) for side in padding), "padding must not be negative")
        yield size, (kernel - 1) * dilation + 1, stride, padding[0] + padding[1]


def _conv_shape(attrs: Attrs, x: Shape, weight: Shape, *epilogue: Any) -> Shape:
    sizes = []
    for size, reach, stride, padding in _axes(attrs, x, weight):
        require(at_least(size + padding, reach), "the input is smaller than the kernel")
        sizes.append((size + padding - reach) // stride + 1)
    return _check_epilogue((x[0], weight[0], *sizes), weight[0], *epilogue)


def _conv_transpose_shape(attrs: Attrs, x: Shape, weight: Shape, *epilogue: Any) -> Shape:
    axes = zip(_axes(attrs, x, weight), attrs["output_padding"], strict=True)
    sizes = [(n - 1) * stride + reach - pad + extra for (n, reach, stride, pad), extra in axes]
    require(all(at_least(size, 1) for size in sizes), "the output would be empty")
    require(all(extra >= 0 for extra in attrs["output_padding"]), "output padding is negative")
    return _check_epilogue((x[0], weight[0], *sizes), weight[0], *epilogue)


def _taps(
    attrs: Attrs, weight: Array, sizes: tuple[int, ...]
) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """For each kernel position: where in a padded channels-last map it lands, and its weights."""
    for tap in itertools.product(*map(range, weight.shape[2:])):
        axes = zip(tap, sizes, attrs["stride"], attrs["dilation"], strict=True)
        window = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes]
        key: Any = (..., *tap)
        yield (slice(None), *window), weight[key]


def _mix(x: Array, weight: Array, groups: int) -> Array:
    """Each group of the last axis times its block of `[output, input / groups]` weights."""
    if weight.shape == (groups, 1):
        return np.asarray(x * weight[:, 0])
    rows = x.reshape(-1, groups, weight.shape[1]).transpose(1, 0, 2)
    blocks = np.ascontiguousarray(weight).reshape(groups, -1, weight.shape[1]).transpose(0, 2, 1)
    return np.asarray(rows @ blocks).transpose(1, 0, 2).reshape(*x.shape[:-1], len(weight))


@operator(
    "conv",
    f"x:codes {_LAYER} slope?",
    _conv_shape,
    attrs={**_WINDOW, **_FUSED},
    kind=Kind.LAYER,
    axes=Axes.SPATIAL,
    macs=lambda out, x, weight, *rest: count(out) * count(weight[1:]),
    **_PRODUCTS,
)
def conv(node: Node, attrs: Attrs, x: Array, weight: Array, *epilogue: Any) -> Array:
    """Convolution over one to three axes, with any kernel, stride, padding, dilation and groups."""
    shape: Any = _conv_shape(attrs, x.shape, weight.shape, *[None] * 4)
    x = np.moveaxis(_summands(node["x"], x), 1, -1)
    padded = np.pad(x, ((0, 0), *attrs["padding"], (0, 0)))
    sums = np.zeros((shape[0], *shape[2:], shape[1]), x.dtype)
    for window, weights in _taps(attrs, _summands(None, weight), shape[2:]):
        sums += _mix(padded[window], weights, attrs["groups"])
    return _finish_map(node, attrs, sums, *epilogue)


@operator(
    "conv_transpose",
    f"x:codes {_LAYER} slope?",
    _conv_transpose_shape,
    attrs={**_WINDOW, "output_padding": spatial(INTEGER), **_FUSED},
    kind=Kind.LAYER,
    axes=Axes.SPATIAL,
    macs=lambda out, x, weight, *rest: x[0] * count(x[2:]) * count(weight),
    **_PRODUCTS,
)
def conv_transpose(node: Node, attrs: Attrs, x: Array, weight: Array, *epilogue: Any) -> Array:
    """Transposed convolution. Its weight, like any other, has the output channels first."""
    shape: Any = _conv_transpose_shape(attrs, x.shape, weight.shape, *[None] * 4)
    x = np.moveaxis(_summands(node["x"], x), 1, -1)
    margins = list(zip(shape[2:], attrs["padding"], strict=True))
    sums = np.zeros((shape[0], *[n + sum(pad) for n, pad in margins], shape[1]), x.dtype)
    for window, weights in _taps(attrs, _summands(None, weight), x.shape[1:-1]):
        sums[window] += _mix(x, weights, attrs["groups"])
    inside = sums[(slice(None), *[slice(pad[0], pad[0] + n) for n, pad in margins])]
    return _finish_map(node, attrs, inside, *epilogue)


def _linear_shape(attrs: Attrs, x: Shape, weight: Shape, *rest: Shape | None) -> Shape:
    bias, residual, gain, row_scale, row_zero_point, slope = rest
    require(x and len(weight) == 2, "a linear layer takes rows and a matrix")
    require(all(at_least(size, 1) for size in weight), "the weight is empty")
    require(agree(x[-1], weight[1]), f"{x[-1]} features came, not {weight[1]}")
    require((row_scale is None) == (row_zero_point is None), "rows need scales and zero points")
    require_shape(row_scale, x[:-1], "the rows' scale")
    require_shape(row_zero_point, x[:-1], "the rows' zero point")
    return _check_epilogue((*x[:-1], weight[0]), weight[0], bias, residual, gain, slope)


@operator(
    "linear",
    f"x:codes|uint8 {_LAYER} row_scale? row_zero_point?:int32 slope?",
    _linear_shape,
    attrs=_FUSED,
    kind=Kind.LAYER,
    axes=Axes.OTHER,
    dtypes=("float32",),
    macs=lambda out, x, *rest: count(out) * x[-1],
    **_PRODUCTS,
)
def linear(node: Node, attrs: Attrs, x: Array, weight: Array, *rest: Any) -> Array:
    """`x @ weight.T`. The input may be the three outputs of `quantize_rows`."""
    bias, residual, gain, row_scale, row_zero_point, slope = rest
    rows = _summands(node["x"], x)
    if row_zero_point is not None:
        rows = rows - row_zero_point[..., None]
    sums = _mix(rows, _summands(None, weight), 1)
    return _finish(node, attrs, sums, bias, residual, gain, slope, row_scale)


def _matmul_shape(attrs: Attrs, a: Shape, b: Shape) -> Shape:
    require(len(a) >= 2 and len(b) >= 2, "a matrix product takes matrices")
    require(agree(a[-1], b[-2]), f"cannot multiply {list(a)} by {list(b)}")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def product_scale(node: Node, factor: float) -> np.float32:
    """What one unit of a matrix product's sum is worth."""
    a, b = (np.float32(q.scale if (q := quant_of(value)) else 1) for value in node.operands)
    return np.float32(a * b * np.float32(factor))


@operator(
    "matmul",
    "a:codes b:codes",
    _matmul_shape,
    attrs={"factor": NUMBER(1.0), **EPILOGUE_ATTRS},
    kind=Kind.PRODUCT,
    axes=Axes.OTHER,
    macs=lambda out, a, b: count(out) * a[-1],
    **_PRODUCTS,
)
def matmul(node: Node, attrs: Attrs, a: Array, b: Array) -> Array:
    """`a @ b * factor` for two activations: both codes, or both float."""
    sums = _summands(node["a"], a) @ _summands(node["b"], b)
    result = sums.astype(np.float32) * product_scale(node, attrs["factor"])
    return _store(node, activate(attrs, result), None)
