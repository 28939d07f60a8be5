"""Finds the operators that may skip padded tokens without changing a bit of any result.

A token is *live* if attention's mask lets some query see it, or if it is among the first few, which
a classifier reads. Going backwards from the results, a value is found to be read either whole, or
only at its live tokens. Which tokens those are is worked out in each call, from the mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from qfuse.ir import Node, Value
from qfuse.ir.operator import Kind
from qfuse.ir.sizes import count
from qfuse.runtime.planning.planner import Planner
from qfuse.runtime.planning.views import View, dense

# The axes of a value's sequences and tokens, if only its live tokens are read.
TokenAxes: TypeAlias = tuple[int, int] | None
_ROWS, _HEADS = (0, 1), (0, 2)


@dataclass
class Padding:
    """`rows` need only compute their live tokens, and `keys` need only attend to those."""

    mask: Value
    kept: int = 0
    rows: set[Node] = field(default_factory=set)
    keys: set[Node] = field(default_factory=set)

    def tell(self, p: Planner, mask: View | None) -> None:
        """Tells the planner what its node may skip, from when the mask has been computed."""
        if p.live is None and p.node in self.keys and mask and 0 not in mask.shape:
            sequences, *rows, tokens = mask.shape
            p.live = dense("bool", (sequences, tokens), _ROWS)
            sizes = {"sequences": sequences, "rows": count(rows), "tokens": tokens}
            p.emit("live", {"mask": p.floats(mask), "y": p.live, "kept": self.kept, **sizes})
        p.live_rows = p.live if p.node in self.rows else None
        p.live_keys = p.live if p.node in self.keys else None

    def visit(self, node: Node, axes: TokenAxes) -> list[TokenAxes]:
        """What the node reads of each of its inputs, given what is read of its results."""
        read = self._reads(node, axes)
        found = [(x, read.get(position)) for position, x in enumerate(node.inputs)]
        return [axes if x and axes and self._has_tokens(x, axes) else None for x, axes in found]

    def _has_tokens(self, x: Value, axes: tuple[int, int]) -> bool:
        sizes = self.mask.shape[0], self.mask.shape[3]
        return max(axes) < x.rank and (x.shape[axes[0]], x.shape[axes[1]]) == sizes

    def _reads(self, node: Node, axes: TokenAxes) -> dict[int, TokenAxes]:
        match node.op:
            case "attention" if _mask_of(node) is self.mask:
                self.keys.add(node)
                if axes != _HEADS:
                    return {1: _HEADS, 2: _HEADS}
                self.rows.add(node)
                return dict.fromkeys((0, 1, 2), _HEADS)
            case "slice":
                return {0: self._read_by_slice(node, axes)}
            case "permute" if axes:
                return {0: (node.attrs["axes"][axes[0]], node.attrs["axes"][axes[1]])}
            case "reshape" if axes == _ROWS:
                return {0: axes}
            case "linear" if axes == _ROWS and node.output.rank == 3:
                self.rows.add(node)
                by_row = (node.operator.positions[name] for name in ("row_scale", "row_zero_point"))
                return dict.fromkeys((*_whole_operands(node), *by_row), axes)
        if axes and _keeps_tokens_apart(node, axes):
            return dict.fromkeys(_whole_operands(node), axes)
        return {}

    def _read_by_slice(self, node: Node, axes: TokenAxes) -> TokenAxes:
        axis, start, length, step = (node.attrs[k] for k in ("axis", "start", "length", "step"))
        if axes and axis not in axes:
            return axes
        fixed = isinstance(start, int) and isinstance(length, int) and step == 1
        if fixed and axis > 0 and self._has_tokens(node.operands[0], (0, axis)):
            self.kept = max(self.kept, start + length)
            return 0, axis
        return None


def _whole_operands(node: Node) -> list[int]:
    """The positions of the operands that have all the axes of the result."""
    return [i for i, x in enumerate(node.inputs) if x and x.rank == node.outputs[0].rank]


def _keeps_tokens_apart(node: Node, axes: tuple[int, int]) -> bool:
    """Whether each token's result depends on that token alone, and no value can be an error."""
    result = node.outputs[0]
    if node.operator.is_conversion or node.op in ("layer_norm", "layer_norm_rows", "lookup"):
        return max(axes) < result.rank - 1
    if node.op == "cat":
        return node.attrs["axis"] not in axes
    return node.operator.kind is Kind.ELEMENTWISE and (result.is_float or bool(result.quant))


def _mask_of(node: Node) -> Value | None:
    """Attention's mask for each sequence and key, before it is cut to fewer queries."""
    mask, key = node.operand("mask"), node["key"]
    if mask is None or node.attrs["causal"] or mask.rank != 4 or mask.data is not None:
        return None
    while (cut := mask.producer) and cut.op == "slice" and cut.attrs["axis"] == 2:
        mask = cut.operands[0]
    return mask if (mask.shape[0], mask.shape[3]) == (key.shape[0], key.shape[2]) else None


def find_padding(nodes: Sequence[Node]) -> Padding | None:
    """What the first mask among these nodes lets them skip."""
    masks = (_mask_of(node) for node in nodes if node.op == "attention")
    if (mask := next(filter(None, masks), None)) is None:
        return None
    padding, inside = Padding(mask), set(nodes)
    reads: dict[Value | None, set[TokenAxes]] = {}
    for node in reversed(nodes):
        wanted = {axes for value in node.outputs for axes in reads.get(value, ())}
        escapes = not all(inside.issuperset(value.users) for value in node.outputs)
        read = padding.visit(node, wanted.pop() if len(wanted) == 1 and not escapes else None)
        for value, axes in zip(node.inputs, read, strict=True):
            reads.setdefault(value, set()).add(axes)
    return padding
