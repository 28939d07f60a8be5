"""Picks the calibration tokens that are no padding, and draws further ones at random."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Value
from qfuse.ir.sizes import count, evaluate
from qfuse.ops import bind_inputs
from qfuse.quantization.calibration.sample import Piece

# About so many of the first ids are drawn equally often.
EQUALLY_LIKELY = 50
# An encoder runs on at most so many times the tokens that its decoder should have.
ENCODED = 4


def real_tokens(graph: Graph, arrays: Sequence[Array], x: Value) -> Array | None:
    """Which rows of `x` are no padding, if the model has a mask that tells."""
    for param, array in zip(graph.body.params, arrays, strict=True):
        if "attention_mask" in param.name and param.shape == x.shape[:-1] and not param.is_float:
            return np.asarray(array != 0)
    return None


def rows_of(array: Array, real: Array | None) -> Array:
    return array.reshape(-1, array.shape[-1]) if real is None else array[real]


def enough(graph: Graph, x: Value, pieces: Iterable[Piece], tokens: int) -> list[Piece]:
    """The first pieces that give `x` so many rows together, with as little padding as may be."""
    taken: list[Piece] = []
    for piece in pieces:
        if tokens <= 0:
            break
        real = real_tokens(graph, piece.arrays, x)
        taken.append(piece if real is None else _trimmed(graph, piece, real))
        sizes = defaultdict(int, bind_inputs(graph, piece.arrays))
        own, *encoded = (evaluate(count(y.shape[:-1]), sizes) for y in graph.outputs)
        tokens -= max(own if real is None else int(real.sum()), sum(encoded) // ENCODED)
    return taken


def scrambled(graph: Graph, vocabulary: int, pieces: Sequence[Piece]) -> list[Piece]:
    """Like these, but with random tokens, which sound directions that their text leaves quiet.

    The chances fall with the id, as frequencies do. The first token stays, since it may be a mark.
    """
    tables = [n for n in graph.body.nodes if n.op == "embedding"]
    inputs = {_viewed(n["ids"]) for n in tables if n["weight"].shape[0] == vocabulary}
    params, rng = graph.body.params, np.random.default_rng(0)

    def drawn(ids: Array) -> Array:
        numbers = EQUALLY_LIKELY * ((vocabulary / EQUALLY_LIKELY + 1) ** rng.random(ids.shape) - 1)
        numbers[..., :1] = ids[..., :1]
        return np.minimum(numbers, vocabulary - 1).astype(ids.dtype)

    chosen = [param in inputs and param.rank > 1 for param in params]
    return [
        Piece([drawn(a) if is_ids else a for a, is_ids in zip(arrays, chosen, strict=True)], size)
        for arrays, size in pieces
        if any(chosen)
    ]


def _viewed(value: Value) -> Value:
    while (node := value.producer) and (node.operator.is_view or node.op == "cast"):
        value = node.operands[0]
    return value


def _trimmed(graph: Graph, piece: Piece, real: Array) -> Piece:
    if real.ndim != 2 or not real.any() or any(a.shape != real.shape for a in piece.arrays):
        return piece
    used = np.flatnonzero(real.any(0))
    arrays = [np.ascontiguousarray(a[:, used[0] : used[-1] + 1]) for a in piece.arrays]
    try:
        bind_inputs(graph, arrays)
    except QfuseError:
        return piece
    return Piece(arrays, piece.size)
