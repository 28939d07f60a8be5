"""Tells when in-place operators can simply be read as their pure twins.

That holds for nearly every model, and spares tracing it a second time to make it functional.
"""

import operator
from typing import Any

import torch
from torch import fx

from qfuse.torch_internals import HigherOrderOperator, OpOverload, schema

# These may return a view of an operand, though their schemas do not say so.
_UNDECLARED_VIEWS = frozenset({
    "_unsafe_view", "alpha_dropout", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors",
    "dropout", "einsum", "feature_alpha_dropout", "feature_dropout", "meshgrid", "sum_to_size",
    "type_as", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes",
})  # fmt: skip


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload)


def pure_twin(op: Any) -> Any:
    """`add` for `add_`; the operator itself if it is pure; `None` if there is no such twin."""
    if not schema(op).is_mutable:
        return op
    if len(schema(op).returns) != 1:
        return None
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    # Overloads' names do not pair up: `pow_.Scalar` is `pow.Tensor_Scalar`.
    forms = [getattr(packet, form) for form in packet.overloads()] if packet is not None else []
    twins = (f for f in forms if not schema(f).is_mutable and _arguments(f) == _arguments(op))
    return next(twins, None)


def _arguments(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema(op).arguments]


def mutates_visibly(module: fx.GraphModule) -> bool:
    """Whether a changed tensor is an input, or is read afterwards under an older name."""
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    # For each node, all those so far that may share its memory.
    aliases: dict[fx.Node, list[fx.Node]] = {}
    for node in module.graph.nodes:
        sources = _viewed(node)
        group = list({alias: None for source in sources for alias in aliases[source]})
        if is_operator(node.target) and schema(node.target).is_mutable:
            if pure_twin(node.target) is None:
                return True
            if any(alias.op != "call_function" for alias in group):
                return True
            if any(order[user] > order[node] for alias in group for user in alias.users):
                return True
            # What is read from here on was made by this node.
            group = []
        group.append(node)
        aliases.update(dict.fromkeys(group, group))
    return any(mutates_visibly(m) for m in module.children() if isinstance(m, fx.GraphModule))


def _viewed(node: fx.Node) -> list[fx.Node]:
    """The nodes whose memory this one's result may share."""
    target: Any = node.target
    if is_operator(target):
        if any(result.alias_info for result in schema(target).returns):
            return node.all_input_nodes[:1]
        return node.all_input_nodes if target.overloadpacket.__name__ in _UNDECLARED_VIEWS else []
    is_block = isinstance(target, HigherOrderOperator)
    return node.all_input_nodes if is_block or target is operator.getitem else []
