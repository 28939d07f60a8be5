"""Derives the graph of a step, which has a key-value cache, from that of a whole pass.

In a causal model, tokens meet only in attention. So the hidden states need computing only for the
new tokens, given the keys and values of the earlier ones. Whatever else the model computes, such
as positions and masks, it still sees for the whole sequence, and the step cuts out its own rows.
That needs no knowledge of an architecture, and keeps the quantization and its bits.
"""

from typing import Any, NamedTuple

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Block, Dim, Graph, InvalidGraph, Kind, Node, Shape, Size, Value, symbol
from qfuse.ir.sizes import substitute, symbols_in
from qfuse.ops import build, rebuild, verify
from qfuse.ops.graph_builder import GraphBuilder
from qfuse.ops.registry import ShapeError

NEW, CAPACITY = symbol("new_tokens"), symbol("cache_capacity")


class Step(NamedTuple):
    """`graph` gives the last token's logits, from a whole pass's inputs, positions and `caches`.

    The positions are those of the new tokens. The graph scatters their keys and values into the
    caches, and returns none, so an executor must do that in place. `copies` has the graph's value
    for each of the whole pass's.
    """

    graph: Graph
    caches: list[Value]
    copies: dict[Value, Value]


def cannot_generate(reason: str) -> QfuseError:
    return QfuseError(
        f"This model cannot generate: {reason}. It can still be called on a whole sequence."
    )


def token_input(graph: Graph) -> Value:
    """The input that holds the token ids."""
    named = [param for param in graph.inputs if param.name == "input_ids"] or graph.inputs
    if len(named) != 1 or named[0].rank != 2 or np.dtype(named[0].dtype).kind != "i":
        raise cannot_generate("it does not take token ids of shape [batch, length]")
    return named[0]


