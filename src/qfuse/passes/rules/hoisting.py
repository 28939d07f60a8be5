"""Moves an operator ahead of a view or a max pool, to where an earlier one can take it in."""

from collections.abc import Callable

import numpy as np

from qfuse.ir import Kind, Match, Node, Op, Rule, Value
from qfuse.ir.operator import Operator
from qfuse.ops import FUNCTIONS, rebuild
from qfuse.passes.rules.common import affine, floats, has_epilogue, inverse_axes, unless


def _rearranges(operator: Operator) -> bool:
    """A view that shows each element once."""
    return operator.is_view and not operator.keeps_axes


def _rearranges_or_pools(operator: Operator) -> bool:
    return _rearranges(operator) or (operator.kind is Kind.EXTREME and operator.is_spatial)


def _origin(view: Node, through: Callable[[Operator], bool]) -> Node | None:
    """The operator behind a chain of such nodes, if nothing else reads along it."""
    node: Node | None = view
    while node is not None and through(node.operator):
        value = node.operands[0]
        node = value.producer if len(value.users) == 1 else None
    return node


def _swap(match: Match, **changes: object) -> Value:
    view, root = match.node("view"), match.root
    moved = rebuild(root, sources=root.sources, **changes)
    return rebuild(view, x=moved.output, sources=view.sources).output


def _no_host(match: Match) -> str | None:
    """A clamp never changes which element is the largest, so it commutes with max pooling too."""
    clamp = match.root.op == "clamp"
    host = _origin(match.node("view"), _rearranges_or_pools if clamp else _rearranges)
    fits = host is not None and host.operator.has_epilogue and (clamp or not has_epilogue(host))
    return unless(fits, "no operator before it has room in its epilogue")


def _hoist_affine(match: Match) -> Value:
    """The constants are permuted the other way."""
    root, axes = match.root, match.node("view").attrs["axes"]
    if root.op == "batch_norm":
        return _swap(match, x=match["x"], axis=axes[root.attrs["axis"]])
    operands = {}
    for name, value in zip("ab", root.operands, strict=True):
        if value.data is None:
            operands[name] = match["x"]
        else:
            full = np.reshape(value.data, (1,) * (len(axes) - value.rank) + value.data.shape)
            operands[name] = floats(full.transpose(inverse_axes(axes)), value)
    return _swap(match, **operands)


def _no_layer(match: Match) -> str | None:
    form, layer = (
        affine(match.root),
        _origin(match.node("view"), lambda operator: operator.name == "permute"),
    )
    fits = (
        layer is not None
        and (layer.operator.is_layer or layer.op == "layer_norm")
        and not has_epilogue(layer)
    )
    return unless(fits and form and len(form.axes) <= 1, "no layer before it can fold it")


ACTIVATION = Rule(
    "activation after a view",
    Op(
        "|".join(["clamp", *FUNCTIONS]),
        Op(_rearranges_or_pools, "x", name="view"),
    ),
    lambda match: _swap(match, x=match["x"]),
    _no_host,
)
AFFINE = Rule(
    "scale or shift after a permute",
    Op("mul|div|add|batch_norm", Op("permute", "x", name="view")),
    _hoist_affine,
    _no_layer,
)
