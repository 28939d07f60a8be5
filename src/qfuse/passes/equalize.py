"""Rescales channels between layers without changing what the float graph computes.

The layers that write a channel multiply it by a factor, and those that read it divide their
weights by the same. Channels of very different sizes can then share one scale.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, Graph, Kind, Node, Value, constant
from qfuse.passes.kinds import channel_axis

# Across space or other axes, these pass a positive factor on each channel through.
_HOMOGENEOUS = (Kind.AVERAGE, Kind.EXTREME, Kind.INTERPOLATION, Kind.COPY)


class Layout(NamedTuple):
    """Where a value has its channels: along `axis`, each `repeat` times over after a flatten."""

    axis: int
    repeat: int = 1


@dataclass(eq=False)
class Channels:
    """Channels that can only be rescaled together: their values, and the layers at both ends."""

    count: int
    values: dict[Value, Layout] = field(default_factory=dict)
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    free: bool = True


def has_constant_parameters(layer: Node) -> bool:
    parameters = [layer.operand(name) for name in ("weight", "bias", "gain")]
    return all(value is None or value.data is not None for value in parameters)


def shared_weights(graph: Graph) -> set[Node]:
    """The layers whose weight another one has too. To fit it to each would multiply the file."""
    layers = [node for node in graph.walk() if node.operator.is_layer]
    uses = Counter(id(node["weight"].data) for node in layers)
    return {node for node in layers if uses[id(node["weight"].data)] > 1}


def find_channels(graph: Graph) -> list[Channels]:
    """All that can be rescaled, in execution order."""
    owners: dict[Value, Channels] = {}
    for block in graph.body.blocks():
        for node in (*block.nodes, block.end):
            for index in set(range(len(node.inputs))) - _follow(node, owners):
                if (value := node.inputs[index]) in owners:
                    owners[value].free = False
    shared = shared_weights(graph)
    found = dict.fromkeys(owners.values())
    return [c for c in found if c.free and shared.isdisjoint([*c.writers, *c.readers])]


def _follow(node: Node, owners: dict[Value, Channels]) -> set[int]:
    """Notes where the node takes channels, and returns the operands that may be rescaled."""
    if node.operator.is_layer:
        return _follow_layer(node, owners)
    held = [(i, v, owners[v]) for i, v in enumerate(node.inputs) if v is not None and v in owners]
    if not held or not _commutes(node):
        return set()
    if node.op == "mul":
        # One factor carries the rescaling: not a gate, which has fewer elements.
        held = [entry for entry in held if entry[1].shape == node.output.shape][:1]
    elif len(held) < len(node.inputs):
        return set()
    layouts = {_moved(node, value, channels.values[value]) for _, value, channels in held}
    if len(layouts) != 1 or (layout := layouts.pop()) is None:
        return set()
    if len({channels.count for _, _, channels in held}) > 1:
        return set()
    channels = _join(held[0][2], held[-1][2], owners)
    channels.values[node.output], owners[node.output] = layout, channels
    return {index for index, _, _ in held}


def _follow_layer(node: Node, owners: dict[Value, Channels]) -> set[int]:
    x, residual, followed = node["x"], node.operand("residual"), set()
    if not has_constant_parameters(node):
        return set()
    if x in owners and owners[x].values[x].axis == channel_axis(node, x):
        owners[x].readers.append(node)
        followed.add(node.operator.positions["x"])
    layout = Layout(channel_axis(node, node.output))
    if residual in owners and owners[residual].values[residual] == layout and _commutes(node):
        channels = owners[residual]
        followed.add(node.operator.positions["residual"])
    else:
        channels = Channels(len(_data(node, "weight")))
    channels.writers.append(node)
    channels.values[node.output], owners[node.output] = layout, channels
    return followed


def _commutes(node: Node) -> bool:
    """Whether a positive factor passes through the node's activation and clamp unchanged."""
    bounds = node.attrs.get("clamp") or ()
    linear = node.attrs.get("activation") in (None, "leaky_relu")
    return linear and all(bound == 0 or math.isinf(bound) for bound in bounds)


