"""Fusions for a step's graph. They change no bit, and leave a layer few steps to hand over."""

from collections.abc import Sequence
from typing import NamedTuple

from qfuse.ir import Block, Const, Match, Node, Op, Value
from qfuse.ir.pattern import matches
from qfuse.ops import build

_HALVES = Op(
    "cat", Op("mul", Op("slice", "x", name="upper"), Const("sign")), Op("slice", "x", name="lower")
)
_ROTARY = Op("add", Op("mul", "x", "cosines"), Op("mul", _HALVES, "sines"))
# Only the first elements of each head are turned.
_PARTIAL = Op("cat", "turned", Op("slice", "whole", name="rest"))


class _Rotary(NamedTuple):
    x: Value
    cosines: Value
    sines: Value


def fuse_step(body: Block) -> None:
    for node in list(body.nodes):
        if node.op in ("cache", "cached_attention"):
            head = node.operands[0]
            if found := _rotary(body, head) or _partial_rotary(body, head):
                node.inputs = [found.x, *node.inputs[1:3], found.cosines, found.sines]
        elif node.op == "quantize_rows":
            _fuse_gate(body, node)
    body.prune()


def _fuse_gate(body: Block, node: Node) -> None:
    """A gated activation's product is taken as its rows are quantized."""
    x = node["x"]
    product = x.producer
    if not (product and product.op == "mul" and x.users == [node] and _are_plain([product])):
        return
    if all(factor.shape == x.shape for factor in product.operands):
        sources = (*product.sources, *node.sources)
        fused = build(
            "gated_rows", *product.inputs, *node.inputs[1:], sources=sources, **node.attrs
        )
        body.insert_before(node, fused)
        for old, new in zip(node.outputs, fused.outputs, strict=True):
            old.replace_with(new)


def _matches(pattern: Op, body: Block, value: Value) -> list[Match]:
    found = matches(pattern, body, value.producer) if value.producer else ()
    return [match for match in found if _are_plain(match.members)]


def _are_plain(nodes: Sequence[Node]) -> bool:
    """Whether they take two floats at most, and do no more than their names say."""
    return all(
        len(node.inputs) <= 2
        and all(value.is_float for value in (*node.operands, node.output))
        and not (node.attrs.get("activation") or node.attrs.get("clamp"))
        and node.attrs.get("weights", (1, 1)) == (1, 1)
        and node.attrs.get("axis", 3) == 3
        for node in nodes
    )


def _span(node: Node) -> tuple[object, ...]:
    return node.op, *map(node.attrs.get, ("axis", "start", "length", "step"))


def _rotary(body: Block, value: Value) -> _Rotary | None:
    """The parts of `x * cosines + cat(-upper half, lower half) * sines`."""
    for match in _matches(_ROTARY, body, value):
        x, cosines, sines, sign = match["x"], match["cosines"], match["sines"], match["sign"].data
        size = value.shape[3]
        if not isinstance(size, int) or size % 2 or x.shape != value.shape:
            continue
        spans = [("slice", 3, start, size // 2, 1) for start in (0, size // 2)]
        halves = [_span(match.node(name)) for name in ("lower", "upper")] == spans
        serves_all_heads = (1, 1, 1, *cosines.shape)[-3::2] == (1, size)
        negates = sign is not None and sign.size == 1 and sign.item() == -1
        if halves and negates and serves_all_heads and cosines.shape == sines.shape:
            return _Rotary(x, cosines, sines)
    return None


def _partial_rotary(body: Block, value: Value) -> _Rotary | None:
    for match in _matches(_PARTIAL, body, value):
        whole, found = match["whole"], _rotary(body, match["turned"])
        if found and (part := found.x.producer) and part.operands[:1] == [whole]:
            size = found.x.shape[3]
            spans = [("slice", 3, 0, size, 1), ("slice", 3, size, whole.shape[3] - size, 1)]
            if [_span(part), _span(match.node("rest"))] == spans:
                return found._replace(x=whole)
    return None