def derive_step(whole: Graph) -> Step:
    if whole.state:
        raise cannot_generate("it keeps state of its own between calls")
    copies: dict[Value, Value] = {}
    graph = whole.copy(copies)
    graph.body.results = [_logits(graph)]
    graph.body.prune()
    try:
        rewriter = _Rewriter(token_input(graph))
        logits = rewriter.rewrite(graph.body)
        params = [*graph.inputs, rewriter.places, *rewriter.caches]
        graph.body.end.detach()
        step = Graph.of(Block(params, rewriter.nodes, [logits]))
        step.guards = graph.guards
        step.body.prune()
        verify(step)
    except (InvalidGraph, ShapeError) as error:
        raise cannot_generate(f"its tokens meet outside attention ({error})") from None
    return Step(step, rewriter.caches, copies)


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
        self._masks: dict[tuple[Value, Dim, Dim], Value] = {}

    def rewrite(self, body: Block) -> Value:
        """Fills `nodes`, and gives the last token's logits."""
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
        return self._last(logits, 1, 1)

    def _token_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self.name in symbols_in(size)]

    def _narrow(self, node: Node) -> None:
        """Makes the node compute only for the new tokens."""
        if node.blocks:
            raise cannot_generate(f"{node.name} branches or loops")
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
        if len(axes) == 1 and value.shape[axes[0]] == self.length:
            return self._last(value, axes[0], NEW)
        # It is made from sizes alone, as an index of the rows of a flattened batch is.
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
        if node and node.op == "linear" and (value.rank, axis) == (3, 1) and len(value.users) == 1:
            operands = [
                self._last(v, 1, rows) if v and v.shape[1:2] == (size,) else v for v in node.inputs
            ]
            return self._again(value, operands, node.attrs)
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
        is_compact = value.shape[0] == self.batch and NEW in value.shape[1:-1]
        if node.operator.is_view and (_repeated(value) or not is_compact):
            attrs = {key: substitute(a, {str(NEW): self.length}) for key, a in node.attrs.items()}
            return self._again(value, [self._with_past(node["x"])], attrs)
        if not (is_compact and value.is_float):
            raise cannot_generate(f"no cache fits the keys or values of {node.name}")
        axis = value.shape.index(NEW)
        shape = (*value.shape[:axis], CAPACITY, *value.shape[axis + 1 :])
        self.caches.append(Value("float32", shape, name=f"cache{len(self.caches)}"))
        written = self.op("scatter", self.caches[-1], value, self.places, axis=axis)
        return self.slice(written, axis, 0, self.length)

    def _attend(self, node: Node) -> None:
        (query, key, value), mask = node.operands[:3], node.operand("mask")
        if not self.hidden.issuperset((query, key, value)):
            raise cannot_generate(f"{node.name} attends to more than the tokens")
        mask = mask and self._new_rows(mask, among_scores=True)
        if node.attrs["causal"]:
            mask = self._causal(mask)
        batch, heads, queries, size = query.shape
        keys, values = _unrepeated_heads(key), _unrepeated_heads(value)
        if not (mask and keys and values and keys.shape[1] == values.shape[1]):
            key, value = self._with_past(key), self._with_past(value)
        else:
            # The heads that share their keys become further queries of one head.
            shared = keys.shape[1]
            key, value = (
                self.reshape(self._with_past(x), (batch, shared, self.length, x.shape[-1]))
                for x in (keys, values)
            )
            query = self.reshape(query, (batch, shared, heads // shared * queries, size))
            mask = self._grouped(mask, heads, shared)
        result = rebuild(
            node, query=query, key=key, value=value, mask=mask, causal=False, sources=node.sources
        )
        self.nodes.append(result)
        attended = self.reshape(result.output, (batch, heads, queries, value.shape[-1]))
        node.output.replace_with(attended)
        node.detach()
        self.hidden.add(attended)

    def _causal(self, mask: Value | None) -> Value:
        seen = self.op("le", self.op("arange", length=self.length), self.unsqueeze(self.places, 1))
        hidden = self.cast(-np.inf, "float32")
        return self.op("where", mask or self.cast(0, "float32"), hidden, seen)

    def _grouped(self, mask: Value, heads: Dim, shared: Dim) -> Value:
        if (mask, heads, shared) not in self._masks:
            batch, own, queries, keys = (*[1] * (4 - mask.rank), *mask.shape)
            kept, group = (1, 1) if own == 1 else (shared, heads // shared)
            split = self.reshape(mask, (batch, kept, group, queries, keys))
            every = self.expand(split, (batch, kept, heads // shared, NEW, keys))
            merged = self.reshape(every, (batch, kept, heads // shared * NEW, keys))
            self._masks[mask, heads, shared] = merged
        return self._masks[mask, heads, shared]


def _is_pointwise(node: Node, axis: int) -> bool:
    """Whether a row of its output, along an axis counted from the end, needs only that row."""
    sizes = {v.shape[axis] for v in node.operands if v.rank >= -axis}
    plain = node.operator.keeps_axes and not ({"axis", "padding"} & node.attrs.keys())
    return (plain or node.op == "expand") and sizes <= {1, node.output.shape[axis]}


def _repeated(value: Value) -> Value | None:
    """What the value repeats, if it is a view of an `expand`."""
    node = value.producer
    while node is not None and node.op in ("reshape", "permute"):
        node = node["x"].producer
    return node["x"] if node is not None and node.op == "expand" else None


def _unrepeated_heads(value: Value) -> Value | None:
    """The [batch, head, 1, token, size] of which the value has each head several times in a row."""
    merge, source = value.producer, _repeated(value)
    if not (merge and source and merge.op == "reshape" and source.rank == 5):
        return None
    batch, heads, one, *rest = source.shape
    is_direct = merge["x"].producer in source.users and merge["x"].shape[1] == heads
    return (
        source
        if is_direct and (batch, one, *rest) == (value.shape[0], 1, *value.shape[2:])
        else None
    )
