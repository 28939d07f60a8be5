"""Puts `observe` nodes in a float graph."""

from collections.abc import Mapping
from typing import Any

from qfuse.ir import Block, Graph, Node, Value, constant
from qfuse.ops import build, rebuild
from qfuse.ops.epilogue import EPILOGUE
from qfuse.passes.kinds import channel_axis


def insert_observers(graph: Graph, groups: Mapping[Any, int]) -> Graph:
    """A copy that shows each given value to its numbered group.

    A node stands for its result before the residual is added.
    """
    value_map: dict[Value, Value] = {}
    observed = graph.copy(value_map)
    values = {value_map[key]: group for key, group in groups.items() if isinstance(key, Value)}
    inner = {value_map[key.output]: group for key, group in groups.items() if isinstance(key, Node)}
    for block in observed.body.blocks():
        nodes = [_observe(param, values[param]) for param in block.params if param in values]
        for node in block.nodes:
            group = inner.get(node.output) if node.outputs else None
            apart = group is not None and bool(node.attrs["activation"] or node.operand("gain"))
            nodes += _split(node, inner[node.output]) if apart else [node]
            nodes += [_observe(value, values[value]) for value in node.outputs if value in values]
            if group is not None and not apart:
                # Subtracting the residual again leaves out of the range what a clamp erases.
                own = build("add", node.output, node.operand("residual"), weights=(1, -1))
                nodes += [own, build("observe", own.output, site=group)]
        block.nodes = nodes
        _observe_constants(block, values)
    return observed


def _observe(value: Value, group: int) -> Node:
    node = build("observe", value, site=group)
    value.replace_with(node.output)
    return node


def _observe_constants(block: Block, values: Mapping[Value, int]) -> None:
    for user in list(block.nodes):
        for value in dict.fromkeys(user.operands):
            if value.data is not None and value in values:
                node = build("observe", value, site=values[value])
                value.replace_with(node.output, only=[user])
                block.insert_before(user, node)


def _split(node: Node, group: int) -> list[Node]:
    """The layer, an observer and the rest of its epilogue, which ends in the same value."""
    residual, gain, slope = map(node.operand, ("residual", "gain", "slope"))
    nodes = [rebuild(node, residual=None, gain=None, slope=None, sources=node.sources, **EPILOGUE)]
    nodes.append(build("observe", nodes[0].output, site=group))
    epilogue = {key: node.attrs[key] for key in EPILOGUE}
    nodes.append(build("add", nodes[1].output, residual, **({} if slope else epilogue)))
    spatial = node.output.rank - 1 - channel_axis(node, node.output)
    for op, factors, attrs in (("prelu", slope, {"clamp": epilogue["clamp"]}), ("mul", gain, {})):
        if factors is not None and factors.data is not None:
            per_channel = constant(factors.data.reshape(-1, *[1] * spatial))
            nodes.append(build(op, nodes[-1].output, per_channel, **attrs))
    nodes[-1].outputs, node.output.producer = node.outputs, nodes[-1]
    node.detach()
    return nodes
