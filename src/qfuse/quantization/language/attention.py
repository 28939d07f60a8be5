"""Moves an encoder's attention to integers where its own result shows no harm."""

from collections.abc import Sequence

from qfuse.ir import Graph
from qfuse.quantization.accuracy.attention import (
    CAUSAL,
    LOSSY,
    SHORT,
    attentions_of,
    changed_db,
    decoding_attentions,
    is_short,
    ruled_bits,
    sample_length,
)
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece

# The next layer rounds attention's result to 8 bits, and so to about 40 dB.
LEAST_DB = 43


def choose_attention_bits(
    plan: CalibrationPlan, qdq: Graph, pieces: Sequence[Piece], threads: int | None
) -> None:
    """Marks the attentions of `qdq`, which has those of the plan's float graph in their order."""
    graph, recipe = plan.graph, plan.recipe
    decoding = decoding_attentions(graph, max(pieces, key=sample_length))
    run = Lockstep(graph, [piece.arrays for piece in pieces], threads, spills=True)
    for node, twin in zip(attentions_of(graph), attentions_of(qdq), strict=True):
        if recipe.settings(node).keep_float:
            continue
        if node in decoding:
            twin.reason = CAUSAL
        elif bits := ruled_bits(recipe, node):
            twin.attrs["bits"] = bits
        elif is_short(graph, node, pieces):
            twin.reason = SHORT
        else:
            run.run_up_to(node)
            for bits in (16, 8):
                least = min(changed_db(node, known, threads, bits=bits) for known in run.known)
                if least < LEAST_DB:
                    break
                twin.attrs["bits"] = bits
            twin.reason = twin.reason if twin.attrs["bits"] else LOSSY
