"""What an operator declares, and the table of all of them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from qfuse.errors import QfuseError
from qfuse.ir import Array, Dim, Node, Shape, Value
from qfuse.ir.assumptions import agree as agree
from qfuse.ir.assumptions import at_least as at_least

Attrs: TypeAlias = Mapping[str, Any]
# Takes the attributes, then each operand's shape (or None). Gives a shape, or a list of them.
ShapeRule: TypeAlias = Callable[..., Shape | list[Shape]]
# Takes the node, its attributes with sizes evaluated, then each operand's array (or None).
Reference: TypeAlias = Callable[..., Array | list[Array]]

REQUIRED: Any = object()


class Scales(enum.Enum):
    """How the scales of an operator's activations relate."""

    OBSERVED = "each operand and the output has its own scale, or is float"
    SHARED = "moves or selects codes: the output has the first operand's scale"
    FLOAT = "computes in float, though it can read and write codes"
    NONE = "is never given codes by lowering"


class ShapeError(QfuseError):
    """Operands do not fit their operator."""


@dataclass(frozen=True)
class Operator:
    """`operands` are names: `bias?` is optional, and a last `parts*` takes any number.

    `codes` names the operands that may be uint8 activations. `dtypes` gives the outputs' dtypes
    before quantization; `None` stands for that of the first operand named in `codes`, else of the
    first of all.
    """

    name: str
    operands: tuple[str, ...]
    attrs: Attrs
    shape: ShapeRule | None
    reference: Reference | None
    scales: Scales
    codes: tuple[str, ...]
    dtypes: tuple[str | None, ...]
    macs: Callable[..., Dim] | None
    summary: str

    def operand_name(self, index: int) -> str:
        return self.operands[min(index, len(self.operands) - 1)].rstrip("?*")

    def takes_codes(self, index: int) -> bool:
        return self.operand_name(index) in self.codes

    def infer(self, attrs: Attrs, shapes: Sequence[Shape | None]) -> list[Shape]:
        assert self.shape is not None
        result = self.shape(attrs, *shapes)
        return result if isinstance(result, list) else [result]


OPERATORS: dict[str, Operator] = {}


def declare(
    name: str,
    operands: str,
    summary: str,
    shape: ShapeRule | None = None,
    reference: Reference | None = None,
    *,
    attrs: Attrs | None = None,
    scales: Scales = Scales.NONE,
    codes: str = "",
    dtypes: tuple[str | None, ...] = (None,),
    macs: Callable[..., Dim] | None = None,
) -> None:
    OPERATORS[name] = Operator(
        name,
        tuple(operands.split()),
        attrs or {},
        shape,
        reference,
        scales,
        tuple(codes.split()),
        dtypes,
        macs,
        summary,
    )


def operator(name: str, operands: str, shape: ShapeRule, **rest: Any) -> Callable[[Any], Any]:
    """Declares an operator whose reference, and summary, is the decorated function."""

    def register(reference: Reference) -> Reference:
        declare(name, operands, reference.__doc__ or "", shape, reference, **rest)
        return reference

    return register


def operand(node: Node, name: str) -> Value | None:
    """A node's operand by its declared name; `None` if absent or not declared."""
    names = [declared.rstrip("?*") for declared in OPERATORS[node.op].operands]
    return node.inputs[names.index(name)] if name in names else None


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
