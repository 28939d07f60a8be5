"""Derives the graph of a step, which has a key-value cache, from that of a whole pass.

In a causal model, tokens meet only in attention. So the hidden states need computing only for the
new tokens, given the keys and values of the earlier ones. Whatever else the model computes, such
as positions and masks, it still sees for the whole sequence, and the step cuts out its own rows.
That needs no knowledge of an architecture, and keeps the quantization and its bits.

What an encoder gives does not change from step to step, and becomes a graph of its own.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Block, Dim, Graph, InvalidGraph, Kind, Node, Shape, Size, Value, symbol
from qfuse.ir.sizes import substitute, symbols_in
from qfuse.ops import build, rebuild, verify
from qfuse.ops.cache import token_floats
from qfuse.ops.graph_builder import GraphBuilder
from qfuse.ops.registry import ShapeError
from qfuse.runtime.generation.branches import settle_branches
from qfuse.runtime.generation.fusions import fuse_step
from qfuse.runtime.generation.steadiness import is_steady

NEW, SCORED, CAPACITY = symbol("new_tokens"), symbol("scored_tokens"), symbol("cache_capacity")
_BY_TOKEN = ("linear", "layer_norm", "layer_norm_rows", "quantize_rows")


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


def cannot_generate(reason: str) -> QfuseError:
    return QfuseError(
        f"This model cannot generate: {reason}. It can still be called on a whole sequence."
    )


def token_input(graph: Graph) -> Value:
    """The input that holds the ids of the tokens that are generated."""
    inputs = {param.name: param for param in graph.inputs}
    only = graph.inputs[0] if len(graph.inputs) == 1 else None
    ids = inputs.get("decoder_input_ids") or inputs.get("input_ids") or only
    if ids is None or ids.rank != 2 or np.dtype(ids.dtype).kind != "i":
        raise cannot_generate("it does not take token ids of shape [batch, length]")
    return ids


def source_inputs(graph: Graph) -> list[Value]:
    """The inputs of the encoder, if there is one."""
    has_encoder = token_input(graph).name.startswith("decoder_")
    return [v for v in graph.inputs if has_encoder and not v.name.startswith("decoder_")]


def derive_step(whole: Graph, context: int | None) -> Step:
    """The step serves sequences of up to `context` tokens."""
    if whole.state:
        raise cannot_generate("it keeps state of its own between calls")
    copies: dict[Value, Value] = {}
    graph = whole.copy(copies)
    graph.body.results = [_logits(graph)]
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
        rewriter = _Rewriter(token_input(graph))
        logits = rewriter.rewrite(graph.body)
        scored = Value("int64", (SCORED,), name="scored_positions")
        params = [*graph.inputs, rewriter.places, scored, *rewriter.caches]
        for value in (*encoded, *decisions):
            params.append(value.like())
            value.replace_with(params[-1])
        graph.body.end.detach()
        step = Graph.of(Block(params, rewriter.nodes, [logits]))
        step.guards = graph.guards
        step.body.prune()
        fuse_step(step.body)
        verify(step)
    except (InvalidGraph, ShapeError) as error:
        raise cannot_generate(f"its tokens meet outside attention ({error})") from None
    pairs = [(v, encoder_copies[copy]) for v, copy in copies.items() if copy in encoder_copies]
    return Step(
        step,
        rewriter.caches,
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
        attends = node.op == "attention" and not node.attrs["causal"] and _has_fixed_heads(node)
        if attends and encoded.issuperset(node.operands[1:3]) and node.output not in encoded:
            _, key, value = node.operands[:3]
            attrs: Any = {"length": key.shape[2], "compact": node.attrs["compact"]}
            cache = build("cache", key, value, sources=node.sources, **attrs)
            attention = _cached_attention(node, cache, node.operand("mask"))
            graph.body.insert_before(node, cache, attention)
            node.output.replace_with(attention.output)
            graph.body.remove(node)


def _has_fixed_heads(attention: Node) -> bool:
    return all(isinstance(n, int) and n for v in attention.operands[:3] for n in v.shape[1::2])


def _cached_attention(node: Node, cache: Node, mask: Value | None) -> Node:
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


def _split_off(graph: Graph, results: list[Value]) -> tuple[Graph | None, dict[Value, Value]]:
    """A graph of the same inputs that gives only these values, and each value's copy in it."""
    copies: dict[Value, Value] = {}
    if not results:
        return None, copies
    body = graph.body.copy(copies)
    body.results = [copies[value] for value in results]
    body.prune()
    return Graph.of(body), copies


