"""What an operator can do to its result before it stores it: a residual add, an activation."""

import numpy as np

from qfuse.ir import Array, Match, Op, Rule, Value
from qfuse.ops import FUNCTIONS, build, rebuild
from qfuse.passes.kinds import channel_axis
from qfuse.passes.rules.common import (
    floats,
    has_constant_weights,
    has_epilogue,
    inverse_axes,
    reshaped,
    same_shape,
    takes_clamp,
    unless,
)
from qfuse.passes.rules.folding import LAYER, epilogue_of, rescaled

_HOST = Op(lambda operator: operator.has_epilogue, name="host")


def _weights(match: Match) -> tuple[float, float]:
    """The add's factors on the layer's result and on the residual."""
    first, second = match.root.attrs["weights"]
    return (second, first) if match.swapped("add") else (first, second)


def _add_residual(match: Match) -> Value:
    """`a (w x + b) + r`. Behind a view, the residual is viewed the other way round."""
    layer, residual, (factor, _) = match.node("layer"), match["residual"], _weights(match)
    view = match.node("view") if "view" in match.named else None
    if view is not None and view.op == "permute":
        residual = build("permute", residual, axes=inverse_axes(view.attrs["axes"])).output
    elif view is not None:
        residual = reshaped(residual, layer.output.shape)
    changes = {} if factor == 1 else rescaled(layer, np.asarray([factor]), np.zeros(1))
    sources = layer.sources + match.root.sources
    fused = rebuild(layer, residual=residual, sources=sources, **changes, **epilogue_of(match.root))
    return (fused if view is None else rebuild(view, x=fused.output, sources=view.sources)).output


def _cannot_add(match: Match) -> str | None:
    layer, residual, (factor, other) = match.node("layer"), match["residual"], _weights(match)
    result = match["view" if "view" in match.named else "layer"]
    if has_epilogue(layer) or layer.operand("residual"):
        return f"{layer.name} already ends with an activation or an add"
    if residual is result or residual is layer.output:
        return "the result is added to itself"
    if not same_shape(residual.shape, result.shape):
        return "the add broadcasts"
    fits = other == 1 and (factor == 1 or has_constant_weights(layer))
    return unless(fits, "the residual is subtracted or scaled")


def _clamp(match: Match) -> Value:
    """A clamp of a clamp has the first's bounds, clamped."""
    host, (low, high) = match.node("host"), match.root.attrs["clamp"]
    own = host.attrs["clamp"]
    bounds = tuple(min(max(bound, low), high) for bound in own) if own else (low, high)
    return rebuild(host, clamp=bounds).output


def _activate(match: Match) -> Value:
    parameter = match.root.attrs["parameter"]
    return rebuild(match.node("host"), activation=match.root.op, parameter=parameter).output


def _slopes(match: Match) -> Array | None:
    """A PReLU's slope for each of the layer's channels, if it has no others."""
    layer, slope = match.node("layer"), match["slope"].data
    if slope is None or slope.ndim > layer.output.rank:
        return None
    channels = layer["weight"].shape[0]
    trailing = layer.output.rank - 1 - channel_axis(layer, layer.output)
    along = slope.ndim > trailing and slope.size == slope.shape[-1 - trailing] == channels
    return slope.ravel() if along else None


def _take_slopes(match: Match) -> Value:
    changes = {"activation": "leaky_relu", "clamp": match.root.attrs["clamp"]}
    return rebuild(match.node("layer"), slope=floats(_slopes(match)), **changes).output


def _cannot_take_slopes(match: Match) -> str | None:
    if has_epilogue(match.node("layer")) or match.root.attrs["activation"]:
        return "it already has an activation"
    return unless(_slopes(match) is not None, "its slopes are not constants of the channels")


RULES = [
    Rule("prelu", Op("prelu", LAYER, "slope"), _take_slopes, _cannot_take_slopes),
    *(
        Rule("residual add", Op("add", layer, "residual", name="add"), _add_residual, _cannot_add)
        for layer in (
            Op("conv|linear", name="layer"),
            Op("permute|reshape", Op("linear", name="layer"), name="view"),
        )
    ),
    Rule(
        "clamp",
        Op("clamp", Op(takes_clamp, name="host")),
        _clamp,
        lambda match: unless(
            match["host"].is_float and not match.node("host").operand("gain"),
            "it ends with a gain",
        ),
    ),
    Rule(
        "activation",
        Op("|".join(FUNCTIONS), _HOST),
        _activate,
        lambda match: unless(not has_epilogue(match.node("host")), "it already has an activation"),
    ),
]
