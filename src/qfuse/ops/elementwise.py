"""Operators on each element, with broadcasting.

Both operands have one dtype, though codes count as float32. Only float32 has an epilogue.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qfuse.ir import Array, Axes, Kind, Node, Shape
from qfuse.ops.attributes import (
    BOUND,
    INTEGER,
    NUMBER,
    one_of,
    pair,
)
from qfuse.ops.codes import real, store
from qfuse.ops.dtypes import DTYPES, real_dtype, require_alike
from qfuse.ops.epilogue import EPILOGUE, EPILOGUE_ATTRS, finish
from qfuse.ops.functions import FUNCTIONS
from qfuse.ops.registry import (
    Attrs,
    Scales,
    broadcast,
    declare,
    operator,
    require,
    require_axis,
    require_shape,
    same_shape,
)


def _broadcast(attrs: Attrs, *shapes: Shape) -> Shape:
    return broadcast(*shapes)


def _reals(node: Node, *arrays: Array) -> list[Array]:
    return [real(value, array) for value, array in zip(node.inputs, arrays, strict=True)]


def _check_pair(node: Node) -> None:
    require_alike([node["a"], node["b"]])


def _check_add(node: Node) -> None:
    _check_pair(node)
    if real_dtype(node.output) != "float32":
        whole = all(abs(w) < 2**63 and w == int(w) for w in node.attrs["weights"])
        require(whole, "integers have whole weights")


# Each result comes from the same element of every operand, by steps that every CPU rounds alike.
_EACH: dict[str, Any] = {"axes": Axes.KEPT, "exact": True}


@operator(
    "add",
    "a:any|codes b:any|codes",
    _broadcast,
    attrs={"weights": pair(NUMBER, NUMBER)((1, 1)), **EPILOGUE_ATTRS},
    kind=Kind.ELEMENTWISE,
    scales=Scales.OBSERVED,
    commutative=True,
    check=_check_add,
    **_EACH,
)
def add(node: Node, attrs: Attrs, a: Array, b: Array) -> Array:
    """`a * weights[0] + b * weights[1]`: also subtraction, and PyTorch's `alpha`."""
    a, b = _reals(node, a, b)
    first, second = np.asarray(attrs["weights"]).astype(a.dtype)
    return finish(node, attrs, a * first + b * second)


def _arithmetic(
    name: str, types: str, function: Callable[..., Any], summary: str, **traits: Any
) -> None:
    def reference(node: Node, attrs: Attrs, a: Array, b: Array) -> Array:
        return finish(node, attrs, function(*_reals(node, a, b)))

    traits |= {"attrs": EPILOGUE_ATTRS, "kind": Kind.ELEMENTWISE, "check": _check_pair, **_EACH}
    declare(name, f"a:{types} b:{types}", summary, _broadcast, reference, **traits)


_arithmetic(
    "mul", "any|codes", np.multiply, "The product.", scales=Scales.OBSERVED, commutative=True
)
_arithmetic(
    "div",
    "codes",
    np.divide,
    "The quotient of floats.",
    scales=Scales.FLOAT,
    why_float="division runs in float: it would magnify the divisor's rounding",
)
_arithmetic(
    "prelu",
    "codes",
    FUNCTIONS["leaky_relu"],
    "`a` where it is positive, and elsewhere `a` times the slope `b`.",
    scales=Scales.OBSERVED,
)
_arithmetic(
    "maximum", "any|codes", np.maximum, "The larger operand.", scales=Scales.FLOAT, commutative=True
)
_arithmetic(
    "minimum",
    "any|codes",
    np.minimum,
    "The smaller operand.",
    scales=Scales.FLOAT,
    commutative=True,
)


def _unrounded(
    name: str, types: str, function: Callable[..., Any], summary: str, **traits: Any
) -> None:
    def reference(node: Node, attrs: Attrs, a: Array, b: Array) -> Array:
        return store(node.output, function(a, b))

    traits |= {"scales": Scales.NONE, "check": _check_pair, **_EACH}
    declare(name, f"a:{types} b:{types}", summary, _broadcast, reference, **traits)


