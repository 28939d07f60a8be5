"""Gives a decoder's attention a cache of float16 where calibration samples show no harm.

A whole pass then rounds its keys and values too, so that it keeps the bits of generation.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Node, Value
from qfuse.quantization.accuracy.attention import (
    CAUSAL,
    attentions_of,
    changed_db,
    decoding_attentions,
    sample_length,
)
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece
from qfuse.runtime.generation.signature import token_input

# The next layer rounds attention's result to 8 bits, whose error is some thirty times as large.
LEAST_DB = 55
# Other inputs may give keys and values 64 times as large before float16 overflows.
LARGEST = 1024
# The longest samples are tried, until they have so many tokens.
TOKENS = 1024

COMPACT = "a decoder's attention runs in float, on keys and values that are rounded to float16"
WIDE = f"{CAUSAL}; its cache holds float32, since float16 would lose accuracy or could overflow"


def compact_caches(
    plan: CalibrationPlan, qdq: Graph, pieces: Sequence[Piece], threads: int | None
) -> None:
    """Marks the attentions of `qdq`, which has those of the plan's float graph in their order."""
    graph = plan.graph
    if not _may_generate(graph):
        return
    ids = graph.body.params.index(token_input(graph))
    pieces = sorted(pieces, key=sample_length, reverse=True)
    counts = np.cumsum([piece.arrays[ids].size for piece in pieces])
    tried = [piece.arrays for piece in pieces[: np.searchsorted(counts, TOKENS) + 1]]
    decoding = decoding_attentions(graph, pieces[0]).intersection(graph.body.nodes)
    run = Lockstep(graph, tried, threads, spills=True)
    for node, twin in zip(attentions_of(graph), attentions_of(qdq), strict=True):
        settings = plan.recipe.settings(node)
        is_settled = twin.attrs["bits"] or settings.keep_float or settings.activation_bits == 16
        if node in decoding and not is_settled:
            run.run_up_to(node)
            twin.attrs["compact"] = all(_is_harmless(node, known, threads) for known in run.known)
            twin.reason = COMPACT if twin.attrs["compact"] else WIDE


def _may_generate(graph: Graph) -> bool:
    """Whether it takes tokens, and gives a logit for each row of a table."""
    try:
        token_input(graph)
    except QfuseError:
        return False
    rows = {node["weight"].shape[0] for node in graph.body.nodes if node.op == "embedding"}
    return not graph.state and any(y.rank == 3 and y.shape[2] in rows for y in graph.outputs)


def _is_harmless(attention: Node, known: Mapping[Value, Array], threads: int | None) -> bool:
    stored = (np.asarray(known.get(value, value.data)) for value in attention.operands[1:3])
    fits = all(np.abs(array).max(initial=0) <= LARGEST for array in stored)
    return fits and changed_db(attention, known, threads, compact=True) >= LEAST_DB
