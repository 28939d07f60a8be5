"""What can be folded into a layer's weight, bias or padding."""

from typing import Any

import numpy as np

from qfuse.ir import Array, Match, Node, Op, Rule, Value
from qfuse.ops import build, rebuild
from qfuse.ops.epilogue import EPILOGUE
from qfuse.passes.kinds import channel_axis
from qfuse.passes.rules.common import (
    AFFINE,
    affine,
    data,
    floats,
    has_constant_weights,
    has_epilogue,
    unless,
)

LAYER = Op(lambda operator: operator.is_layer, name="layer")
_AFFINE = "|".join(AFFINE)


def rescaled(layer: Node, scale: Array, shift: Array) -> dict[str, Value | None]:
    """`(w x + b) s + t = (w s) x + (b s + t)`: the layer's new weight and bias."""
    weight, bias = layer["weight"], layer.operand("bias")
    if (scale != 1).any():
        factors = scale.astype(np.float32).reshape(-1, *[1] * (weight.rank - 1))
        weight = floats(data(weight, 1) * factors, weight)
    if bias is not None or shift.any():
        bias = floats(data(bias, 0) * scale + shift, bias)
    return {"weight": weight, "bias": bias}


def epilogue_of(node: Node) -> dict[str, Any]:
    return {key: node.attrs[key] for key in EPILOGUE}


def _fold(match: Match) -> Value:
    layer, form = match.node("layer"), affine(match.root)
    assert form is not None
    changes = rescaled(layer, *form.along(channel_axis(layer, layer.output)))
    return rebuild(layer, **changes, **epilogue_of(match.root)).output


def _cannot_fold(match: Match) -> str | None:
    layer, form = match.node("layer"), affine(match.root)
    if form is None:
        return "its scale and shift are not finite constants"
    if has_epilogue(layer) or layer.operand("residual"):
        return f"{layer.name} ends with an activation or an add"
    if not has_constant_weights(layer):
        return f"the weight of {layer.name} is not a float constant"
    return unless(
        form.axes <= {channel_axis(layer, layer.output)},
        "it is along another axis than the channels",
    )


def _join(match: Match) -> Value:
    """Two scales and shifts along one axis are one batch norm."""
    first, second = affine(match.node("first")), affine(match.root)
    assert first is not None
    assert second is not None
    (axis,) = first.axes | second.axes
    (scale, shift), (factor, offset) = first.along(axis), second.along(axis)
    constants = floats(scale * factor), floats(shift * factor + offset)
    return build("batch_norm", first.x, *constants, axis=axis, **epilogue_of(match.root)).output


def _cannot_join(match: Match) -> str | None:
    first, second = affine(match.node("first")), affine(match.root)
    if first is None or second is None or has_epilogue(match.node("first")):
        return "one of them is no scale and shift"
    axes = first.axes | second.axes
    fits = len(axes) == 1 and isinstance(first.x.shape[min(axes)], int)
    return unless(fits, "they are not along one axis")


def _absorb_padding(match: Match) -> Value:
    pairs = zip(match.root.attrs["padding"], match.node("pad").attrs["padding"][2:], strict=True)
    padding = tuple((own[0] + extra[0], own[1] + extra[1]) for own, extra in pairs)
    return rebuild(match.root, x=match["x"], padding=padding).output


def _is_other_padding(match: Match) -> str | None:
    attrs = match.node("pad").attrs
    zeros = attrs["mode"] == "constant" and attrs["value"] == 0
    return unless(zeros and attrs["padding"][:2] == ((0, 0), (0, 0)), "it is not zeros around maps")


def _padding_left(match: Match) -> list[tuple[Any, Any]]:
    """The convolution's padding without that of the outputs which are cut off."""
    conv, cut = match.node("conv"), match.root.attrs
    padding, axis = list(conv.attrs["padding"]), cut["axis"]
    before, after = padding[axis - 2]
    dropped = conv.output.shape[axis] - cut["start"] - cut["length"]
    padding[axis - 2] = before - cut["start"], after - dropped
    return padding


def _crop(match: Match) -> Value:
    return rebuild(match.node("conv"), padding=tuple(_padding_left(match))).output


def _cannot_crop(match: Match) -> str | None:
    """A causal convolution is mostly written as one that pads both ends, and drops the last."""
    conv, cut = match.node("conv"), match.root.attrs
    if cut["axis"] < 2 or (cut["step"], conv.attrs["stride"][cut["axis"] - 2]) != (1, 1):
        return "it does not cut neighbouring positions"
    sides = _padding_left(match)[cut["axis"] - 2]
    fits = all(isinstance(side, int) and side >= 0 for side in sides) and cut["length"] != 0
    return unless(fits and not conv.operand("residual"), "it cuts more than padding")


def _pad_pool(match: Match) -> Value:
    padding = tuple(before for before, _ in match.node("pad").attrs["padding"][2:])
    return rebuild(match.root, x=match["x"], padding=padding, count_padding=True).output


def _cannot_pad_pool(match: Match) -> str | None:
    """Exporters spell an average that counts its padding this way."""
    pool, sides = match.root.attrs, match.node("pad").attrs["padding"][2:]
    fits = all(
        before == after and isinstance(before, int) and isinstance(size, int) and 2 * before <= size
        for (before, after), size in zip(sides, pool["kernel"], strict=True)
    )
    plain = not (any(pool["padding"]) or pool["ceil_mode"])
    return _is_other_padding(match) or unless(fits and plain, "the pool cannot pad so")


def _scale_product(match: Match) -> Value:
    product, form = match.node("product"), affine(match.root)
    assert form is not None
    factor = product.attrs["factor"] * form.scale.item()
    return rebuild(product, factor=factor, **epilogue_of(match.root)).output


def _is_no_factor(match: Match) -> str | None:
    form = affine(match.root)
    fits = form is not None and not form.axes and not has_epilogue(match.node("product"))
    return unless(fits, "it is not one constant factor")


BATCH_NORM = Rule("batch norm", Op("batch_norm", LAYER), _fold, _cannot_fold)
CROP = Rule("cropped padding", Op("slice", Op("conv", name="conv")), _crop, _cannot_crop)
RULES = [
    BATCH_NORM,
    CROP,
    Rule("scale or shift", Op("mul|div|add", LAYER), _fold, _cannot_fold),
    Rule(
        "zero padding",
        Op("conv", Op("pad", "x", name="pad")),
        _absorb_padding,
        _is_other_padding,
        shared=True,
    ),
    Rule("padded average", Op("avg_pool", Op("pad", "x", name="pad")), _pad_pool, _cannot_pad_pool),
    Rule(
        "product's factor",
        Op("mul|div", Op("matmul", name="product")),
        _scale_product,
        _is_no_factor,
    ),
]
JOIN = Rule("scales and shifts", Op(_AFFINE, Op(_AFFINE, name="first")), _join, _cannot_join)
