"""Attention that is written out by hand: `softmax(q @ kᵀ * scale + mask) @ v`."""

from typing import NamedTuple

import numpy as np

from qfuse.ir import Const, Match, Node, Op, Rule, Shape, Value
from qfuse.ir.sizes import count
from qfuse.ops import build, rebuild
from qfuse.passes.kinds import MASK_LEVEL, scalar
from qfuse.passes.rules.common import affine, floats, has_epilogue, reshaped, same_shape, unless

# Swallows any score, so that a row that is filled throughout stays uniform.
_FILL = -1e30


class Link(NamedTuple):
    """A node between the product and the softmax, and which of its operands holds the scores."""

    node: Node
    scores: int


def _chain(value: Value) -> list[Link] | None:
    """The way from a matrix product, which comes first, to the value."""
    node = value.producer
    if node is None or len(value.users) != 1 or has_epilogue(node):
        return None
    if node.op == "matmul":
        return [Link(node, 0)]
    for index, source in enumerate(node.operands[:2]):
        if _keeps_scores(node, index) and (before := _chain(source)):
            return [*before, Link(node, index)]
    return None


def _keeps_scores(node: Node, index: int) -> bool:
    source = node.operands[index]
    if node.op == "reshape":
        return source.shape[-2:] == node.output.shape[-2:]
    if node.op not in ("add", "mul", "div", "where"):
        return False
    if not same_shape(source.shape, node.output.shape):
        return False
    if node.op == "add":
        return bool(node.attrs["weights"][index] > 0)
    if node.op == "where":
        fill = node.operands[1 - index].data
        return fill is not None and bool((fill <= MASK_LEVEL).all())
    form = affine(node)
    return form is not None and not form.axes and form.scale.item() > 0


def _scaled(mask: Value, factor: float) -> Value:
    return mask if factor == 1 else build("mul", mask, floats(factor)).output


def _scale_and_mask(chain: list[Link], shape: Shape) -> tuple[float, Value | None]:
    """The one factor and the one additive mask that do the same to scores of this shape."""
    factor, total = 1.0, None
    for node, index in reversed(chain[1:]):
        mask = None
        if node.op == "add":
            mask = _scaled(node.operands[1 - index], factor * node.attrs["weights"][1 - index])
            factor *= node.attrs["weights"][index]
        elif node.op == "where":
            sides = [
                floats(0),
                floats(np.minimum(np.asarray(node.operands[1 - index].data), _FILL)),
            ]
            mask = build("where", sides[index], sides[1 - index], node.operands[2]).output
        elif form := affine(node):
            factor *= form.scale.item()
        if mask is not None:
            mask = _regrouped(mask, node.output.shape, shape)
            total = mask if total is None else _added(mask, total, shape)
    return factor * chain[0].node.attrs["factor"], total


def _added(first: Value, second: Value, shape: Shape) -> Value:
    """A mask's dynamic size may be a 1 that is broadcast, so only the scores know the sum's."""

    def stretched(mask: Value) -> Value:
        sizes = zip(mask.shape, shape[len(shape) - mask.rank :], strict=True)
        wanted = tuple(own if isinstance(own, int) else size for own, size in sizes)
        return mask if wanted == mask.shape else build("expand", mask, shape=wanted).output

    return build("add", stretched(first), stretched(second)).output


def _regrouped(mask: Value, old: Shape, new: Shape) -> Value:
    """A mask for scores whose leading axes are grouped in another way."""
    if (1,) * (len(new) - len(old)) + old == new:
        return mask
    rows = ((1, 1, *mask.shape))[-2:]
    if count(mask.shape[:-2]) == 1:
        return reshaped(mask, rows)
    return reshaped(build("expand", mask, shape=(*old[:-2], *rows)).output, (*new[:-2], *rows))


def _attention(match: Match) -> Value:
    softmax = match.node("softmax")
    chain = _chain(softmax.operands[0])
    assert chain is not None
    query, transposed = chain[0].node.operands
    scores = softmax.output.shape
    leading = scores[:-2]
    heads = (count(leading[:-1]), count(leading[-1:])) if leading[1:] else (1, count(leading))

    def by_head(x: Value) -> Value:
        if x.shape[:-2] != leading and not same_shape(x.shape[:-2], leading):
            x = build("expand", x, shape=(*leading, *x.shape[-2:])).output
        return x if x.rank == 4 else reshaped(x, (*heads, *x.shape[-2:]))

    key = build("permute", by_head(transposed), axes=(0, 1, 3, 2)).output
    scale, mask = _scale_and_mask(chain, scores if len(scores) == 4 else (*heads, *scores[-2:]))
    nodes = [*(step.node for step in chain), softmax, match.root]
    sources = [source for node in nodes for source in node.sources]
    operands = by_head(query), key, by_head(match["v"]), mask
    result = build("attention", *operands, scale=scale, sources=sources).output
    return result if len(scores) == 4 else reshaped(result, match.root.output.shape)


def _is_no_attention(match: Match) -> str | None:
    softmax, mix = match.node("softmax"), match.root
    shape, chain = softmax.output.shape, _chain(softmax.operands[0])
    if softmax.attrs["axis"] != len(shape) - 1 or softmax.attrs["log"]:
        return "the softmax is not over the keys"
    if "zero" in match.named and scalar(match["zero"]) != 0:
        return "its weights are replaced where they are NaN"
    if chain is None:
        return "the scores are not a scaled and masked product that only the softmax reads"
    fits = (
        same_shape(mix.output.shape[:-1], shape[:-1])
        and (chain[0].node.output.shape == shape or "reshape" not in [s.node.op for s in chain])
        and mix.attrs["factor"] == 1
    )
    return unless(fits and not has_epilogue(mix), "the products have different shapes")


def _take_scale(match: Match) -> Value:
    """A factor on the query or the key joins the attention's own."""
    form = affine(match.node("scaling"))
    assert form is not None
    side = "query" if match.root["query"] is match["scaling"] else "key"
    scale = match.root.attrs["scale"] * form.scale.item()
    sources = match.root.sources + match.node("scaling").sources
    x = rebuild(match.node("view"), x=form.x).output if "view" in match.named else form.x
    return rebuild(match.root, scale=scale, sources=sources, **{side: x}).output


def _is_no_scale(match: Match) -> str | None:
    node = match.node("scaling")
    fits = affine(node) and scalar(match["c"]) and scalar(match["c"]) > 0
    return unless(fits and len(node.output.users) == 1 and not has_epilogue(node), "it is no scale")


_SCALING = Op("mul|div", "x", Const("c"), name="scaling")
_SOFTMAX = Op("softmax", name="softmax")
# Exporters guard against rows that are masked throughout, for which attention gives zeros anyway.
_GUARDED = Op("where", Const("zero"), _SOFTMAX, Op("ne", "softmax", "softmax"))
RULES = [
    Rule("attention", Op("matmul", weights, "v"), _attention, _is_no_attention)
    for weights in (_SOFTMAX, _GUARDED)
]
SCALES = [
    Rule("query's scale", Op("attention", _SCALING), _take_scale, _is_no_scale),
    *(
        Rule("key's scale", Op("attention", "query", key), _take_scale, _is_no_scale)
        for key in (_SCALING, Op("permute", _SCALING, name="view"))
    ),
]
