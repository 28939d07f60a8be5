"""Moves an encoder's attention to integers where its own result shows no harm."""

from collections.abc import Sequence

from qfuse.ir import Graph
from qfuse.quantization.accuracy.attention import (
    LOSSY,
    attentions_of,
    changed_db,
    mark_attentions,
    triage,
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
    chosen, reasons, open_ = triage(plan.graph, plan.recipe, pieces)
    nodes = attentions_of(plan.graph)
    run = Lockstep(plan.graph, [piece.arrays for piece in pieces], threads, spills=True)
    for place in open_:
        run.run_up_to(nodes[place])
        for bits in (16, 8):
            if min(changed_db(nodes[place], k, threads, bits=bits) for k in run.known) < LEAST_DB:
                break
            chosen[place] = bits
    mark_attentions(qdq, chosen, reasons | {i: LOSSY for i in open_ if i not in chosen})
