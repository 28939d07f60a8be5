"""Walks an ONNX graph and calls each node's translation."""

import functools
import heapq
import inspect
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from qfuse.errors import QfuseError
from qfuse.frontends.onnx import operators as operators  # Registers the translations.
from qfuse.frontends.onnx.builder import MOVES, TRANSLATIONS, Builder
from qfuse.frontends.onnx.files import damaged, subgraphs, walk
from qfuse.frontends.onnx.operators.arithmetic import wrapped
from qfuse.frontends.onnx.versions import qualified
from qfuse.ir import Array, Source, Value
from qfuse.ops.graph_builder import Unsupported, need
from qfuse.ops.registry import ShapeError

# A tensor, a sequence of them, an optional that is empty, or `_MISSING`.
Item: TypeAlias = Any
Scope: TypeAlias = ChainMap[str, Item]
# The result of a node that could not be translated.
_MISSING = object()
# What a translation raises on a node that no runtime would accept.
_MALFORMED = (
    ArithmeticError, AssertionError, AttributeError, LookupError, StopIteration, TypeError,
    ValueError, onnx.checker.ValidationError,
)  # fmt: skip
# Operators whose results are not of their first input's type.
_RETYPES = {"Cast", "CastLike", "ConvInteger", "MatMulInteger", "OneHot", "If", "Loop", "Scan"}
_MOST_NAMED = 40


class Incomplete(Exception):
    """A graph's result needs a node that could not be translated."""


class Translator:
    """`lacking` has each operator that could not be translated, with the reasons."""

    def __init__(self, model: ModelProto, builder: Builder) -> None:
        self.b = builder
        self.lacking: dict[str, dict[str, None]] = defaultdict(dict)
        self._checking = onnx.checker.C.CheckerContext()
        self._checking.ir_version = min(model.ir_version, onnx.IR_VERSION)
        self._checking.opset_imports = {"": builder.opset}

    def run(self, graph: GraphProto, outer: Scope, *inputs: Item) -> list[Item]:
        """Adds a graph's nodes to the builder's, and gives its results."""
        scope = outer.new_child()
        for tensor in graph.initializer:
            try:
                scope[tensor.name] = self.b.tensor(_array(tensor), tensor.name)
            except Unsupported as reason:
                scope[tensor.name] = reason
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = Unsupported("it has a sparse weight")
        names = [info.name for info in graph.input if info.name not in scope.maps[0]]
        if len(names) != len(inputs):
            raise damaged(f"the graph {graph.name!r} takes {len(names)} inputs, not {len(inputs)}")
        scope.update(zip(names, inputs, strict=True))
        nodes, read = _schedule(graph, scope)
        for node in nodes:
            results = self._attempt(node, scope, [name in read for name in node.output])
            scope.update(zip(node.output, results, strict=False))
        results = [scope[info.name] for info in graph.output]
        if any(item is _MISSING or isinstance(item, Unsupported) for item in results):
            raise Incomplete
        return results

    def refusal(self) -> QfuseError:
        if any(name.startswith("com.microsoft.nchwc.") for name in self.lacking):
            return QfuseError(
                "ONNX Runtime optimised the model for one CPU, with its nchwc operators. Use the "
                "file from before that, or save it at the level ORT_ENABLE_EXTENDED."
            )
        listed = [
            name + (f" (where {', or '.join(why)})" if (why := list(filter(None, reasons))) else "")
            for name, reasons in sorted(self.lacking.items())
        ]
        more = f" and {len(listed) - _MOST_NAMED} more" if listed[_MOST_NAMED:] else ""
        return QfuseError(
            f"The model needs operators that qfuse lacks: {', '.join(listed[:_MOST_NAMED])}{more}. "
            "Export it without them, or cut them off with onnx.utils.extract_model. "
            "docs/onnx-operators.md lists those that qfuse has."
            if listed
            else "The model returns a constant of a type that qfuse lacks. Export it without that."
        )

    def _attempt(self, node: NodeProto, scope: Scope, wanted: list[bool]) -> Sequence[Item]:
        """Goes on after what is lacking, so that one error can name all of it."""
        kind, title = qualified(node), f"the node {_name(node)!r} ({node.op_type})"
        try:
            need(kind in TRANSLATIONS, "")
            return self._translate(node, scope, wanted)
        except Unsupported as reason:
            self.lacking[kind][str(reason)] = None
        except Incomplete:
            pass
        except ShapeError as error:
            if any(subgraphs(node)):
                raise
            raise ShapeError(
                f"The first batch does not fit {title}: {error}. Use inputs that the model "
                "accepts; if these are such, the file is damaged."
            ) from None
        except _MALFORMED as error:
            raise damaged(f"{title} is not valid ({str(error).splitlines()[:1]})") from error
        for inner in (n for graph in subgraphs(node) for n in walk(graph)):
            if qualified(inner) not in TRANSLATIONS:
                self.lacking[qualified(inner)][""] = None
        return [_MISSING] * len(node.output)

    def _translate(self, node: NodeProto, scope: Scope, wanted: list[bool]) -> Sequence[Item]:
        b, kind = self.b, qualified(node)
        inputs: list[Item] = [scope[name] if name else None for name in node.input]
        while inputs and not node.input[len(inputs) - 1]:
            inputs.pop()
        for item in inputs:
            if item is _MISSING:
                raise Incomplete
            if isinstance(item, Unsupported):
                raise item
        attrs = {attribute.name: self._attribute(attribute, scope) for attribute in node.attribute}
        self._check(node, attrs)
        b.kind, b.wanted, start = node.op_type, wanted, len(b.nodes)
        result = TRANSLATIONS[kind](b, *inputs, **attrs)
        results = list(result) if isinstance(result, tuple) else [result]
        for index in range(len(results), len(wanted)):
            need(not wanted[index], f"its output {index + 1} is read")
        if kind in MOVES and (given := b.rounded.get(inputs[0])):
            # Lowering moves codes by itself, so the floats that they stand for are moved too.
            reals = TRANSLATIONS[kind](b, given.real, *inputs[1:], **attrs)
            for codes, real in zip(
                results, reals if isinstance(reals, tuple) else [reals], strict=True
            ):
                if codes.dtype == inputs[0].dtype:
                    b.rounded[codes] = given._replace(real=real)
        if node.op_type not in _RETYPES and not node.op_type.startswith("Q"):
            results = [self._of_inputs_type(item, inputs, kind in MOVES) for item in results]
        source = Source(_snake_case(node.op_type), _name(node))
        made = [fresh for fresh in b.nodes[start:] if not fresh.sources]
        for fresh in [fresh for fresh in made if not fresh.operator.is_view] or made[-1:]:
            fresh.sources = (source,)
        for item, name in zip(results, node.output, strict=False):
            if isinstance(item, Value) and not item.name:
                item.name = name
        return results

    def _of_inputs_type(self, item: Item, inputs: Sequence[Item], moved: bool) -> Item:
        """Arithmetic on narrow integers wraps around, though the graph holds them in int32."""
        types = [self.b.types[x] for x in inputs if isinstance(x, Value) and x in self.b.types]
        if not (types and isinstance(item, Value) and item.dtype == "int32"):
            return item
        return self.b.typed(item if moved else wrapped(self.b, item, types[0]), types[0])

    def _check(self, node: NodeProto, attrs: dict[str, Any]) -> None:
        for name in attrs.keys() - _parameters(qualified(node)):
            need("attrs" in _parameters(qualified(node)), f"it has the attribute {name}")
        plain = not any(attribute.HasField("t") for attribute in node.attribute)
        standard = not node.domain and onnx.defs.has(node.op_type, self.b.opset)
        if plain and standard and not any(subgraphs(node)):
            onnx.checker.check_node(node, self._checking)

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        """A nested graph becomes a function from its inputs to its results."""
        match attribute.type:
            case AttributeProto.GRAPH:
                return functools.partial(self.run, attribute.g, scope)
            case AttributeProto.TENSOR:
                return self.b.tensor(_array(attribute.t))
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in attribute.strings]
        return helper.get_attribute_value(attribute)


