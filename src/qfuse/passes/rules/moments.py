"""Layer norm in the forms that TensorFlow and JAX export, which spread it over its moments.

They have too many spellings for patterns, so a chain of operators is known by what it computes.
"""

from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, Kind, Match, Node, Op, Rule, Value
from qfuse.ops import build, compute
from qfuse.passes.kinds import scalar, variables
from qfuse.passes.rules.common import floats, unless

LONGEST_CHAIN = 16
# The spread and the offset of each row that is tried. The smallest show which epsilon it is.
_ROWS = [(1e3, 0), (1, 0.5), (30, -9), (0.1, 0), (1e-2, 0), (1e-3, 0), (1e-4, 0), (1e-6, 0)]


class _Norm(NamedTuple):
    x: Value
    chain: list[Node]
    weight: Array
    bias: Array
    eps: float


def _works_on_rows(node: Node | None, width: object) -> bool:
    if node is None or not node.output.is_float:
        return False
    if node.op == "mean":
        return bool(node.attrs["keepdim"] and node.attrs["axes"] == (node.output.rank - 1,))
    constants = [value.data for value in node.operands if value.data is not None]
    along_rows = all(c.size == 1 or c.size == c.shape[-1] == width for c in constants)
    return node.operator.kind is Kind.ELEMENTWISE and along_rows


def _chain(match: Match) -> tuple[Value, list[Node]] | None:
    """The nearest value of whose rows the root is a function, by way of their moments."""
    y, chain = match.root.output, list[Node]()
    frontier = {y}
    while len(chain) < LONGEST_CHAIN:
        producers = [v.producer for v in frontier if _works_on_rows(v.producer, y.shape[-1])]
        if not producers:
            return None
        latest = max(filter(None, producers), key=match.block.nodes.index)
        chain.insert(0, latest)
        frontier = (frontier - {latest.output}) | set(variables(latest))
        if len(frontier) == 1 and sum(node.op == "mean" for node in chain) > 1:
            (x,) = frontier
            return (x, chain) if x.shape == y.shape else None
    return None


def _identify(match: Match) -> _Norm | None:
    width = match.root.output.shape[-1] if match.root.output.rank else 0
    if not isinstance(width, int) or width < 2 or (found := _chain(match)) is None:
        return None
    x, chain = found
    # No element is near its row's mean, so that each tells its weight.
    pattern = np.resize([1, -1.3, 0.8, -0.6, 1.6, -1.5], width)
    rows = np.array([0 * pattern, *(pattern * spread + shift for spread, shift in _ROWS)], "f")
    known = {x: rows.reshape(*[1] * (x.rank - 2), -1, width)}
    for node in chain:
        arrays = [known[v] if v.data is None else v.data for v in node.operands]
        (known[node.output],) = compute(node, arrays)
    bias, *results = known[match.root.output].reshape(-1, width)
    centred = rows[1:] - rows[1:].mean(1, keepdims=True, dtype=np.float64)
    numbers = {c for node in chain for v in node.operands if (c := scalar(v)) is not None}
    for eps in sorted(c for c in numbers if 0 < c < 1):
        plain = centred / np.sqrt(np.square(centred).mean(1, keepdims=True) + eps)
        weight = (results[0] - bias) / plain[0]
        margin = 1e-4 * (np.abs(weight) + np.abs(bias))
        if (np.abs(plain * weight + bias - results) <= margin).all():
            return _Norm(x, chain, weight, bias, eps)
    return None


def _replace(match: Match) -> Value:
    norm = _identify(match)
    assert norm is not None
    sources = [source for node in norm.chain for source in node.sources]
    terms = floats(norm.weight), floats(norm.bias)
    return build("layer_norm", norm.x, *terms, eps=norm.eps, sources=sources).output


RULES = [
    Rule(
        "layer norm by its moments",
        Op("add|mul|div"),
        _replace,
        lambda match: unless(
            match.root.output.rank > 1 and _identify(match), "it is no layer norm"
        ),
    )
]
