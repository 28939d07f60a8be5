"""Makes nodes, with their outputs' types inferred, and checks graphs against the operators."""

from collections.abc import Sequence
from typing import Any

from qfuse.ir import Graph, InvalidGraph, Node, QuantParams, Source, Value
from qfuse.ir.operator import RUNTIME_OPERATORS, definition
from qfuse.ir.sizes import Dim, Shape
from qfuse.ir.verify import verify_structure
from qfuse.ops.codes import quant_of
from qfuse.ops.dtypes import DTYPES, real_dtype, verify_dtypes
from qfuse.ops.registry import (
    OPERATORS,
    REQUIRED,
    Operator,
    Scales,
    ShapeError,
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
    declared = definition(op)
    inputs += (None,) * (_fixed_operands(declared) - len(inputs))
    attrs = {**declared.attrs, **attrs}
    shapes = declared.infer(attrs, _shapes(inputs))
    dtypes = _real_dtypes(declared, inputs, attrs)
    outputs = [Value(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    if declared.shares_scale or declared.is_control:
        quant = quant_of(inputs[0])
    if quant is not None:
        outputs[0].dtype, outputs[0].quant = quant.type.dtype, quant
    return Node(op, inputs, outputs, attrs, sources=sources)


def rebuild(node: Node, **changes: Any) -> Node:
    """A new node like `node`, with operands (by name), attributes, `quant` or `sources` changed."""
    inputs = [changes.pop(node.operator.operand_name(i), v) for i, v in enumerate(node.inputs)]
    fresh = build(node.op, *inputs, **{"quant": quant_of(node.output), **node.attrs, **changes})
    fresh.reason = node.reason
    for new, old in zip(fresh.outputs, node.outputs, strict=True):
        new.name = old.name
    return fresh


def macs(node: Node) -> Dim:
    """A node's multiply-adds: zero for all but sums of products."""
    rule = node.operator.macs
    return rule(node.output.shape, *_shapes(node.inputs)) if rule else 0


def _fixed_operands(declared: Operator) -> int:
    return sum(not operand.variadic for operand in declared.operands)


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
            require(node.op in OPERATORS or node.op in RUNTIME_OPERATORS, "the operator is unknown")
            _verify_form(node, node.operator)
            if not node.operator.is_control:
                _verify_types(node, node.operator)
            if node.operator.check is not None:
                node.operator.check(node)
        except ShapeError as error:
            raise InvalidGraph(f"{node} is not valid: {error}.") from None


def _verify_form(node: Node, declared: Operator) -> None:
    fixed = _fixed_operands(declared)
    variadic, extra = fixed < len(declared.operands), len(node.inputs) - fixed
    require(extra == 0 or (variadic and extra > 0), "it has the wrong number of operands")
    for index, value in enumerate(node.inputs):
        operand = declared.operand_at(index)
        require(value is not None or operand.optional, f"{operand.name} is missing")
    require(node.attrs.keys() == declared.attrs.keys(), "it has other attributes")
    require(all(value is not REQUIRED for value in node.attrs.values()), "an attribute is missing")
    require(len(node.blocks) == declared.blocks, "its blocks are wrong")


def _verify_types(node: Node, declared: Operator) -> None:
    require(node.operands or not declared.operands, "it has no operands")
    shapes = declared.infer(node.attrs, _shapes(node.inputs))
    dtypes = _real_dtypes(declared, node.inputs, node.attrs)
    require(len(shapes) == len(node.outputs), "it has the wrong number of outputs")
    for output, shape, dtype in zip(node.outputs, shapes, dtypes, strict=True):
        require_shape(output.shape, shape, "the output")
        require(real_dtype(output) == dtype and dtype in DTYPES, f"the output is {output.dtype}")
        may_have_codes = declared.scales is not Scales.NONE or declared.is_conversion
        require(output.quant is None or may_have_codes, "its output cannot be codes")
    verify_dtypes(node)
    if declared.shares_scale:
        require(node.output.quant == node.operands[0].quant, "it changes the scale")
