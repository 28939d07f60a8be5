"""Computes only the rows that are used.

A classifier reads one token of its encoder's last layer. Moving that slice back through the
operators that treat each row alone spares all the others.
"""

from qfuse.ir import Match, Op, Rule, Value
from qfuse.ops import build, rebuild
from qfuse.passes.rules.common import unless

_QUERIES = 2


def _sliced(match: Match, x: Value, axis: int) -> Value:
    return build("slice", x, **{**match.root.attrs, "axis": axis}).output


def _slice_first(match: Match) -> Value:
    node, axis = match.node("node"), match.root.attrs["axis"]
    x, changes = node.operands[0], dict[str, object]()
    if node.op == "attention":
        changes["query"] = _sliced(match, x, axis)
        if (mask := node.operand("mask")) and mask.rank > 1 and mask.shape[-2] != 1:
            changes["mask"] = _sliced(match, mask, mask.rank - 2)
    else:
        changes["x"] = _sliced(match, x, node.attrs["axes"][axis] if node.op == "permute" else axis)
    if residual := node.operand("residual"):
        changes["residual"] = _sliced(match, residual, axis)
    if node.op == "reshape":
        changes["shape"] = match.root.output.shape
    return rebuild(node, sources=node.sources, **changes).output


def _needs_every_row(match: Match) -> str | None:
    node, axis = match.node("node"), match.root.attrs["axis"]
    x, y = node.operands[0], node.output
    fits = {
        "attention": axis == _QUERIES and not node.attrs.get("causal"),
        "layer_norm": axis < y.rank - 1,
        "linear": axis < y.rank - 1 and x.is_float,
        "permute": _leads_to_rows(x),
        "reshape": _leads_to_rows(x) and x.shape[: axis + 1] == y.shape[: axis + 1],
    }[node.op]
    spares = match.root.output.shape != y.shape and match.root.attrs["length"] != 0
    return unless(fits and spares and len(y.users) == 1, "every row is needed")


def _leads_to_rows(x: Value) -> bool:
    node = x.producer
    if node is None or node.op not in ("permute", "reshape"):
        return node is not None and node.op in ("attention", "layer_norm", "linear")
    return _leads_to_rows(node.operands[0])


RULES = [
    Rule(
        "unused rows",
        Op("slice", Op("attention|layer_norm|linear|permute|reshape", name="node")),
        _slice_first,
        _needs_every_row,
    )
]
