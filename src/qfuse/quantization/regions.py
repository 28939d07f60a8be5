"""Finds, from a graph's structure alone, the values that 8 bits with a fixed range would ruin."""

from collections.abc import Iterator

import numpy as np

from qfuse.ir import Graph, Kind, Node, Value
from qfuse.ir.sizes import count
from qfuse.ops import Scales
from qfuse.passes.flow import Flow
from qfuse.passes.kinds import (
    MASK_LEVEL,
    activation,
    behind_reshapes,
    behind_views,
    is_cheap,
    variables,
)
from qfuse.recipe import Recipe

STREAM = "part of a transformer's residual stream, whose outliers no fixed range holds"
MASK = "it carries a mask, which must not set a range"
UNNEEDED = "no int8 layer reads its result, so quantizing would only add error"
ON_INPUT = "it carries the model's input, which only a layer with weights gains from rounding"
SHORT = "it mixes a few neighbouring tokens, whose outliers no fixed range holds, at little cost"
STEM = "a language model is quantized layer by layer, without the range that it would need"
STATE = "it is state, whose rounding would build up from call to call"
_LOGARITHMS = {"log", "log2", "log10", "log1p"}
_PERIODIC = {"sin", "cos"}
# Steep near zero, or periodic: a step of a wide range can be a whole turn.
_STEEP = {"log", "sqrt", "rsqrt", *_PERIODIC}
# A layer with no more inputs than this reads positions or times, and costs little in float.
_COORDINATES = 4
_STEM_SHARE = 0.02


class Regions:
    """`floats` says why a value stays in float, and `layers` why a layer with weights does.

    `per_token` lists the transformer-like linears. A model that `scores_anomalies` gives a
    distance, or measures what it changes of its input. It is meant for unusual inputs.
    """

    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self.flow = flow = Flow(graph)
        nodes = list(graph.walk())
        stream = flow.around(
            value
            for node in nodes
            if node.op in ("layer_norm", "attention")
            for value in (*variables(node), node.output)
        )
        self.per_token: set[Node] = set()
        for node in nodes:
            if node.op == "linear" and _takes_rows(node, stream, recipe):
                self.per_token.add(node)
                if node.output not in stream and _is_in_transformer(node, stream):
                    stream |= flow.around([node.output])
        self.floats: dict[Value, str] = dict.fromkeys(stream, STREAM)
        self.layers = {layer: _feeds(name) for layer, name in _sensitive_layers(nodes, flow)}
        self.layers |= dict.fromkeys(_stem(graph), STEM)
        if not any(value.is_float for value in graph.inputs):
            self.layers |= {n: SHORT for n in nodes if _is_short_filter(n) and n["x"] in stream}
        for node in nodes:
            if node in self.layers:
                seeds, why = [node["x"]], self.layers[node]
            else:
                seeds, why = _exact_operands(node), _feeds(activation(node) or node.op)
            self.floats.update(dict.fromkeys(flow.before(seeds) - stream, why))
        self.floats.update(dict.fromkeys(flow.after(n.output for n in nodes if _masks(n)), MASK))
        self.attention = {m for n in nodes if n.op == "softmax" for m in self._products_around(n)}
        on_inputs, added_to = _carrying_inputs(graph)
        self.scores_anomalies = any(map(_is_magnitude, added_to)) or any(
            map(_is_distance, graph.outputs)
        )
        for param, result in graph.carried:
            self.floats |= dict.fromkeys(flow.after([param]) & flow.upstream([result]), STATE)
        # Arithmetic is all there is to quantize in a model without layers.
        if any(node.operator.macs or node.operator.has_weight for node in nodes):
            unneeded = {v for n in nodes for v in n.outputs} - self._needed(nodes, recipe)
            self.floats = dict.fromkeys(unneeded, UNNEEDED) | self.floats
            self.floats = dict.fromkeys(on_inputs, ON_INPUT) | self.floats
        else:
            wanted = flow.before(value for node in nodes for value in _wanted_in_float(node))
            self.floats = dict.fromkeys(wanted, UNNEEDED) | self.floats

    def _needed(self, nodes: list[Node], recipe: Recipe) -> set[Value]:
        """The values from which cheap operators lead to a sum of products in integers."""
        floats = {*self.layers, *self.attention}
        heavy = [n for n in nodes if n.operator.is_layer or n.operator.kind is Kind.PRODUCT]
        integer = [n for n in heavy if n not in floats and not recipe.settings(n).keep_float]
        return self.flow.upstream(
            value for n in integer for value in ([n["x"]] if n.operator.is_layer else n.operands)
        )

    def _products_around(self, softmax: Node) -> list[Node]:
        """The matrix products of an attention that no rule could fuse."""
        scores = [value.producer for value in self.flow.before(softmax.operands)]
        mixes = [user for value in self.flow.after(softmax.outputs) for user in value.users]
        sides = [
            [n for n in side if n and n.operator.kind is Kind.PRODUCT] for side in (scores, mixes)
        ]
        return sides[0] + sides[1] if all(sides) else []


