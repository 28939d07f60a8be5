"""Activations that are written out by hand: SiLU, hardswish, GELU and their like.

Each has too many spellings for patterns, so a chain of operators is known by what it computes.
"""

import functools
from collections.abc import Iterator

import numpy as np

from qfuse.ir import Array, Match, Node, Op, Rule, Value
from qfuse.ops import FUNCTIONS, build, compute
from qfuse.passes.kinds import is_pointwise, scalar, variables
from qfuse.passes.rules.common import has_epilogue, unless

LONGEST_CHAIN = 12
_KNOWN = ("gelu", "gelu_tanh", "hardsigmoid", "hardswish", "mish", "sigmoid", "silu", "leaky_relu")
_MAGNITUDES = np.concatenate([np.linspace(0, 8, 131), np.geomspace(1e-3, 1e9, 60)])
_PROBES = np.concatenate([-_MAGNITUDES, _MAGNITUDES]).astype(np.float32)
# Lets through constants that were typed with five digits. The two GELUs differ 20 times as much.
_TOLERANCE = 2e-5 * np.minimum(np.abs(_PROBES), 1) + 1e-7


def _chains(match: Match) -> Iterator[tuple[Value, list[Node]]]:
    """Each value of which the root is a function, nearest first, with the nodes in between."""
    chain: list[Node] = []
    frontier = {match.root.output}
    while len(chain) < LONGEST_CHAIN:
        producers = [v.producer for v in frontier if v.producer and is_pointwise(v.producer)]
        if not producers:
            return
        latest = max(producers, key=match.block.nodes.index) if producers[1:] else producers[0]
        chain.insert(0, latest)
        frontier = (frontier - {latest.output}) | set(variables(latest))
        if len(frontier) == 1 and len(chain) > 1:
            yield next(iter(frontier)), chain


@functools.lru_cache(maxsize=256)
def _values(name: str, parameter: float) -> Array:
    with np.errstate(all="ignore"):
        return FUNCTIONS[name](_PROBES, np.float32(parameter))


def _identify(match: Match) -> tuple[Value, list[Node], str, float] | None:
    for x, chain in _chains(match):
        if all(node.op in ("add", "mul", "div") for node in chain):
            continue
        known = {x: _PROBES}
        for node in chain:
            arrays = [known[v] if v.data is None else v.data.ravel() for v in node.operands]
            (known[node.output],) = compute(node, arrays)
        factors = [c for node in chain for v in node.operands if (c := scalar(v)) is not None]
        for name in _KNOWN:
            for parameter in [1.0, *factors] if name in ("silu", "leaky_relu") else [1.0]:
                if _agrees(known[match.root.output], _values(name, parameter)):
                    return x, chain, name, parameter
    return None


@np.errstate(all="ignore")
def _agrees(actual: Array, expected: Array) -> bool:
    """Stopping just short of 0 or 1 is no rounding: it guards a logarithm or a division."""
    close = np.abs(actual - expected) <= _TOLERANCE + 1e-5 * np.abs(expected)
    far = np.abs(_PROBES) > 1e3
    short = ((expected == 0) & (actual != 0)) | ((expected == 1) & (actual < 1))
    return bool(close.all() and not short[far].any())


def _replace(match: Match) -> Value:
    found = _identify(match)
    assert found is not None
    x, chain, name, parameter = found
    sources = [source for node in chain for source in node.sources]
    return build(name, x, parameter=parameter, sources=sources).output


def _prelu(match: Match) -> Value:
    nodes = [*map(match.node, ("positive", "negative", "scaled")), match.root]
    sources = dict.fromkeys(source for node in nodes for source in node.sources)
    return build("prelu", match["x"], match["slope"], sources=list(sources)).output


def _is_no_prelu(match: Match) -> str | None:
    bounds = [match.node(name).attrs["clamp"] for name in ("positive", "negative")]
    plain = not any(map(has_epilogue, (match.root, match.node("scaled"))))
    fits = bounds == [(0, np.inf), (-np.inf, 0)] and match.root.attrs["weights"] == (1, 1)
    return unless(plain and fits and scalar(match["slope"]) is None, "it is no PReLU")


_SCALED = Op("mul", Op("clamp", "x", name="negative"), "slope", name="scaled")
RULES = [
    Rule(
        "prelu",
        Op("add", Op("clamp", "x", name="positive"), _SCALED),
        _prelu,
        _is_no_prelu,
    ),
    Rule(
        "hand-written activation",
        Op("mul|div|add|maximum|clamp"),
        _replace,
        lambda match: unless(_identify(match), "it computes no known function"),
    ),
]