_comparison = partial(_unrounded, kind=Kind.DECISION, dtypes=("bool",))
_comparison("eq", "any", np.equal, "`a == b`.")
_comparison("ne", "any", np.not_equal, "`a != b`; of booleans, their exclusive or.")
_comparison("lt", "any", np.less, "`a < b`.")
_comparison("le", "any", np.less_equal, "`a <= b`.")
_integer = partial(_unrounded, kind=Kind.OTHER)
_integer("and", "bool|integer", np.bitwise_and, "The and of booleans, or of integers' bits.")
_integer("or", "bool|integer", np.bitwise_or, "The or of booleans, or of integers' bits.")


@operator(
    "where",
    "a:any b:any condition:bool",
    _broadcast,
    kind=Kind.COPY,
    scales=Scales.NONE,
    check=_check_pair,
    **_EACH,
)
def where(node: Node, attrs: Attrs, a: Array, b: Array, condition: Array) -> Array:
    """`a` where the boolean `condition` holds, else `b`."""
    return np.where(condition, a, b)


@operator(
    "cast",
    "x:any",
    same_shape,
    attrs={"dtype": one_of(DTYPES)},
    kind=Kind.DECISION,
    scales=Scales.NONE,
    **_EACH,
)
def cast(node: Node, attrs: Attrs, x: Array) -> Array:
    """Converts among float32, bool, uint8, int32 and int64."""
    return x.astype(attrs["dtype"])


@operator(
    "clamp",
    "x:codes",
    same_shape,
    attrs={"clamp": pair(BOUND, BOUND)},
    kind=Kind.ELEMENTWISE,
    scales=Scales.OBSERVED,
    **_EACH,
)
def clamp(node: Node, attrs: Attrs, x: Array) -> Array:
    """Limits floats to the pair `clamp`: ReLU, ReLU6, hardtanh."""
    return finish(node, {**EPILOGUE, **attrs}, *_reals(node, x))


def _function(name: str) -> None:
    def reference(node: Node, attrs: Attrs, x: Array) -> Array:
        return finish(node, {**EPILOGUE, **attrs, "activation": name}, *_reals(node, x))

    summary = f"The function `{name}` of each float."
    traits = {"kind": Kind.ELEMENTWISE, "scales": Scales.FLOAT, **_EACH}
    attrs = {"parameter": NUMBER(1.0)}
    declare(name, "x:codes", summary, same_shape, reference, attrs=attrs, **traits)


for _name in FUNCTIONS:
    _function(_name)


def _batch_norm_shape(attrs: Attrs, x: Shape, scale: Shape, shift: Shape) -> Shape:
    require_axis(attrs["axis"], x)
    require_shape(scale, (x[attrs["axis"]],), "the scale")
    require_shape(shift, (x[attrs["axis"]],), "the shift")
    return x


@operator(
    "batch_norm",
    "x:codes scale shift",
    _batch_norm_shape,
    attrs={"axis": INTEGER(1), **EPILOGUE_ATTRS},
    kind=Kind.PER_CHANNEL,
    scales=Scales.OBSERVED,
    **_EACH,
)
def batch_norm(node: Node, attrs: Attrs, x: Array, scale: Array, shift: Array) -> Array:
    """`x * scale + shift` along `axis`: batch norm with its statistics folded in."""
    shape = (-1, *[1] * (x.ndim - 1 - attrs["axis"]))
    return finish(node, attrs, real(node["x"], x) * scale.reshape(shape) + shift.reshape(shape))


LOOKUP_SIZE = 256


def _lookup_shape(attrs: Attrs, x: Shape, table: Shape) -> Shape:
    require_shape(table, (LOOKUP_SIZE,), "the table")
    return x


def _check_lookup(node: Node) -> None:
    x, table = node.operands
    fits = x.quant and x.quant.type.max < LOOKUP_SIZE and table.dtype == node.output.dtype
    require(fits, "it needs 8-bit codes and a table of its output's dtype")


@operator(
    "lookup",
    "x:codes table:float32|uint8|uint16",
    _lookup_shape,
    kind=Kind.OTHER,
    scales=Scales.OBSERVED,
    check=_check_lookup,
    **_EACH,
)
def lookup(node: Node, attrs: Attrs, x: Array, table: Array) -> Array:
    """Any function of one 8-bit code. The table has the output's dtype: codes or float32."""
    return np.asarray(table[x])
