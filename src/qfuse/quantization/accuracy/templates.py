"""Finds out whether a model works on small differences from a fixed template.

Scans of one part, a mesh's deformations and spectra on a baseline are of this kind. If such a
model's outputs are nearly the same for every sample, what matters is how they differ.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from qfuse.ir import Array, Graph, Value
from qfuse.passes.kinds import variables
from qfuse.quantization.calibration.sample import Piece
from qfuse.runtime.executor import Executor

# A template has at least so many times the energy of the differences from it.
DOMINANCE = 30


def has_template(graph: Graph, pieces: Sequence[Piece], threads: int | None) -> bool:
    """Whether one comes in with an input, or all at once as a bias or an added constant."""
    pair = next((p for p in combinations(pieces, 2) if _shapes(p[0]) == _shapes(p[1])), None)
    if pair is None:
        return False
    steps = [
        (variables(node)[0], node.output)
        for node in graph.body.nodes
        if (node.operator.is_layer or node.op == "add") and len(variables(node)) == 1
    ]
    inputs = [value for value in graph.inputs if value.is_float]
    values = list(dict.fromkeys([*inputs, *(value for step in steps for value in step)]))
    copies: dict[Value, Value] = {}
    probe = replace(graph, state=()).copy(copies)
    probe.body.results = [copies[value] for value in values]
    probe.body.prune()
    executor = Executor(probe, threads=threads)
    results = [executor.run(piece.arrays) for piece in pair]
    shares = dict(zip(values, map(_share_that_differs, *results), strict=True))
    befores = [1.0] * len(inputs) + [shares[x] for x, _ in steps]
    afters = [shares[value] for value in (*inputs, *(y for _, y in steps))]
    return any(0 < DOMINANCE * a < b for a, b in zip(afters, befores, strict=True))


def _shapes(piece: Piece) -> list[tuple[int, ...]]:
    return [array.shape for array in piece.arrays]


@np.errstate(all="ignore")
def _share_that_differs(a: Array, b: Array) -> float:
    """Of the energy of two samples. It is near 1 if they have nothing in common."""
    if a.shape != b.shape:
        return np.nan
    return float(np.square(a - b).sum() / (np.square(a).sum() + np.square(b).sum()))
