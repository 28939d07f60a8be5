"""Pooling over the one to three axes after the channels, and reductions over any axes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qfuse.ir import Array, Axes, Dim, Kind, Node, Shape
from qfuse.ir.operator import Attribute
from qfuse.ir.sizes import call
from qfuse.ops.attributes import (
    DIM,
    FLAG,
    INTEGER,
    NONZERO,
    POSITIVE,
    each,
    optional,
    spatial,
)
from qfuse.ops.codes import centred, quant_of, store
from qfuse.ops.registry import (
    Attrs,
    Scales,
    at_least,
    declare,
    operator,
    require,
    require_axis,
)

# `padding` is one number per axis, for both sides.
_WINDOW = {
    "kernel": spatial(DIM),
    "stride": spatial(DIM),
    "padding": spatial(INTEGER),
    "ceil_mode": FLAG(False),
}
# Kernels add long sums up in float64. Version-1 files, whose sums drift, say otherwise.
PRECISE = {"precise": FLAG(True)}
# NumPy's sums of floats differ from CPU to CPU.
_AVERAGE: dict[str, Any] = {"kind": Kind.AVERAGE, "scales": Scales.OBSERVED, "exact": False}
_EXTREME: dict[str, Any] = {"kind": Kind.EXTREME, "scales": Scales.SHARED, "exact": True}


class Window(NamedTuple):
    """Along one axis, the inputs that make one output, and its factor of an average's divisor."""

    taps: range
    divisor: int


def _dilation(attrs: Attrs, axis: int) -> int:
    return int(attrs["dilation"][axis]) if "dilation" in attrs else 1


