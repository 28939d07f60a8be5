"""Norms and softmax. A norm that measures its input becomes a layer norm of a view."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qfuse.frontends.onnx.builder import Builder, axis_in, translates
from qfuse.frontends.onnx.operators.movement import axes_in, flatten, padded
from qfuse.ir import Shape, Value, constant
from qfuse.ir.sizes import count
from qfuse.ops.graph_builder import need


def _standardized(b: Builder, x: Value, kept: Shape, size: Any, **attrs: Any) -> Value:
    return b.reshape(b.op("layer_norm", b.reshape(x, (*kept, size)), **attrs), x.shape)


def scaled_channels(b: Builder, x: Value, scale: Value, shift: Value) -> Value:
    if scale.data is not None and shift.data is not None:
        return b.op("batch_norm", x, scale, shift)
    scale, shift = (b.reshape(v, (*v.shape, *[1] * (x.rank - 2))) for v in (scale, shift))
    return b.add(b.mul(x, scale), shift)


@translates("BatchNormalization")
def batch_norm(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    running: list[Value] = []
    if training_mode:
        axes = (0, *range(2, x.rank))
        centre = b.op("mean", x, axes=axes, keepdim=True)
        deviation = b.sub(x, centre)
        measured = (
            b.reshape(centre, mean.shape),
            b.op("mean", b.mul(deviation, deviation), axes=axes),
        )
        pairs = zip((mean, variance), measured, strict=True)
        running = [b.op("add", *pair, weights=(momentum, 1 - momentum)) for pair in pairs]
        mean, variance = measured
    scale = b.apply("div", weight, b.op("sqrt", b.add(variance, epsilon)))
    return scaled_channels(b, x, scale, b.sub(bias, b.mul(mean, scale))), *running


@translates("InstanceNormalization")
def instance_norm(
    b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    y = _standardized(b, x, x.shape[:2], count(x.shape[2:]), eps=epsilon)
    # PyTorch exports group norm as this, with ones and zeros.
    plain = scale.data is not None and (scale.data == 1).all() and not np.any(bias.data != 0)
    return y if plain else scaled_channels(b, y, scale, bias)


@translates("GroupNormalization")
def group_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    width = x.shape[1] // num_groups
    y = _standardized(b, x, (x.shape[0], num_groups), width * count(x.shape[2:]), eps=epsilon)
    if b.opset < 21:  # It had one scale for each group.
        spread = [b.expand(b.unsqueeze(v, 1), (num_groups, width)) for v in (scale, bias)]
        scale, bias = (b.reshape(v, x.shape[1:2]) for v in spread)
    return scaled_channels(b, y, scale, bias)


@translates("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    axis, rms = axis_in(axis, x.rank), b.kind != "LayerNormalization"
    y = normalized(b, x, scale, bias, axis, epsilon, rms)
    if not any(b.wanted[1:]):
        return (y,)
    axes = tuple(range(axis, x.rank))
    mean = b.op("mean", x, axes=axes, keepdim=True)
    deviation = x if rms else b.sub(x, mean)
    variance = b.op("mean", b.mul(deviation, deviation), axes=axes, keepdim=True)
    inverse = b.op("rsqrt", b.add(variance, epsilon))
    return (y, inverse) if rms else (y, mean, inverse)


def normalized(
    b: Builder, x: Value, scale: Value, bias: Value | None, axis: int, eps: float, rms: bool
) -> Value:
    kept, size = x.shape[:axis], count(x.shape[axis:])
    if all(v.data is not None and v.shape == x.shape[axis:] for v in filter(None, (scale, bias))):
        terms = [value and b.reshape(value, (size,)) for value in (scale, bias)]
        y = b.op("layer_norm", b.reshape(x, (*kept, size)), *terms, eps=eps, rms=rms)
        return b.reshape(y, x.shape)
    y = b.apply("mul", _standardized(b, x, kept, size, eps=eps, rms=rms), scale)
    return y if bias is None else b.apply("add", y, bias)


@translates("MeanVarianceNormalization")
def mean_variance_norm(
    b: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    over = tuple(sorted(axes_in(b, axes, x.rank)))
    deviation = b.sub(x, b.op("mean", x, axes=over, keepdim=True))
    variance = b.op("mean", b.mul(deviation, deviation), axes=over, keepdim=True)
    return b.apply("div", deviation, b.add(b.op("sqrt", variance), epsilon))


@translates("LpNormalization")
def lp_norm(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    need(p in (1, 2), f"p is {p}")
    powers = b.op("abs", x) if p == 1 else b.mul(x, x)
    total = b.op("sum", powers, axes=(axis_in(axis, x.rank),), keepdim=True)
    norm = total if p == 1 else b.op("sqrt", total)
    return b.apply("div", x, b.apply("maximum", norm, constant(np.finfo(np.float32).tiny)))


@translates("LRN")
def local_response_norm(
    b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    padding = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    squares = padded(b, b.mul(x, x), padding)
    total = b.total("add", [b.slice(squares, 1, start, x.shape[1]) for start in range(size)])
    return b.apply("div", x, b.apply("pow", b.add(b.mul(total, alpha / size), bias), beta))


@translates("Softmax LogSoftmax Hardmax")
def softmax(b: Builder, x: Value, *, axis: int | None = None, opset: int = 0) -> Value:
    """Before opset 13, it is over all the axes from `axis` on."""
    old = (opset or b.opset) < 13
    axis = axis_in((1 if old else -1) if axis is None else axis, x.rank)
    flat = old and count(x.shape[axis + 1 :]) != 1
    rows, axis = (flatten(b, x, axis=axis), 1) if flat else (x, axis)
    if b.kind != "Hardmax":
        return b.reshape(b.op("softmax", rows, axis=axis, log=b.kind == "LogSoftmax"), x.shape)
    best = b.op("argmax", rows, axes=(axis,), keepdim=True)
    return b.reshape(b.cast(b.apply("eq", best, b.positions(rows.shape, axis)), "float32"), x.shape)