def _carrying_inputs(graph: Graph) -> tuple[set[Value], set[Value]]:
    """The values that hold an input at full strength, and those of them with a layer's result.

    An activation after such a sum ends the trail: that is a residual block, not a correction.
    """
    carrying, mixed = set(graph.inputs), set[Value]()
    for node in graph.walk():
        if node.op == "if":
            pairs = [zip(node.operands[1:], block.params, strict=True) for block in node.blocks]
            carrying |= {param for pair in pairs for given, param in pair if given in carrying}
        operator, operands = node.operator, variables(node)
        passes = is_cheap(node) or operator.shares_scale or operator.kind is Kind.COPY
        if passes and operands and carrying.issuperset(operands):
            carrying.add(node.output)
            mixed |= set() if mixed.isdisjoint(operands) else {node.output}
        elif activation(node) in (None, "abs") and not node.attrs.get("clamp"):
            added = operands if node.op in ("add", "cat") else []
            if operator.is_layer and node.operand("residual"):
                added = [node["residual"]]
            if not carrying.isdisjoint(added):
                carrying.add(node.output)
                mixed |= set() if node.op == "cat" else {node.output}
    return carrying, mixed


def _is_magnitude(value: Value) -> bool:
    """Whether the value is a square or an absolute value."""
    node = value.producer
    assert node is not None
    return activation(node) == "abs" or (node.op == "mul" and node["a"] is node["b"])


def _is_quadratic_form(node: Node) -> bool:
    """Whether the node multiplies a value by itself or by a linear map of it."""
    operands = [behind_reshapes(value) for value in variables(node)]
    if len(operands) != 2 or not (node.op == "mul" or node.operator.kind is Kind.PRODUCT):
        return False
    # A product with more than one result for a pair of rows compares different rows.
    if node.op != "mul" and any(size != 1 for size in node.output.shape[-2:]):
        return False
    a, b = operands
    return a is b or _is_linear_map(a, b) or _is_linear_map(b, a)


def _is_linear_map(value: Value, of: Value) -> bool:
    node = value.producer
    if node is None or node.op != "linear" or activation(node):
        return False
    return behind_reshapes(node["x"]) is of


def _is_distance(output: Value) -> bool:
    """Whether the output is a function of the sum or the largest of some magnitudes.

    One such term makes a distance of a sum of scores, as in a likelihood with a prior.
    """
    pending, seen = [(output, False)], set[tuple[Value, bool]]()
    while pending:
        value, reduced = step = pending.pop()
        if step in seen or not (node := value.producer):
            continue
        seen.add(step)
        kind, operands = node.operator.kind, set(variables(node))
        if _is_quadratic_form(node) and (reduced or kind is Kind.PRODUCT):
            return True
        if len(operands) == 1 and reduced and _is_magnitude(value):
            return True
        reduces = kind in (Kind.AVERAGE, Kind.EXTREME)
        passes = reduces or is_cheap(node) or node.operator.is_view
        if passes and (len(operands) == 1 or node.op == "add"):
            pending += [(operand, reduced or reduces) for operand in operands]
    return False


def _takes_rows(linear: Node, stream: set[Value], recipe: Recipe) -> bool:
    settings = recipe.settings(linear)
    if settings.activation_bits == 16:
        return False
    if settings.per_token != "auto":
        return settings.per_token
    return _is_in_transformer(linear, stream)


