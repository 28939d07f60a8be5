"""Folds channel shuffles into the weights of the convolutions around them.

A convolution can read its channels, and write them, in any order. So each is made to write those
that go the same way side by side, and each reader joins a few plain slices. No channel is then
interleaved, or copied and rounded again in every block that it merely passes through.
"""

from collections import defaultdict
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Block, Kind, Node, Value, constant
from qfuse.ir.sizes import count, resolve, symbols_in
from qfuse.ops import build, compute, rebuild
from qfuse.passes.kinds import behind_views
from qfuse.passes.rules.common import all_constant, floats

# For each channel of a value: the value that first held it, and its position there.
Route: TypeAlias = list[tuple[Value, int]]
_LARGEST_PROBE = 1 << 24


def fold_shuffles(body: Block) -> None:
    for block in body.blocks():
        if any(node.operator.is_spatial for node in block.nodes):
            _Router(block).apply()
    body.prune()


def _picked_channels(y: Value) -> tuple[Value, list[int]] | None:
    """The nearest map of which the value shows whole channels, and which those are."""
    chain: list[Node] = []
    x = y
    while x.producer is not None and x.producer.operator.is_view:
        chain.insert(0, x.producer)
        x = x.producer["x"]
        if _is_map(x) and (x.shape[0], x.shape[2:]) == (y.shape[0], y.shape[2:]):
            if len(chain) == 1 and chain[0].op == "slice" and chain[0].attrs["axis"] == 1:
                start, length, step = (chain[0].attrs[key] for key in ("start", "length", "step"))
                return None if symbols_in(start) else (x, [start + step * n for n in range(length)])
            first, second = (_probe(x, chain, sizes) for sizes in ((3, 61, 97), (2, 96, 64)))
            return (x, first) if first is not None and first == second else None
    return None


def _probe(x: Value, chain: list[Node], sizes: tuple[int, ...]) -> list[int] | None:
    """Runs views on the elements' positions. Dynamic sizes are tried at two unrelated values."""
    batch = symbols_in(x.shape[0])
    others = sorted(symbols_in((x.shape, *(node.output.shape for node in chain))) - batch)
    symbols = dict.fromkeys(batch, sizes[0]) | {n: sizes[1 + i % 2] for i, n in enumerate(others)}
    try:
        shape = resolve(x.shape, symbols)
        if min(shape) < 1 or count(shape) > _LARGEST_PROBE:  # type: ignore[operator]
            return None
        given = moved = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        for node in chain:
            (moved,) = compute(node, [moved], symbols)
    except (QfuseError, KeyError):
        return None
    picks = moved[0].reshape(moved.shape[1], -1)[:, 0] // given[0, 0].size % shape[1]
    return list(picks.tolist()) if np.array_equal(moved, given[:, picks]) else None


def _is_map(x: Value) -> bool:
    return (
        x.is_float
        and x.data is None
        and x.rank > 2
        and isinstance(x.shape[1], int)
        and x.shape[1] > 0
    )


def _is_plain_conv(node: Node) -> bool:
    return node.op == "conv" and all_constant(*node.inputs[1:])


def _mixes_channels(node: Node) -> bool:
    return _is_plain_conv(node) and node.attrs["groups"] == 1


def _keeps_channels(node: Node) -> bool:
    """Whether it treats each channel alone, so that their order can be settled after it."""
    if _is_plain_conv(node):
        return bool(node["weight"].shape[:2] == (node.attrs["groups"], 1))
    if node.op == "pad":
        return bool(node.attrs["padding"][1] == (0, 0))
    return len(node.inputs) == 1 and (
        node.operator.is_spatial or node.operator.kind is Kind.ELEMENTWISE
    )


