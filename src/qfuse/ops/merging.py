"""Joins two graphs of one model, traced at sizes for which its Python took different branches.

What both compute is kept once, so that calibration on one side serves the other. Where they pad,
crop or resize differently, the amounts become sizes that depend on the branch. Any other
difference goes into an `if`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfuse.ir import Block, Dim, Graph, Node, Size, Value
from qfuse.ir.sizes import resolve, symbols_in
from qfuse.ops.builder import build, rebuild
from qfuse.ops.control import same_types

Sizes = Mapping[str, int]
Pair = tuple[Value, Value]
Attrs = dict[str, Any]
_MULTIPLES = (*range(2, 17), 32, 64, 128)


@dataclass(frozen=True)
class Choice:
    """`condition` is 1 for the second graph, else 0. `samples` has sizes that each graph takes."""

    condition: Dim
    samples: tuple[Sequence[Sizes], Sequence[Sizes]]

    def between(self, first: Any, second: Any, guesses: Iterable[Dim] = ()) -> Any:
        """A size, or a tuple of them, that is right on both sides.

        A formula that needs no condition may also be right where several branches mix.
        """
        if first == second:
            return first
        if isinstance(first, tuple):
            return tuple(map(self.between, first, second))
        fitting = (n for n in (first, second, *guesses) if self.fits(n, first, second))
        return next(fitting, first + self.condition * (second - first))

    def fits(self, size: Dim, first: Dim, second: Dim) -> bool:
        # A size that depends on the data cannot be compared.
        return symbols_in((size, first, second)) <= self.samples[0][0].keys() and all(
            resolve(size - own, sizes) == 0
            for own, samples in zip((first, second), self.samples, strict=True)
            for sizes in samples
        )


def merge(first: Graph, second: Graph, choice: Choice) -> Graph | None:
    """A graph without guards, or `None` if the two take or give different things."""
    params, others = first.body.params, second.body.params
    if first.signature != second.signature or not same_types(
        [*params, *first.body.results], [*others, *second.body.results]
    ):
        return None
    for ours, theirs in zip(params, others, strict=True):
        if any(
            isinstance(b, Size) and a != b for a, b in zip(ours.shape, theirs.shape, strict=True)
        ):
            return None
    body = _Merger(first.body, second.body, choice).block()
    return dataclasses.replace(first, body=body, guards=())


class _Merger:
    def __init__(self, first: Block, second: Block, choice: Choice) -> None:
        self.sides, self.choice = (first, second), choice
        self.params = [param.like() for param in first.params]
        self.nodes: list[Node] = []
        # What each graph's values have become.
        self.merged = {
            old: new
            for side in self.sides
            for old, new in zip(side.params, self.params, strict=True)
        }
        # The results that equal their operand on one side, with that side.
        self.idle: dict[Value, int] = {}

    def block(self) -> Block:
        rest = [list(side.nodes) for side in self.sides]
        while self._take_common(*rest) or self._take_adjustment(rest):
            pass
        first, second = self.sides
        needed = list(zip(first.results, second.results, strict=True))
        tail, crossing = _common_tail(rest[0], rest[1], needed)
        joined = self._branch(rest, crossing)
        for pair in tail:
            operands = [a and joined[a, b] for a, b in zip(*(n.inputs for n in pair), strict=True)]
            outputs = self._add_common(*pair, operands)
            joined.update(zip(zip(*(n.outputs for n in pair), strict=True), outputs, strict=True))
        return Block(self.params, self.nodes, [joined[pair] for pair in needed])

    def _value(self, old: Value) -> Value:
        if old.data is not None and old not in self.merged:
            self.merged[old] = dataclasses.replace(old, users=[])
        return self.merged[old]

    def _common(self, first: Value, second: Value) -> Value | None:
        """A value that is `first` on the first side and `second` on the other, if any."""
        if first.data is not None and second.data is not None:
            return self._value(first) if _same_constant(first, second) else None
        if first not in self.merged or second not in self.merged:
            return None
        values = self.merged[first], self.merged[second]
        for side, value in enumerate(values):
            source = value
            while source is not values[1 - side] and self.idle.get(source) == 1 - side:
                assert source.producer is not None
                source = source.producer.operands[0]
            if source is values[1 - side]:
                return value
        return None

    def _take_common(self, first: list[Node], second: list[Node]) -> bool:
        if not (first and second and _alike(first[0], second[0])):
            return False
        pairs = list(zip(first[0].inputs, second[0].inputs, strict=True))
        operands = [a and b and self._common(a, b) for a, b in pairs]
        if any(a and not operand for (a, _), operand in zip(pairs, operands, strict=True)):
            return False
        nodes = first.pop(0), second.pop(0)
        outputs = self._add_common(*nodes, operands)
        for node in nodes:
            self.merged.update(zip(node.outputs, outputs, strict=True))
        return True

    def _add_common(self, first: Node, second: Node, operands: Sequence[Any]) -> list[Value]:
        outputs = list(map(self._either, first.outputs, second.outputs))
        attrs = self._attributes(first.op, first.attrs, second.attrs, operands)
        node = Node(first.op, operands, outputs, attrs, (), first.sources, first.reason)
        self.nodes.append(node)
        if [v.shape for v in node.operands] != [v.shape for v in first.operands]:
            self._respell(node, first.outputs, second.outputs)
        return outputs

    def _attributes(self, op: str, first: Attrs, second: Attrs, operands: Sequence[Any]) -> Attrs:
        attrs = {key: self.choice.between(item, second[key]) for key, item in first.items()}
        if op == "pad":
            attrs["padding"] = self._padding(first["padding"], second["padding"], operands[0])
        return attrs

    def _respell(self, node: Node, first: Sequence[Value], second: Sequence[Value]) -> None:
        """Each trace spells sizes by what it assumed. The shape rule assumes nothing."""
        if node.operator.is_control:
            return
        rebuilt = rebuild(node)
        rebuilt.detach()
        for output, inferred, a, b in zip(
            node.outputs, rebuilt.outputs, first, second, strict=True
        ):
            if all(map(self.choice.fits, inferred.shape, a.shape, b.shape)):
                output.shape = inferred.shape

    def _padding(self, first: Any, second: Any, x: Value) -> Any:
        """Models pad up to a multiple, and skip that where the size is one already."""
        padding = []
        for size, *pairs in zip(x.shape, first, second, strict=True):
            totals = [-size % multiple for multiple in _MULTIPLES]
            guesses = [n for total in totals for n in (total, total // 2, total - total // 2)]
            padding.append(
                tuple(self.choice.between(a, b, guesses) for a, b in zip(*pairs, strict=True))
            )
        return tuple(padding)

    def _either(self, first: Value, second: Value) -> Value:
        return dataclasses.replace(
            first.like(), shape=self.choice.between(first.shape, second.shape)
        )

    def _take_adjustment(self, rest: list[list[Node]]) -> bool:
        """Takes a padding, a crop or a resizing that only one side has."""
        for side, nodes in enumerate(rest):
            node = nodes[0] if nodes else None
            if node is None or node.operand("x") is None:
                continue
            x = self._value(node["x"])
            if (nothing := _doing_nothing(node, x)) is None:
                continue
            sides = [(node.attrs, node.output), (node.attrs | nothing, x)]
            (first_attrs, first), (second_attrs, second) = reversed(sides) if side else sides
            attrs = self._attributes(node.op, first_attrs, second_attrs, [x])
            output = self.merged[node.output] = self._either(first, second)
            self.idle[output] = 1 - side
            self.nodes.append(Node(node.op, [x], [output], attrs, (), node.sources))
            self._respell(self.nodes[-1], [first], [second])
            del nodes[0]
            return True
        return False

    def _branch(self, rest: list[list[Node]], crossing: Sequence[Pair]) -> dict[Any, Value]:
        """A value for each pair: where needed, from an `if` around the nodes that are left."""
        joined = {pair: value for pair in crossing if (value := self._common(*pair))}
        differing = [pair for pair in crossing if pair not in joined]
        if not differing and not any(rest):
            return joined
        results = [[pair[side] for pair in differing] for side in (0, 1)]
        read = [*(v for nodes in rest for n in nodes for v in n.operands), *results[0], *results[1]]
        outer = [v for v in read if v in self.merged and v.data is None]
        operands = list(dict.fromkeys(self.merged[value] for value in outer))
        blocks: list[Block] = []
        for nodes, given in zip(rest, results, strict=True):
            params = {operand: operand.like() for operand in operands}
            inner = {value: params[self.merged[value]] for value in outer}
            copied = Block([], nodes, given).copy(inner)
            copied.params = list(params.values())
            blocks.insert(0, copied)
        size = build("size", value=self.choice.condition)
        test = build("cast", size.output, dtype="bool")
        outputs = [self._either(*pair) for pair in differing]
        self.nodes += [size, test, Node("if", [test.output, *operands], outputs, {}, blocks)]
        return joined | dict(zip(differing, outputs, strict=True))


def _common_tail(
    first: list[Node], second: list[Node], results: Sequence[Pair]
) -> tuple[list[tuple[Node, Node]], list[Pair]]:
    """Takes the nodes that both lists end with. Gives them, and the pairs that they need."""
    tail: list[tuple[Node, Node]] = []
    needed = list(dict.fromkeys(results))
    while first and second and _alike(first[-1], second[-1]):
        one, other = first[-1], second[-1]
        made = set(zip(one.outputs, other.outputs, strict=True))
        left = [pair for pair in needed if pair not in made]
        operands = list(zip(one.operands, other.operands, strict=True))
        if any(a in one.outputs or b in other.outputs for a, b in left) or any(
            a.data is not None and not _same_constant(a, b) for a, b in operands
        ):
            break
        needed = list(dict.fromkeys([*left, *operands]))
        tail.insert(0, (first.pop(), second.pop()))
    return tail, needed


def _alike(first: Node, second: Node) -> bool:
    """Whether two nodes differ at most in their operands' values and in their sizes."""
    return (
        (first.op, first.sources) == (second.op, second.sources)
        and not first.blocks
        and [v is None for v in first.inputs] == [v is None for v in second.inputs]
        and same_types([*first.operands, *first.outputs], [*second.operands, *second.outputs])
        and first.attrs.keys() == second.attrs.keys()
        and all(_may_vary(first, key, second.attrs[key]) for key in first.attrs)
    )


def _may_vary(node: Node, key: str, other: Any) -> bool:
    amounts = _doing_nothing(node, node.operands[0]) if node.operands else None

    def fits(a: Any, b: Any) -> bool:
        if isinstance(a, tuple) and isinstance(b, tuple):
            return len(a) == len(b) and all(map(fits, a, b))
        if isinstance(a, int | Size) and isinstance(b, int | Size):
            # An attribute that holds a size on one side can hold any.
            return a == b or key in (amounts or ()) or Size in (type(a), type(b))
        return bool(a == b)

    return fits(node.attrs[key], other)


def _same_constant(first: Value, second: Value) -> bool:
    if first.data is None or second.data is None:
        return False
    return first.dtype == second.dtype and np.array_equal(first.data, second.data)


def _doing_nothing(node: Node, x: Value) -> dict[str, Any] | None:
    """The attributes with which the node would give `x` as it is, if it has such."""
    match node.op, node.attrs:
        case "pad", _:
            return {"padding": ((0, 0),) * x.rank}
        case "slice", {"axis": axis, "step": 1}:
            return {"start": 0, "length": x.shape[axis]}
        case "resize_nearest" | "resize_linear", {"factors": None}:
            return {"size": x.shape[2:]}
    return None