def _logits(graph: Graph) -> Value:
    names = graph.signature.output_names()
    named = [graph.outputs[index] for index, name in names.items() if name == "logits"]
    logits = next(iter(named or graph.outputs), None)
    if logits is None or logits.rank != 3 or not logits.is_float:
        raise cannot_generate("it does not give logits of shape [batch, length, vocabulary]")
    return logits


class _Rewriter(GraphBuilder):
    """`hidden` has the values that now hold only the new tokens."""

    def __init__(self, ids: Value) -> None:
        super().__init__()
        self.ids, (self.batch, self.length) = ids, ids.shape
        if not (isinstance(self.length, Size) and self.length.symbol):
            raise cannot_generate(f"its capture fixed the length at {self.length} tokens")
        self.name = self.length.symbol
        self.places = Value("int64", (NEW,), name="positions")
        self.caches: list[Value] = []
        self.hidden: set[Value] = set()
        self._cached: dict[Value, Value] = {}
        self._cuts: dict[tuple[Value, int, Dim], Value] = {}
        # All attention shares one cache, which gets wider with each.
        self._past = Value("float32", (self.batch, CAPACITY, 0), name="cache")
        self._writers: dict[tuple[Value, Value, bool], Node] = {}
        self._tail: set[Node] = set()
        self._cut_nodes: dict[tuple[Node, Dim], Node] = {}

    def op(self, name: str, *inputs: Value | None, **attrs: Any) -> Value:
        """Unlike a front end's nodes, these may read codes of 16 bits."""
        self.nodes.append(build(name, *inputs, **attrs))
        return self.nodes[-1].output

    def rewrite(self, body: Block) -> Value:
        """Fills `nodes`, and gives the last tokens' logits."""
        from_ids = {self.ids}
        for node in body.nodes:
            reads_ids = not from_ids.isdisjoint(node.operands)
            from_ids.update(node.outputs if reads_ids else ())
            if self.hidden.intersection(node.operands) or (reads_ids and node.operator.has_weight):
                self._narrow(node)
            else:
                self.nodes.append(node)
        (logits,) = body.results
        if logits not in self.hidden:
            raise cannot_generate("its logits do not come from its tokens")
        self._tail = set(itertools.takewhile(_keeps_tokens_apart, reversed(self.nodes)))
        return self._last(logits, 1, SCORED)

    def _token_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self.name in symbols_in(size)]

    def _narrow(self, node: Node) -> None:
        """Makes the node compute only for the new tokens."""
        if node.blocks:
            raise cannot_generate("its layers branch or loop")
        if node.op == "attention":
            self._attend(node)
            return
        # Scores have an axis of queries and then one of keys, which stays whole.
        makes_scores = any(len(self._token_axes(v.shape)) > 1 for v in node.outputs)
        reads_scores = any(self._token_axes(v.shape) for v in self.hidden & {*node.operands})
        if node.operator.kind is Kind.PRODUCT and (makes_scores or reads_scores):
            node.set_input(1, self._with_past(node.operands[1]))
            node.set_input(0, self._new_rows(node.operands[0], makes_scores))
        else:
            node.inputs = [v and self._new_rows(v, makes_scores) for v in node.inputs]
        if not (reads_scores and node.attrs.get("axis") == node.operands[0].rank - 1):
            node.attrs = {key: self._resized(a, makes_scores) for key, a in node.attrs.items()}
        for value in node.outputs:
            value.shape = self._resized(value.shape, makes_scores)
            if any(n % NEW != 0 for n in value.shape if str(NEW) in symbols_in(n)):
                raise cannot_generate(f"{node.name} mixes neighbouring tokens outside attention")
        self.nodes.append(node)
        self.hidden.update(node.outputs)

    def _resized(self, sizes: Any, keeps_keys: bool = False) -> Any:
        if keeps_keys and isinstance(sizes, tuple) and sizes:
            return (*self._resized(sizes[:-1]), sizes[-1])
        return substitute(sizes, {self.name: NEW})

    def _new_rows(self, value: Value, among_scores: bool = False) -> Value:
        """An operand as the new tokens need it."""
        axes = self._token_axes(value.shape)
        axes = [axis for axis in axes if not (among_scores and axis == value.rank - 1)]
        if value in self.hidden or not axes:
            return value
        size = value.shape[axes[0]]
        if len(axes) == 1 and (size == self.length or size % self.length != 0):
            # A size such as `min(length, 512)` must come out as the length, or be broadcast.
            shape = (*value.shape[: axes[0]], self.length, *value.shape[axes[0] + 1 :])
            return self._last(self.expand(value, shape), axes[0], NEW)
        if value.producer is None or value.producer.operator.is_control:
            raise cannot_generate(f"its {value.name or 'input'} has no one row for each token")
        node = value.producer
        operands = [v and self._new_rows(v) for v in node.inputs]
        attrs = {key: self._resized(item) for key, item in node.attrs.items()}
        return self._again(value, operands, attrs)

    def _again(self, value: Value, operands: list[Value | None], attrs: dict[str, Any]) -> Value:
        """What the value's producer gives for other operands."""
        node = value.producer
        assert node is not None
        quant: Any = node.output.quant
        self.nodes.append(build(node.op, *operands, quant=quant, sources=node.sources, **attrs))
        return self.nodes[-1].outputs[node.outputs.index(value)]

    def _last(self, value: Value, axis: int, rows: Dim) -> Value:
        """The last rows along an axis. Where that is easy, the others are not computed."""
        if (value, axis, rows) not in self._cuts:
            self._cuts[value, axis, rows] = self._cut(value, axis, rows)
        return self._cuts[value, axis, rows]

    def _cut(self, value: Value, axis: int, rows: Dim) -> Value:
        node, size = value.producer, value.shape[axis]
        if size == rows:
            return value
        if node in self._tail and node.op in _BY_TOKEN and (node.output.rank, axis) == (3, 1):
            if (node, rows) not in self._cut_nodes:
                operands = [
                    self._last(v, 1, rows) if v and v.shape[1:2] == (size,) else v
                    for v in node.inputs
                ]
                self._again(node.output, operands, node.attrs)
                self._cut_nodes[node, rows] = self.nodes[-1]
            return self._cut_nodes[node, rows].outputs[node.outputs.index(value)]
        if node and node.op == "reshape" and _squeezed(node["x"]) == _squeezed(value):
            x, shape = node["x"], (*value.shape[:axis], rows, *value.shape[axis + 1 :])
            alike = [own for own, n in enumerate(x.shape) if n == size]
            return self.reshape(self._last(x, alike[value.shape[:axis].count(size)], rows), shape)
        if node and node.op == "permute":
            x = self._last(node["x"], node.attrs["axes"][axis], rows)
            return self.permute(x, node.attrs["axes"])
        if node and _picks_rows(node) and axis < node.operands[1].rank:
            table, ids = node.operands
            return self._again(value, [table, self._last(ids, axis, rows)], node.attrs)
        if node is None or not _is_pointwise(node, axis - value.rank):
            return self.slice(value, axis, size - rows, rows)
        operands = [
            self._last(v, own, rows) if v and own >= 0 and v.shape[own] == size else v
            for v in node.inputs
            for own in [axis - value.rank + (v.rank if v else 0)]
        ]
        attrs = dict(node.attrs)
        if node.op == "expand":
            attrs["shape"] = (*value.shape[:axis], rows, *value.shape[axis + 1 :])
        return self._again(value, operands, attrs)

    def _with_past(self, value: Value) -> Value:
        """A value of the new tokens, for all tokens."""
        if value not in self.hidden:
            return value
        if value not in self._cached:
            self._cached[value] = self._cache(value)
        return self._cached[value]

    def _cache(self, value: Value) -> Value:
        node = value.producer
        assert node is not None
        is_by_token = value.shape[0] == self.batch and NEW in value.shape[1:-1]
        if node.operator.is_view and (_repeated(value) or not is_by_token):
            attrs = {key: substitute(a, {str(NEW): self.length}) for key, a in node.attrs.items()}
            return self._again(value, [self._with_past(node["x"])], attrs)
        if not (is_by_token and value.is_float):
            raise cannot_generate(f"no cache fits the keys or values of {node.name}")
        axis = value.shape.index(NEW)
        shape = (*value.shape[:axis], CAPACITY, *value.shape[axis + 1 :])
        self.caches.append(Value("float32", shape, name=f"cache{len(self.caches)}"))
        written = self.op("scatter", self.caches[-1], value, self.places, axis=axis)
        return self.slice(written, axis, 0, self.length)

    def _attend(self, node: Node) -> None:
        (query, key, value), mask = node.operands[:3], node.operand("mask")
        if query not in self.hidden:
            raise cannot_generate(f"the queries of {node.name} do not come from its tokens")
        mask = mask and self._new_rows(mask, among_scores=True)
        is_new = all(v in self.hidden and v.shape[::2] == (self.batch, NEW) for v in (key, value))
        if is_new and query.shape[2] == NEW and _has_fixed_heads(node):
            result = _cached_attention(node, self._write(key, value, node), mask)
        else:
            mask = self._causal(mask) if node.attrs["causal"] else mask
            past = {"key": self._with_past(key), "value": self._with_past(value)}
            result = rebuild(node, **past, mask=mask, causal=False, sources=node.sources)
        self.nodes.append(result)
        node.output.replace_with(result.output)
        node.detach()
        self.hidden.add(result.output)

    def _write(self, key: Value, value: Value, attention: Node) -> Node:
        """The node that adds them to the cache. Heads that the model repeats are kept once."""
        shared = _unrepeated_heads(key), _unrepeated_heads(value)
        if shared[0] and shared[1] and shared[0].shape[1] == shared[1].shape[1]:
            key, value = shared[0], shared[1]
        compact = attention.attrs["compact"]
        if (key, value, compact) not in self._writers:
            if not self._writers:
                self.caches.append(self._past)
            offset = self._past.shape[2]
            floats = token_floats(key.shape[1], key.shape[3], value.shape[3], compact)
            self._past.shape = (self.batch, CAPACITY, offset + floats)
            attrs: Any = {"length": self.length, "offset": offset, "compact": compact}
            writer = build("cache", key, value, self._past, sources=attention.sources, **attrs)
            self._writers[key, value, compact] = writer
            self.nodes.append(writer)
        return self._writers[key, value, compact]

    def _causal(self, mask: Value | None) -> Value:
        seen = self.op("le", self.op("arange", length=self.length), self.unsqueeze(self.places, 1))
        hidden = self.cast(-np.inf, "float32")
        return self.op("where", mask or self.cast(0, "float32"), hidden, seen)


