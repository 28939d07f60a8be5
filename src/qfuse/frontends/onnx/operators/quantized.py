"""Operators of models that another tool quantized: QDQ pairs, and QOperator's fused forms.

Codes with one constant 8-bit scale become the graph's own quantize/dequantize pair, and a weight's
codes are remembered beside its floats. All other forms are computed as the standard defines them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from qfuse.errors import QfuseError
from qfuse.frontends.onnx.builder import Builder, Rounded, axis_in, translates
from qfuse.frontends.onnx.operators import (
    arithmetic,
    convolution,
    indexing,
    matrix,
    movement,
    normalization,
    pooling,
    recurrent,
)
from qfuse.frontends.onnx.tensors import HELD_AS, NARROW, type_name
from qfuse.ir import QuantParams, Value, constant
from qfuse.ops.graph_builder import data, need
from qfuse.passes.kinds import scalar

# A QOperator's inputs: triples of codes, scale and zero point, and the output's two.
Inputs: TypeAlias = Any
_LIMITS = {**NARROW, "uint8": (0, 255)}
translates_fused = functools.partial(translates, domain="com.microsoft")


def _spread(b: Builder, parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point for the whole, each index or each block of an axis, to broadcast."""
    if block_size:
        axis = axis_in(axis, x.rank)
        blocks = b.apply("floor_divide", b.op("arange", length=x.shape[axis]), block_size)
        return b.op("index", parameter, blocks, axis=axis)
    if parameter.rank != 1:
        return parameter
    trailing = None if parameter.shape == (1,) else x.rank - 1 - axis_in(axis, x.rank)
    return b.reshape(parameter, () if trailing is None else (*parameter.shape, *[1] * trailing))


def _one_grid(scale: Value, zero_point: Value | None) -> tuple[float, int] | None:
    if scale.data is not None and not np.isfinite(scale.data).all():
        raise QfuseError(
            f"The model's scale {scale.name!r} is not finite, as happens when a quantizer meets a "
            "mask of infinities. Pass the float model that it came from to qfuse.quantize."
        )
    step, zero = scalar(scale), 0 if zero_point is None else scalar(zero_point)
    return (step, zero) if step is not None and zero is not None and 1e-37 < step < 1e37 else None


def _rounded(b: Builder, x: Value, scale: float, zero_point: int, kind: str) -> Rounded:
    quant = QuantParams(scale, zero_point - _LIMITS[kind][0])
    return Rounded(b.op("dequantize", b.op("quantize", x, quant=quant)), scale, zero_point)


@translates("QuantizeLinear")
@translates_fused("QuantizeLinear")
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    kind = (
        b.type_of(zero_point)
        if zero_point
        else type_name(output_dtype)
        if output_dtype
        else "uint8"
    )
    need(kind in _LIMITS, f"its codes are {kind}")
    x, grid, rounded = b.cast(x, "float32"), _one_grid(scale, zero_point), None
    if grid and kind in ("int8", "uint8") and x.data is None:
        rounded = _rounded(b, x, *grid, kind)
        x = rounded.real
    steps = b.op("round", b.apply("div", x, _spread(b, scale, x, axis, block_size)))
    if zero_point is not None:
        steps = b.add(steps, _spread(b, zero_point, x, axis, block_size))
    codes = b.typed(b.cast(arithmetic.clip(b, steps, *_LIMITS[kind]), HELD_AS[kind]), kind)
    if rounded is not None:
        b.rounded[codes] = rounded
    return codes


