"""Which nodes of a lowered graph run at every call, in what precision, and why."""

from collections.abc import Iterator

from qfuse.ir import Block, ChannelQuant, Node, Value
from qfuse.ops import OPERATORS, WEIGHTED, Scales, real_dtype

VIEWS = frozenset({"reshape", "permute", "slice", "expand"})
CONVERSIONS = frozenset(
    {"quantize", "dequantize", "requantize", "quantize_rows", "dequantize_rows"}
)
_FLOW = frozenset({"if", "while", "bind", "observe"})


def steps(block: Block) -> Iterator[Node]:
    """The nodes that compute at run time, nested ones too: not views, nor a plan's constants."""
    varying = set(block.params)
    for node in block.nodes:
        if node.op == "torch" or node.blocks or not varying.isdisjoint(node.operands):
            varying.update(node.outputs)
            if node.op not in VIEWS | _FLOW:
                yield node
        for inner in node.blocks:
            yield from steps(inner)


def is_int8(node: Node) -> bool:
    """Whether the node works on codes. Writing them at the end of float work does not count."""
    if node.op in (*WEIGHTED, "embedding"):
        return isinstance(node.operands[node.op != "embedding"].quant, ChannelQuant)
    if node.op in CONVERSIONS or node.op == "lookup":
        return True
    on_codes = OPERATORS[node.op].scales in (Scales.OBSERVED, Scales.SHARED)
    return on_codes and any(value.quant is not None for value in node.operands)


def source_ops(node: Node) -> list[str]:
    """The model's operators that the node stands for, or else its own."""
    return [source.op for source in node.sources] or [node.op]


def reason(node: Node) -> str:
    """Why a step is not native int8; empty if it is."""
    if is_int8(node):
        return ""
    if node.reason:
        return node.reason
    if node.op == "torch":
        return f"qfuse has no kernel for {node.attrs['target']}"
    if not any(map(_is_real, node.operands)) or node.op == "cast":
        return "integers and booleans are not quantized"
    if OPERATORS[node.op].scales in (Scales.FLOAT, Scales.NONE):
        return f"{node.op} is always computed in float"
    if node.op in (*WEIGHTED, "matmul"):
        return "its operands have no scales"
    return "its operands arrive in float"


def _is_real(value: Value) -> bool:
    return real_dtype(value) == "float32"
