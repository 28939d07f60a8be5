"""Takes away the transposes that a channels-last model has around each convolution.

Each moves forward past the operators that treat axes alike, until it meets its inverse.
"""

from typing import Any

from qfuse.ir import Kind, Match, Node, Op, Rule, Value
from qfuse.ir.operator import Operator
from qfuse.ops import build
from qfuse.passes.kinds import variables
from qfuse.passes.rules.common import floats, inverse_axes, reshaped, unless


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _lets_through(operator: Operator) -> bool:
    reduces = "keepdim" in operator.attributes and operator.kind in (Kind.AVERAGE, Kind.EXTREME)
    moves = operator.name in ("cat", "pad", "slice", "batch_norm")
    return operator.kind is Kind.ELEMENTWISE or reduces or moves


def _is_map(x: Value) -> bool:
    """Whether the value comes from a convolution or a pool, with its axes as they were there."""
    node = x.producer
    while node is not None and _lets_through(node.operator) and variables(node):
        node = max(variables(node), key=lambda value: _transposed(value) is None).producer
    return node is not None and node.operator.is_spatial and node.output.rank == x.rank


def _transposed(x: Value) -> Value | None:
    """The map that the value shows with its channels last."""
    node = x.producer
    fits = (
        node is not None and node.op == "permute" and node.attrs["axes"] == _channels_last(x.rank)
    )
    return node["x"] if node is not None and fits else None


def _has_no_map(match: Match) -> str | None:
    root = match.root
    maps = [x for x in map(_transposed, variables(root)) if x is not None and _is_map(x)]
    whole = maps and all(value.rank <= maps[0].rank for value in root.operands)
    return unless(whole and root.output.is_float, "it reads no map with its channels last")


def _moved_attributes(node: Node, axes: tuple[int, ...]) -> dict[str, Any]:
    attrs = dict(node.attrs)
    if "axis" in attrs:
        attrs["axis"] = axes[attrs["axis"]]
    if "axes" in attrs:
        attrs["axes"] = tuple(sorted(axes[axis] for axis in attrs["axes"]))
    if "padding" in attrs:
        attrs["padding"] = tuple(attrs["padding"][axis] for axis in inverse_axes(axes))
    return attrs


def _sink(match: Match) -> Value:
    root = match.root
    rank = max(value.rank for value in root.operands)
    axes = _channels_last(rank)
    back = inverse_axes(axes)

    def channels_first(x: Value) -> Value:
        shape: Any = (1,) * (rank - x.rank) + x.shape
        if x.data is not None:
            return floats(x.data.reshape(shape).transpose(back), x) if x.rank else x
        return _transposed(x) or build("permute", reshaped(x, shape), axes=back).output

    data = 1 if root.op == "batch_norm" else len(root.inputs)
    operands = [*map(channels_first, root.operands[:data]), *root.inputs[data:]]
    moved = build(root.op, *operands, sources=root.sources, **_moved_attributes(root, axes))
    moved.reason, moved.output.name = root.reason, root.output.name
    if moved.output.rank < rank:
        kept = [axis for axis in axes if axis not in moved.attrs["axes"]]
        axes = tuple(sorted(kept).index(axis) for axis in kept)
    return build("permute", moved.output, axes=axes).output


SINK = Rule("channels last", Op(_lets_through), _sink, _has_no_map)
