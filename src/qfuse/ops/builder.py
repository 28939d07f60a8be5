"""Makes nodes, with their outputs' types inferred, and checks graphs against the operators."""

from collections.abc import Sequence
from typing import Any

from qfuse.ir import ChannelQuantParams, Graph, InvalidGraph, Node, QuantParams, Source, Value
from qfuse.ir.sizes import Dim, Shape
from qfuse.ir.verify import verify_structure
from qfuse.ops.codes import quant_of
from qfuse.ops.control import CONTROL
from qfuse.ops.dtypes import DTYPES, real_dtype, verify_dtypes
from qfuse.ops.matrix import WEIGHTED
from qfuse.ops.registry import (
    OPERATORS,
    REQUIRED,
    Operator,
    Scales,
    ShapeError,
    operand,
    require,
    require_shape,
)


def build(
    op: str,
    *inputs: Value | None,
    quant: QuantParams | None = None,
    sources: Sequence[Source] = (),
    **attrs: Any,
) -> Node:
    """A node that is in no block yet. With `quant`, its output is codes of that scale."""
    declared = OPERATORS[op]
    fixed = [name for name in declared.operands if not name.endswith("*")]
    inputs += (None,) * (len(fixed) - len(inputs))
    attrs = {**declared.attrs, **attrs}
    shapes = declared.infer(attrs, _shapes(inputs))
    dtypes = _real_dtypes(declared, inputs, attrs)
    outputs = [Value(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    if declared.scales is Scales.SHARED or op == "observe":
        quant = quant_of(inputs[0])
    if quant is not None:
        outputs[0].dtype, outputs[0].quant = "uint8", quant
    return Node(op, inputs, outputs, attrs, sources=sources)


def rebuild(node: Node, **changes: Any) -> Node:
    """A new node like `node`, with operands (by name), attributes, `quant` or `sources` changed."""
    declared = OPERATORS[node.op]
    inputs = [changes.pop(declared.operand_name(i), v) for i, v in enumerate(node.inputs)]
    fresh = build(node.op, *inputs, **{"quant": quant_of(node.output), **node.attrs, **changes})
    fresh.reason = node.reason
    for new, old in zip(fresh.outputs, node.outputs, strict=True):
        new.name = old.name
    return fresh


def macs(node: Node) -> Dim:
    """A node's multiply-adds: zero for all but sums of products."""
    rule = OPERATORS[node.op].macs
    return rule(node.output.shape, *_shapes(node.inputs)) if rule else 0


def _shapes(inputs: Sequence[Value | None]) -> list[Shape | None]:
    return [None if value is None else value.shape for value in inputs]


def _real_dtypes(declared: Operator, inputs: Sequence[Value | None], attrs: Any) -> list[str]:
    if "dtype" in attrs:
        return [attrs["dtype"]]
    return [dtype or real_dtype(next(filter(None, inputs))) for dtype in declared.dtypes]


def verify(graph: Graph) -> None:
    """Raises `InvalidGraph` unless the structure and every node's types are sound."""
    verify_structure(graph.body)
    for node in graph.walk():
        try:
            require(node.op in OPERATORS, "the operator is unknown")
            _verify_form(node, OPERATORS[node.op])
            if node.op in CONTROL:
                _verify_control(node)
            else:
                _verify_types(node, OPERATORS[node.op])
        except ShapeError as error:
            raise InvalidGraph(f"{node} is not valid: {error}.") from None


def _verify_form(node: Node, declared: Operator) -> None:
    fixed = [name for name in declared.operands if not name.endswith("*")]
    variadic = len(fixed) < len(declared.operands)
    extra = len(node.inputs) - len(fixed)
    require(extra == 0 or (variadic and extra > 0), "it has the wrong number of operands")
    for index, value in enumerate(node.inputs):
        optional = index < len(fixed) and fixed[index].endswith("?")
        require(value is not None or optional, f"{declared.operand_name(index)} is missing")
    require(node.attrs.keys() == declared.attrs.keys(), "it has other attributes")
    require(all(value is not REQUIRED for value in node.attrs.values()), "an attribute is missing")
    require(len(node.blocks) == (2 if node.op in ("if", "while") else 0), "its blocks are wrong")


def _same_types(left: Sequence[Value], right: Sequence[Value]) -> bool:
    return [(v.dtype, v.rank, v.quant) for v in left] == [(v.dtype, v.rank, v.quant) for v in right]


def _verify_control(node: Node) -> None:
    operands = node.operands[1:] if node.op == "if" else node.operands
    for block in node.blocks:
        require(_same_types(block.params, operands), "a block takes other types")
    if node.op == "if":
        results = [block.results for block in node.blocks]
        require(all(_same_types(r, node.outputs) for r in results), "a block gives other types")
    if node.op == "while":
        carried, (test, body) = operands[: node.attrs["carried"]], node.blocks
        require(len(carried) == node.attrs["carried"], "it carries operands that it lacks")
        require(len(test.results) == 1, "the condition is not one value")
        require(_same_types(body.results, carried), "the body gives other types")
        require(_same_types(node.outputs, carried), "the outputs have other types")
    if node.op == "bind":
        require(operands[0].dtype in DTYPES[1:] and not node.outputs, "it takes an integer")
    if node.op == "observe":
        require(_same_types(operands, node.outputs), "its output has another type")
    if node.op == "torch":
        require(all(v.quant is None for v in (*operands, *node.outputs)), "it has codes")


def _verify_types(node: Node, declared: Operator) -> None:
    require(node.operands or not declared.operands, "it has no operands")
    shapes = declared.infer(node.attrs, _shapes(node.inputs))
    dtypes = _real_dtypes(declared, node.inputs, node.attrs)
    require(len(shapes) == len(node.outputs), "it has the wrong number of outputs")
    for output, shape, dtype in zip(node.outputs, shapes, dtypes, strict=True):
        require_shape(output.shape, shape, "the output")
        require(real_dtype(output) == dtype and dtype in DTYPES, f"the output is {output.dtype}")
        may_have_codes = declared.scales is not Scales.NONE or node.op in _MAKE_CODES
        require(output.quant is None or may_have_codes, "its output cannot be codes")
    for index, value in enumerate(node.inputs):
        name = declared.operand_name(index)
        if value is not None and isinstance(value.quant, ChannelQuantParams):
            allowed = name == "weight" and node.op in (*WEIGHTED, "embedding")
            require(allowed or node.op == "dequantize", f"{name} cannot be int8")
        elif value is not None:
            require(value.quant is None or name in declared.codes, f"{name} cannot be codes")
    if declared.scales is Scales.SHARED:
        require(node.output.quant == node.operands[0].quant, "it changes the scale")
    if node.op in (*WEIGHTED, "matmul"):
        x, weight = node.operands[:2]
        require(x.is_float == weight.is_float, "only one factor is quantized")
        per_row = operand(node, "row_scale") is not None
        require(per_row == (x.dtype == "uint8" and x.quant is None), "its input has no scale")
    if node.op in ("quantize", "requantize", "dequantize"):
        require((node.operands[0].quant is None) == (node.op == "quantize"), "its input is wrong")
        require((node.output.quant is None) == (node.op == "dequantize"), "its output is wrong")
    verify_dtypes(node)


_MAKE_CODES = ("quantize", "requantize", "lookup")
