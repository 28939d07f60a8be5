"""A JSON document and its tensors to graphs, trusting nothing in them."""

import zlib
from typing import Any

import numpy as np

from qfuse import ops
from qfuse.errors import QfuseError
from qfuse.format import container, rules
from qfuse.format.attributes import check_attributes, is_dim
from qfuse.format.encode import encode_type
from qfuse.format.rules import Damaged, Newer, brief, check, expect, fields, limit, pair, position
from qfuse.format.upgrade import upgrade
from qfuse.format.wiring import check_signature, check_state, check_symbols
from qfuse.ir import (
    Array,
    Block,
    Branch,
    ChannelQuantParams,
    Fixed,
    Graph,
    GroupQuantParams,
    Guard,
    Leaf,
    Node,
    Parameter,
    QuantParams,
    Signature,
    Size,
    Slot,
    Source,
    Tree,
    Value,
    sizes,
)
from qfuse.ir.operator import Operator
from qfuse.ir.quant import ACTIVATION_TYPES, BLOCK, WEIGHT_TYPE, grouped_type
from qfuse.ops.nibbles import from_nibbles

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
_PAIRS = {"complex64": "float32", "complex128": "float64"}
_DTYPES = {*container.DTYPES.values(), *FLOAT_TYPES, *_PAIRS}


def decode(
    document: dict[str, Any], tensors: list[Array], *, expands: bool = True
) -> tuple[list[Graph], dict[str, Any]]:
    """Unless it `expands` them, 4-bit weights are all zeros, which is enough for the checks."""
    upgrade(document)
    fields(document, "its contents", "version graphs extra")
    decoder = _Decoder(tensors, expands)
    graphs = [decoder.graph(item) for item in expect(document["graphs"], list, "the graph list")]
    return graphs, expect(decoder.data(document["extra"]), dict, "the extra data")


