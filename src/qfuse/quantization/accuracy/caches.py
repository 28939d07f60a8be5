"""Gives a decoder's attention a cache of float16 where a calibration sample shows no harm.

A whole pass then rounds its keys and values too, so that it keeps the bits of generation.
"""

from collections.abc import Mapping

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Block, Graph, Node, Value
from qfuse.ops import build
from qfuse.passes import journal
from qfuse.quantization.accuracy.attention import attentions_of, decoding_attentions
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece
from qfuse.runtime.executor import Executor
from qfuse.runtime.generation.step import token_input

# The next layer rounds attention's result to 8 bits, whose error is some thirty times as large.
LEAST_DB = 55
# Other inputs may give keys and values 64 times as large before float16 overflows.
LARGEST = 1024


def compact_caches(plan: CalibrationPlan, qdq: Graph, piece: Piece, threads: int | None) -> None:
    """Marks the attentions of `qdq`, which has those of the plan's float graph in their order."""
    graph = plan.graph
    if not _takes_tokens(graph):
        return
    decoding = decoding_attentions(graph, piece).intersection(graph.body.nodes)
    run, lossy = Lockstep(graph, [piece.arrays], threads, spills=True), []
    for node, twin in zip(attentions_of(graph), attentions_of(qdq), strict=True):
        settings = plan.recipe.settings(node)
        if node in decoding and not settings.keep_float and settings.activation_bits != 16:
            run.run_up_to(node)
            twin.attrs["compact"] = _is_harmless(node, run.known[0], threads)
            lossy += [] if twin.attrs["compact"] else [node.name]
    if lossy:
        names = ", ".join(lossy)
        journal.note(qdq, f"The caches of {names} hold float32, since float16 would not do.")


def _takes_tokens(graph: Graph) -> bool:
    try:
        return bool(token_input(graph)) and not graph.state
    except QfuseError:
        return False


def _is_harmless(attention: Node, known: Mapping[Value, Array], threads: int | None) -> bool:
    arrays = [np.asarray(known.get(value, value.data)) for value in attention.operands]
    if not all(np.abs(array).max(initial=0) <= LARGEST for array in arrays[1:3]):
        return False
    params = [Value(array.dtype.name, array.shape) for array in arrays]
    forms = [build("attention", *params, **attention.attrs | {"compact": c}) for c in (False, True)]
    both = Graph.of(Block(params, forms, [form.output for form in forms]))
    exact, rounded = Executor(both, threads=threads).run(arrays)
    return bool(np.square(rounded - exact).sum() <= np.square(exact).sum() / 10 ** (LEAST_DB / 10))
