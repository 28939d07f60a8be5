"""Makes a whole pass's nodes compute only the new tokens, and read earlier ones from a cache."""

from typing import Any

import numpy as np

from qfuse.ir import Block, Dim, Kind, Node, Shape, Size, Value
from qfuse.ir.sizes import call, substitute, symbols_in
from qfuse.ops import build, rebuild
from qfuse.ops.cache import token_floats
from qfuse.runtime.generation.cuts import Cutter
from qfuse.runtime.generation.heads import (
    cached_attention,
    has_fixed_heads,
    repeated,
    unrepeated_heads,
)
from qfuse.runtime.generation.signature import CAPACITY, NEW, SCORED, cannot_generate


class Narrower(Cutter):
    """`hidden` has the values that now hold only the new tokens."""

    def __init__(self, ids: Value) -> None:
        super().__init__()
        self.ids, (self.batch, self.length) = ids, ids.shape
        if not (isinstance(self.length, Size) and self.length.symbol):
            raise cannot_generate(
                f"its capture fixed the length at {self.length} tokens, as a recurrent layer's "
                "loop over them does"
            )
        self.name = self.length.symbol
        self.places = Value("int64", (NEW,), name="positions")
        self.caches: list[Value] = []
        self.hidden: set[Value] = set()
        self._cached: dict[Value, Value] = {}
        # All attention shares one cache, which gets wider with each.
        self._past = Value("float32", (self.batch, CAPACITY, 0), name="cache")
        self._writers: dict[tuple[Value, Value, bool], Node] = {}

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
        return self.last_logits(logits, SCORED)

    def _token_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self.name in symbols_in(size)]

    def _narrow(self, node: Node) -> None:
        """Makes the node compute only for the new tokens."""
        if node.blocks:
            raise cannot_generate("its layers branch or loop")
        # Attention may also serve each token by itself, as over the results of earlier layers.
        if node.op == "attention" and not self._token_axes(node.output.shape[:2]):
            self._attend(node)
            return
        if node.op == "conv" and (axes := self._token_axes(node.output.shape[2:])):
            self._convolve(node, axes[0])
            return
        # Scores have an axis of queries and then one of keys, which stays whole.
        makes_scores = any(len(self._token_axes(v.shape)) > 1 for v in node.outputs)
        reads_scores = any(self._token_axes(v.shape) for v in self.hidden & {*node.operands})
        if node.operator.kind is Kind.PRODUCT and (makes_scores or reads_scores):
            node.set_input(1, self._with_past(node.operands[1]))
            node.set_input(0, self._new_rows(node.operands[0], makes_scores))
        else:
            self._renumber(node)
            node.inputs = [v and self._new_rows(v, makes_scores) for v in node.inputs]
        if not (reads_scores and node.attrs.get("axis") == node.operands[0].rank - 1):
            node.attrs = {key: self._resized(a, makes_scores) for key, a in node.attrs.items()}
        for value in node.outputs:
            value.shape = self._resized(value.shape, makes_scores)
            if any(n % NEW != 0 for n in value.shape if str(NEW) in symbols_in(n)):
                raise cannot_generate(f"{node.name} mixes neighbouring tokens outside attention")
        self.nodes.append(node)
        self.hidden.update(node.outputs)

    def _renumber(self, node: Node) -> None:
        """A gather numbers the tokens to keep each to its own row, and so must count new ones."""
        if node.op != "index" or node["x"] not in self.hidden:
            return
        sizes = node["x"].shape[node.attrs["axis"] :]
        for place, (size, index) in enumerate(zip(sizes, node.operands[1:], strict=False), 1):
            if size == NEW:
                source = index.producer
                while source and source.op == "reshape":
                    source = source["x"].producer
                if not (source and source.op == "arange" and source.output.shape == (self.length,)):
                    raise cannot_generate(f"{node.name} mixes tokens outside attention")
                counted = self.reshape(self.op("arange", length=NEW), self._resized(index.shape))
                node.set_input(place, counted)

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
            return self.last(self.expand(value, shape), axes[0], NEW)
        if value.producer is None or value.producer.operator.is_control:
            raise cannot_generate(f"its {value.name or 'input'} has no one row for each token")
        node = value.producer
        operands = [v and self._new_rows(v) for v in node.inputs]
        attrs = {key: self._resized(item) for key, item in node.attrs.items()}
        return self.again(value, operands, attrs)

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
        if node.operator.is_view and (repeated(value) or not is_by_token):
            attrs = {key: substitute(a, {str(NEW): self.length}) for key, a in node.attrs.items()}
            return self.again(value, [self._with_past(node["x"])], attrs)
        if not (is_by_token and value.is_float):
            raise cannot_generate(f"no cache fits the keys or values of {node.name}")
        return self._appended(value, value.shape.index(NEW))

    def _appended(self, value: Value, axis: int) -> Value:
        """All tokens' rows, from a cache to which it adds the new ones."""
        shape = (*value.shape[:axis], CAPACITY, *value.shape[axis + 1 :])
        self.caches.append(Value("float32", shape, name=f"cache{len(self.caches)}"))
        written = self.op("scatter", self.caches[-1], value, self.places, axis=axis)
        return self.slice(written, axis, 0, self.length)

    def _convolve(self, node: Node, along: int) -> None:
        """The tokens before the new ones take the place of a causal convolution's padding."""
        x, axis, padding = self._new_rows(node["x"]), 2 + along, list(node.attrs["padding"])
        reach = (node["weight"].shape[axis] - 1) * node.attrs["dilation"][along]
        if (padding[along], node.attrs["stride"][along], x.shape[axis]) != ((reach, 0), 1, NEW):
            raise cannot_generate(
                f"the convolution {node.name} has a stride, or other padding than {reach} zeros "
                "before the first token"
            )
        if reach:
            earlier = call("min", self.length - NEW, reach)
            x, padding[along] = self._window(x, axis, earlier + NEW), (reach - earlier, 0)
        residual = node.operand("residual")
        changes = {"x": x, "residual": residual and self._new_rows(residual)}
        self._replace(node, rebuild(node, **changes, padding=tuple(padding), sources=node.sources))

    def _window(self, x: Value, axis: int, rows: Dim) -> Value:
        """So many of the last tokens. A cache holds floats, which give codes back exactly."""
        floats = self.op("dequantize", x) if x.quant else x
        seen = self._appended(self.swap(floats, 1, axis), 1)
        window = self.swap(self.slice(seen, 1, self.length - rows, rows), 1, axis)
        return self.op("quantize", window, quant=x.quant) if x.quant else window

    def _replace(self, node: Node, narrowed: Node) -> None:
        self.nodes.append(narrowed)
        node.output.replace_with(narrowed.output)
        node.detach()
        self.hidden.add(narrowed.output)

    def _attend(self, node: Node) -> None:
        (query, key, value), mask = node.operands[:3], node.operand("mask")
        if query not in self.hidden:
            raise cannot_generate(f"the queries of {node.name} do not come from its tokens")
        mask = mask and self._new_rows(mask, among_scores=True)
        is_new = all(v in self.hidden and v.shape[::2] == (self.batch, NEW) for v in (key, value))
        if is_new and query.shape[2] == NEW and has_fixed_heads(node):
            result = cached_attention(node, self._write(key, value, node), mask)
        else:
            mask = self._causal(mask) if node.attrs["causal"] else mask
            past = {"key": self._with_past(key), "value": self._with_past(value)}
            result = rebuild(node, **past, mask=mask, causal=False, sources=node.sources)
        self._replace(node, result)

    def _write(self, key: Value, value: Value, attention: Node) -> Node:
        """The node that adds them to the cache. Heads that the model repeats are kept once."""
        shared = unrepeated_heads(key), unrepeated_heads(value)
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
