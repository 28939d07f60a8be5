"""RMS norm and layer norm that are written out by hand."""

from qfuse.ir import Const, Match, Op, Rule, Value
from qfuse.ops import build, rebuild
from qfuse.passes.kinds import scalar
from qfuse.passes.rules.common import (
    affine,
    all_constant,
    data,
    floats,
    has_epilogue,
    inverse_axes,
    unless,
)

_POWER = Op("add", Op("mean", Op("mul", "x", "x"), name="mean"), Const("eps"), name="sum")
_WEIGHTED_X = Op("mul", "x", Const("weight"))
_CENTRED = Op("add", "x", Op("mean", "x", name="mean"), name="difference")


def _rms_norm(match: Match) -> Value:
    """`x / sqrt(mean(x²) + eps)`. Any other axis than the last is moved there and back."""
    x, (axis,) = match["x"], match.node("mean").attrs["axes"]
    axes = (*range(axis), *range(axis + 1, x.rank), axis)
    sources = [source for node in match.nodes for source in node.sources]
    rows = x if axis == x.rank - 1 else build("permute", x, axes=axes).output
    y = build("layer_norm", rows, eps=scalar(match["eps"]), rms=True, sources=sources).output
    y = y if rows is x else build("permute", y, axes=inverse_axes(axes)).output
    return build("mul", y, match["weight"]).output if "weight" in match.named else y


def _is_no_rms_norm(match: Match) -> str | None:
    mean, eps = match.node("mean").attrs, scalar(match["eps"])
    fits = (
        len(mean["axes"]) == 1
        and mean["keepdim"]
        and eps is not None
        and eps >= 0
        and match.node("sum").attrs["weights"] == (1, 1)
        and match.root.output.shape == match["x"].shape
    )
    return unless(fits and not any(map(has_epilogue, match.nodes)), "it is no norm of one axis")


def _centre(match: Match) -> Value:
    """Layer norm is the RMS norm of `x - mean(x)`."""
    x = match["x"]
    if "moved" in match.named:
        x = rebuild(match.node("moved"), x=x).output
    sources = [source for node in match.nodes for source in node.sources]
    return rebuild(match.root, x=x, rms=False, sources=sources).output


def _is_not_centred(match: Match) -> str | None:
    axis = match.node("moved").attrs["axes"][-1] if "moved" in match.named else match["x"].rank - 1
    weights = (-1, 1) if match.swapped("difference") else (1, -1)
    fits = (
        match.node("difference").attrs["weights"] == weights
        and match.node("mean").attrs["axes"] == (axis,)
        and match.node("mean").attrs["keepdim"]
        and not has_epilogue(match.node("difference"))
    )
    return unless(fits, "something else than the mean is subtracted")


def _absorb(match: Match) -> Value:
    """A scale and a shift along the last axis join the norm's weight and bias."""
    norm, form = match.node("norm"), affine(match.root)
    assert form is not None
    scale, shift = form.along(-1)
    weight, bias = norm.operand("weight"), norm.operand("bias")
    shifted = data(bias, 0) * scale + shift
    bias = floats(shifted, bias) if shifted.any() else None
    return rebuild(norm, weight=floats(data(weight, 1) * scale, weight), bias=bias).output


def _cannot_absorb(match: Match) -> str | None:
    norm, form = match.node("norm"), affine(match.root)
    fits = (
        form is not None
        and form.axes <= {form.x.rank - 1}
        and isinstance(form.x.shape[-1], int)
        and all_constant(*norm.inputs[1:])
    )
    return unless(fits and not has_epilogue(match.root), "it is no scale or shift of the rows")


RULES = [
    *(
        Rule("hand-written RMS norm", pattern, _rms_norm, _is_no_rms_norm)
        for x in ("x", _WEIGHTED_X)
        for pattern in (Op("mul", x, Op("rsqrt", _POWER)), Op("div", x, Op("sqrt", _POWER)))
    ),
    *(
        Rule("hand-written layer norm", Op("layer_norm", rows), _centre, _is_not_centred)
        for rows in (_CENTRED, Op("permute", _CENTRED, name="moved"))
    ),
]
ABSORB = Rule(
    "norm's weight and bias",
    Op("mul|div|add", Op("layer_norm", name="norm")),
    _absorb,
    _cannot_absorb,
)
