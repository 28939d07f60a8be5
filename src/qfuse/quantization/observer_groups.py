"""Groups the quantized values that must have one scale."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from qfuse.ir import Node, QuantParams, Value
from qfuse.passes.kinds import activation, passes_codes

Readers: TypeAlias = Mapping[Value, Sequence[tuple[Node, int]]]

_FIXED = {"sigmoid": (0.0, 1.0), "hardsigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
# 16-bit codes may become so many times coarser, if a concatenation then only copies them.
_COARSER = 8


@dataclass(frozen=True, eq=False)
class ObserverGroup:
    """`values` share a scale, which must cover those `observed`, or else the range `fixed`.

    The recipe's settings for `node` apply, and for their bits those of all `nodes` that write
    or read them.
    """

    name: str
    values: tuple[Value, ...]
    observed: tuple[Value, ...]
    node: Node
    fixed: tuple[float, float] | None
    nodes: tuple[Node, ...]


def find_observer_groups(readers: Readers) -> list[ObserverGroup]:
    parents = {value: value for value in readers}

    def find(value: Value) -> Value:
        while parents[value] is not value:
            parents[value] = parents[parents[value]]
            value = parents[value]
        return value

    observed = set()
    for value, uses in readers.items():
        for node, _ in uses:
            if _shares(node, value, readers):
                parents[find(node.output)] = find(value)
            else:
                # Only what is computed with counts: not what a max pool or a slice drops.
                observed.add(value)
    groups = defaultdict(list)
    for value in readers:
        groups[find(value)].append(value)
    return [_group(values, observed, readers) for values in groups.values()]


def share_wide_scales(
    quants: Mapping[ObserverGroup, QuantParams],
) -> dict[ObserverGroup, QuantParams]:
    """Gives groups of 16 bits that concatenations connect the coarsest scale that suits each."""
    owners = {value: group for group in quants for value in group.values}
    families = {group: [group] for group in quants}
    for cat in dict.fromkeys(n for group in quants for n in group.nodes if n.op == "cat"):
        met = [owners[value] for value in (*cat.operands, cat.output) if value in owners]
        family = list(dict.fromkeys(member for group in met for member in families[group]))
        families |= dict.fromkeys(family, family)

    def coarsest(own: QuantParams, family: list[ObserverGroup]) -> QuantParams:
        low, high = own.range
        near = [quants[group] for group in family if quants[group].scale <= _COARSER * own.scale]
        covering = [quant for quant in near if quant.range[0] <= low and high <= quant.range[1]]
        return max(covering, key=lambda quant: quant.scale)

    return {group: coarsest(quants[group], family) for group, family in families.items()}


def _shares(node: Node, value: Value, readers: Readers) -> bool:
    if not node.outputs or node.output not in readers:
        return False
    return node.operator.shares_scale or (node.op == "cat" and _is_private(value, readers))


def _is_private(value: Value, readers: Readers) -> bool:
    """Whether the codes have one reader. If that is a `cat`, its coarser scale costs nothing."""
    while len({node for node, _ in readers[value]}) == 1:
        node = value.producer
        if node is None or not passes_codes(node):
            return True
        if node.op == "cat" or node.operands[0] not in readers:
            return True
        value = node.operands[0]
    return False


def _group(values: list[Value], observed: set[Value], readers: Readers) -> ObserverGroup:
    first = values[0]
    node = first.producer or readers[first][0][0]
    makers = [value.producer for value in values]
    made = [n for n in makers if n is None or not n.operator.shares_scale or n.op == "pad"]
    fixed = _fixed_range(made[0]) if len(made) == 1 else None
    name = node.name if first.producer else first.name or node.name
    touching = [*filter(None, makers), *(user for value in values for user, _ in readers[value])]
    seen = tuple(value for value in values if value in observed)
    return ObserverGroup(name, tuple(values), seen, node, fixed, tuple(dict.fromkeys(touching)))


def _fixed_range(node: Node | None) -> tuple[float, float] | None:
    if node is None or node.operand("gain") or node.attrs.get("clamp"):
        return None
    return _FIXED.get(activation(node) or "")
