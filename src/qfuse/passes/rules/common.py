"""What several families of rules ask of a node."""

from typing import Any, NamedTuple

import numpy as np

from qfuse.ir import Array, Node, Shape, Value, constant
from qfuse.ir.operator import Operator
from qfuse.ops import build

AFFINE = frozenset({"add", "mul", "div", "batch_norm"})


class Affine(NamedTuple):
    """`x * scale + shift`, where both broadcast against `x` and have its rank."""

    x: Value
    scale: Array
    shift: Array

    @property
    def axes(self) -> set[int]:
        """The axes along which the constants vary."""
        shape = np.broadcast_shapes(self.scale.shape, self.shift.shape)
        return {axis for axis, size in enumerate(shape) if size != 1}

    def along(self, axis: int) -> tuple[Array, Array]:
        """The scale and the shift for each index of the one axis along which they may vary."""
        size: Any = self.x.shape[axis]
        return np.broadcast_to(self.scale.ravel(), size), np.broadcast_to(self.shift.ravel(), size)


def affine(node: Node) -> Affine | None:
    """A batch norm, or a sum, product or quotient with finite constants, before its epilogue."""
    variable = [index for index, value in enumerate(node.operands) if value.data is None]
    if len(variable) != 1 or node.op not in AFFINE or not node.output.is_float:
        return None
    (index,) = variable
    x = node.operands[index]
    first, *rest = (v.data.astype(np.float64) for v in node.operands if v.data is not None)
    if node.op == "batch_norm" and index == 0:
        trailing = [1] * (x.rank - 1 - node.attrs["axis"])
        parts = first.reshape(-1, *trailing), rest[0].reshape(-1, *trailing)
    elif node.op == "add":
        parts = np.asarray(node.attrs["weights"][index]), first * node.attrs["weights"][1 - index]
    elif node.op == "mul":
        parts = first, np.zeros(())
    elif node.op == "div" and index == 0 and first.all():
        parts = 1 / first, np.zeros(())
    else:
        return None
    if not same_shape(x.shape, node.output.shape) or not all(np.isfinite(p).all() for p in parts):
        return None
    return Affine(x, *(np.reshape(p, (1,) * (x.rank - p.ndim) + p.shape) for p in parts))


def same_shape(left: Shape, right: Shape) -> bool:
    """For two shapes that broadcast together: whether neither is stretched."""
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all((a == 1) == (b == 1) for a, b in pairs)


def has_epilogue(node: Node) -> bool:
    return bool(node.attrs.get("activation") or node.attrs.get("clamp") or node.operand("gain"))


def takes_clamp(operator: Operator) -> bool:
    """Whether the operator can take in a clamp that follows it."""
    return "clamp" in operator.attributes


def has_constant_weights(layer: Node) -> bool:
    return all_constant(layer["weight"], layer.operand("bias"))


def floats(array: Any, like: Value | None = None) -> Value:
    """A new constant, since others may share the old one."""
    return constant(np.array(array, np.float32, order="C"), name=like.name if like else "")


def data(value: Value | None, default: float) -> Array:
    """An optional constant operand's numbers."""
    return np.asarray(default if value is None else value.data)


def all_constant(*values: Value | None) -> bool:
    return all(value is None or value.data is not None for value in values)


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else build("reshape", x, shape=shape).output


def inverse_axes(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def unless(condition: object, reason: str) -> str | None:
    """A refusal, unless the condition holds."""
    return None if condition else reason
