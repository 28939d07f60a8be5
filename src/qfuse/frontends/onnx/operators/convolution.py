"""Convolutions. One whose weight is computed, or that has many axes, becomes a matrix product."""

from collections.abc import Sequence
from typing import Any

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.frontends.onnx.operators.movement import padded
from qfuse.frontends.onnx.operators.windows import NATIVE_AXES, NO_PADDING, Window, halved
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import count
from qfuse.ops.registry import require


@translates("Conv")
def conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    require(x.rank == weight.rank > 2, "the input and the weight have different ranks")
    window = Window.of(b, x.shape[2:], weight.shape[2:], **attrs)
    if _is_native(weight):
        return _layer(b, "conv", x, weight, bias, window, groups=group)
    return _biased(b, _as_product(b, x, weight, window, group), bias)


def _is_native(weight: Value) -> bool:
    return weight.data is not None and weight.rank - 2 <= NATIVE_AXES


def _layer(
    b: Builder, op: str, x: Value, weight: Value, bias: Value | None, window: Window, **attrs: Any
) -> Value:
    own = bias if bias and bias.data is not None else None
    attrs |= {"stride": window.stride, "padding": window.padding, "dilation": window.dilation}
    return _biased(b, b.op(op, x, weight, own, **attrs), None if own else bias)


def _biased(b: Builder, y: Value, bias: Value | None) -> Value:
    return y if bias is None else b.add(y, b.reshape(bias, (*bias.shape, *[1] * (y.rank - 2))))


def _as_product(b: Builder, x: Value, weight: Value, window: Window, groups: int) -> Value:
    taps = window.unfold(b, padded(b, x, [*NO_PADDING, *window.padding]))
    batch, sizes, depth = x.shape[0], taps.shape[3:], count(weight.shape[1:])
    rows = b.reshape(weight, (groups, weight.shape[0] // groups, depth))
    y = b.op("matmul", rows, b.reshape(taps, (batch, groups, depth, count(sizes))))
    return b.reshape(y, (batch, weight.shape[0], *sizes))


@translates("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    require(x.rank == weight.rank > 2, "the input and the weight have different ranks")
    sizes, kernel = x.shape[2:], weight.shape[2:]
    window = Window.of(b, sizes, kernel, **attrs)
    extra: list[Dim] = list(output_padding or [0] * len(sizes))
    if output_shape or auto_pad.startswith("SAME"):
        stretched = [n * step for n, step in zip(sizes, window.stride, strict=True)]
        wanted = output_shape[-len(sizes) :] or stretched
        axes = zip(sizes, window.stride, window.reach, extra, wanted, strict=True)
        totals = [b.fixed((n - 1) * s + r + e - out, "padding") for n, s, r, e, out in axes]
        extra = [e + max(-total, 0) for e, total in zip(extra, totals, strict=True)]
        window = window._replace(padding=halved([max(total, 0) for total in totals], auto_pad))
    inputs, outputs = weight.shape[0] // group, weight.shape[1]
    blocks = b.swap(b.reshape(weight, (group, inputs, outputs, *kernel)), 1, 2)
    weight = b.reshape(blocks, (group * outputs, inputs, *kernel))
    if _is_native(weight):
        attrs = {"groups": group, "output_padding": tuple(extra)}
        return _layer(b, "conv_transpose", x, weight, bias, window, **attrs)
    return _biased(b, _transposed_as_product(b, x, weight, window, extra, group), bias)


def _transposed_as_product(
    b: Builder, x: Value, weight: Value, window: Window, extra: Sequence[Dim], groups: int
) -> Value:
    """A convolution with the flipped kernel, of the input with zeros between its elements."""
    spans = []
    for at, (step, reach) in enumerate(zip(window.stride, window.reach, strict=True)):
        axis, (before, after) = at + 2, window.padding[at]
        size, taps = x.shape[axis], weight.shape[axis]
        gaps = [(0, step - 1 if a == axis + 1 else 0) for a in range(x.rank + 1)]
        spread = padded(b, b.unsqueeze(x, axis + 1), gaps)
        x = b.reshape(spread, (*x.shape[:axis], size * step, *x.shape[axis + 1 :]))
        weight = b.slice(weight, axis, taps - 1, taps, -1)
        spans.append((before, (size - 1) * step + reach + extra[at] - before - after))
    padding = tuple((r - 1, r - 1 + e) for r, e in zip(window.reach, extra, strict=True))
    plain = window._replace(stride=(1,) * len(spans), padding=padding)
    y = _as_product(b, x, weight, plain, groups)
    for axis, (start, length) in enumerate(spans, 2):
        y = b.slice(y, axis, start, length)
    return y
