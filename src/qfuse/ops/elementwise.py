"""Operators on each element, with broadcasting.

Both operands have one dtype, though codes count as float32. Only float32 has an epilogue.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Node, Shape
from qfuse.ops.codes import real, store
from qfuse.ops.epilogue import EPILOGUE, finish
from qfuse.ops.functions import FUNCTIONS
from qfuse.ops.registry import (
    REQUIRED,
    Attrs,
    Scales,
    broadcast,
    declare,
    operator,
    require_axis,
    require_shape,
    same_shape,
)


def _broadcast(attrs: Attrs, *shapes: Shape) -> Shape:
    return broadcast(*shapes)


def _reals(node: Node, *arrays: Array) -> list[Array]:
    return [real(value, array) for value, array in zip(node.inputs, arrays, strict=True)]


@operator(
    "add",
    "a b",
    _broadcast,
    attrs={"weights": (1, 1), **EPILOGUE},
    scales=Scales.OBSERVED,
    codes="a b",
)
def add(node: Node, attrs: Attrs, a: Array, b: Array) -> Array:
    """`a * weights[0] + b * weights[1]`: also subtraction, and PyTorch's `alpha`."""
    a, b = _reals(node, a, b)
    first, second = np.asarray(attrs["weights"]).astype(a.dtype)
    return finish(node, attrs, a * first + b * second)


def _arithmetic(name: str, function: Callable[..., Any], scales: Scales, summary: str) -> None:
    def reference(node: Node, attrs: Attrs, a: Array, b: Array) -> Array:
        return finish(node, attrs, function(*_reals(node, a, b)))

    declare(name, "a b", summary, _broadcast, reference, attrs=EPILOGUE, scales=scales, codes="a b")


_arithmetic("mul", np.multiply, Scales.OBSERVED, "The product.")
_arithmetic("div", np.divide, Scales.FLOAT, "The quotient of floats.")
_arithmetic("maximum", np.maximum, Scales.FLOAT, "The larger operand.")
_arithmetic("minimum", np.minimum, Scales.FLOAT, "The smaller operand.")


def _exact(name: str, function: Callable[..., Any], dtype: str | None, summary: str) -> None:
    def reference(node: Node, attrs: Attrs, a: Array, b: Array) -> Array:
        if name in ("floor_divide", "remainder") and not b.all():
            raise QfuseError(f"{node.name} divides an integer by zero. Check the inputs.")
        return store(node.output, function(a, b))

    declare(name, "a b", summary, _broadcast, reference, dtypes=(dtype,))


_exact("eq", np.equal, "bool", "`a == b`.")
_exact("ne", np.not_equal, "bool", "`a != b`; of booleans, their exclusive or.")
_exact("lt", np.less, "bool", "`a < b`.")
_exact("le", np.less_equal, "bool", "`a <= b`.")
_exact("and", np.bitwise_and, None, "The and of booleans, or of integers' bits.")
_exact("or", np.bitwise_or, None, "The or of booleans, or of integers' bits.")
_exact("floor_divide", np.floor_divide, None, "The quotient of integers, rounded down.")
_exact("remainder", np.remainder, None, "The remainder of integers, with the divisor's sign.")


@operator("where", "a b condition", _broadcast)
def where(node: Node, attrs: Attrs, a: Array, b: Array, condition: Array) -> Array:
    """`a` where the boolean `condition` holds, else `b`."""
    return np.where(condition, a, b)


@operator("cast", "x", same_shape, attrs={"dtype": REQUIRED})
def cast(node: Node, attrs: Attrs, x: Array) -> Array:
    """Converts among float32, bool, uint8, int32 and int64."""
    return x.astype(attrs["dtype"])


@operator("clamp", "x", same_shape, attrs={"clamp": REQUIRED}, scales=Scales.OBSERVED, codes="x")
def clamp(node: Node, attrs: Attrs, x: Array) -> Array:
    """Limits floats to the pair `clamp`: ReLU, ReLU6, hardtanh."""
    return finish(node, {**EPILOGUE, **attrs}, *_reals(node, x))


def _function(name: str) -> None:
    def reference(node: Node, attrs: Attrs, x: Array) -> Array:
        return finish(node, {**EPILOGUE, **attrs, "activation": name}, *_reals(node, x))

    summary = f"The function `{name}` of each float."
    attrs = {"parameter": 1.0}
    declare(name, "x", summary, same_shape, reference, attrs=attrs, scales=Scales.FLOAT, codes="x")


for _name in FUNCTIONS:
    _function(_name)


def _batch_norm_shape(attrs: Attrs, x: Shape, scale: Shape, shift: Shape) -> Shape:
    require_axis(attrs["axis"], x)
    require_shape(scale, (x[attrs["axis"]],), "the scale")
    require_shape(shift, (x[attrs["axis"]],), "the shift")
    return x


@operator(
    "batch_norm",
    "x scale shift",
    _batch_norm_shape,
    attrs={"axis": 1, **EPILOGUE},
    scales=Scales.OBSERVED,
    codes="x",
)
def batch_norm(node: Node, attrs: Attrs, x: Array, scale: Array, shift: Array) -> Array:
    """`x * scale + shift` along `axis`: batch norm with its statistics folded in."""
    shape = (-1, *[1] * (x.ndim - 1 - attrs["axis"]))
    return finish(
        node, attrs, real(node.inputs[0], x) * scale.reshape(shape) + shift.reshape(shape)
    )


def _lookup_shape(attrs: Attrs, x: Shape, table: Shape) -> Shape:
    require_shape(table, (256,), "the table")
    return x


@operator("lookup", "x table", _lookup_shape, codes="x")
def lookup(node: Node, attrs: Attrs, x: Array, table: Array) -> Array:
    """Any function of one code. The table has the output's dtype: codes or float32."""
    return np.asarray(table[x])
