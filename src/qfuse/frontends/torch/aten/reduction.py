"""Sums, means, extremes and norms over axes."""

import math
from typing import Any

from qfuse.frontends.torch.aten.arithmetic import div, extreme, power
from qfuse.frontends.torch.builder import Builder, axis_of, floats, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value
from qfuse.ir.sizes import count
from qfuse.ops import composites

_LONGEST_POINT = 16


def _axes(x: Value, dim: Any) -> tuple[int, ...]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return tuple(sorted(d % x.rank for d in dims)) if x.rank else ()


def _reduce(b: Builder, op: str, x: Value, dim: Any, keepdim: bool) -> Value:
    return b.op(op, x, axes=_axes(x, dim), keepdim=bool(keepdim)) if x.rank else x


def _summable(b: Builder, x: Value) -> Value:
    x = b.cast(x, b.dtype)
    return x if x.is_float else b.cast(x, "int64")


@translates("sum mean prod")
def total(b: Builder, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return b.cast(_reduce(b, b.name, _summable(b, x), dim, keepdim), b.dtype)


@translates("cumsum cumprod")
def running(b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    return b.cast(b.op(b.name, _summable(b, x), axis=axis_of(x, dim)), b.dtype)


@translates("amax amin")
def amax(b: Builder, x: Value, dim: Any, keepdim: bool) -> Value:
    return _reduce(b, b.name, x, dim, keepdim)


@translates("aminmax")
def aminmax(b: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> list[Value]:
    return [_reduce(b, op, x, dim, keepdim) for op in ("amin", "amax")]


@translates("any all")
def any_(b: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    need(dim != [], "it reduces no axis")
    op = "amax" if b.name == "any" else "amin"
    return b.cast(_reduce(b, op, b.cast(x, "bool"), dim, keepdim), b.dtype)


@translates("argmax argmin")
def argmax(b: Builder, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is None or x.rank == 0:
        return b.reshape(argmax(b, composites.flatten(b, x), 0, False), b.shape)
    if "min" in b.name:
        # Integers are complemented, since the lowest has no negative.
        x = x if x.is_float else b.cast(x, "int64")
        minus = b.cast(-1, x.dtype)
        x = b.op("mul", x, minus) if x.is_float else b.op("add", minus, x, weights=(1, -1))
    return _reduce(b, "argmax", x, dim, keepdim)


@translates("max min")
def max_(b: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return extreme(b, x, dim)
    values = _reduce(b, f"a{b.name}", x, dim, keepdim)
    return values if dim is None else [values, argmax(b, x, dim, keepdim)]


@translates("var std var_mean std_mean")
def variance(
    b: Builder, x: Value, *args: Any, correction: Any = None, keepdim: bool = False
) -> Any:
    floats(x)
    if args and isinstance(args[0], bool):
        args = (None, *args)
    defaults: list[Any] = [None, True, keepdim]
    dim, unbiased, keepdim = [*args, *defaults[len(args) :]]
    mean = _reduce(b, "mean", x, dim, True)
    centred = b.op("add", x, mean, weights=(1, -1))
    squares = b.op("mul", centred, centred)
    lost = int(unbiased) if correction is None else number(correction, "correction")
    if lost:
        terms = count(x.shape[axis] for axis in _axes(x, dim))
        freedom = b.op("clamp", b.add(terms, -lost), clamp=(0.0, math.inf))
        spread = div(b, _reduce(b, "sum", squares, dim, keepdim), freedom)
    else:
        spread = _reduce(b, "mean", squares, dim, keepdim)
    spread = b.op("sqrt", spread) if "std" in b.name else spread
    return [spread, b.reshape(mean, spread.shape)] if "mean" in b.name else spread


@translates("linalg_vector_norm norm")
def norm(
    b: Builder, x: Value, order: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    floats(x)
    if order in (2, None):
        return b.op("sqrt", _reduce(b, "sum", b.op("mul", x, x), dim, keepdim))
    order, magnitudes = number(order, "order"), b.op("abs", x)
    if math.isinf(order):
        return _reduce(b, "amax" if order > 0 else "amin", magnitudes, dim, keepdim)
    terms = power(b, magnitudes, order) if order else b.op("sign", magnitudes)
    return power(b, _reduce(b, "sum", terms, dim, keepdim), 1 / (order or 1))


@translates("cdist")
def cdist(b: Builder, x: Value, y: Value, order: float, compute_mode: Any) -> Value:
    """Through every pair's differences, which for long vectors would take too much memory."""
    size = x.shape[-1]
    need(isinstance(size, int) and 0 < size <= _LONGEST_POINT, "its points have many coordinates")
    pairs = b.unsqueeze(x, x.rank - 1), b.unsqueeze(y, y.rank - 2)
    return norm(b, b.op("add", *pairs, weights=(1, -1)), order, -1)
