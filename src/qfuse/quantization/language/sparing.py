"""Which layers of a 4-bit language model keep 8 bits: those that do most harm for their bytes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from qfuse.ir import Node
from qfuse.passes.projections import narrow_values
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.weights import weight_group

# The layers before the last keep 8 bits too, as far back as they have this share of the weights.
LAST_SHARE = 0.015
# So do those that make attention's values, if they have no more than this, as with grouped heads.
VALUES_SHARE = 0.03
# What rare tokens save goes to at most this share of the other 4-bit weights.
FURTHER_SHARE = 0.5
# A layer that narrows its input matters as much as another that is so many times nearer the end.
NARROWING = 8


def is_open(plan: CalibrationPlan, node: Node) -> bool:
    """Whether the recipe gives it 4 bits, and no rule of the user's insists on that."""
    rules = [rule for rule in plan.recipe.rules if "weight_bits" in dict(rule.settings)]
    ruled = any(rule.selects(node) for rule in rules)
    return bool(weight_group(node, plan.settings[node])) and not ruled


def spared_layers(plan: CalibrationPlan, rare: Node | None = None) -> dict[Node, str]:
    """Each with the reason. Only a rule gives them 4 bits.

    The bytes that 4 bits save in the layer of the `rare` tokens' logits are spent on further ones.
    """
    layers = [layer for layer in plan.layers if layer is not rare]
    total = sum(map(_size, plan.layers))
    before = int((np.cumsum([*map(_size, layers[-2::-1])]) <= LAST_SHARE * total).sum())
    reasons = dict.fromkeys(layers[-1 - before :], "the errors of the last layers weigh most")
    values = [layer for layer in narrow_values(plan.graph) if layer in layers]
    if sum(map(_size, values)) <= VALUES_SHARE * total:
        reasons |= dict.fromkeys(values, "attention's values take few weights, and weigh much")
    if rare:
        others = [n for n in _by_harm(layers[:-1]) if n not in reasons and is_open(plan, n)]
        room, further = min(_size(rare), FURTHER_SHARE * sum(map(_size, others))), set()
        for layer in others:
            if _size(layer) <= room:
                room -= _size(layer)
                further.add(layer)
        why = "they weigh more than the rows of rare tokens, which have 4 in their place"
        reasons |= {layer: why for layer in layers if layer in further}
    return {layer: reason for layer, reason in reasons.items() if is_open(plan, layer)}


def sparing_notes(spared: Mapping[Node, str]) -> Iterator[str]:
    """A sentence of the report for each reason."""
    for reason in dict.fromkeys(spared.values()):
        names = ", ".join(layer.name for layer in spared if spared[layer] == reason)
        yield f"The weights of {names} keep 8 bits, since {reason}. A rule can give them 4."


def _by_harm(layers: Sequence[Node]) -> list[Node]:
    """The layers that narrow their input, from both ends inwards, and among them the very last."""
    sizes = np.array([*map(_size, layers)])
    before = np.cumsum(sizes) - sizes
    after = sizes.sum() - sizes - before
    shapes = [np.asarray(layer["weight"].data).shape for layer in layers]
    narrows = [2 * outputs <= inputs for outputs, inputs in shapes]
    distances = np.where(narrows, np.minimum(before, after), NARROWING * after)
    return [layers[index] for index in distances.argsort(kind="stable")]


def _size(layer: Node) -> int:
    return np.asarray(layer["weight"].data).size
