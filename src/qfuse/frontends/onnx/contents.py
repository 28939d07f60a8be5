"""Shape arithmetic: follows the elements of small tensors that are computed from sizes.

Exporters spell `x.view(batch, -1)` as operators on the tensor that `Shape` gives. Knowing such a
tensor's elements as symbolic sizes turns it back into an attribute, and its nodes go unused.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfuse import ops
from qfuse.frontends.onnx.symbols import Symbols
from qfuse.ir import Array, Dim, Node, Value
from qfuse.ir.sizes import call, count, symbols_in

MAX_ELEMENTS = 64
# Float32 holds a size times a fraction with no longer terms than this exactly.
_EXACT = 256


class _Unknown(Exception):
    """No size can express the element."""


@dataclass(frozen=True)
class Ratio:
    """An element of a float tensor that may not be whole. `bottom` is positive."""

    top: Dim
    bottom: int


class Contents:
    """Holds arrays of `Dim` and `Ratio`. Truth values are 1 and 0."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self._known: dict[Value, Array] = {}

    def of(self, value: Value) -> Array | None:
        if value.data is None:
            return self._known.get(value)
        if value.data.size > MAX_ELEMENTS or not np.isfinite(value.data).all():
            return None
        elements = [_ratio(*number.as_integer_ratio()) for number in value.data.ravel().tolist()]
        return _array(elements, value.shape)

    def follow(self, node: Node) -> Array | None:
        """Learns the elements of a new node's output, if those of its operands are known."""
        size = count(node.output.shape)
        if symbols_in(node.output.shape) or not isinstance(size, int) or size > MAX_ELEMENTS:
            return None
        if any(value.data is None and value not in self._known for value in node.operands):
            return None
        operands = [array for array in map(self.of, node.operands) if array is not None]
        if len(operands) < len(node.operands) or node.output.dtype == "uint8":
            return None
        try:
            elements = self._elements(node, operands)
        except _Unknown:
            return None
        self._known[node.output] = _array(elements, node.output.shape)
        return self._known[node.output]

    def _elements(self, node: Node, operands: list[Array]) -> Sequence[Any]:
        if node.op == "size":
            return [node.attrs["value"]]
        if symbols_in(tuple(node.attrs.values())):
            raise _Unknown
        if node.op in ("reshape", "permute", "expand", "slice", "pad", "index", "cat"):
            return _moved(node, operands)
        if node.op in ("sum", "prod"):
            axes = node.attrs["axes"]
            rows = np.moveaxis(operands[0], axes, range(-len(axes), 0))
            rows = rows.reshape(math.prod(node.output.shape), -1)  # type: ignore[arg-type]
            return [(sum if node.op == "sum" else count)(map(_whole, row)) for row in rows]
        function = functools.partial(self._element, node)
        if any(operand.ndim > node.output.rank for operand in operands):
            raise _Unknown
        try:
            spread = [np.broadcast_to(x, node.output.shape).ravel() for x in operands]  # type: ignore[arg-type]
        except ValueError:
            raise _Unknown from None
        return list(map(function, *spread))

    def _element(self, node: Node, *elements: Any) -> Dim | Ratio:
        match node.op, elements:
            case "where", (first, second, int(choice)):
                return first if choice else second  # type: ignore[no-any-return]
            case "where", (first, second, choice):
                return _whole(second) + _whole(choice) * (_whole(first) - _whole(second))
            case "cast", (x,) if node.output.dtype == "bool":
                return self.symbols.compare("ne", _parts(x)[0], 0)
            case "cast" | "trunc", (x,):
                return self._truncated(*_parts(x))
            case "floor", (x,):
                return call("floordiv", *_parts(x))
            case "ceil", (x,):
                top, bottom = _parts(x)
                return (top + bottom - 1) // bottom
            case "clamp", (x,):
                low, high = (_bound(limit) for limit in node.attrs["clamp"])
                x = _whole(x) if low is None else self.symbols.maximum(_whole(x), low)
                return x if high is None else self.symbols.minimum(x, high)
            case _, (x, y):
                return self._binary(node, x, y)
        raise _Unknown

    def _binary(self, node: Node, x: Dim | Ratio, y: Dim | Ratio) -> Dim | Ratio:
        (a, b), (c, d) = _parts(x), _parts(y)
        if any(bottom > _EXACT or bottom.bit_count() > 1 for bottom in (b, d)):
            raise _Unknown
        match node.op:
            case "add":
                first, second = node.attrs["weights"]
                return _ratio(a * d * _whole(first) + c * b * _whole(second), b * d)
            case "mul":
                return _ratio(a * c, b * d)
            case "div" if isinstance(c, int) and c > 0:
                return _ratio(a * d, b * c)
            case "floor_divide" | "remainder" if c != 0:
                return call("mod" if node.op == "remainder" else "floordiv", _whole(x), _whole(y))
            case "eq" | "ne" | "lt" | "le":
                return self.symbols.compare(node.op, a * d, c * b)
            case "minimum":
                return self.symbols.minimum(_whole(x), _whole(y))
            case "maximum":
                return self.symbols.maximum(_whole(x), _whole(y))
            case "and" | "or" if node.output.dtype == "bool":
                return a * c if node.op == "and" else a + c - a * c
        raise _Unknown

    def _truncated(self, top: Dim, bottom: int) -> Dim:
        if bottom == 1:
            return top
        return (top + (bottom - 1) * self.symbols.compare("lt", top, 0)) // bottom


def _moved(node: Node, operands: list[Array]) -> Sequence[Any]:
    """Runs the operator on the elements' positions in one list of them all."""
    pool: list[Any] = [node.attrs.get("value", 0)]
    arrays: list[Any] = []
    for value, elements in zip(node.operands, operands, strict=True):
        if node.op == "index" and arrays:
            arrays.append(value.data)
        else:
            arrays.append(np.arange(elements.size).reshape(elements.shape) + len(pool))
            pool += list(elements.ravel())
    if pool[0] != 0 or any(array is None for array in arrays):
        raise _Unknown
    return [pool[position] if position else 0 for position in ops.compute(node, arrays)[0].ravel()]


def _array(elements: Sequence[Any], shape: Any) -> Array:
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(shape)


def _ratio(top: Dim, bottom: int) -> Dim | Ratio:
    return top // bottom if top % bottom == 0 else Ratio(top, bottom)


def _parts(element: Dim | Ratio) -> tuple[Dim, int]:
    return (element.top, element.bottom) if isinstance(element, Ratio) else (element, 1)


def _whole(element: Any) -> Dim:
    if isinstance(element, Ratio | float):
        raise _Unknown
    return element  # type: ignore[no-any-return]


def _bound(limit: float) -> int | None:
    if math.isinf(limit):
        return None
    if limit != int(limit):
        raise _Unknown
    return int(limit)
