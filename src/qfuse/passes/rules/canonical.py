"""One spelling for what has several, so that later rules need to know only that one."""

import math

from qfuse.ir import Const, Match, Op, Rule, Value
from qfuse.ops import build, rebuild
from qfuse.passes.kinds import scalar
from qfuse.passes.rules import views
from qfuse.passes.rules.common import affine, floats, has_epilogue, reshaped, unless


def _changes_nothing(match: Match) -> str | None:
    node, x = match.root, match["x"]
    same = (x.shape, x.dtype, x.quant) == (node.output.shape, node.output.dtype, node.output.quant)
    if node.op == "permute":
        same = node.attrs["axes"] == tuple(range(x.rank))
    elif node.op == "slice":
        same = same and node.attrs["step"] == 1
    elif node.op == "cat":
        same = same and len(node.inputs) == 1
    elif node.op in ("add", "mul", "div"):
        form = affine(node)
        same = same and form is not None and form.x is x and bool((form.scale == 1).all())
        same = same and form is not None and not form.shift.any()
    return unless(same and not has_epilogue(node), "it changes its operand")


def _join_permutes(match: Match) -> Value:
    first = match.node("inner").attrs["axes"]
    axes = tuple(first[axis] for axis in match.root.attrs["axes"])
    return build("permute", match["x"], axes=axes).output


def _bound(match: Match) -> Value:
    """`max(x, c)` and `min(x, c)` are clamps."""
    bound = float(scalar(match["c"]))
    limits = (bound, math.inf) if match.root.op == "maximum" else (-math.inf, bound)
    return build("clamp", match["x"], clamp=limits).output


def _is_no_bound(match: Match) -> str | None:
    x, bound = match["x"], scalar(match["c"])
    fits = x.is_float and bound is not None and x.shape == match.root.output.shape
    return unless(fits and bound == bound and not has_epilogue(match.root), "it is no clamp")


def _linear_from_product(match: Match) -> Value:
    """`x @ c` is a linear layer."""
    weight, attrs = match["c"].data, dict(match.root.attrs)
    assert weight is not None
    matrix = floats(weight.T * attrs.pop("factor"), match["c"])
    return build("linear", match["x"], matrix, **attrs).output


def _keeps_rows(match: Match) -> str | None:
    x, flat, result = match["x"], match["flat"], match.root.output
    fits = x.shape[-1:] == flat.shape[-1:] and x.shape[:-1] == result.shape[:-1]
    return unless(fits and match.node("layer").operand("residual") is None, "the rows change")


def _on_rows(match: Match) -> Value:
    layer = match.node("layer")
    return rebuild(layer, x=match["x"], sources=layer.sources).output


def _global_pool(match: Match) -> Value:
    pool = build("adaptive_avg_pool", match["x"], size=(1, 1), sources=match.root.sources)
    return reshaped(pool.output, match.root.output.shape)


RULES = [
    Rule(
        "identity",
        Op("reshape|permute|expand|slice|pad|cast|cat|add|mul|div", "x"),
        lambda match: match["x"],
        _changes_nothing,
    ),
    Rule(
        "reshape chain",
        Op("reshape", Op("reshape", "x")),
        lambda match: rebuild(match.root, x=match["x"]).output,
        shared=True,
    ),
    Rule(
        "permute chain",
        Op("permute", Op("permute", "x", name="inner")),
        _join_permutes,
        shared=True,
    ),
    views.CHAIN,
    Rule(
        "mean of a map",
        Op("mean", "x"),
        _global_pool,
        lambda match: unless(
            match["x"].rank == 4 and match.root.attrs["axes"] == (2, 3), "it is over other axes"
        ),
    ),
    Rule("bound", Op("maximum|minimum", "x", Const("c")), _bound, _is_no_bound),
    Rule(
        "reciprocal root",
        Op("div", Const("one"), Op("sqrt", "x")),
        lambda match: build("rsqrt", match["x"]).output,
        lambda match: unless(
            scalar(match["one"]) == 1
            and match["x"].shape == match.root.output.shape
            and not has_epilogue(match.root),
            "it is no reciprocal",
        ),
    ),
    Rule(
        "product with a matrix",
        Op("matmul", "x", Const("c")),
        _linear_from_product,
        lambda match: unless(match["c"].rank == 2 and 0 not in match["c"].shape, "it is no matrix"),
    ),
    Rule(
        "linear on flattened rows",
        Op("reshape", Op("linear", Op("reshape", "x", name="flat"), name="layer")),
        _on_rows,
        _keeps_rows,
    ),
]
