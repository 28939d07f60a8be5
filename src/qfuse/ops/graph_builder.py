"""What every front end builds its nodes with. It folds constants and drops moves of nothing."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from qfuse.ir import Array, Dim, Node, Shape, Size, Value, constant
from qfuse.ir.sizes import symbols_in
from qfuse.ops.builder import build
from qfuse.ops.dtypes import DTYPES
from qfuse.ops.interpreter import compute

Operand: TypeAlias = Value | Size | float
_FLOAT = np.finfo(np.float32)


class Unsupported(Exception):
    """No native operator computes this call. The message says why."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class GraphBuilder:
    """Collects nodes in `nodes`, in execution order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def op(self, name: str, *inputs: Value | None, **attrs: Any) -> Value:
        """The output of a new node, or a constant if that is known already."""
        for value in filter(None, inputs):
            need(value.dtype in DTYPES, f"no native operator computes on {value.dtype}")
        node = build(name, *inputs, **attrs)
        self.nodes.append(node)
        need(node.output.dtype in DTYPES, f"no native operator gives {node.output.dtype}")
        if any(v.data is None for v in node.operands) or symbols_in(tuple(attrs.values())):
            return node.output
        (array,) = compute(node, [value and value.data for value in node.inputs])
        self.nodes.pop().detach()
        return constant(np.asarray(array, order="C"))

    def outputs(self, name: str, *inputs: Value | None, **attrs: Any) -> list[Value]:
        """The outputs of a new node that has several."""
        self.nodes.append(build(name, *inputs, **attrs))
        return list(self.nodes[-1].outputs)

    def cast(self, x: Operand, dtype: str) -> Value:
        """A tensor, a size or a number as a tensor of `dtype`."""
        if isinstance(x, Size):
            x = self.op("size", value=x)
        if not isinstance(x, Value):
            need(isinstance(x, int | float), f"no native operator takes a {type(x).__name__}")
            return constant(narrow(x, dtype))
        if x.dtype == dtype:
            return x
        if x.data is not None and x.data.dtype.kind in "biuf":
            return constant(x.data.astype(dtype))
        return self.op("cast", x, dtype=dtype)

    def add(self, x: Operand, y: Operand) -> Value:
        """The sum, in float."""
        return self.op("add", self.cast(x, "float32"), self.cast(y, "float32"))

    def mul(self, x: Operand, y: Operand) -> Value:
        """The product, in float."""
        return self.op("mul", self.cast(x, "float32"), self.cast(y, "float32"))

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def unsqueeze(self, x: Value, axis: int) -> Value:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.op("expand", x, shape=tuple(shape))

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        return x if list(axes) == sorted(axes) else self.op("permute", x, axes=tuple(axes))

    def swap(self, x: Value, first: int, second: int) -> Value:
        axes = list(range(x.rank))
        if axes:
            axes[first], axes[second] = axes[second], axes[first]
        return self.permute(x, axes)

    def slice(self, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        if (start, length, step) == (0, x.shape[axis], 1):
            return x
        return self.op("slice", x, axis=axis, start=start, length=length, step=step)

    def cat(self, parts: Sequence[Value], axis: int) -> Value:
        filled = [part for part in parts if part.shape[axis] != 0] or [parts[0]]
        return filled[0] if len(filled) == 1 else self.op("cat", *filled, axis=axis)

    def positions(self, shape: Shape, axis: int) -> Value:
        """0, 1, 2... along one axis, ready to broadcast to `shape`."""
        counting = self.op("arange", length=shape[axis])
        return self.reshape(counting, (shape[axis], *[1] * (len(shape) - 1 - axis)))


def narrow(numbers: Any, dtype: str) -> Array:
    """Numbers as `dtype`. A finite float stays finite: the lowest double is a common mask."""
    array = np.asarray(numbers)
    if dtype == "float32" and array.dtype == np.float64:
        array = np.where(np.isfinite(array), np.clip(array, _FLOAT.min, _FLOAT.max), array)
    return np.asarray(array, dtype, order="C")


def axis_of(x: Value, dim: int) -> int:
    need(x.rank > 0, "its operand has no axis")
    return dim % x.rank


def floats(*values: Value | None) -> None:
    need(all(v is None or v.is_float for v in values), "it is native only for floats")


def number(x: Any, name: str) -> Any:
    """An argument that has to be known at capture."""
    if isinstance(x, Value) and x.data is not None and x.data.size == 1:
        return x.data.item()
    need(isinstance(x, int | float), f"its {name} is computed at run time")
    return x


def data(x: Value, name: str) -> Array:
    need(x.data is not None, f"its {name} is computed at run time")
    assert x.data is not None
    return x.data
