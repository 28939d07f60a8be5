"""Turns attention into the form that reads a cache, where shared heads are kept once."""

from typing import Any

from qfuse.ir import Node, Value
from qfuse.ops import build


def has_fixed_heads(attention: Node) -> bool:
    return all(isinstance(n, int) and n for v in attention.operands[:3] for n in v.shape[1::2])


def cached_attention(node: Node, cache: Node, mask: Value | None) -> Node:
    quant: Any = node.output.quant
    return build(
        "cached_attention",
        node["query"],
        cache.output,
        mask,
        quant=quant,
        sources=node.sources,
        scale=node.attrs["scale"],
        causal=node.attrs["causal"],
        heads=cache["key"].shape[1],
        keys=cache.attrs["length"],
        value_size=cache["value"].shape[3],
        compact=cache.attrs["compact"],
    )


def repeated(value: Value) -> Value | None:
    """What the value repeats, if it is a view of an `expand`."""
    node = value.producer
    while node is not None and node.op in ("reshape", "permute"):
        node = node["x"].producer
    return node["x"] if node is not None and node.op == "expand" else None


def unrepeated_heads(value: Value) -> Value | None:
    """The [batch, head, token, size] of which the value has each head several times in a row."""
    source = repeated(value)
    if source is None or value.producer is None:
        return None
    if value.producer.op == "reshape":
        # The copies of a head lie along an axis of their own, which the reshape merges.
        copies, split = value.producer["x"], source.producer
        if not (split and split.op == "reshape" and copies.producer in source.users):
            return None
        heads, source = source.shape, split["x"]
        if heads != (*source.shape[:2], 1, *source.shape[2:]) or copies.shape[:2] != heads[:2]:
            return None
    elif value.producer.op != "expand":
        return None
    fits = source.rank == 4 and source.shape[0] == value.shape[0]
    return source if fits and source.shape[2:] == value.shape[2:] else None
