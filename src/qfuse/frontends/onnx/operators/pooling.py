"""Pools. The graph's own pad both sides alike, so others are padded first."""

import math
from collections.abc import Sequence
from typing import Any

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.frontends.onnx.operators.movement import padded
from qfuse.frontends.onnx.operators.windows import NATIVE_AXES, NO_PADDING, Window
from qfuse.ir import Dim, Shape, Value
from qfuse.ir.sizes import count
from qfuse.ops import composites


def _ceiled(b: Builder, window: Window, sizes: Shape) -> Window:
    """With the padding that lets a last, partial window in, if it starts within the input."""
    padding = []
    for size, (before, after), reach, step in zip(
        sizes, window.padding, window.reach, window.stride, strict=True
    ):
        last = b.symbols.minimum(
            (size + before + after - reach + step - 1) // step, (size + before - 1) // step
        )
        padding.append((before, b.symbols.maximum(last * step + reach - size - before, after)))
    return window._replace(padding=tuple(padding))


def _native(b: Builder, op: str, x: Value, window: Window, ceil: int, **attrs: Any) -> Value | None:
    """Padding that is longer at the end often gives the same windows as PyTorch's `ceil_mode`."""
    sizes, before = x.shape[2:], tuple(sides[0] for sides in window.padding)
    valid = all(
        isinstance(n, int) and 2 * n <= k for n, k in zip(before, window.kernel, strict=True)
    )
    if len(sizes) > NATIVE_AXES or not valid:
        return None
    even = window._replace(padding=tuple((n, n) for n in before))
    if even != window:
        wanted = (_ceiled(b, window, sizes) if ceil else window).outputs(sizes)
        pairs = zip(wanted, _ceiled(b, even, sizes).outputs(sizes), strict=True)
        if attrs.get("count_padding") or any(b.symbols.compare("eq", *p) != 1 for p in pairs):
            return None
    attrs |= {"kernel": window.kernel, "stride": window.stride, "padding": before}
    return b.op(op, x, ceil_mode=bool(ceil) or even != window, **attrs)


def _unpadded(window: Window) -> Window:
    return window._replace(padding=((0, 0),) * len(window.kernel))


def _is_whole(x: Value, window: Window) -> bool:
    return window == _unpadded(window) and window.kernel == x.shape[2:] == tuple(window.reach)


@translates("MaxPool", moves=True)
def max_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **attrs: Any,
) -> tuple[Value, ...]:
    window, real = Window.of(b, x.shape[2:], kernel_shape, **attrs), b.cast(x, "float32")
    whole = _ceiled(b, window, x.shape[2:]) if ceil_mode else window
    padding = [*NO_PADDING, *whole.padding]
    if _is_whole(x, window):
        y: Value | None = _global(b, "max", real)
    else:
        y = _native(b, "max_pool", real, window, ceil_mode, dilation=window.dilation)
    if y is None and set(window.dilation) == {1}:
        # Repeating the edge changes no maximum, and unlike -inf it fits any range.
        edged = padded(b, real, padding, "replicate")
        y = _native(b, "max_pool", edged, _unpadded(window), 0, dilation=window.dilation)
    if y is not None and not b.wants(1):
        return (b.cast(y, x.dtype),)
    taps = window.unfold(b, padded(b, real, padding, value=-math.inf))
    places = window.unfold(b, padded(b, _flat_positions(b, x.shape, storage_order), padding))
    picks = composites.gather_along(b, places, 2, b.op("argmax", taps, axes=(2,), keepdim=True))
    y = y or b.op("amax", taps, axes=(2,))
    return b.cast(y, x.dtype), b.reshape(picks, y.shape)


def _flat_positions(b: Builder, shape: Shape, column_major: int) -> Value:
    axes = [0, 1, *range(2, len(shape))[:: -1 if column_major else 1]]
    flat = b.op("arange", length=count(shape))
    return b.permute(b.reshape(flat, [shape[axis] for axis in axes]), axes)


def _window_means(b: Builder, x: Value, window: Window) -> Value:
    """Of a tensor that is padded already."""
    plain = set(window.dilation) == {1} and _native(b, "avg_pool", x, _unpadded(window), 0)
    return plain or b.op("mean", window.unfold(b, x), axes=(2,))


@translates("AveragePool")
def average_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attrs: Any,
) -> Value:
    window = Window.of(b, x.shape[2:], kernel_shape, **attrs)
    if _is_whole(x, window):
        return _global(b, "avg", x)
    counts, dense = bool(count_include_pad), set(window.dilation) == {1}
    if dense and (y := _native(b, "avg_pool", x, window, ceil_mode, count_padding=counts)):
        return y
    whole = _ceiled(b, window, x.shape[2:]) if ceil_mode else window
    y = _window_means(b, padded(b, x, [*NO_PADDING, *whole.padding]), window)
    # By the standard's tests, a dilated window counts even what `ceil_mode` adds.
    counted = (_unpadded(window) if not counts else window if dense else whole).padding
    if counted == whole.padding:
        return y
    sizes: list[Dim] = [n + sum(sides) for n, sides in zip(x.shape[2:], counted, strict=True)]
    rest = [(p[0] - c[0], p[1] - c[1]) for p, c in zip(whole.padding, counted, strict=True)]
    inside = padded(b, b.full((1, 1, *sizes), 1), [*NO_PADDING, *rest])
    return b.apply("div", y, _window_means(b, inside, window))


def _global(b: Builder, kind: str, x: Value) -> Value:
    if 0 < x.rank - 2 <= NATIVE_AXES:
        return b.op(f"adaptive_{kind}_pool", x, size=(1,) * (x.rank - 2))
    return b.op("amax" if kind == "max" else "mean", x, axes=tuple(range(2, x.rank)), keepdim=True)


@translates("GlobalAveragePool GlobalMaxPool")
def global_pool(b: Builder, x: Value) -> Value:
    return _global(b, "max" if b.kind == "GlobalMaxPool" else "avg", x)


def _raised(b: Builder, x: Value, power: float) -> Value:
    if power in (1, 2, 0.5):
        return x if power == 1 else b.mul(x, x) if power == 2 else b.op("sqrt", x)
    return b.apply("pow", x, power)


@translates("LpPool")
def lp_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    p: int = 2,
    **attrs: Any,
) -> Value:
    window = Window.of(b, x.shape[2:], kernel_shape, **attrs)
    whole = _ceiled(b, window, x.shape[2:]) if ceil_mode else window
    powers = padded(b, _raised(b, b.op("abs", x), p), [*NO_PADDING, *whole.padding])
    return _raised(b, b.mul(_window_means(b, powers, window), count(window.kernel)), 1 / p)


@translates("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    total = b.op("sum", _raised(b, b.op("abs", x), p), axes=tuple(range(2, x.rank)), keepdim=True)
    return _raised(b, total, 1 / p)
