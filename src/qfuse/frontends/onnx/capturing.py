"""From an ONNX model and one batch to a graph."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, ValueInfoProto

from qfuse import ops
from qfuse.errors import QfuseError
from qfuse.frontends.onnx import files, versions
from qfuse.frontends.onnx.builder import Builder, Specialize
from qfuse.frontends.onnx.dynamic import restore_dynamic_layers
from qfuse.frontends.onnx.inputs import Fixings, declare, declared_type, inputs_of
from qfuse.frontends.onnx.symbols import Symbols
from qfuse.frontends.onnx.tensors import HELD_AS, type_name
from qfuse.frontends.onnx.translator import Incomplete, Translator
from qfuse.frontends.quantized.weights import Weights
from qfuse.ir import (
    Array,
    Block,
    Branch,
    Fixed,
    Graph,
    InvalidGraph,
    Leaf,
    Parameter,
    Signature,
    Value,
)
from qfuse.ir.sizes import symbols_in
from qfuse.ops.graph_builder import Unsupported

_ROUNDS = re.compile("^(Dynamic)?Quantize|^QLinear|^QGemm")


class Captured(NamedTuple):
    """`weights` has the scales of those that the file holds as integers."""

    graph: Graph
    weights: Weights
    output_types: list[tuple[str, str]]


class OnnxModel:
    """A file or a `ModelProto`, read and checked. `input_types` is in the order of its inputs."""

    def __init__(self, source: str | os.PathLike[str] | ModelProto) -> None:
        self.proto = versions.normalize(files.read(source))
        self.input_types = {info.name: declared_type(info) for info in inputs_of(self.proto.graph)}

    def input_shape(self, name: str) -> tuple[int | None, ...] | None:
        """As the file states it, if it does. A dynamic size is `None`."""
        (kind,) = (info.type.tensor_type for info in self.proto.graph.input if info.name == name)
        sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
        return sizes if kind.HasField("shape") else None

    @property
    def is_quantized(self) -> bool:
        """Whether it rounds any of its activations to integers."""
        return any(_ROUNDS.search(node.op_type) for node in files.walk(self.proto.graph))

    def capture(self, example: Mapping[str, Array]) -> Captured:
        """`example` has an array for each input. It settles only what the file leaves open."""
        fixings = Fixings()
        while True:
            symbols = Symbols()
            try:
                captured = self._translate(example, fixings, symbols)
            except Specialize as needed:
                fixings.inputs |= needed.inputs
                fixings.sizes |= {name: symbols.examples[name] for name in needed.sizes}
                continue
            if not (equal := dict(symbols.equalities())):
                return captured
            fixings.sizes |= equal

    def _translate(
        self, example: Mapping[str, Array], fixings: Fixings, symbols: Symbols
    ) -> Captured:
        source = self.proto.graph
        values = declare(source, example, fixings, symbols)
        params = [value for value in values if value.name not in fixings.inputs]
        b = Builder(versions.opset_of(self.proto), symbols, params)
        inputs = [
            b.typed(
                value if value in params else b.tensor(example[value.name]),
                self.input_types[value.name],
            )
            for value in values
        ]
        translator = Translator(self.proto, b)
        try:
            with symbols.translating():
                results = translator.run(source, ChainMap(), *inputs)
        except Incomplete:
            raise translator.refusal() from None
        for info, result in zip(source.output, results, strict=True):
            if not isinstance(result, Value):
                raise QfuseError(
                    f"The model's output {info.name!r} is not a tensor. Export it with tensors."
                )
        body = Block(params, b.nodes, results)
        restore_dynamic_layers(body, b.dynamic, b.weights)
        _drop_unread_sizes(body)
        signature = self._signature(example, params)
        graph = Graph(body, signature, tuple(symbols.guards.values()))
        try:
            ops.verify(graph)
        except InvalidGraph as error:
            raise files.damaged(str(error).rstrip(".")) from None
        pairs = zip(source.output, results, strict=True)
        return Captured(graph, b.weights, [(info.name, _output_type(info, y)) for info, y in pairs])

    def _signature(self, example: Mapping[str, Array], params: list[Value]) -> Signature:
        leaves = {param.name: Leaf(index) for index, param in enumerate(params)}
        parameters = tuple(
            Parameter(name, leaves.get(name) or Fixed(tuple(np.ravel(example[name]).tolist())))
            for name in self.input_types
        )
        names = tuple(info.name for info in self.proto.graph.output)
        results = tuple(map(Leaf, range(len(names))))
        keys = names if len(set(names)) == len(names) else ()
        result = Branch("tuple", results, keys) if names[1:] else Leaf(0)
        return Signature(parameters, result)


def _output_type(info: ValueInfoProto, result: Value) -> str:
    """The file's own, if that is a form of what the graph computes."""
    try:
        declared = type_name(info.type.tensor_type.elem_type)
    except (Unsupported, KeyError):
        return result.dtype
    return declared if HELD_AS[declared] == result.dtype else result.dtype


def _drop_unread_sizes(body: Block) -> None:
    """A `bind` has no output, so pruning alone would keep it and all that it reads."""
    while True:
        body.prune()
        nodes = list(body.walk())
        read = symbols_in(tuple((*n.attrs.values(), *(v.shape for v in n.outputs)) for n in nodes))
        unread = [
            (block, node)
            for block in body.blocks()
            for node in block.nodes
            if node.op == "bind" and node.attrs["symbol"] not in read
        ]
        if not unread:
            return
        for block, node in unread:
            block.remove(node)
