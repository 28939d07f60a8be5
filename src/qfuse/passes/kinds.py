"""Questions that several passes ask of a node or a value."""

from typing import Any

from qfuse.ir import Kind, Node, Value
from qfuse.ops import FUNCTIONS

# Additive masks use this, the lowest float or -inf.
MASK_LEVEL = -1e4

_CHEAP = (Kind.ELEMENTWISE, Kind.PER_CHANNEL, Kind.AVERAGE, Kind.INTERPOLATION)


def is_cheap(node: Node) -> bool:
    """Whether the node computes with a few steps for each element."""
    return node.operator.kind in _CHEAP


def is_light(node: Node) -> bool:
    """Whether the node is cheap, and runs as well on codes as on floats."""
    return is_cheap(node) and not (node.op == "div" and node["b"].data is None)


def passes_codes(node: Node) -> bool:
    """Whether the node's result is made of its operands' elements, and may be their codes."""
    return node.operator.shares_scale or node.op == "cat"


def channel_axis(layer: Node, value: Value) -> int:
    """The channels' axis in a layer's input or output."""
    return 1 if layer.operator.is_spatial else value.rank - 1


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
        node.operator.kind is Kind.ELEMENTWISE
        and node.output.is_float
        and all(
            value.shape == node.output.shape if value.data is None else scalar(value) is not None
            for value in node.operands
        )
        and bool(variables(node))
    )


def behind_reshapes(value: Value) -> Value:
    """The value whose elements this one shows, each exactly once."""
    while value.producer and value.producer.op in ("reshape", "permute"):
        value = value.producer["x"]
    return value


def behind_views(value: Value) -> Value:
    """The value whose elements this one shows."""
    while value.producer is not None and value.producer.operator.is_view:
        value = value.producer.operands[0]
    return value