def _moved(node: Node, x: Value, layout: Layout) -> Layout | None:
    """Where the output has `x`'s channels, if the node keeps them apart and is linear in each."""
    axis, attrs = layout.axis, node.attrs
    if node.op in ("add", "mul", "clamp"):
        whole = x.rank == node.output.rank and x.shape[axis] == node.output.shape[axis]
        return layout if whole else None
    if node.operator.is_spatial and node.operator.kind in _HOMOGENEOUS:
        return layout if axis == 1 else None
    if node.operator.kind in (Kind.AVERAGE, Kind.EXTREME) and axis not in attrs.get("axes", [axis]):
        dropped = 0 if attrs["keepdim"] else sum(other < axis for other in attrs["axes"])
        return layout._replace(axis=axis - dropped)
    if node.op == "pad" and attrs["padding"][axis] == (0, 0) and attrs["value"] == 0:
        return layout
    if node.op == "slice" and attrs["axis"] != axis:
        return layout
    if node.op == "permute":
        return layout._replace(axis=attrs["axes"].index(axis))
    if node.op == "reshape":
        return _reshaped(x, node.output, layout)
    return None


def _reshaped(x: Value, y: Value, layout: Layout) -> Layout | None:
    axis, size = layout.axis, x.shape[layout.axis]
    if axis == x.rank - 1 and y.shape[-1:] == (size,):
        return layout._replace(axis=y.rank - 1)
    if axis < y.rank and x.shape[:axis] == y.shape[:axis]:
        merged = y.shape[axis]
        if isinstance(merged, int) and isinstance(size, int) and merged and merged % size == 0:
            return Layout(axis, layout.repeat * merged // size)
    return None


def _join(kept: Channels, other: Channels, owners: dict[Value, Channels]) -> Channels:
    if other is not kept:
        kept.values |= other.values
        kept.writers += other.writers
        kept.readers += other.readers
        kept.free &= other.free
        owners.update(dict.fromkeys(other.values, kept))
    return kept


def by_input_channel(node: Node) -> Array:
    """A layer's weight as [group, output, input channel, tap]."""
    weight, groups = _data(node, "weight"), node.attrs.get("groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def folds(writer: Node, channels: Channels) -> bool:
    """Whether the weights can take the factor. If not, `gain` does, which exports less well."""
    residual = writer.operand("residual")
    return _commutes(writer) and (residual is None or residual in channels.values)


def rescale(
    graph: Graph, factors: Mapping[Channels, Array], value_map: dict[Value, Value]
) -> Graph:
    """A copy in which each set of channels has its factors. Fills `value_map` with the copies."""
    copy = graph.copy(value_map)

    def scale(node: Node, name: str, by: Array) -> None:
        mapped = value_map[node.output].producer
        assert mapped is not None
        old = mapped.operand(name)
        if old is None:
            new = constant(by.astype(np.float32))
        else:
            data = by_input_channel(mapped) if name == "weight" else _data(mapped, name)
            scaled = (data * by.astype(np.float32)).reshape(_data(mapped, name).shape)
            new = constant(scaled, name=old.name)
        mapped[name] = new

    for channels, factor in factors.items():
        for node in channels.writers:
            if folds(node, channels):
                scale(node, "weight", factor.reshape(node.attrs.get("groups", 1), -1, 1, 1))
                if node.operand("bias") is not None:
                    scale(node, "bias", factor)
            else:
                scale(node, "gain", factor)
        for node in channels.readers:
            inverse = np.repeat(1 / factor, channels.values[node["x"]].repeat)
            scale(node, "weight", inverse.reshape(node.attrs.get("groups", 1), 1, -1, 1))
    return copy


def _data(node: Node, name: str) -> Array:
    value = node.operand(name)
    assert value is not None
    assert value.data is not None
    return value.data
