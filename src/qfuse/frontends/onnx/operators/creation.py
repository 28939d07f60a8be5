"""Operators that make a tensor from attributes and sizes."""

from typing import Any

import numpy as np

from qfuse.frontends.onnx.builder import Builder, axis_in, translates
from qfuse.frontends.onnx.operators.arithmetic import cast
from qfuse.ir import Value
from qfuse.ir.sizes import count
from qfuse.ops.graph_builder import need


@translates("Constant")
def constant(b: Builder, **attrs: Any) -> Value:
    ((name, value),) = attrs.items()
    need(name != "sparse_value" and "string" not in name, f"it has the attribute {name}")
    if isinstance(value, Value):
        return value
    return b.tensor(np.array(value, np.float32 if "float" in name else np.int64))


@translates("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, *, value: Value | None = None) -> Value:
    element = b.cast(0, "float32") if value is None else value
    return b.typed(b.expand(b.reshape(element, ()), b.sizes(shape)), b.type_of(element))


@translates("Shape")
def shape(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.vector(x.shape[start:end])


@translates("Size")
def size(b: Builder, x: Value) -> Value:
    return b.cast(count(x.shape), "int64")


@translates("Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, limit, delta = (b.reshape(bound, ()) for bound in (start, limit, delta))
    if start.is_float:
        steps = b.cast(b.op("ceil", b.apply("div", b.sub(limit, start), delta)), "int64")
    else:
        steps = b.apply("mul", b.apply("floor_divide", b.sub(start, limit), delta), -1)
    (length,) = b.sizes(b.apply("maximum", steps, 0))
    y = b.cast(b.op("arange", length=length), start.dtype)
    y = y if delta.data == 1 else b.apply("mul", y, delta)
    return y if start.data == 0 else b.apply("add", y, start)


@translates("EyeLike")
def eye_like(b: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = (b.positions(x.shape, axis) for axis in (0, 1))
    eye = b.apply("eq", b.apply("add", rows, k), columns)
    return b.cast(eye, x.dtype) if dtype is None else cast(b, eye, to=dtype)


@translates("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis, (classes,) = axis_in(axis, indices.rank + 1), b.sizes(b.cast(depth, "int64"))
    picks = b.unsqueeze(b.cast(indices, "int64"), axis)
    picks = b.where(b.apply("lt", picks, 0), b.apply("add", picks, classes), picks)
    hot = b.apply("eq", picks, b.positions((classes, *indices.shape[axis:]), 0))
    off, on = (b.reshape(b.slice(values, 0, at, 1), ()) for at in (0, 1))
    return b.typed(b.where(hot, on, off), b.type_of(values))