class _Router:
    """`routes` has the values that only pass channels on, and `shuffled` those out of order."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.routes: dict[Value, Route] = {}
        self.shuffled: set[Value] = set()
        # The nodes that compute on a shuffled value.
        self.readers: list[Node] = []
        # For a value whose channels change places: its successor, and each channel's place in it.
        self.moved: dict[Value, tuple[Value, Array]] = {}
        self.joined: dict[tuple[Any, ...], Value] = {}
        for node in block.nodes:
            self._follow(node)

    def _route(self, x: Value) -> Route:
        return self.routes.get(x) or [(x, channel) for channel in range(int(x.shape[1]))]  # type: ignore[arg-type]

    def _follow(self, node: Node) -> None:
        if len(node.outputs) != 1 or not _is_map(y := node.output):
            return
        if node.op == "cat" and node.attrs["axis"] == 1 and all(map(_is_map, node.operands)):
            self.routes[y] = [channel for x in node.operands for channel in self._route(x)]
            self.shuffled |= {y} if self.shuffled.intersection(node.operands) else set()
        elif node.operator.is_view and (picked := _picked_channels(y)):
            x, picks = picked
            route = self._route(x)
            self.routes[y] = [route[pick] for pick in picks]
            if x in self.shuffled or (np.diff(picks) != 1).any():
                self.shuffled.add(y)
        elif node.operands and node.operands[0] in self.shuffled:
            if _mixes_channels(node) or _keeps_channels(node):
                self.readers.append(node)
            if not _mixes_channels(node) and _keeps_channels(node):
                self.shuffled.add(y)

    def apply(self) -> None:
        """Leaves the block alone unless convolutions take in every shuffled value."""
        if not self.readers or not all(map(self._is_taken_in, self.shuffled)):
            return
        destinations: dict[Value, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, reader in enumerate(self.readers):
            for source, channel in self._route(reader.operands[0]):
                destinations[source][channel].append(index)
        for node in list(self.block.nodes):
            changes = self._reordered_input(node) if node in self.readers else {}
            y = node.output if node.outputs else None
            if y in self.shuffled and changes:
                self._replace(node, changes, changes.pop("order"))
            elif y in destinations and _mixes_channels(node) and self._is_only_routed(y):
                order = sorted(range(len(self._route(y))), key=destinations[y].__getitem__)
                self._replace(node, changes, order)
            elif changes:
                node["x"], node["weight"] = changes["x"], changes["weight"]

    def _is_taken_in(self, x: Value) -> bool:
        return all(
            (user in self.readers and user.operands.count(x) == 1 and user.operands[0] is x)
            or (user.outputs and user.output in self.routes)
            or (user.operator.is_view and self._is_taken_in(user.output))
            for user in x.users
        )

    def _is_only_routed(self, x: Value) -> bool:
        """Whether all who read the value do so through a shuffle."""
        return x in self.shuffled or all(
            bool(user.outputs)
            and (user.operator.is_view or user.output in self.routes)
            and self._is_only_routed(user.output)
            for user in x.users
        )

    def _reordered_input(self, node: Node) -> dict[str, Any]:
        """A reader's input joined in the cheapest order, and what follows for the reader."""
        places = []
        for source, channel in self._route(node.operands[0]):
            value, positions = self.moved.get(source, (source, None))
            places.append((value, channel if positions is None else int(positions[channel])))
        ranks = {value: rank for rank, value in enumerate(dict.fromkeys(v for v, _ in places))}
        order = sorted(range(len(places)), key=lambda at: (ranks[places[at][0]], places[at][1]))
        changes: dict[str, Any] = {"x": self._join(node, [places[at] for at in order])}
        if not _mixes_channels(node):
            return changes | {"order": order}
        weight = node["weight"]
        return changes | {"weight": floats(np.take(np.asarray(weight.data), order, 1), weight)}

    def _join(self, reader: Node, route: Route) -> Value:
        if (key := tuple(route)) not in self.joined:
            nodes = [
                _cut(source, [channel for _, channel in channels])
                for source, channels in groupby(route, key=lambda place: place[0])
            ]
            if nodes[1:]:
                nodes.append(build("cat", *(node.output for node in nodes), axis=1))
                nodes[-1].sources = _sources_of(reader.operands[0])
            self.block.insert_before(reader, *nodes)
            self.joined[key] = nodes[-1].output
        return self.joined[key]

    def _replace(self, node: Node, changes: dict[str, Any], order: list[int]) -> None:
        """Adds a twin of the node whose output's channels are in another order."""
        for index, value in enumerate(node.inputs[1:], 1):
            name = node.operator.operand_name(index)
            if (value := changes.get(name, value)) is not None:
                axis = 1 if name == "residual" else 0
                changes[name] = floats(np.take(np.asarray(value.data), order, axis), value)
        twin = rebuild(node, sources=node.sources, **changes)
        self.block.insert_before(node, twin)
        self.moved[node.output] = twin.output, np.argsort(order)


def _cut(x: Value, channels: list[int]) -> Node:
    steps = set(np.diff(channels).tolist()) or {1}
    if len(steps) > 1 or 0 in steps:
        return build("index", x, constant(np.array(channels, np.int64)), axis=1)
    return build("slice", x, axis=1, start=channels[0], length=len(channels), step=steps.pop())


def _sources_of(x: Value) -> tuple[Any, ...]:
    """Those of the concatenation that the value was cut from."""
    node = behind_views(x).producer
    return node.sources if node is not None and node.op == "cat" else ()