@translates("DequantizeLinear")
@translates_fused("DequantizeLinear")
def dequantize(
    b: Builder,
    codes: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    grid, rounded, kind = _one_grid(scale, zero_point), b.rounded.get(codes), b.type_of(codes)
    if rounded is not None and rounded[1:] == grid:
        return rounded.real
    zero = zero_point or b.cast(0, codes.dtype)
    if grid and (lookup := _table_lookup(codes)):
        table, ids = lookup
        if np.abs(data(table, "table") - np.int32(grid[1]) + 0.5).max() < 128:
            return indexing.gather(b, dequantize(b, table, scale, zero), ids)
    known = codes.data is not None and scale.data is not None and zero.data is not None
    if known and kind in _LIMITS and not block_size and scale.rank <= 1:
        steps, scales, zeros = (data(value, "weight") for value in (codes, scale, zero))
        return constant(b.weights.floats(steps, scales, zeros, axis), name=codes.name)
    zero, scale = (_spread(b, v, codes, axis, block_size if v.rank else 0) for v in (zero, scale))
    y = b.mul(b.sub(b.cast(codes, "float32"), b.cast(zero, "float32")), scale)
    # Codes that came some other way, as an input does, are on the grid all the same.
    on_grid = grid and kind in ("int8", "uint8") and not _table_lookup(codes)
    return _rounded(b, y, *grid, kind).real if grid and on_grid else y


def _table_lookup(codes: Value) -> tuple[Value, Value] | None:
    """The table and the ids, if the codes are rows of an embedding."""
    node = codes.producer
    if node is None or node.op != "index" or node.attrs["axis"] or len(node.operands) != 2:
        return None
    table, ids = node.operands
    return (table, ids) if table.data is not None and table.rank == 2 else None


def _requantized(
    function: Callable[..., Value], b: Builder, *inputs: Inputs, **attrs: Any
) -> Value:
    """A float operator between triples of inputs and the output's scale and zero point."""
    triples = [inputs[start : start + 3] for start in range(0, len(inputs) - 2, 3)]
    scale, *zero_point = inputs[3 * len(triples) :]
    y = function(b, *(dequantize(b, *triple) for triple in triples), **attrs)
    return quantize(b, y, scale, *(zero_point or [_zero_like(b, inputs[0])]))


def _zero_like(b: Builder, codes: Value) -> Value:
    return b.typed(b.cast(0, codes.dtype), b.type_of(codes))


def _bias(b: Builder, codes: Value | None, scale: Value, weight_scale: Value) -> Value | None:
    return codes and b.mul(codes, b.mul(scale, weight_scale))


@translates("QLinearConv")
@translates_fused("QLinearConv")
def conv(b: Builder, *inputs: Inputs, channels_last: int = 0, **attrs: Any) -> Value:
    x, weight = dequantize(b, *inputs[:3]), dequantize(b, *inputs[3:6], axis=0)
    bias = _bias(b, (*inputs, None)[8], inputs[1], inputs[4])
    layer = functools.partial(convolution.conv, weight=weight, bias=bias, **attrs)
    return quantize(b, _channels_first(layer, b, x, channels_last=channels_last), *inputs[6:8])


def _channels_first(
    function: Callable[..., Value], b: Builder, x: Value, *, channels_last: int = 0, **attrs: Any
) -> Value:
    if not channels_last:
        return function(b, x, **attrs)
    y = function(b, b.permute(x, [0, x.rank - 1, *range(1, x.rank - 1)]), **attrs)
    return b.permute(y, [0, *range(2, y.rank), 1])


@translates("QLinearMatMul")
def matmul(b: Builder, *inputs: Inputs) -> Value:
    x, y = dequantize(b, *inputs[:3], axis=-2), dequantize(b, *inputs[3:6], axis=-1)
    return quantize(b, matrix.matmul(b, x, y), *inputs[6:], axis=-2)


@translates_fused("QGemm")
def gemm(b: Builder, *inputs: Inputs, alpha: float = 1.0, transB: int = 0, **attrs: Any) -> Value:
    codes, scale, zero_point = (*inputs[6:], None, None, None)[:3]
    x, weight = dequantize(b, *inputs[:3]), dequantize(b, *inputs[3:6], axis=1 - transB)
    bias = _bias(b, codes, inputs[1], inputs[4])
    y = matrix.gemm(b, x, weight, bias, alpha=alpha, beta=alpha, transB=transB, **attrs)
    return quantize(b, y, scale, zero_point) if scale else y


_REQUANTIZED: dict[str, Callable[..., Value]] = {
    "QLinearAdd": lambda b, x, y: b.apply("add", x, y),
    "QLinearMul": lambda b, x, y: b.apply("mul", x, y),
    "QLinearSigmoid": lambda b, x: b.op("sigmoid", x),
    "QLinearLeakyRelu": arithmetic.leaky_relu,
    "QLinearSoftmax": normalization.softmax,
    "QLinearAveragePool": functools.partial(_channels_first, pooling.average_pool),
    "QLinearGlobalAveragePool": functools.partial(_channels_first, pooling.global_pool),
}


@translates_fused(" ".join(_REQUANTIZED))
def requantized(b: Builder, *inputs: Inputs, **attrs: Any) -> Value:
    return _requantized(_REQUANTIZED[b.kind], b, *inputs, **attrs)


@translates_fused("QLinearConcat")
def concat(b: Builder, scale: Value, zero_point: Value, *inputs: Inputs, axis: int) -> Value:
    return _requantized(movement.concat, b, *inputs, scale, zero_point, axis=axis)


@translates_fused("QLinearWhere")
def where(b: Builder, condition: Value, *inputs: Inputs) -> Value:
    return _requantized(lambda b, x, y: b.where(condition, x, y), b, *inputs)


@translates("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    axes = tuple(range(x.rank))
    low = b.apply("minimum", b.op("amin", x, axes=axes), 0)
    span = b.sub(b.apply("maximum", b.op("amax", x, axes=axes), 0), low)
    scale = b.where(b.apply("eq", span, 0), 1, b.apply("div", span, 255))
    zero_point = b.cast(b.op("round", b.apply("div", b.mul(low, -1), scale)), "uint8")
    results = quantize(b, x, scale, zero_point), scale, zero_point
    b.dynamic[results] = x
    return results


def _centred(b: Builder, codes: Value, zero_point: Value | None, axis: int) -> Value:
    steps = b.cast(codes, "float32")
    if zero_point is None:
        return steps
    return b.sub(steps, b.cast(_spread(b, zero_point, codes, axis, 0), "float32"))


@translates("MatMulInteger")
def matmul_integer(b: Builder, x: Value, y: Value, *zero_points: Value | None) -> Value:
    """Sums beyond 2**24 are rounded, as the cast to float that follows would round them."""
    first, second = (*zero_points, None, None)[:2]
    return b.cast(matrix.matmul(b, _centred(b, x, first, -2), _centred(b, y, second, -1)), "int32")


@translates("ConvInteger")
def conv_integer(
    b: Builder, x: Value, weight: Value, *zero_points: Value | None, **attrs: Any
) -> Value:
    first, second = (*zero_points, None, None)[:2]
    y = convolution.conv(b, _centred(b, x, first, 1), _centred(b, weight, second, 0), **attrs)
    return b.cast(y, "int32")


@translates_fused("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Builder, x: Value, y: Value, scale: Value, weight_scale: Value, *rest: Value | None
) -> Value:
    *zero_points, bias = (*rest, None, None, None)[:3]
    sums = b.cast(matmul_integer(b, x, y, *zero_points), "float32")
    product = b.mul(sums, b.mul(scale, weight_scale))
    return b.add(product, bias) if bias else product


@translates_fused("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: Builder, x: Value, y: Value, weight_scale: Value, *rest: Value | None
) -> Value:
    codes, scale, zero_point = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, codes, y, scale, weight_scale, zero_point, *rest)


@translates_fused("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(b: Builder, x: Value, *inputs: Inputs, **attrs: Any) -> tuple[Value, ...]:
    """Its weights are transposed, and have their scales for each direction. It runs in float."""

    def floats(codes: Value, scale: Value, zero_point: Value) -> Value:
        scale, zero_point = (b.reshape(v, (*v.shape, 1, 1, 1)[:3]) for v in (scale, zero_point))
        steps = b.sub(b.cast(b.swap(codes, 1, 2), "float32"), b.cast(zero_point, "float32"))
        return b.mul(steps, scale)

    weights = floats(inputs[0], *inputs[7:9]), floats(inputs[1], *inputs[9:11])
    b.kind = "LSTM"
    results: tuple[Value, ...] = recurrent.recurrent(b, x, *weights, *inputs[2:7], **attrs)
    return results