class _Decoder:
    def __init__(self, tensors: list[Array], expands: bool) -> None:
        self.tensors, self.expands = tensors, expands
        self.sizes: dict[str, sizes.Dim] = {}
        self.values: list[Value] = []
        self.expanded: dict[tuple[Any, ...], Array] = {}
        self.nodes = self.text_bytes = 0

    def tensor(self, item: Any) -> Array:
        return self.tensors[position(item, len(self.tensors), "a tensor's number")]

    def text(self, item: Any) -> str:
        inflater, room = zlib.decompressobj(), rules.MAX_TEXT_BYTES - self.text_bytes
        try:
            raw = inflater.decompress(self.tensor(item).tobytes(), room + 1)
            self.text_bytes += len(raw)
            limit(self.text_bytes, rules.MAX_TEXT_BYTES, "bytes of long texts")
            check(inflater.eof and not inflater.unused_data, "a long text does not end")
            return raw.decode(errors="surrogatepass")
        except (zlib.error, UnicodeDecodeError):
            raise Damaged("a long text is not compressed UTF-8") from None

    def graph(self, item: Any) -> Graph:
        required = "values body parameters result float_type guards metadata"
        item = fields(item, "a graph", required, "state")
        self.values = [self.value(value) for value in expect(item["values"], list, "the values")]
        check(item["float_type"] in FLOAT_TYPES, "the model's float type is unknown")
        parameters = tuple(map(self.parameter, expect(item["parameters"], list, "the parameters")))
        graph = Graph(
            self.block(item["body"], 0),
            Signature(parameters, self.tree(item["result"], 0), item["float_type"]),
            tuple(map(self.guard, expect(item["guards"], list, "the guards"))),
            expect(self.data(item["metadata"]), dict, "the metadata"),
            tuple(map(self.slot, expect(item.get("state", []), list, "the state"))),
        )
        try:
            ops.verify(graph)
        except QfuseError as error:
            raise Damaged(str(error)[:400].rstrip(".")) from None
        check_symbols(graph)
        check_state(graph)
        check_signature(graph)
        return graph

    def value(self, item: Any) -> Value:
        item = fields(item, "a value", "dtype shape", "name quant data")
        dtype = expect(item["dtype"], str, "a dtype")
        check(dtype in _DTYPES, f"{brief(dtype)} is not a dtype")
        shape = self.attribute(expect(item["shape"], list, "a shape"))
        limit(len(shape), rules.MAX_RANK, "dimensions in a tensor")
        valid = all(is_dim(size) and (isinstance(size, Size) or size >= 0) for size in shape)
        check(valid, "a shape holds something other than sizes")
        value = Value(dtype, shape, name=expect(item.get("name", ""), str, "a name"))
        if "quant" in item:
            value.quant = self.quant(item["quant"])
        if "data" in item:
            data = self.tensor(item["data"])
            if isinstance(value.quant, GroupQuantParams):
                data = self.four_bits(data, value.quant, shape)
            is_complex = _PAIRS.get(dtype) == data.dtype.name and data.shape[-1:] == (2,)
            value.data = data.view(dtype)[..., 0] if is_complex else data
        return value

    def four_bits(self, nibbles: Array, quant: GroupQuantParams, shape: Any) -> Array:
        """The int8 of a 4-bit weight. Values that share their tensors share these too."""
        valid = all(isinstance(size, int) for size in shape) and quant.fits(shape)
        check(valid, "a 4-bit weight's groups do not fit it")
        blocks = (shape[0], -(-shape[1] // BLOCK), BLOCK // 2)
        check(
            (nibbles.dtype.name, nibbles.shape) == ("uint8", blocks), "a 4-bit weight is misshapen"
        )
        if not self.expands:
            return np.broadcast_to(np.int8(0), shape)
        key = (*map(id, (nibbles, quant.codebooks, quant.selectors)), quant.group, shape)
        if key not in self.expanded:
            self.expanded[key] = from_nibbles(nibbles, quant, shape[1])
        return self.expanded[key]

    def quant(self, item: Any) -> QuantParams | ChannelQuantParams:
        kind = expect(expect(item, dict, "a value's scales").get("type"), dict, "a type of codes")
        if kind == encode_type(WEIGHT_TYPE):
            scales = fields(item, "a weight's scales", "type scales")["scales"]
            return ChannelQuantParams(self.tensor(scales))
        if type(group := kind.get("group")) is int and kind == encode_type(grouped_type(group)):
            names = "scales codebooks selectors"
            fields(item, "a 4-bit weight's scales", f"type {names}")
            scales, codebooks, selectors = (self.tensor(item[name]) for name in names.split())
            return GroupQuantParams(scales, codebooks, selectors, group)
        for known in ACTIVATION_TYPES.values():
            if kind == encode_type(known):
                fields(item, "an activation's scale", "type scale zero_point")
                scale = expect(item["scale"], float, "a scale")
                zero_point = expect(item["zero_point"], int, "a zero point")
                check(0 < scale < 1e38, "a scale is out of range")
                return QuantParams(scale, zero_point, known.bits)
        raise Newer(f"it has codes of the unknown type {brief(kind)}")

    def operands(self, item: Any, declared: Operator) -> list[Value | None]:
        given = expect(item, dict, "a node's operands")
        if unknown := given.keys() - declared.positions.keys():
            raise Newer(f"it gives {declared.name} the unknown operand {brief(min(unknown))}")
        values: list[Value | None] = []
        for operand in declared.operands:
            if operand.variadic:
                values += self.uses(given.get(operand.name, []), "a list of operands")
            else:
                values.append(self.use(given[operand.name]) if operand.name in given else None)
        return values

    def uses(self, item: Any, what: str) -> list[Value]:
        return [self.use(number) for number in expect(item, list, what)]

    def use(self, item: Any) -> Value:
        return self.values[position(item, len(self.values), "a value's number")]

    def block(self, item: Any, depth: int) -> Block:
        limit(depth, rules.MAX_BLOCK_DEPTH, "levels of nested blocks")
        item = fields(item, "a block", "params nodes results")
        self.nodes += len(expect(item["nodes"], list, "a block's nodes"))
        limit(self.nodes, rules.MAX_NODES, "nodes")
        return Block(
            self.uses(item["params"], "a block's parameters"),
            [self.node(node, depth) for node in item["nodes"]],
            self.uses(item["results"], "a block's results"),
        )

    def node(self, item: Any, depth: int) -> Node:
        item = fields(item, "a node", "op inputs outputs", "attrs blocks sources reason")
        op = expect(item["op"], str, "an operator's name")
        given = expect(item.get("attrs", {}), dict, "a node's attributes")
        if op not in ops.OPERATORS:
            raise Newer(f"it uses the unknown operator {brief(op)}")
        if unknown := given.keys() - ops.OPERATORS[op].attrs.keys():
            raise Newer(f"it gives {op} the unknown attribute {brief(min(unknown))}")
        sources = [pair(s, "a source") for s in expect(item.get("sources", []), list, "sources")]
        node = Node(
            op,
            self.operands(item["inputs"], ops.OPERATORS[op]),
            self.uses(item["outputs"], "a node's outputs"),
            {**ops.OPERATORS[op].attrs, **{key: self.attribute(v) for key, v in given.items()}},
            [self.block(b, depth + 1) for b in expect(item.get("blocks", []), list, "blocks")],
            [Source(*[expect(part, str, "a source") for part in source]) for source in sources],
            expect(item.get("reason", ""), str, "a reason"),
        )
        check_attributes(node)
        return node

    def slot(self, item: Any) -> Slot:
        name, initial = pair(item, "a state slot")
        return Slot(expect(name, str, "a name"), self.tensor(initial))

    def guard(self, item: Any) -> Guard:
        condition, text = pair(item, "a guard")
        condition = self.attribute(condition)
        check(is_dim(condition), "a guard is not a size")
        return Guard(condition, expect(text, str, "a guard's text"))

    def parameter(self, item: Any) -> Parameter:
        item = fields(item, "a parameter", "name tree", "keyword_only")
        name, keyword_only = expect(item["name"], str, "a name"), item.get("keyword_only", False)
        return Parameter(name, self.tree(item["tree"], 0), expect(keyword_only, bool, "a flag"))

    def tree(self, item: Any, depth: int) -> Tree:
        limit(depth, rules.MAX_DATA_DEPTH, "levels of nested data")
        if "leaf" in expect(item, dict, "the signature"):
            scalar = fields(item, "a leaf", "leaf", "scalar").get("scalar", False)
            return Leaf(expect(item["leaf"], int, "a leaf"), expect(scalar, bool, "a flag"))
        if "fixed" in item:
            return Fixed(
                self.data(fields(item, "a fixed argument", "fixed")["fixed"], arrays=False)
            )
        kind = fields(item, "a container", "kind children", "keys")["kind"]
        check(kind in ("tuple", "list", "dict", "record"), "a container's kind is unknown")
        children = expect(item["children"], list, "a container's children")
        keys = expect(item.get("keys", []), list, "a container's keys")
        check(all(type(key) in (str, int) for key in keys), "a key is no string or integer")
        needed = len(children) if keys or kind in ("dict", "record") else 0
        check(len(keys) == len(set(keys)) == needed, "a container's keys do not fit its children")
        return Branch(kind, tuple(self.tree(child, depth + 1) for child in children), tuple(keys))

    def attribute(self, item: Any, depth: int = 0) -> Any:
        limit(depth, rules.MAX_DATA_DEPTH, "levels of nested data")
        if isinstance(item, list):
            return tuple([self.attribute(part, depth + 1) for part in item])
        if not isinstance(item, dict):
            return item
        if item.keys() == {"$float"}:
            return self.data(item)
        text = expect(fields(item, "an attribute", "$size")["$size"], str, "a size")
        if text not in self.sizes:
            try:
                self.sizes[text] = sizes.parse(text)
            except QfuseError:
                raise Damaged(f"{brief(text)} is not a size") from None
        return self.sizes[text]

    def data(self, item: Any, depth: int = 0, *, arrays: bool = True) -> Any:
        limit(depth, rules.MAX_DATA_DEPTH, "levels of nested data")

        def inner(parts: Any) -> list[Any]:
            return [self.data(p, depth + 1, arrays=arrays) for p in expect(parts, list, "data")]

        if isinstance(item, list):
            return inner(item)
        if not isinstance(item, dict):
            return item
        if not any(key.startswith("$") for key in item):
            return dict(zip(item, inner(list(item.values())), strict=True))
        match list(item.items()):
            case [("$float", "inf" | "-inf" | "nan" as text)]:
                return float(text)
            case [("$tensor", number)] if arrays:
                return self.tensor(number)
            case [("$text", number)]:
                return self.text(number)
            case [("$tuple", parts)]:
                return tuple(inner(parts))
            case [("$dict", list(pairs))]:
                pairs = [inner(pair(entry, "a dict's item")) for entry in pairs]
                simple = all(key is None or isinstance(key, int | float | str) for key, _ in pairs)
                check(simple, "a dict's key is no string or number")
                return dict(pairs)
        raise Damaged(f"it holds data of the unknown kind {brief(sorted(item))}")
