"""Writes a block node by node, and control flow as ONNX's subgraphs."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from qfuse.export.onnx.registry import READ_THEMSELVES, TRANSLATIONS, translates
from qfuse.export.onnx.scope import Scope, Tensor, element_type
from qfuse.ir import Block, Node, Value
from qfuse.ops import quant_of


def write_block(scope: Scope, block: Block, operands: Sequence[Tensor]) -> list[Tensor]:
    for param, tensor in zip(block.params, operands, strict=True):
        scope.define(param, tensor)
    for node in block.nodes:
        scope.writer.layer = node.name
        inputs = [] if node.op in READ_THEMSELVES else node.inputs
        results = TRANSLATIONS[node.op](scope, node, *[v and scope.real(v) for v in inputs])
        results = results if isinstance(results, list) else [results]
        for value, result in zip(node.outputs, results, strict=True):
            if node.blocks:
                scope.define(value, result)
            elif quant := quant_of(value):
                scope.values[value] = scope.quantize(result, quant)
            else:
                scope.values[value] = result.cast(value.dtype)
    return [scope.stored(value) for value in block.results]


def describe(tensor: Tensor, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, element_type(tensor.dtype), shape)


def subgraph(
    scope: Scope, inputs: Sequence[tuple[Tensor, int]], results: Sequence[tuple[Tensor, int]]
) -> onnx.GraphProto:
    """Inputs and results come with their ranks; their sizes may change from run to run."""
    outputs = [(tensor.apply("Identity"), rank) for tensor, rank in results]
    takes, gives = ([describe(t, [None] * rank) for t, rank in ends] for ends in (inputs, outputs))
    return helper.make_graph(
        scope.nodes, scope.writer.name("block"), takes, gives, scope.initializers
    )


def _ranked(tensors: Sequence[Tensor], values: Sequence[Value]) -> list[tuple[Tensor, int]]:
    return [(tensor, value.rank) for tensor, value in zip(tensors, values, strict=True)]


def _scalar(x: Tensor, dtype: str) -> Tensor:
    return x.cast(dtype).apply("Reshape", np.zeros(0, np.int64))


@translates("if", operands=False)
def branch(scope: Scope, node: Node) -> list[Tensor]:
    condition, *operands = map(scope.stored, node.operands)
    graphs = []
    for block in node.blocks:
        with Scope(scope.writer, scope) as inner:
            results = write_block(inner, block, operands)
            graphs.append(subgraph(inner, [], _ranked(results, node.outputs)))
    outputs = [scope.tensor(value.dtype) for value in node.outputs]
    scope.add(
        "If", [_scalar(condition, "bool")], outputs, then_branch=graphs[0], else_branch=graphs[1]
    )
    return outputs


@translates("while", operands=False)
def loop(scope: Scope, node: Node) -> list[Tensor]:
    """ONNX's loop takes its first condition, and has the body compute each next one."""
    (test, body), carried = node.blocks, node.attrs["carried"]
    operands = [scope.stored(value) for value in node.operands]
    first = _scalar(write_block(scope, test, operands)[0], "bool")
    with Scope(scope.writer, scope) as inner:
        counters = [(inner.tensor("int64"), 0), (inner.tensor("bool"), 0)]
        state = [inner.tensor(value.dtype) for value in node.outputs]
        renewed = write_block(inner, body, state + operands[carried:])
        again = _scalar(write_block(inner, test, renewed + operands[carried:])[0], "bool")
        results = [(again, 0), *_ranked(renewed, node.outputs)]
        graph = subgraph(inner, counters + _ranked(state, node.outputs), results)
    outputs = [scope.tensor(value.dtype) for value in node.outputs]
    scope.add("Loop", [None, first, *operands[:carried]], outputs, body=graph)
    return outputs


@translates("bind")
def bind(scope: Scope, node: Node, x: Tensor) -> list[Tensor]:
    scope.bind(node.attrs["symbol"], _scalar(x, "int64"), None)
    return []
