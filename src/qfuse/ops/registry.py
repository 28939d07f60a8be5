"""How an operator is defined, and what shape rules are written with."""

from collections.abc import Callable, Mapping
from typing import Any

from qfuse.errors import QfuseError
from qfuse.ir import Dim, Node, Shape, Value
from qfuse.ir.assumptions import agree as agree
from qfuse.ir.assumptions import at_least as at_least
from qfuse.ir.operator import OPERATORS as OPERATORS
from qfuse.ir.operator import REQUIRED as REQUIRED
from qfuse.ir.operator import Attribute, Axes, Kind, Operand, Reference, ShapeRule
from qfuse.ir.operator import Attrs as Attrs
from qfuse.ir.operator import Operator as Operator
from qfuse.ir.operator import Scales as Scales

# What native operators compute on. Other dtypes exist only between PyTorch's operators.
DTYPES = ("float32", "bool", "uint8", "int32", "int64")

_OPERAND_TYPES = {
    **{dtype: (dtype,) for dtype in (*DTYPES, "uint16")},
    "any": DTYPES,
    "integer": ("uint8", "int32", "int64"),
    "codes": ("float32", "codes"),
    "weight": ("float32", "weight"),
}


class ShapeError(QfuseError):
    """Operands do not fit their operator."""


def declare(
    name: str,
    operands: str,
    summary: str,
    shape: ShapeRule | None = None,
    reference: Reference | None = None,
    *,
    kind: Kind,
    axes: Axes,
    scales: Scales,
    exact: bool,
    attrs: Mapping[str, Attribute] | None = None,
    **rest: Any,
) -> None:
    """Defines an operator. `rest` holds the optional fields of `Operator`.

    `operands` are words such as `x:codes bias? parts*:any|codes`. `?` marks an optional operand,
    and `*` a last one that takes any number. Each is float32 unless types follow a colon: a dtype,
    `integer`, `any`, `codes` (float32, quantized or not) or `weight` (float32 or int8).
    """
    if name in OPERATORS:
        raise ValueError(f"{name} is defined twice")
    if not all(isinstance(attribute, Attribute) for attribute in (attrs or {}).values()):
        raise TypeError(f"an attribute of {name} has no type from qfuse.ops.attributes")
    if kind is not Kind.CONTROL and (shape is None or reference is None):
        raise TypeError(f"{name} needs a shape rule and a reference")
    OPERATORS[name] = Operator(
        name=name,
        summary=summary,
        operands=parse_operands(operands),
        kind=kind,
        axes=axes,
        scales=scales,
        exact=exact,
        shape=shape,
        reference=reference,
        attributes=attrs or {},
        **rest,
    )


def parse_operands(words: str) -> tuple[Operand, ...]:
    return tuple(map(_parse_operand, words.split()))


def _parse_operand(word: str) -> Operand:
    name, _, types = word.partition(":")
    accepts = [item for key in (types or "float32").split("|") for item in _OPERAND_TYPES[key]]
    return Operand(name.rstrip("?*"), frozenset(accepts), name.endswith("?"), name.endswith("*"))


def operator(name: str, operands: str, shape: ShapeRule, **rest: Any) -> Callable[[Any], Any]:
    """Declares an operator whose reference, and summary, is the decorated function."""

    def register(reference: Reference) -> Reference:
        declare(name, operands, reference.__doc__ or "", shape, reference, **rest)
        return reference

    return register


def operand(node: Node, name: str) -> Value | None:
    """`node.operand(name)`."""
    return node.operand(name)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def require_shape(shape: Shape | None, expected: Shape, name: str) -> None:
    if shape is not None and shape != expected:
        fits = len(shape) == len(expected) and all(map(agree, shape, expected))
        require(fits, f"{name} has shape {list(shape)}, not {list(expected)}")


def require_axis(axis: int, shape: Shape) -> None:
    require(0 <= axis < len(shape), f"there is no axis {axis} in {len(shape)} dimensions")


def same_shape(attrs: Attrs, x: Shape, *rest: Shape | None) -> Shape:
    return x


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size == 1 or size == result[axis]:
                continue
            if result[axis] != 1 and not agree(size, result[axis]):
                raise ShapeError(f"the shapes {[list(s) for s in shapes]} do not broadcast")
            if result[axis] == 1 or isinstance(size, int):
                result[axis] = size
    return tuple(result)
