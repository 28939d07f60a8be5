"""Moves an imported graph's quantize/dequantize pairs to where fusion and lowering want them.

No value changes: rounding is monotonic, and rounding twice to one grid is rounding once.
"""

import numpy as np

from qfuse.ir import Block, Graph, Match, Node, Op, QuantParams, Refusal, Rule, Value, rewrite
from qfuse.ops import build, quant_of, rebuild
from qfuse.ops.codes import dequantize, quantize
from qfuse.passes import journal
from qfuse.passes.rules.common import takes_clamp


def arrange(graph: Graph) -> None:
    for node in graph.walk():
        node.sources = tuple(source for source in node.sources if source.op != "snap")
    _spread(graph.body, {})
    refusals = rewrite(graph.body, [_ROUND_ONCE, _CLAMP_FIRST])
    journal.record_refusals(
        graph,
        [
            Refusal(rule, [nodes[0], nodes[-1]], _in_users_terms(reason, nodes))
            for rule, nodes, reason in refusals
            if rule == _CLAMP_FIRST.name and nodes[-1].sources and nodes[0].op != "clamp"
        ],
    )


def _in_users_terms(reason: str, nodes: list[Node]) -> str:
    """The matcher names the `dequantize` whose output escapes, which the user never wrote."""
    _, escapes, how = reason.partition(" is also ")
    return f"the output of {nodes[0].name} is also {how}" if escapes else reason


def _pair(x: Value, quant: QuantParams | None) -> tuple[Node, Node]:
    codes = build("quantize", x, quant=quant)
    return codes, build("dequantize", codes.output)


def _keeps_grid(clamp: Node, quant: QuantParams) -> bool:
    """Whether each bound is on the grid, as a ReLU's zero always is, or beyond its own end."""
    bounds = np.asarray(clamp.attrs["clamp"], np.float32)
    low, high = dequantize(np.array([0, 255], np.uint8), quant)
    inside = np.array([max(bounds[0], low), min(bounds[1], high)])
    return bool((dequantize(quantize(inside, quant), quant) == inside).all())


def _spread(block: Block, grids: dict[Value, QuantParams]) -> None:
    """Marks with a pair the floats that are on a grid anyway: after a ReLU, or a block's edge."""

    def mark(value: Value, quant: QuantParams | None) -> None:
        if quant is not None and value.users:
            users, pair = list(value.users), _pair(value, quant)
            block.insert_after(value, *pair)
            value.replace_with(pair[1].output, only=users)
            grids[pair[1].output] = quant

    nodes = list(block.nodes)
    for param in block.params:
        mark(param, grids.get(param))
    for node in nodes:
        given = grids.get(node.operands[0]) if node.operands else None
        if node.op == "dequantize" and (quant := quant_of(node.operands[0])):
            grids[node.output] = quant
        elif node.operator.shares_scale and node.op != "pad" and given:
            grids[node.output] = given
        elif node.op == "clamp" and given and _keeps_grid(node, given):
            mark(node.output, given)
        elif node.blocks:
            for output, quant in zip(node.outputs, _spread_inside(node, grids), strict=True):
                mark(output, quant)


def _spread_inside(node: Node, grids: dict[Value, QuantParams]) -> list[QuantParams | None]:
    """The grid of each output, if every way through the blocks ends on the same one."""
    operands = [grids.get(value) for value in node.operands[node.op == "if" :]]
    if node.op == "while":
        # What the loop carries keeps its grid only if the body ends on it, whatever came in.
        ends: dict[Value, QuantParams] = {}
        _spread(body := node.blocks[1].copy(), ends)
        body_ends = [ends.get(value) for value in body.results]
        operands[: len(body_ends)] = map(_agreed, operands, body_ends)
    for block in node.blocks:
        grids.update({p: quant for p, quant in zip(block.params, operands, strict=True) if quant})
        _spread(block, grids)
    if node.op == "while":
        return operands[: len(node.outputs)]
    return list(map(_agreed, *([grids.get(v) for v in block.results] for block in node.blocks)))


def _agreed(first: QuantParams | None, second: QuantParams | None) -> QuantParams | None:
    return first if first == second else None


def _clamp_first(match: Match) -> Value:
    clamped = rebuild(match.root, x=match["host"], sources=match.root.sources)
    return _pair(clamped.output, quant_of(match["codes"]))[1].output


def _is_off_grid(match: Match) -> str | None:
    quant = quant_of(match["codes"])
    assert quant is not None
    users = match.root.output.users
    rounded_again = all(user.op == "quantize" and user.output.quant == quant for user in users)
    return None if rounded_again or _keeps_grid(match.root, quant) else "its bounds are not codes"


_CLAMP_FIRST = Rule(
    "clamp before rounding",
    Op(
        "clamp",
        Op("dequantize", Op("quantize", Op(takes_clamp, name="host"), name="codes")),
    ),
    _clamp_first,
    _is_off_grid,
)
_ROUND_ONCE = Rule(
    "rounding twice",
    Op("quantize", Op("dequantize", "codes")),
    lambda match: match["codes"],
    lambda match: None if match["codes"].quant == match.root.output.quant else "the grids differ",
    shared=True,
)
