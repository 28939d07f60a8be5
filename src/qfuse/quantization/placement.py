"""Decides which operators run in int8, which values become codes, and who reads those."""

import enum
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from qfuse.ir import Graph, Kind, Node, Value
from qfuse.ops import Scales
from qfuse.passes.kinds import (
    is_light,
    is_pointwise,
    passes_codes,
    variables,
)
from qfuse.quantization.observer_groups import ObserverGroup, find_observer_groups
from qfuse.quantization.regions import ON_INPUT, Regions
from qfuse.recipe import Recipe

KEPT = "the recipe keeps it in float"
WIDE_PRODUCT = "a product of two 16-bit activations is no faster in integers than in float"


class Use(enum.Enum):
    """How a node wants one of its operands."""

    NEEDS = "as codes, even if that takes a step to quantize it"
    PREFERS = "as codes, if an int8 operator can write them"
    TAKES = "in whichever form it has"
    FLOAT = "unquantized"


@dataclass(frozen=True)
class Placement:
    """`modes` has the layers that get int8 weights: "static", or "per_token" for their input.

    `readers` has each value that is quantized, with the operands (node, index) that read it so.
    `inner` lists the int8 layers with a residual, and `reasons` says why a node stays in float.
    `lineage` has the values that come from int8 operators. A `wide` model is meant for inputs
    beyond calibration's, for which 8 bits leave no room.
    """

    modes: dict[Node, str]
    integer: set[Node]
    readers: dict[Value, list[tuple[Node, int]]]
    groups: list[ObserverGroup]
    inner: list[Node]
    reasons: dict[Node, str]
    lineage: set[Value]
    wide: bool


def place(
    graph: Graph, recipe: Recipe, refused: Mapping[Value | Node, str] | None = None
) -> Placement:
    """`refused` says why some values can have no range, and some layers no int8 weight."""
    return _Placer(graph, recipe, refused or {}).placement()


def _follows(node: Node) -> bool:
    """Whether the node costs nothing that codes would save, and so does as its users want."""
    operator = node.operator
    copies = operator.kind is Kind.COPY and operator.shares_scale and not operator.is_spatial
    return operator.is_view or copies


