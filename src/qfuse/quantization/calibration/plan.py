"""What the accuracy methods could do in a graph, and so what calibration must observe."""

from collections import defaultdict
from dataclasses import replace

from qfuse.ir import Graph, Node, Value
from qfuse.passes.equalize import (
    Channels,
    find_channels,
    has_constant_parameters,
    shared_weights,
)
from qfuse.passes.kinds import channel_axis
from qfuse.quantization import Placement, place
from qfuse.quantization.calibration.moments import Moments
from qfuse.quantization.calibration.statistics import Key
from qfuse.recipe import Recipe


class CalibrationPlan:
    """`channels` has what can be equalised, each with its values that set a range.

    `per_token` is the recipe that gives more layers per-token scales, if that is open to judging.
    `raw` has the layers' inputs that no int8 operator makes, each with the layers that read it.
    `tied` has the tables that are also a linear layer's weight, each with that layer.
    """

    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self.graph, self.recipe = graph, recipe
        self.placement = place(graph, recipe)
        self.settings = {node: recipe.settings(node) for node in self.placement.modes}
        self.shared = shared_weights(graph)
        self.layers = [
            node
            for node in self.placement.modes
            if node.operator.is_layer and has_constant_parameters(node)
        ]
        linears = {id(n["weight"].data): n for n in self.layers if n.op == "linear"}
        self.tied = {
            node: linears[id(node["weight"].data)]
            for node in self.placement.modes
            if node.op == "embedding" and id(node["weight"].data) in linears
        }
        self.channels = self._channels()
        self.per_token: Recipe | None = None
        self.raw = self._raw()
        self.placements = [self.placement]
        if recipe.per_token == "auto" and any(
            node.op == "linear" and mode == "static" for node, mode in self.placement.modes.items()
        ):
            self.per_token = replace(recipe, per_token=True)
            self.placements.append(place(graph, self.per_token))
        self.axes = self._axes()

    def inner(self, placement: Placement) -> list[Node]:
        """The layers whose result before the residual needs a range."""
        return [node for node in placement.inner if placement.modes[node] == "static"]

    def smoothable(self, placement: Placement) -> dict[Value, list[Node]]:
        """The inputs of per-token layers whose every reader can take a gain and a shift."""
        readers = defaultdict(list)
        for node, mode in placement.modes.items():
            if mode == "per_token":
                readers[node.operands[0]].append(node)
        able = {n for n in self.layers if self.settings[n].smooth and n not in self.shared}
        return {value: nodes for value, nodes in readers.items() if able.issuperset(nodes)}

    def moments(self) -> dict[Node, Moments]:
        """Empty moments for each layer."""
        return {
            node: Moments(
                node, bool(self.settings[node].error_feedback) and node not in self.shared
            )
            for node in self.layers
        }

    def _channels(self) -> dict[Channels, list[Value]]:
        groups = self.placement.groups
        observed = {value for group in groups for value in group.observed}
        fixed = {value for group in groups if group.fixed for value in group.values}
        found = {}
        for channels in find_channels(self.graph):
            values = [value for value in channels.values if value in observed]
            allowed = all(self.recipe.settings(node).equalize for node in channels.writers)
            if values and channels.readers and allowed and fixed.isdisjoint(channels.values):
                found[channels] = values
        return found

    def _raw(self) -> dict[Value, list[Node]]:
        made = self.placement.lineage.union(*(channels.values for channels in self.channels))
        readers = defaultdict(list)
        for node in self.layers:
            if self.placement.modes[node] == "static" and node["x"].data is None:
                readers[node["x"]].append(node)
        return {
            x: nodes
            for x, nodes in readers.items()
            if x not in made
            and self.shared.isdisjoint(nodes)
            and all(self.settings[node].equalize for node in nodes)
            and len({channel_axis(node, x) for node in nodes}) == 1
        }

    def _axes(self) -> dict[Key, int | None]:
        axes: dict[Key, int | None] = {}
        for placement in self.placements:
            axes |= {
                v: None for group in placement.groups if not group.fixed for v in group.observed
            }
            axes |= {node: channel_axis(node, node.output) for node in self.inner(placement)}
        for channels in self.channels:
            axes |= {v: layout.axis for v, layout in channels.values.items() if v in axes}
        return axes | {x: channel_axis(nodes[0], x) for x, nodes in self.raw.items()}
