"""Canonicalises and fuses a float graph, before any observer can stand in the way."""

from qfuse.ir import Graph, Refusal, Rule, rewrite
from qfuse.passes import journal
from qfuse.passes.dead_channels import remove_dead_channels
from qfuse.passes.masks import narrow_masks
from qfuse.passes.projections import merge_projections
from qfuse.passes.rules import (
    activations,
    attention,
    canonical,
    epilogues,
    folding,
    hoisting,
    layout,
    moments,
    norms,
    slicing,
)
from qfuse.passes.rules.common import has_epilogue
from qfuse.passes.shuffles import fold_shuffles
from qfuse.passes.simplify import simplify
from qfuse.recipe import Recipe

_AFTER_ATTENTION = [*moments.RULES, *attention.SCALES, *canonical.RULES]
# A later phase would take apart what an earlier one must see whole.
PHASES: list[list[Rule]] = [
    canonical.RULES,
    activations.RULES,
    [*norms.RULES, *attention.RULES, *canonical.RULES],
    _AFTER_ATTENTION,
    [layout.SINK, *canonical.RULES],
    [*folding.RULES, norms.ABSORB, hoisting.AFFINE],
    [folding.JOIN, *canonical.RULES],
    [*epilogues.RULES, hoisting.ACTIVATION, folding.CROP],
    # Where a residual branch forks, two equal slices must merge before they can go on.
    *[slicing.RULES] * 3,
    canonical.RULES,
]
_WORTH_TELLING = {folding.BATCH_NORM.name, "attention", *(rule.name for rule in epilogues.RULES)}


def fuse(graph: Graph, recipe: Recipe | None = None) -> Graph:
    """A copy that gives the same floats, up to rounding, in fewer steps."""
    fused = graph.copy()
    fused.body.prune()
    refusals: list[Refusal] = []
    for rules in PHASES:
        simplify(fused.body)
        if rules is _AFTER_ATTENTION:
            narrow_masks(fused.body)
        refusals += filter(_is_missed_fusion, rewrite(fused.body, rules))
    fold_shuffles(fused.body)
    remove_dead_channels(fused)
    merge_projections(fused, recipe or Recipe())
    journal.record_refusals(fused, refusals)
    return fused


def _is_missed_fusion(refusal: Refusal) -> bool:
    """Not so what follows a finished epilogue: no change to the model would fuse that."""
    first = refusal.nodes[0]
    if refusal.rule not in _WORTH_TELLING or has_epilogue(first):
        return False
    return refusal.rule != "residual add" or not (first.inputs and first.operand("residual"))