class _Placer:
    """Three sweeps: forward for the operators, backward for their wishes, forward for values."""

    def __init__(self, graph: Graph, recipe: Recipe, refused: Mapping[Value | Node, str]) -> None:
        self.graph, self.recipe, self.refused = graph, recipe, refused
        self.regions = Regions(graph, recipe)
        self.nodes = list(graph.walk())
        self.modes: dict[Node, str] = {}
        self.reasons: dict[Node, str] = {}
        self.integer: set[Node] = set()
        # Values that come from int8 operators, or from inputs that are worth quantizing.
        self.coded_lineage = self._quantizable_inputs()
        # For the links of a chain of functions of one value: that value.
        self.roots: dict[Value, Value] = {}
        self.uses: dict[Value, dict[tuple[Node, int], set[Use]]] = defaultdict(dict)
        self.readers: dict[Value, list[tuple[Node, int]]] = {}

    def placement(self) -> Placement:
        for node in self.nodes:
            self._choose_precision(node)
        blocks = list(self.graph.body.blocks())
        for block in blocks:
            for node in (block.end, *reversed(block.nodes)):
                self._record_uses(node)
            for value in (*block.params, *(v for node in block.nodes for v in node.outputs)):
                self._choose_form(value)
        inner = [n for n in self.modes if n.operator.is_layer and n.operand("residual")]
        groups = find_observer_groups(self.readers)
        return Placement(
            self.modes, self.integer, self.readers, groups, inner, self.reasons,
            self.coded_lineage, self.regions.scores_anomalies,
        )  # fmt: skip

    def _quantizable_inputs(self) -> set[Value]:
        """A loop's parameters are left out: rounding would build up, and counters must count."""
        branches = [block for node in self.nodes if node.op == "if" for block in node.blocks]
        params = {value for block in (self.graph.body, *branches) for value in block.params}
        opaque = [v for n in self.nodes if n.op in ("torch", "while") for v in variables(n)]
        looped = [v for n in self.nodes if n.op == "while" for v in n.blocks[1].params]
        flow = self.regions.flow
        return params - flow.before(opaque) - flow.after(looped) - self.regions.floats.keys()

    def _choose_precision(self, node: Node) -> None:
        if node.operator.is_control or not node.output.is_float:
            return
        if reason := self._objection(node):
            self.reasons[node] = reason
        elif node.operator.has_weight or node.operator.kind is Kind.PRODUCT or is_light(node):
            per_token = node in self.regions.per_token
            if node.operator.has_weight:
                self.modes[node] = "per_token" if per_token else "static"
            if not per_token and (node.operator.is_layer or not node.operator.has_weight):
                self.integer.add(node)
                self.coded_lineage.add(node.output)
            roots = {self.roots.get(value, value) for value in variables(node)}
            if is_pointwise(node) and len(roots) == 1:
                self.roots[node.output] = roots.pop()
        elif passes_codes(node) and self.coded_lineage & set(node.operands):
            self.coded_lineage.add(node.output)

    def _objection(self, node: Node) -> str | None:
        """Why an operator that could run in int8 does not."""
        if not node.operator.is_view and self.recipe.settings(node).keep_float:
            return KEPT
        needed: list[Value] = []
        if node.operator.has_weight:
            weight = node.operand("weight")
            if weight is None or weight.data is None:
                return "its weight is computed while the model runs"
            if node in self.regions.layers:
                return self.regions.layers[node]
            if node.operator.is_layer and node not in self.regions.per_token:
                needed = [node["x"]]
        elif node.operator.kind is Kind.PRODUCT:
            if node in self.regions.attention:
                return "part of an attention, whose weights are too small for 8 bits"
            if self.recipe.settings(node).activation_bits == 16:
                return WIDE_PRODUCT
            needed = node.operands
        elif is_light(node) or passes_codes(node):
            reason = self.regions.floats.get(node.output)
            # To move an input's codes loses no more than to quantize it after the move.
            if reason and not (reason == ON_INPUT and node.operator.shares_scale):
                return reason
            needed = [value for value in node.operands if value in self.coded_lineage]
            if is_light(node) and not needed:
                return "it stands among float steps, so quantizing would only add a step and error"
        items: list[Value | Node] = [*needed, node]
        return next((self.refused[item] for item in items if item in self.refused), None)

    def _wishes(self, value: Value) -> set[Use]:
        return set().union(*self.uses[value].values())

    def _record_uses(self, node: Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_float and value.data is None:
                self.uses[value][node, index] = self._use(node, index, value)

    def _use(self, node: Node, index: int, value: Value) -> set[Use]:
        if node.operator.is_control or not node.operator.takes_codes(index):
            return {Use.FLOAT}
        if (
            _follows(node)
            and self.reasons.get(node) != KEPT
            and (node.op != "pad" or node not in self.reasons)
        ):
            return self._wishes(node.output)
        if node in self.refused and self._is_joined_for_codes(value):
            return {Use.TAKES}
        if node in self.reasons or self.modes.get(node) == "per_token":
            return {Use.FLOAT}
        if passes_codes(node):
            wishes = self._wishes(node.output)
            if value in self.refused:
                return {Use.FLOAT}
            if Use.NEEDS in wishes and Use.FLOAT not in wishes:
                return {Use.NEEDS}
            if node.op != "cat":
                return {Use.PREFERS}
            return {Use.NEEDS if wishes == {Use.PREFERS} else Use.FLOAT}
        if node not in self.integer:
            return {Use.FLOAT if value in self.regions.floats else Use.TAKES}
        if node.operator.is_layer and node.operator.operand_name(index) != "x":
            return {Use.FLOAT if value in self.regions.floats else Use.PREFERS}
        if value in self.roots and node.output in self.roots:
            return set()  # The chain becomes one table, so its links are never stored.
        return {Use.NEEDS if not is_light(node) or value in self.coded_lineage else Use.TAKES}

    def _is_joined_for_codes(self, value: Value) -> bool:
        """Whether it is a concatenation that an int8 layer reads.

        To join floats for one other reader would turn every part into floats for all of its own.
        """
        joined = value.producer is not None and value.producer.op == "cat"
        return joined and any(self.modes.get(user) == "static" for user in value.users)

    def _choose_form(self, value: Value) -> None:
        uses = {use: wishes for use, wishes in reversed(self.uses[value].items()) if wishes}
        if self._is_written_as_codes(value):
            self.readers[value] = list(uses)
            return
        needy = [
            use
            for use, wishes in uses.items()
            if Use.NEEDS in wishes and not wishes & {Use.FLOAT, Use.TAKES}
        ]
        # Followers alone do not call for codes: their own outputs, often smaller, are quantized.
        if any(not _follows(node) for node, _ in needy):
            self.readers[value] = needy

    def _is_written_as_codes(self, value: Value) -> bool:
        node, wishes = value.producer, self._wishes(value)
        if node is None or not value.is_float or node.operator.scales is Scales.NONE:
            return False
        reads_codes = any((node, i) in self.readers.get(v, ()) for i, v in enumerate(node.operands))
        if node.operator.shares_scale:
            return reads_codes
        if Use.FLOAT in wishes or value in self.refused:
            return False
        if node in self.integer or (node.op == "cat" and reads_codes):
            return Use.NEEDS in wishes or Use.PREFERS in wishes
        return Use.NEEDS in wishes and Use.TAKES not in wishes and node not in self.modes
