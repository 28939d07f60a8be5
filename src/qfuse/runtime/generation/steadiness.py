"""Finds out whether a token's results can depend on how many tokens follow it.

Masks keep later tokens out of attention, and the decoder checks that by running it. But a model
may also count positions from the end, or stretch them once they are many, and a short run would
not show that. So only what is known to be safe passes here.
"""

from typing import Any

from qfuse.ir import Graph, Node, Value
from qfuse.ir.sizes import substitute, symbols_in

_LENGTHS = (1, 2, 3, 2**40)
_RELABELLING = ("arange", "expand", "permute", "reshape")
_ALONG_ROWS = ("layer_norm", "layer_norm_rows", "linear", "quantize_rows")


def is_steady(graph: Graph, ids: Value) -> bool:
    """Whether each element of each value keeps its bits as the sequence `ids` gets longer."""
    return all(_keeps_elements(node, symbols_in(ids.shape[1])) for node in graph.body.nodes)


def _keeps_elements(node: Node, length: set[str]) -> bool:
    def grows(sizes: Any) -> bool:
        return bool(length & symbols_in(sizes))

    shapes, attrs = tuple(value.shape for value in node.operands), node.attrs
    if node.op in _RELABELLING or not grows((shapes, *attrs.values())):
        return True
    if node.op == "slice":
        # A start such as `min(1, length + 1)` names the length, and yet stays where it is.
        starts = {substitute(attrs["start"], dict.fromkeys(length, n)) for n in _LENGTHS}
        return len(starts) == 1 and not grows(attrs["step"])
    if grows((*attrs.values(),)) or not all(grows(value.shape) for value in node.outputs):
        return False
    if node.op == "cat":
        return not grows(tuple(shape[attrs["axis"]] for shape in shapes[:-1]))
    if node.op == "index":
        return grows(shapes[1:]) or not grows(shapes[0][attrs["axis"] :][: len(shapes) - 1])
    if node.op == "pad":
        return not any(grows(n) and n != m for n, m in zip(*shapes, node.output.shape, strict=True))
    if node.op == "conv":
        sides = zip(shapes[0][2:], attrs["padding"], strict=True)
        return not any(grows(size) and after for size, (_, after) in sides)
    if node.op in _ALONG_ROWS:
        return not grows(shapes[0][-1])
    if axes := attrs.get("axes", (attrs["axis"],) if "axis" in attrs else ()):
        # Softmax gives the later keys weights of zero.
        return node.op in ("cumsum", "softmax") or not grows(tuple(shapes[0][i] for i in axes))
    return node.operator.keeps_axes or node.op in ("attention", "embedding", "matmul")
