"""What a translation of a PyTorch operator builds its nodes with, and the table of them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from qfuse import ops
from qfuse.frontends.torch.errors import need
from qfuse.frontends.torch.symbols import Symbols
from qfuse.frontends.torch.tensors import dtype_name, narrow
from qfuse.ir import Array, Dim, Node, Shape, Size, Value, constant
from qfuse.ir.sizes import symbols_in

# Takes a builder, then the operator's arguments: tensors as values, and sizes as `Dim`.
Translation: TypeAlias = Callable[..., Any]
Operand: TypeAlias = Value | Size | float
_Function = TypeVar("_Function", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}


def translates(names: str) -> Callable[[_Function], _Function]:
    """Registers a translation for every overload of these ATen operators."""

    def register(function: _Function) -> _Function:
        TRANSLATIONS.update({f"aten.{name}": function for name in names.split()})
        return function

    return register


class Builder:
    """Collects the nodes of one call. `expected` is the result that PyTorch traced for it."""

    def __init__(self, name: str, expected: Any, symbols: Symbols) -> None:
        self.name = name
        self.expected = expected
        self.symbols = symbols
        self.nodes: list[Node] = []

    @property
    def traced(self) -> Any:
        return self.expected[0] if isinstance(self.expected, tuple | list) else self.expected

    @property
    def dtype(self) -> str:
        """The dtype of the (first) result."""
        return dtype_name(self.traced.dtype) if torch.is_tensor(self.traced) else "float32"

    @property
    def shape(self) -> Shape:
        """The shape of the (first) result."""
        return self.shape_of(self.traced)

    def shape_of(self, traced: torch.Tensor) -> Shape:
        return tuple(map(self.symbols.dim, traced.shape))

    def op(self, name: str, *inputs: Value | None, **attrs: Any) -> Value:
        """The output of a new node, or a constant if that is known already."""
        for value in filter(None, inputs):
            need(value.dtype in ops.DTYPES, f"no native operator computes on {value.dtype}")
        node = ops.build(name, *inputs, **attrs)
        self.nodes.append(node)
        need(node.output.dtype in ops.DTYPES, f"no native operator gives {node.output.dtype}")
        if any(v.data is None for v in node.operands) or symbols_in(tuple(attrs.values())):
            return node.output
        (array,) = ops.compute(node, [value and value.data for value in node.inputs])
        self.nodes.pop().detach()
        return constant(np.asarray(array, order="C"))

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


def per_axis(sizes: Any, rank: int, name: str) -> tuple[int, ...]:
    """One number for each spatial axis, where PyTorch lets one stand for all."""
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    return tuple(number(size, name) for size in listed * (rank // len(listed)))


def data(x: Value, name: str) -> Array:
    need(x.data is not None, f"its {name} is computed at run time")
    assert x.data is not None
    return x.data