@functools.cache
def _parameters(kind: str) -> set[str]:
    return set(inspect.signature(TRANSLATIONS[kind]).parameters)


def _array(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == tensor.EXTERNAL:  # onnx would look for it in the working folder.
        raise damaged(f"{tensor.name!r} has external data where qfuse reads none")
    try:
        return numpy_helper.to_array(tensor)
    except _MALFORMED:
        raise damaged(f"the data of {tensor.name!r} does not fit its type and shape") from None


def _name(node: NodeProto) -> str:
    return node.name or next(iter(node.output), node.op_type)


def _snake_case(op_type: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op_type.replace("MatMul", "Matmul")).lower()


def _reads(node: NodeProto) -> Iterator[str]:
    """Also what its nested graphs read from outside themselves."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own |= {name for inner in graph.node for name in inner.output}
        names = [name for inner in graph.node for name in _reads(inner)]
        yield from (n for n in (*names, *(info.name for info in graph.output)) if n not in own)


def _schedule(graph: GraphProto, scope: Scope) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the results need, in an order that can run, and the names that are read."""
    nodes = list(graph.node)
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    read = {info.name for info in graph.output}
    pending, waits = list(read), dict[int, set[int]]()
    followers = defaultdict(list)
    while pending:
        if (name := pending.pop()) not in producers:
            if name not in scope:
                raise damaged(f"nothing computes the tensor {name!r}")
        elif (at := producers[name]) not in waits:
            names = set(_reads(nodes[at]))
            waits[at] = {producers[name] for name in names if name in producers}
            for earlier in waits[at]:
                followers[earlier].append(at)
            pending += names - read
            read |= names
    ready, order = sorted(at for at, earlier in waits.items() if not earlier), []
    while ready:
        order.append(nodes[at := heapq.heappop(ready)])
        for follower in followers[at]:
            waits[follower].remove(at)
            if not waits[follower]:
                heapq.heappush(ready, follower)
    if len(order) < len(waits):
        raise damaged("its nodes form a cycle")
    return order, read
