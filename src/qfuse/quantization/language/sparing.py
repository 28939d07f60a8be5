"""Which layers of a 4-bit language model keep 8 bits: those that do most harm for their bytes."""

from collections.abc import Iterator, Mapping

import numpy as np

from qfuse.ir import Node
from qfuse.passes.projections import narrow_values
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.weights import weight_group

# The layers before the last keep 8 bits too, as far back as they have this share of the weights.
LAST_SHARE = 0.015
# So do those that make attention's values, if they have no more than this, as with grouped heads.
VALUES_SHARE = 0.03


def spared_layers(plan: CalibrationPlan) -> dict[Node, str]:
    """Each with the reason. Only a rule gives them 4 bits."""
    sizes = {layer: np.asarray(layer["weight"].data).size for layer in plan.layers}
    total = sum(sizes.values())
    before = int((np.cumsum([*sizes.values()][-2::-1]) <= LAST_SHARE * total).sum())
    reasons = dict.fromkeys(plan.layers[-1 - before :], "the errors of the last layers weigh most")
    values = [layer for layer in narrow_values(plan.graph) if layer in sizes]
    if sum(sizes[layer] for layer in values) <= VALUES_SHARE * total:
        reasons |= dict.fromkeys(values, "attention's values take few weights, and weigh much")
    rules = [rule for rule in plan.recipe.rules if "weight_bits" in dict(rule.settings)]
    return {
        layer: reason
        for layer, reason in reasons.items()
        if weight_group(layer, plan.settings[layer])
        if not any(rule.selects(layer) for rule in rules)
    }


def sparing_notes(spared: Mapping[Node, str]) -> Iterator[str]:
    """A sentence of the report for each reason."""
    for reason in dict.fromkeys(spared.values()):
        names = ", ".join(layer.name for layer in spared if spared[layer] == reason)
        yield f"The weights of {names} keep 8 bits, since {reason}. A rule can give them 4."
