"""The families of operators that passes treat alike."""

from typing import Any

from qfuse.ir import Node, Value
from qfuse.ops import FUNCTIONS, OPERATORS, Scales

# Additive masks use this, the lowest float or -inf.
MASK_LEVEL = -1e4

VIEWS = frozenset({"reshape", "permute", "slice", "expand"})
MOVES = frozenset(name for name, op in OPERATORS.items() if op.scales is Scales.SHARED)
ELEMENTWISE = frozenset({"add", "mul", "div", "maximum", "minimum", "clamp", *FUNCTIONS})
AVERAGES = frozenset({"avg_pool", "adaptive_avg_pool", "mean", "sum"})
# Cheap operators that run as well on codes as on floats.
LIGHT = (ELEMENTWISE - {"div"}) | AVERAGES | {"batch_norm", "resize_linear"}


def is_light(node: Node) -> bool:
    return node.op in LIGHT or (node.op == "div" and node.operands[1].data is not None)


def variables(node: Node) -> list[Value]:
    """The float operands that are not constants."""
    return [value for value in node.operands if value.is_float and value.data is None]


def scalar(value: Value | None) -> Any:
    """The number that a one-element constant holds, else `None`."""
    if value is None or value.data is None or value.data.size != 1 or value.quant is not None:
        return None
    return value.data.item()


def activation(node: Node) -> str | None:
    """The function that the node is, or that it ends with."""
    return node.op if node.op in FUNCTIONS else node.attrs.get("activation")


def is_pointwise(node: Node) -> bool:
    """Whether the node is the same function of each element of its variable operands."""
    return (
        node.op in ELEMENTWISE
        and node.output.is_float
        and all(
            value.shape == node.output.shape if value.data is None else scalar(value) is not None
            for value in node.operands
        )
        and bool(variables(node))
    )


def behind_views(value: Value) -> Value:
    """The value whose elements this one shows."""
    while value.producer is not None and value.producer.op in VIEWS:
        value = value.producer.operands[0]
    return value
