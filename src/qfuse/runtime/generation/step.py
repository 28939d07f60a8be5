"""Derives the graph of a step, which has a key-value cache, from that of a whole pass.

In a causal model, tokens meet only in attention. So the hidden states need computing only for the
new tokens, given the keys and values of the earlier ones. Whatever else the model computes, such
as positions and masks, it still sees for the whole sequence, and the step cuts out its own rows.
That needs no knowledge of an architecture, and keeps the quantization and its bits.

What an encoder gives does not change from step to step, and becomes a graph of its own.
"""

from typing import Any, NamedTuple

from qfuse.ir import Block, Graph, InvalidGraph, Value
from qfuse.ir.sizes import symbols_in
from qfuse.ops import build, verify
from qfuse.ops.registry import ShapeError
from qfuse.runtime.generation.branches import settle_branches
from qfuse.runtime.generation.fusions import fuse_step
from qfuse.runtime.generation.heads import cached_attention, has_fixed_heads
from qfuse.runtime.generation.narrowing import Narrower
from qfuse.runtime.generation.signature import (
    SCORED,
    cannot_generate,
    logits_output,
    source_inputs,
    token_input,
)
from qfuse.runtime.generation.steadiness import is_steady


class Step(NamedTuple):
    """`graph` gives the logits of the last few tokens.

    It takes a whole pass's inputs, the positions of the new tokens and of those few, the `caches`,
    and the results of `encoder` and of `switches`. It writes the new keys and values into the
    caches and returns none, so an executor must do that in place. They hold only until a switch
    changes. `copies` pairs values of the whole pass with those of these graphs. It is `steady` if
    nothing depends on the sequence's length.
    """

    graph: Graph
    caches: list[Value]
    encoder: Graph | None
    switches: Graph | None
    copies: list[tuple[Value, Value]]
    steady: bool


def derive_step(whole: Graph, context: int | None) -> Step:
    """The step serves sequences of up to `context` tokens."""
    if whole.state:
        raise cannot_generate("it keeps state of its own between calls")
    copies: dict[Value, Value] = {}
    graph = whole.copy(copies)
    graph.body.results = [logits_output(graph)]
    if context:
        settle_branches(graph.body, token_input(graph), context)
    graph.body.prune()
    steady = is_steady(graph, token_input(graph))
    _cache_cross_attention(graph)
    encoded = _encoded(graph)
    encoder, encoder_copies = _split_off(graph, encoded)
    decisions = _decisions(graph)
    switches, _ = _split_off(graph, decisions)
    try:
        narrower = Narrower(token_input(graph))
        logits = narrower.rewrite(graph.body)
        scored = Value("int64", (SCORED,), name="scored_positions")
        params = [*graph.inputs, narrower.places, scored, *narrower.caches]
        for value in (*encoded, *decisions):
            params.append(value.like())
            value.replace_with(params[-1])
        graph.body.end.detach()
        step = Graph.of(Block(params, narrower.nodes, [logits]))
        step.guards = graph.guards
        step.body.prune()
        fuse_step(step.body)
        verify(step)
    except (InvalidGraph, ShapeError) as error:
        raise cannot_generate(f"its tokens meet outside attention ({error})") from None
    pairs = [(v, encoder_copies[copy]) for v, copy in copies.items() if copy in encoder_copies]
    return Step(
        step,
        narrower.caches,
        encoder,
        switches,
        [*copies.items(), *pairs],
        steady and not decisions,
    )


def _encoded(graph: Graph) -> list[Value]:
    """What the decoder reads of the encoder's work, such as cross-attention's keys and values."""
    sources, length = source_inputs(graph), symbols_in(token_input(graph).shape[1])
    changing, reached, encoded = set(graph.inputs) - set(sources), set(sources), set[Value]()
    for node in graph.body.nodes:
        if changing.intersection(node.operands) or length & symbols_in((*node.attrs.values(),)):
            changing.update(node.outputs)
        elif reached.intersection(node.operands):
            reached.update(node.outputs)
            if node.operator.has_weight or encoded.intersection(node.operands):
                encoded.update(node.outputs)
    readers = [node for node in graph.body.nodes if changing.intersection(node.outputs)]
    return list(dict.fromkeys(v for node in readers for v in node.operands if v in encoded))


def _decisions(graph: Graph) -> list[Value]:
    """What the model decides for a whole sequence, such as to stretch a long one's positions."""
    ids, learned = token_input(graph), set[Value]()
    growing, length, found = {ids}, symbols_in(ids.shape[1]), []
    for node in graph.body.nodes:
        if node.operator.has_weight or learned.intersection(node.operands):
            learned.update(node.outputs)
        elif growing.intersection(node.operands) or length & symbols_in((*node.attrs.values(),)):
            whole = [v for v in node.outputs if not length & symbols_in(v.shape)]
            found += [v for v in whole if v.dtype == "bool"]
            growing.update(node.outputs)
    return found


def _cache_cross_attention(graph: Graph) -> None:
    """Has the encoder leave its keys and values as attention reads them."""
    encoded = set(_encoded(graph))
    for node in list(graph.body.nodes):
        attends = node.op == "attention" and not node.attrs["causal"] and has_fixed_heads(node)
        if attends and encoded.issuperset(node.operands[1:3]) and node.output not in encoded:
            _, key, value = node.operands[:3]
            attrs: Any = {"length": key.shape[2], "compact": node.attrs["compact"]}
            cache = build("cache", key, value, sources=node.sources, **attrs)
            attention = cached_attention(node, cache, node.operand("mask"))
            graph.body.insert_before(node, cache, attention)
            node.output.replace_with(attention.output)
            graph.body.remove(node)


def _split_off(graph: Graph, results: list[Value]) -> tuple[Graph | None, dict[Value, Value]]:
    """A graph of the same inputs that gives only these values, and each value's copy in it."""
    copies: dict[Value, Value] = {}
    if not results:
        return None, copies
    body = graph.body.copy(copies)
    body.results = [copies[value] for value in results]
    body.prune()
    return Graph.of(body), copies