def _is_in_transformer(linear: Node, stream: set[Value]) -> bool:
    x = linear["x"]
    source = behind_views(x).producer
    after_gelu = source is not None and source.op == "linear" and "gelu" in str(activation(source))
    return x in stream or after_gelu or _reaches_attention(linear.output)


def _reaches_attention(value: Value) -> bool:
    return any(
        user.op == "attention" or (user.operator.shares_scale and _reaches_attention(user.output))
        for user in value.users
    )


def _stem(graph: Graph) -> list[Node]:
    """The few convolutions through which a language model hears or sees."""
    weighted = [n for n in graph.body.nodes if n.operator.has_weight and n.operand("weight")]
    sizes = {n: data.size for n in weighted if (data := n["weight"].data) is not None}
    convs = [node for node in sizes if node.op == "conv"]
    tables = {node["weight"].shape[:1] for node in sizes if node.op == "embedding"}
    gives_logits = any(y.shape[2:] in tables for y in graph.outputs)
    are_few = sum(sizes[node] for node in convs) <= _STEM_SHARE * sum(sizes.values())
    return convs if gives_logits and are_few else []


def _is_short_filter(node: Node) -> bool:
    """Whether it is a depthwise convolution over one axis."""
    return node.op == "conv" and node["weight"].shape[1:-1] == (1,)


def _feeds(function: str) -> str:
    return f"it feeds {function}, which would magnify its rounding"


def _sensitive_layers(nodes: list[Node], flow: Flow) -> Iterator[tuple[Node, str]]:
    """Layers whose inputs must not be rounded, each with the function that is the cause."""
    angles = flow.before(n.output for n in nodes if activation(n) in _PERIODIC)
    for layer in (node for node in nodes if node.operator.is_layer):
        weight = layer["weight"].data
        if _ends_in_logarithm(layer):
            yield layer, "log"
        elif layer.output in angles and weight is not None and weight[0].size <= _COORDINATES:
            yield layer, "sin or cos"


def _ends_in_logarithm(layer: Node) -> bool:
    """As a filter bank does, whose smallest inputs then matter as much as its largest."""
    users = {user.op for user in layer.output.users}
    only_logarithms = bool(users) and users <= _LOGARITHMS
    return activation(layer) == "log" or (activation(layer) is None and only_logarithms)


def _wanted_in_float(node: Node) -> list[Value]:
    """What a float kernel reads, or a sum over whole axes, which would read its codes only once."""
    operator = node.operator
    if operator.kind is Kind.AVERAGE:
        has_windows = operator.is_spatial and set(node.output.shape[2:]) != {1}
        shrinks = count(node.output.shape) != count(node["x"].shape)
        return [node.output] if shrinks and not has_windows else []
    return variables(node) if operator.scales is Scales.NONE and not operator.is_control else []


def _exact_operands(node: Node) -> list[Value]:
    if node.operator.kind is Kind.DECISION or node.op == "softmax":
        return variables(node)
    if is_cheap(node) and node.op != "div" and activation(node) in _STEEP:
        return [node.output]
    return [node["b"]] if node.op == "div" else []


def _masks(node: Node) -> bool:
    """Whether the node brings in a constant that stands for minus infinity."""
    if node.op == "pad":
        return bool(node.attrs["value"] <= MASK_LEVEL or node.attrs["value"] == np.inf)
    constants = [node.operand("residual")] if node.operator.is_layer else []
    if node.op in ("add", "mul") or node.operator.kind is Kind.COPY or node.operator.shares_scale:
        constants = list(node.inputs)
    arrays = [v.data for v in constants if v is not None and v.is_float and v.data is not None]
    return any(a.size and (a.min() <= MASK_LEVEL or a.max() == np.inf) for a in arrays)


def mask_inputs(graph: Graph) -> set[int]:
    """The inputs that end up in a softmax or an attention's mask, where -inf has a meaning."""
    masks = [
        node.operand("x" if node.op == "softmax" else "mask")
        for node in graph.walk()
        if node.op in ("softmax", "attention")
    ]
    reached = Flow(graph).before(filter(None, masks))
    return {index for index, param in enumerate(graph.body.params) if param in reached}
