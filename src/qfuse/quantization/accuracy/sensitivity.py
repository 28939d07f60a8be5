"""Ranks layers by the error that each causes, and writes the recipes that spare them."""

import glob
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from qfuse.ir import Node, Source
from qfuse.quantization.calibrator import Conversion
from qfuse.recipe import Recipe, Rule

# The operators that must change precision together: one, or projections that were merged.
Layer: TypeAlias = tuple[Source, ...]


def rank_layers(conversions: Sequence[Conversion], on_layer: Callable[[], None]) -> list[Layer]:
    """Every int8 layer, the most harmful first.

    A layer's sensitivity is the error with it alone in int8. Putting it alone in float would show
    nothing where two layers each ruin the result.
    """
    sensitivity: dict[Layer, float] = defaultdict(float)
    for conversion in conversions:
        for layer in dict.fromkeys(map(_layer, conversion.layers)):
            on_layer()
            rules = [Rule("*", keep_float=True), *_rules(layer, keep_float=False)]
            sensitivity[layer] += conversion.error(rules)
    return sorted(filter(None, sensitivity), key=lambda layer: -sensitivity[layer])


def keeping_float(recipe: Recipe, layers: Sequence[Layer], nodes: Sequence[Node]) -> Recipe:
    """The recipe with these layers in float: by their names, if no other of `nodes` has those."""
    rules = [rule for layer in layers for rule in _rules(layer, keep_float=True)]
    exact = replace(recipe, rules=[*recipe.rules, *rules])
    names = dict.fromkeys([*recipe.keep_float, *(rule.name or "" for rule in rules)])
    plain = replace(recipe, keep_float=list(names))
    alike = all(plain.settings(node) == exact.settings(node) for node in nodes)
    return plain if alike and "" not in names else exact


def _layer(node: Node) -> Layer:
    return tuple(dict.fromkeys(s for s in node.sources if s.op == node.sources[0].op))


def _rules(layer: Layer, *, keep_float: bool) -> list[Rule]:
    return [Rule(glob.escape(s.module), s.op, exact=True, keep_float=keep_float) for s in layer]