def _keeps_tokens_apart(node: Node) -> bool:
    return (
        node.op not in ("attention", "cached_attention") and node.operator.kind is not Kind.PRODUCT
    )


def _picks_rows(node: Node) -> bool:
    """As from a table of positions."""
    is_lookup = node.op == "index" and not node.attrs["axis"] and len(node.operands) == 2
    return is_lookup or node.op == "embedding"


def _squeezed(value: Value) -> list[Dim]:
    return [size for size in value.shape if size != 1]


def _is_pointwise(node: Node, axis: int) -> bool:
    """Whether a row of its output, along an axis counted from the end, needs only that row."""
    sizes = {v.shape[axis] for v in node.operands if v.rank >= -axis}
    plain = node.operator.keeps_axes and not ({"axis", "padding"} & node.attrs.keys())
    beside = node.op == "cat" and node.attrs["axis"] != node.output.rank + axis
    return (plain or beside or node.op == "expand") and sizes <= {1, node.output.shape[axis]}


def _repeated(value: Value) -> Value | None:
    """What the value repeats, if it is a view of an `expand`."""
    node = value.producer
    while node is not None and node.op in ("reshape", "permute"):
        node = node["x"].producer
    return node["x"] if node is not None and node.op == "expand" else None


def _unrepeated_heads(value: Value) -> Value | None:
    """The [batch, head, token, size] of which the value has each head several times in a row."""
    source = _repeated(value)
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