def _pooled_size(attrs: Attrs, axis: int, size: Dim) -> Dim:
    kernel, stride, padding = (attrs[key][axis] for key in ("kernel", "stride", "padding"))
    valid = at_least(kernel, 1) and at_least(stride, 1) and at_least(kernel, 2 * padding)
    require(valid and padding >= 0 and _dilation(attrs, axis) > 0, "the window is not valid")
    room: Dim = size + 2 * padding - (kernel - 1) * _dilation(attrs, axis) - 1
    if not attrs["ceil_mode"]:
        return call("floordiv", room, stride) + 1
    # The last window must start before the right padding.
    return call("min", (room + stride - 1) // stride, (size + padding - 1) // stride) + 1


def _pool_shape(attrs: Attrs, x: Shape) -> Shape:
    require(3 <= len(x) <= 5, "pooling has 1 to 3 spatial axes")
    require(len(attrs.get("size") or attrs["kernel"]) == len(x) - 2, "the window has another rank")
    sizes = attrs.get("size") or [_pooled_size(attrs, *axis) for axis in enumerate(x[2:])]
    require(all(at_least(n, 1) for n in (*sizes, *x[2:])), "the input is smaller than the window")
    return (*x[:2], *sizes)


def windows(attrs: Attrs, axis: int, size: int) -> list[Window]:
    """The windows of any pooling operator along one spatial axis."""
    if "size" in attrs:
        n = attrs["size"][axis]
        spans = [range(i * size // n, -(-(i + 1) * size // n)) for i in range(n)]
        return [Window(span, len(span)) for span in spans]
    kernel, stride, padding = (attrs[key][axis] for key in ("kernel", "stride", "padding"))
    step, result = _dilation(attrs, axis), []
    outputs: Any = _pooled_size(attrs, axis, size)
    for start in range(-padding, outputs * stride - padding, stride):
        stop = start + (kernel - 1) * step + 1
        taps = range(start if start >= 0 else start % step, min(stop, size), step)
        divisor = min(stop, size + padding) - start if attrs.get("count_padding") else len(taps)
        if attrs.get("divisor") is not None:
            divisor = attrs["divisor"] if axis == 0 else 1
        result.append(Window(taps, divisor))
    return result


def _over_windows(attrs: Attrs, x: Array, reduce: Callable[[Array, int], Array]) -> Array:
    for axis, size in enumerate(x.shape[2:]):
        parts = [
            reduce(x[(*[slice(None)] * (axis + 2), slice(t.start, t.stop, t.step))], axis + 2)
            for t, _ in windows(attrs, axis, size)
        ]
        x = np.stack(parts, axis + 2)
    return x


def widened(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype == np.float32 else x


def _average(node: Node, x: Array, add_up: Callable[[Array], Array], divisor: Any) -> Array:
    """Codes are summed as integers; then `sum * scale / divisor` in float32."""
    quant = quant_of(node["x"])
    sums = np.asarray(add_up(centred(x, quant) if quant else widened(x)), np.float32)
    scaled = sums * np.float32(quant.scale if quant else 1)
    return store(node.output, scaled / np.asarray(divisor, np.float32))


def _max_pool(node: Node, attrs: Attrs, x: Array) -> Array:
    lowest = -np.inf if x.dtype == np.float32 else 0
    return _over_windows(attrs, x, lambda part, axis: part.max(axis, initial=lowest))


def _avg_pool(node: Node, attrs: Attrs, x: Array) -> Array:
    divisor = np.asarray(1)
    for axis, size in enumerate(x.shape[2:]):
        divisor = np.multiply.outer(divisor, [w.divisor for w in windows(attrs, axis, size)])
    return _average(node, x, lambda terms: _over_windows(attrs, terms, np.sum), divisor)


def _pool(name: str, summary: str, **attrs: Attribute) -> None:
    # Which of two zeros NumPy calls the larger may differ from the kernels' choice.
    largest = {**_EXTREME, "exact": False}
    reference, traits = (_max_pool, largest) if "max" in name else (_avg_pool, _AVERAGE)
    attrs |= {} if "max" in name else PRECISE
    declare(
        name, "x:codes", summary, _pool_shape, reference, attrs=attrs, axes=Axes.SPATIAL, **traits
    )


_pool("max_pool", "The largest of each window.", **_WINDOW, dilation=spatial(POSITIVE))
_pool(
    "avg_pool",
    "The mean of each window.",
    **_WINDOW,
    count_padding=FLAG(True),
    divisor=optional(NONZERO),
)
_pool("adaptive_max_pool", "Max pooling to a given size.", size=spatial(DIM))
_pool("adaptive_avg_pool", "Average pooling to a given size.", size=spatial(DIM))

# `axes` are non-negative and ascending.
_REDUCTION = {"axes": each(INTEGER), "keepdim": FLAG(False)}
_SUM = _REDUCTION | PRECISE


def _reduced_shape(attrs: Attrs, x: Shape) -> Shape:
    axes = attrs["axes"]
    require(list(axes) == sorted(set(axes)), "the axes must ascend")
    for axis in axes:
        require_axis(axis, x)
    if attrs["keepdim"]:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in axes)


def _extreme_shape(attrs: Attrs, x: Shape) -> Shape:
    shape = _reduced_shape(attrs, x)
    require(all(at_least(x[axis], 1) for axis in attrs["axes"]), "an empty axis has no extreme")
    return shape


@operator("mean", "x:codes", _reduced_shape, attrs=_SUM, axes=Axes.OTHER, **_AVERAGE)
def mean(node: Node, attrs: Attrs, x: Array) -> Array:
    """The mean of floats over `axes`."""
    axes, keep = attrs["axes"], attrs["keepdim"]
    terms = np.prod([x.shape[axis] for axis in axes])
    return _average(node, x, lambda values: values.sum(axes, keepdims=keep), terms)


@operator("sum", "x:codes|int64", _reduced_shape, attrs=_SUM, axes=Axes.OTHER, **_AVERAGE)
def sum_(node: Node, attrs: Attrs, x: Array) -> Array:
    """The sum of floats or of int64 over `axes`."""
    axes, keep = attrs["axes"], attrs["keepdim"]
    if x.dtype == np.int64:
        return np.asarray(x.sum(axes, keepdims=keep))
    return _average(node, x, lambda values: values.sum(axes, keepdims=keep), 1)


@operator("amax", "x:any|codes", _extreme_shape, attrs=_REDUCTION, axes=Axes.KEPT, **_EXTREME)
def amax(node: Node, attrs: Attrs, x: Array) -> Array:
    """The largest over `axes`; of booleans, whether any holds."""
    return np.asarray(x.max(attrs["axes"], keepdims=attrs["keepdim"]))


@operator("amin", "x:any|codes", _extreme_shape, attrs=_REDUCTION, axes=Axes.KEPT, **_EXTREME)
def amin(node: Node, attrs: Attrs, x: Array) -> Array:
    """The smallest over `axes`; of booleans, whether all hold."""
    return np.asarray(x.min(attrs["axes"], keepdims=attrs["keepdim"]))


def _argmax_shape(attrs: Attrs, x: Shape) -> Shape:
    require(len(attrs["axes"]) == 1, "argmax takes one axis")
    return _extreme_shape(attrs, x)


@operator(
    "argmax",
    "x:any",
    _argmax_shape,
    attrs=_REDUCTION,
    kind=Kind.DECISION,
    axes=Axes.KEPT,
    scales=Scales.NONE,
    exact=True,
    dtypes=("int64",),
)
def argmax(node: Node, attrs: Attrs, x: Array) -> Array:
    """The index of the first largest element along one axis."""
    return np.asarray(x.argmax(attrs["axes"][0], keepdims=attrs["keepdim"]), np.int64)


def along_axis(attrs: Attrs, x: Shape) -> Shape:
    require_axis(attrs["axis"], x)
    return x


@operator(
    "cumsum",
    "x:float32|int64",
    along_axis,
    attrs={"axis": INTEGER, **PRECISE},
    kind=Kind.OTHER,
    axes=Axes.KEPT,
    scales=Scales.NONE,
    exact=True,
    why_float="a running sum runs in float: rounding would build up",
)
def cumsum(node: Node, attrs: Attrs, x: Array) -> Array:
    """The running sum of floats or of int64 along `axis`."""
    return (widened(x) if attrs["precise"] else x).cumsum(attrs["axis"]).astype(x.dtype)


_PRODUCT: dict[str, Any] = {"kind": Kind.OTHER, "scales": Scales.NONE, "exact": False}


@operator("prod", "x:float32|int64", _reduced_shape, attrs=_REDUCTION, axes=Axes.OTHER, **_PRODUCT)
def prod(node: Node, attrs: Attrs, x: Array) -> Array:
    """The product of floats or of int64 over `axes`."""
    return np.asarray(widened(x).prod(attrs["axes"], keepdims=attrs["keepdim"]), x.dtype)


@operator(
    "cumprod", "x:float32|int64", along_axis, attrs={"axis": INTEGER}, axes=Axes.KEPT, **_PRODUCT
)
def cumprod(node: Node, attrs: Attrs, x: Array) -> Array:
    """The running product of floats or of int64 along `axis`."""
    return widened(x).cumprod(attrs["axis"]).astype(x.dtype)
