"""Declarative subgraph matching and rewriting."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qfuse.ir.graph import Block, Node, Value
from qfuse.ir.operator import Operator


@dataclass(frozen=True)
class Const:
    """Matches a constant, and names it."""

    name: str


class Op:
    """Matches a node of the operators named in `ops` ("conv|linear"), or of any that `ops` accepts.

    `name` names the node. Each operand is another `Op`, a `Const`, or a name that matches any
    value. A name that stands twice matches the same thing both times. Further operands are not
    looked at.
    """

    def __init__(
        self, ops: str | Callable[[Operator], bool], *operands: Op | Const | str, name: str = ""
    ) -> None:
        self.ops = frozenset(ops.split("|")) if isinstance(ops, str) else ops
        self.operands = operands
        self.name = name

    def accepts(self, node: Node) -> bool:
        return self.ops(node.operator) if callable(self.ops) else node.op in self.ops

    @property
    def size(self) -> int:
        return 1 + sum(operand.size for operand in self.operands if isinstance(operand, Op))


@dataclass(frozen=True)
class Match:
    """`match["x"]` is a named value or a named node's output; `match.node("n")` the node."""

    block: Block
    root: Node
    named: dict[str, Node | Value] = field(default_factory=dict)
    members: tuple[Node, ...] = ()
    reversed: tuple[Node, ...] = ()

    def __getitem__(self, name: str) -> Value:
        found = self.named[name]
        return found.output if isinstance(found, Node) else found

    def node(self, name: str) -> Node:
        found = self.named[name]
        assert isinstance(found, Node)
        return found

    def swapped(self, name: str) -> bool:
        """Whether the named node matched with its operands the other way round."""
        return self.node(name) in self.reversed

    @property
    def nodes(self) -> list[Node]:
        """The matched nodes in execution order."""
        return sorted(set(self.members), key=self.block.nodes.index)


@dataclass(frozen=True)
class Rule:
    """A pattern, a condition that returns why it refuses (or `None`), and a replacement.

    The replacement returns the value that takes the root's place, made of new nodes from
    `qfuse.ops.build`. They are put where the root was; the last inherits the matched sources.
    With `shared`, inner values may have other users, for whom their nodes stay.
    """

    name: str
    pattern: Op
    replace: Callable[[Match], Value]
    refuse: Callable[[Match], str | None] = lambda match: None
    shared: bool = False


class Refusal(NamedTuple):
    rule: str
    nodes: list[Node]
    reason: str


def rewrite(body: Block, rules: Sequence[Rule]) -> list[Refusal]:
    """Applies rules in every block until none fits, and returns the matches that stay refused.

    Nodes are taken in execution order, and at each the longest pattern goes first.
    """
    ordered = sorted(rules, key=lambda rule: -rule.pattern.size)
    refusals: list[Refusal] = []
    for block in body.blocks():
        while True:
            refused: list[Refusal] = []
            if not [node for node in list(block.nodes) if _try(block, node, ordered, refused)]:
                break
        refusals += refused
    body.prune()
    return refusals


def matches(pattern: Op, block: Block, root: Node) -> Iterator[Match]:
    """Every way in which the pattern fits with `root` as its last node."""
    return _match_node(pattern, root, Match(block, root))


def _try(block: Block, root: Node, rules: Sequence[Rule], refused: list[Refusal]) -> bool:
    if not any(output.users for output in root.outputs):
        return False
    for rule in rules:
        for match in matches(rule.pattern, block, root):
            reason = (None if rule.shared else _escape(match)) or rule.refuse(match)
            if reason is None:
                _apply(rule, match)
                return True
            refused.append(Refusal(rule.name, match.nodes, reason))
    return False


def _escape(match: Match) -> str | None:
    for node in match.members:
        users = [] if node is match.root else [u for v in node.outputs for u in v.users]
        for user in users:
            if user.op == "return":
                return f"the output of {node.name} is also returned"
            if user not in match.members:
                return f"the output of {node.name} is also read by {user.name} ({user.op})"
    return None


def _apply(rule: Rule, match: Match) -> None:
    block, old, matched = match.block, match.root.output, match.nodes
    result = rule.replace(match)
    fresh = list(_unplaced(result, set(block.nodes)))
    block.insert_before(match.root, *fresh)
    old.replace_with(result)
    dead = []
    for node in reversed(matched):
        if not any(output.users for output in node.outputs):
            block.remove(node)
            dead.append(node)
    if fresh:
        result.name = result.name or old.name
        if not any(node.sources for node in fresh):
            fresh[-1].sources = tuple(s for node in reversed(dead) for s in node.sources)


def _unplaced(value: Value, placed: set[Node]) -> Iterator[Node]:
    node = value.producer
    if node is not None and node not in placed:
        placed.add(node)
        for operand in node.operands:
            yield from _unplaced(operand, placed)
        yield node


def _match_node(pattern: Op, node: Node, match: Match) -> Iterator[Match]:
    if not pattern.accepts(node) or len(node.inputs) < len(pattern.operands):
        return
    if match.named.get(pattern.name, node) is not node:
        return
    named = {**match.named, pattern.name: node} if pattern.name else match.named
    match = Match(match.block, match.root, named, (*match.members, node), match.reversed)
    yield from _match_operands(pattern.operands, node.inputs, match)
    if node.operator.commutative and pattern.operands and node.inputs[0] is not node.inputs[1]:
        match = Match(match.block, match.root, named, match.members, (*match.reversed, node))
        yield from _match_operands(pattern.operands, node.inputs[::-1], match)


def _match_operands(
    patterns: Sequence[Op | Const | str], values: Sequence[Value | None], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
    elif values[0] is not None:
        for partial in _match_value(patterns[0], values[0], match):
            yield from _match_operands(patterns[1:], values[1:], partial)


def _match_value(pattern: Op | Const | str, value: Value, match: Match) -> Iterator[Match]:
    if isinstance(pattern, Op):
        if value.producer is not None and value is value.producer.output:
            yield from _match_node(pattern, value.producer, match)
        return
    if isinstance(pattern, Const) and value.data is None:
        return
    name = pattern if isinstance(pattern, str) else pattern.name
    if name not in match.named:
        named = {**match.named, name: value}
        yield Match(match.block, match.root, named, match.members, match.reversed)
    elif match[name] is value:
        yield match
