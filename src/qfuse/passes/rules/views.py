"""Chains of reshapes and permutes that come to less than they spell."""

from typing import Any

from qfuse.ir import Dim, Match, Node, Op, Rule, Shape, Value
from qfuse.ops import build
from qfuse.passes.rules.common import unless

_LONGEST_CHAIN = 6


def _chains(root: Node) -> list[list[Node]]:
    """Each run of reshapes and permutes that ends with the root, the longest first."""
    chain = [root]
    while len(chain) < _LONGEST_CHAIN and (node := chain[0]["x"].producer):
        if node.op not in ("reshape", "permute"):
            break
        chain.insert(0, node)
    return [chain[start:] for start in range(len(chain) - 1)]


def _regrouped(order: list[int], sizes: Shape, shape: Shape) -> list[list[int]] | None:
    """Which of a tensor's axes, taken in `order`, make each size of `shape`. None may be split."""
    pending, groups = order[::-1], []
    for size in shape:
        group: list[int] = []
        product: Dim = 1
        while product != size:
            if not pending:
                return None
            group.append(pending.pop())
            product = product * sizes[group[-1]]
        groups.append(group)
    return None if pending else groups


def _order(chain: list[Node]) -> list[list[int]] | None:
    """For each axis of the chain's result, those of its input that it holds. Ones are left out."""
    sizes = chain[0]["x"].shape
    groups: list[list[int]] | None = [[axis] * (size != 1) for axis, size in enumerate(sizes)]
    for node in chain:
        if groups is not None and node.op == "permute":
            groups = [groups[axis] for axis in node.attrs["axes"]]
        elif groups is not None:
            groups = _regrouped([a for group in groups for a in group], sizes, node.output.shape)
    return groups


def _simpler(match: Match) -> tuple[str, Value, dict[str, Any]] | None:
    """One reshape or one permute that does what a chain does."""
    shape = match.root.output.shape
    for chain in _chains(match.root):
        x, groups = chain[0]["x"], _order(chain)
        if groups is None or {node.op for node in chain} != {"reshape", "permute"}:
            continue
        order = [axis for group in groups for axis in group]
        if order == sorted(order):
            return "reshape", x, {"shape": shape}
        if x.rank == len(shape) and all(len(group) < 2 for group in groups):
            ones = iter(axis for axis in range(x.rank) if axis not in order)
            axes = tuple(group[0] if group else next(ones) for group in groups)
            return "permute", x, {"axes": axes}
    return None


def _replace(match: Match) -> Value:
    found = _simpler(match)
    assert found is not None
    op, x, attrs = found
    return build(op, x, **attrs).output


CHAIN = Rule(
    "chain of views",
    Op("reshape|permute", Op("reshape|permute")),
    _replace,
    lambda match: unless(_simpler(match), "no single view does the same"),
    shared=True,
)
