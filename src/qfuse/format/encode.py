"""Graphs to a JSON document and a list of tensors. `decode` is the inverse."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qfuse.format import container, rules
from qfuse.format.rules import Unreadable, limit
from qfuse.ir import (
    Array,
    Block,
    ChannelQuantParams,
    Fixed,
    Graph,
    GroupQuantParams,
    Leaf,
    Node,
    QuantParams,
    QuantType,
    Size,
    Tree,
    Value,
)
from qfuse.ir.quant import grouped_type
from qfuse.ops import OPERATORS
from qfuse.ops.nibbles import to_nibbles
from qfuse.spill import one_at_a_time

_LONG_TEXT = 1 << 14


def encode(graphs: Sequence[Graph], extra: Mapping[str, Any]) -> tuple[dict[str, Any], list[Array]]:
    encoder = _Encoder()
    document = {
        "version": rules.VERSION,
        "graphs": [encoder.graph(graph) for graph in graphs],
        "extra": encoder.data(extra),
    }
    return document, encoder.tensors


def encode_type(kind: QuantType) -> dict[str, Any]:
    item = {"bits": kind.bits, "signed": kind.signed, "axis": kind.axis, "group": kind.group}
    return {key: part for key, part in item.items() if part is not None}


def _present(**optional: Any) -> dict[str, Any]:
    return {key: item for key, item in optional.items() if item}


class _Encoder:
    def __init__(self) -> None:
        self.tensors: list[Array] = []
        self.by_content: dict[tuple[Any, ...], list[int]] = {}
        self.numbers: dict[Value, int] = {}

    def tensor(self, array: Array) -> int:
        """The array's number. Equal arrays, such as tied weights, are stored once."""
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        if array.dtype.name not in container.DTYPES.values():
            raise Unreadable(f"it holds a tensor of {array.dtype}")
        raw = array.reshape(-1).view(np.uint8)
        alike = self.by_content.setdefault((array.dtype, array.shape, zlib.crc32(raw.data)), [])
        for number in alike:
            if np.array_equal(self.tensors[number].reshape(-1).view(np.uint8), raw):
                return number
        alike.append(len(self.tensors))
        self.tensors.append(array)
        return alike[-1]

    def graph(self, graph: Graph) -> dict[str, Any]:
        self.numbers = {}
        body, signature = self.block(graph.body, 0), graph.signature
        return {
            "values": [self.value(value) for value in one_at_a_time(self.numbers)],
            "body": body,
            "parameters": [
                {"name": p.name, "tree": self.tree(p.tree), **_present(keyword_only=p.keyword_only)}
                for p in signature.parameters
            ],
            "result": self.tree(signature.result),
            "float_type": signature.float_type,
            "guards": [[self.attribute(guard.condition), guard.text] for guard in graph.guards],
            "metadata": self.data(graph.metadata),
            **_present(state=[[slot.name, self.tensor(slot.initial)] for slot in graph.state]),
        }

    def value(self, value: Value) -> dict[str, Any]:
        item = {"dtype": value.dtype, "shape": self.attribute(tuple(value.shape))}
        if value.quant is not None:
            item["quant"] = self.quant(value.quant)
        if (data := value.data) is not None:
            if isinstance(value.quant, GroupQuantParams):
                data = to_nibbles(data, value.quant)
            pairs = data.dtype.kind == "c"
            item["data"] = self.tensor(np.stack([data.real, data.imag], -1) if pairs else data)
        return {**item, **_present(name=value.name)}

    def quant(self, quant: QuantParams | ChannelQuantParams) -> dict[str, Any]:
        item: dict[str, Any] = {"type": encode_type(quant.type)}
        if isinstance(quant, QuantParams):
            return item | {"scale": self.data(quant.scale), "zero_point": quant.zero_point}
        if isinstance(quant, GroupQuantParams):
            item = {
                "type": encode_type(grouped_type(quant.group)),
                "codebooks": self.tensor(quant.codebooks),
                "selectors": self.tensor(quant.selectors),
            }
        return item | {"scales": self.tensor(quant.scales)}

    def operands(self, node: Node) -> dict[str, Any]:
        """By name, and without those that are absent."""
        declared, numbers = node.operator.operands, self.uses(node.inputs)
        if len(numbers) > len(declared) and not any(operand.variadic for operand in declared):
            raise Unreadable(f"a {node.op} node has too many operands")
        named: dict[str, Any] = {}
        for index, number in enumerate(numbers):
            operand = node.operator.operand_at(index)
            if operand.variadic:
                named.setdefault(operand.name, []).append(number)
            elif number is not None:
                named[operand.name] = number
        return named

    def uses(self, values: Sequence[Value | None]) -> list[int | None]:
        numbers = self.numbers
        return [None if v is None else numbers.setdefault(v, len(numbers)) for v in values]

    def block(self, block: Block, depth: int) -> dict[str, Any]:
        limit(depth, rules.MAX_BLOCK_DEPTH, "levels of nested blocks")
        return {
            "params": self.uses(block.params),
            "nodes": [self.node(node, depth) for node in block.nodes],
            "results": self.uses(block.results),
        }

    def node(self, node: Node, depth: int) -> dict[str, Any]:
        defaults = OPERATORS[node.op].attrs
        attrs = {
            key: self.attribute(item)
            for key, item in sorted(node.attrs.items())
            if key not in defaults or repr(item) != repr(defaults[key])
        }
        item = {"op": node.op, "inputs": self.operands(node), "outputs": self.uses(node.outputs)}
        blocks = [self.block(block, depth + 1) for block in node.blocks]
        return item | _present(attrs=attrs, blocks=blocks, sources=node.sources, reason=node.reason)

    def tree(self, tree: Tree) -> dict[str, Any]:
        if isinstance(tree, Leaf):
            return {"leaf": tree.index, **_present(scalar=tree.scalar)}
        if isinstance(tree, Fixed):
            return {"fixed": self.data(tree.value)}
        children = [self.tree(child) for child in tree.children]
        return {"kind": tree.kind, "children": children, **_present(keys=tree.keys)}

    def attribute(self, item: Any) -> Any:
        if isinstance(item, tuple | list):
            return [self.attribute(part) for part in item]
        return {"$size": str(item)} if isinstance(item, Size) else self.data(item)

    def data(self, item: Any, depth: int = 0) -> Any:
        """Plain data. What JSON lacks becomes an object with one key that starts with `$`."""
        limit(depth, rules.MAX_DATA_DEPTH, "levels of nested data")
        if isinstance(item, np.generic):
            item = item.item()
        if isinstance(item, float) and not math.isfinite(item):
            return {"$float": str(item)}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, np.ndarray):
            return {"$tensor": self.tensor(item)}
        if isinstance(item, list | tuple):
            parts = [self.data(part, depth + 1) for part in item]
            return parts if isinstance(item, list) else {"$tuple": parts}
        if isinstance(item, Mapping):
            pairs = [[self.data(k, depth + 1), self.entry(v, depth + 1)] for k, v in item.items()]
            plain = all(isinstance(key, str) and not key.startswith("$") for key in item)
            return dict(pairs) if plain else {"$dict": pairs}
        raise Unreadable(
            f"it holds a {type(item).__name__}. Keep only numbers, strings, lists, dicts and "
            "NumPy arrays in its metadata"
        )

    def entry(self, item: Any, depth: int) -> Any:
        """A dict's value. As JSON in JSON, a tokenizer would take five times the bytes."""
        if not isinstance(item, str) or len(item) < _LONG_TEXT:
            return self.data(item, depth)
        packed = zlib.compress(item.encode(errors="surrogatepass"))
        return {"$text": self.tensor(np.frombuffer(packed, np.uint8))}
