"""Cuts the last layer, and the tables that are tied to it, into common and rare tokens.

A row's error counts about as often as its token occurs, so rare tokens' rows can do with 4 bits.
Tokenizers number their tokens roughly by frequency, which lets one cut part them.
"""

from collections.abc import Sequence

import numpy as np

from qfuse.ir import Array, Node, Source, Value, constant
from qfuse.ops.graph_builder import GraphBuilder
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece
from qfuse.quantization.language.tokens import real_tokens

# The first of so many parts of the vocabulary is common, if it has this share of the tokens.
PARTS, COMMON_SHARE = 3, 0.8
# Fewer weights than this are not worth the further steps.
FEWEST_WEIGHTS = 2**20
_WHOLE_PANELS = 64


def common_tokens(plan: CalibrationPlan, pieces: Sequence[Piece], threads: int | None) -> int:
    """How many of the first tokens are common, or 0 if the others are not rare."""
    head = plan.layers[-1]
    weight = np.asarray(head["weight"].data)
    count = len(weight) // PARTS // _WHOLE_PANELS * _WHOLE_PANELS
    can_be_cut = set(head.operands) <= set(map(head.operand, ("x", "weight", "bias")))
    if weight[count:].size < FEWEST_WEIGHTS or not can_be_cut:
        return 0
    tables = (node for node in plan.graph.body.nodes if node.op == "embedding")
    table = next(node for node in tables if node["weight"].shape[0] == len(weight))
    run = Lockstep(plan.graph, [piece.arrays for piece in pieces], threads)
    run.run_up_to(table)
    seen = []
    for piece, known in zip(pieces, run.known, strict=True):
        ids = np.asarray(known.get(table["ids"], table["ids"].data))
        real = real_tokens(plan.graph, piece.arrays, table.output)
        seen.append(ids.ravel() if real is None else ids[real])
    ids = np.concatenate(seen)
    return count if np.count_nonzero(ids < count) > COMMON_SHARE * len(ids) else 0


def split_vocabulary(plan: CalibrationPlan, count: int) -> CalibrationPlan:
    """The plan of an equal graph, whose last layers give `count` logits and then the rest."""
    head, copies = plan.layers[-1], dict[Value, Value]()
    graph, weight = plan.graph.copy(copies), np.asarray(head["weight"].data)
    halves = weight[:count], weight[count:]
    for original in (*(table for table, layer in plan.tied.items() if layer is head), head):
        node, b = copies[original.output].producer, GraphBuilder()
        assert node is not None
        whole = (_logits if original is head else _rows)(b, node, halves)
        whole.name = node.output.name
        for made in b.nodes:
            made.sources = node.sources if made.op == node.op else (Source(made.op, node.module),)
        graph.body.insert_before(node, *b.nodes)
        node.output.replace_with(whole)
        graph.body.remove(node)
    return CalibrationPlan(graph, plan.recipe)


def _logits(b: GraphBuilder, head: Node, halves: Sequence[Array]) -> Value:
    bias, name = head.operand("bias"), head["weight"].name
    biases = (
        map(constant, np.split(np.asarray(bias.data), [len(halves[0])])) if bias else [None] * 2
    )
    parts = [
        b.op("linear", head["x"], constant(half, name=name), own, **head.attrs)
        for half, own in zip(halves, biases, strict=True)
    ]
    return b.cat(parts, head.output.rank - 1)


def _rows(b: GraphBuilder, table: Node, halves: Sequence[Array]) -> Value:
    """Each half gets the id that it has nearest. One that neither has is still out of range."""
    ids, count = table["ids"], len(halves[0])
    first_rare, last_common = b.cast(count, "int64"), b.cast(count - 1, "int64")
    rare_ids = b.op("add", b.op("maximum", ids, first_rare), b.cast(-count, "int64"))
    common, rare = (
        b.op("embedding", constant(half, name=table["weight"].name), own)
        for half, own in zip(halves, (b.op("minimum", ids, last_common), rare_ids), strict=True)
    )
    return b.op("where", common, rare, b.unsqueeze(b.op("lt", ids, first_rare), ids.rank))
