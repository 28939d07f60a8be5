"""Makes attention's masks as small as what they hold.

While it is traced, a model cannot look at its mask, so it builds one that is as large as the
attention scores from `arange(n) >= 0` and the like. Left in, that would be read on every call.
"""

from typing import Any

import numpy as np

from qfuse import ops
from qfuse.ir import Block, Const, Match, Node, Op, Rule, Value, constant, rewrite


def narrow_masks(body: Block) -> None:
    rewrite(body, _RULES)
    for block in body.blocks():
        masks: dict[tuple[Any, ...], Value] = {}
        for node in list(block.nodes):
            if node.op == "attention":
                _narrow_mask(block, node, masks)
    body.prune()


def _unviewed(value: Value, views: tuple[str, ...]) -> Value:
    while value.producer is not None and value.producer.op in views:
        value = value.producer.operands[0]
    return value


def _is_all(value: Value, number: float) -> bool:
    data = _unviewed(value, ("reshape", "expand")).data
    return data is not None and bool((data == number).all())


def _expanded(x: Value, match: Match) -> Value:
    return ops.build("expand", x, shape=match.root.output.shape).output


def _counts(value: Value) -> bool:
    producer = _unviewed(value, ("reshape",)).producer
    return producer is not None and producer.op == "arange"


def _unless(condition: bool) -> str | None:
    return None if condition else "it does something"


_RULES = (
    Rule(
        "position + 0",
        Op("add", Op("arange", name="x"), Const("zero"), name="add"),
        lambda m: ops.rebuild(m.node("x")).output,
        lambda m: _unless(
            m["zero"].rank == 0 and _is_all(m["zero"], 0) and m.root.attrs["weights"] == (1, 1)
        ),
        shared=True,
    ),
    Rule(
        "0 <= position",
        Op("le", Const("zero"), "x"),
        lambda m: _expanded(constant(np.True_), m),
        lambda m: _unless(_is_all(m["zero"], 0) and _counts(m["x"])),
    ),
    *(
        Rule(
            "true and x",
            Op("and", *operands),
            lambda m: _expanded(m["x"], m),
            lambda m: _unless(m["x"].dtype == "bool" and _is_all(m["true"], True)),
        )
        for operands in (("true", "x"), ("x", "true"))
    ),
)


def _narrow_mask(block: Block, attention: Node, masks: dict[tuple[Any, ...], Value]) -> None:
    """Attention broadcasts its mask itself, and needs none that hides nothing.

    `masks` has those made from booleans so far, which every layer can share.
    """
    *operands, mask = attention.inputs
    if mask is None:
        return
    mask = _unviewed(mask, ("expand",))
    match mask.producer:
        case Node(op="where", operands=[kept, hidden, condition]) if (
            kept.rank == hidden.rank == 0 and kept.data is not None and hidden.data is not None
        ):
            condition = _unviewed(condition, ("expand",))
            key = (condition, kept.data.item(), hidden.data.item())
            if key not in masks:
                choice = ops.build("where", kept, hidden, condition, sources=mask.producer.sources)
                block.insert_before(attention, choice)
                masks[key] = kept if _is_all(condition, True) else choice.output
            mask = masks[key]
    attention.inputs = [*operands, None if _is_all(mask, 0) else mask]
