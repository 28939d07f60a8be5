"""Operators that reduce or accumulate along axes."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from qfuse.frontends.onnx.builder import Builder, Numbers, axis_in, translates
from qfuse.frontends.onnx.operators.arithmetic import absolute
from qfuse.frontends.onnx.operators.movement import axes_in, padded
from qfuse.ir import Value

Axes: TypeAlias = tuple[int, ...]


def _wide(b: Builder, x: Value) -> Value:
    return x if x.is_float else b.cast(x, "int64")


def _over(b: Builder, op: str, x: Value, axes: Axes, keep: bool) -> Value:
    return b.op(op, x, axes=axes, keepdim=keep) if axes else x


def _extreme(b: Builder, op: str, x: Value, axes: Axes, keep: bool) -> Value:
    """That of nothing is the value that any other would beat."""
    if any(x.shape[axis] == 0 for axis in axes):
        if x.dtype in ("float32", "bool"):
            limits = (-math.inf, math.inf) if x.is_float else (False, True)
        else:
            limits = np.iinfo(b.type_of(x)).min, np.iinfo(b.type_of(x)).max
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        x = b.full(shape, limits[op == "amin"], x.dtype)
    return _over(b, op, x, axes, keep)


def _in_float(b: Builder, function: str, x: Value) -> Value:
    return b.op(function, b.cast(x, "float32"))


def _log_sum_exp(b: Builder, x: Value, axes: Axes, keep: bool) -> Value:
    x, largest = b.cast(x, "float32"), float(np.finfo(np.float32).max)
    peak = b.op("clamp", _extreme(b, "amax", x, axes, True), clamp=(-largest, largest))
    total = _over(b, "sum", b.op("exp", b.sub(x, peak)), axes, keep)
    return b.add(b.op("log", total), b.reshape(peak, total.shape))


_REDUCTIONS: dict[str, Callable[[Builder, Value, Axes, bool], Value]] = {
    "ReduceSum": lambda b, x, *axes: _over(b, "sum", _wide(b, x), *axes),
    "ReduceProd": lambda b, x, *axes: _over(b, "prod", _wide(b, x), *axes),
    "ReduceMean": lambda b, x, *axes: _over(b, "mean", b.cast(x, "float32"), *axes),
    "ReduceMax": lambda b, x, *axes: _extreme(b, "amax", x, *axes),
    "ReduceMin": lambda b, x, *axes: _extreme(b, "amin", x, *axes),
    "ReduceL1": lambda b, x, *axes: _over(b, "sum", _wide(b, absolute(b, x)), *axes),
    "ReduceL2": lambda b, x, *axes: b.op("sqrt", _over(b, "sum", b.mul(x, x), *axes)),
    "ReduceSumSquare": lambda b, x, *axes: _over(b, "sum", _wide(b, b.apply("mul", x, x)), *axes),
    "ReduceLogSum": lambda b, x, *axes: _in_float(b, "log", _over(b, "sum", _wide(b, x), *axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@translates(" ".join(_REDUCTIONS))
def reduce(
    b: Builder,
    x: Value,
    axes: Numbers = (),
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    empty = isinstance(axes, Value) and axes.shape == (0,)
    chosen = sorted(set(axes_in(b, () if empty else axes, x.rank)))
    every = chosen or noop_with_empty_axes
    y = _REDUCTIONS[b.kind](b, x, tuple(chosen if every else range(x.rank)), bool(keepdims))
    return b.cast(y, x.dtype)


def _flipped(b: Builder, x: Value, axis: int) -> Value:
    return b.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


@translates("ArgMax ArgMin")
def arg_extreme(
    b: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = axis_in(axis, x.rank)
    if b.kind == "ArgMin":
        # Unlike negation, this reverses the order of all integers, the lowest included.
        x = b.mul(x, -1) if x.is_float else b.sub(-1, b.cast(x, "int64"))
    x = _flipped(b, x, axis) if select_last_index else x
    index = b.op("argmax", x, axes=(axis,), keepdim=bool(keepdims))
    return b.sub(x.shape[axis] - 1, index) if select_last_index else index


@translates("CumSum CumProd")
def accumulate(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_in(b.integer(axis, "axis"), x.rank)
    y = _wide(b, _flipped(b, x, along) if reverse else x)
    if exclusive:
        padding = [(int(at == along), 0) for at in range(x.rank)]
        y = b.slice(padded(b, y, padding, value=int(b.kind == "CumProd")), along, 0, x.shape[along])
    y = b.op(b.kind.lower(), y, axis=along)
    return b.cast(_flipped(b, y, along) if reverse else y, x.dtype)
