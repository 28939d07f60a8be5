"""Runs a graph node by node on the reference operators: slow and obviously right."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Block, Graph, Node, Size, Value
from qfuse.ir.sizes import holds, resolve, symbols_in
from qfuse.ops.registry import Attrs, ShapeError

Symbols: TypeAlias = dict[str, int]
# Runs a `torch` node, given its attributes with sizes evaluated.
Fallback: TypeAlias = Callable[[Node, Attrs, list[Array]], list[Array]]
# Sees an `observe` node's array, which it must not change.
Observer: TypeAlias = Callable[[Node, Array], None]


def resolved(node: Node, symbols: Symbols) -> Attrs:
    return {key: resolve(value, symbols) for key, value in node.attrs.items()}


def misfit(node: Node, error: ShapeError) -> QfuseError:
    return QfuseError(
        f"The input does not fit {node.name} ({node.op}): {error}. "
        "Use a shape that the float model accepts."
    )


def compute(node: Node, arrays: Sequence[Any], symbols: Symbols | None = None) -> list[Array]:
    """One operator's reference result. `arrays` has `None` for each absent operand."""
    declared, attrs = node.operator, resolved(node, symbols or {})
    assert declared.reference is not None
    try:
        declared.infer(attrs, [None if array is None else array.shape for array in arrays])
    except ShapeError as error:
        raise misfit(node, error) from None
    with np.errstate(all="ignore"):
        result = declared.reference(node, attrs, *arrays)
    return [np.asarray(array) for array in (result if isinstance(result, list) else [result])]


def bind_inputs(graph: Graph, arrays: Sequence[Array]) -> Symbols:
    """The symbols' values for these inputs, once their types and the guards are checked."""
    params = graph.body.params
    if len(arrays) != len(params):
        raise QfuseError(f"The model takes {len(params)} tensors, but got {len(arrays)}.")
    symbols: Symbols = {}
    bind_sizes(params, arrays, symbols)
    for param, array in zip(params, arrays, strict=True):
        if array.dtype != param.dtype:
            raise QfuseError(
                f"The input {param.name!r} is {array.dtype}, but the model was quantized for "
                f"{param.dtype}. Convert it to {param.dtype}."
            )
    # Ranks go first: an input of another rank leaves its symbols unbound.
    pairs = sorted(zip(params, arrays, strict=True), key=lambda p: p[0].rank == p[1].ndim)
    for param, array in pairs:
        if array.ndim != param.rank or array.shape != resolve(param.shape, symbols):
            raise QfuseError(
                f"The input {param.name!r} has shape {list(array.shape)}, but the model takes "
                f"{list(param.shape)}, where a name stands for one dynamic size"
                f"{_shared_sizes(param, params, arrays)}. Reshape it, or quantize again on inputs "
                "of this shape."
            )
    for guard in graph.guards:
        if not holds(guard.condition, symbols):
            raise QfuseError(
                f"The input sizes {symbols} break a condition of the captured model: "
                f"{guard.text}. Use sizes that meet it, or quantize again on these."
            )
    return symbols


def _shared_sizes(param: Value, params: Sequence[Value], arrays: Sequence[Array]) -> str:
    """The other inputs that have one of its dynamic sizes, since the fault may be theirs."""
    own = symbols_in(param.shape)
    others = [
        f"{other.name!r} of shape {list(array.shape)}"
        for other, array in zip(params, arrays, strict=True)
        if other is not param and own & symbols_in(other.shape)
    ]
    return f", shared with {' and '.join(others[:3])}" if others else ""


def bind_sizes(values: Sequence[Value], arrays: Sequence[Any], symbols: Symbols) -> None:
    """Gives each symbol that is a whole dimension of a value the size in its array's shape."""
    for value, array in zip(values, arrays, strict=True):
        for size, actual in zip(value.shape, array.shape, strict=False):
            if isinstance(size, Size) and (name := size.symbol):
                symbols[name] = actual


class Interpreter:
    """Holds the meaning of control flow. The native executor replaces only `run_nodes`."""

    def __init__(
        self, graph: Graph, fallback: Fallback | None = None, observer: Observer | None = None
    ) -> None:
        self.graph = graph
        self.fallback = fallback
        self.observer = observer
        self.schedules = {block: _schedule(block) for block in graph.body.blocks()}

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """The graph's flat outputs for its flat inputs."""
        return self.run_block(self.graph.body, arrays, bind_inputs(self.graph, arrays))

    def run_block(self, block: Block, arrays: Sequence[Array], symbols: Symbols) -> list[Array]:
        bind_sizes(block.params, arrays, symbols)
        known = dict(zip(block.params, arrays, strict=True))
        for nodes, finished in self.schedules[block]:
            if nodes[0].operator.is_control:
                (node,) = nodes
                results = self.run_control(
                    node, [array_of(v, known) for v in node.operands], symbols
                )
                bind_sizes(node.outputs, results, symbols)
                known.update(zip(node.outputs, results, strict=True))
            else:
                self.run_nodes(nodes, known, symbols)
            for value in finished:
                known.pop(value, None)
        return [array_of(value, known) for value in block.results]

    def run_nodes(
        self, nodes: tuple[Node, ...], known: dict[Value, Array], symbols: Symbols
    ) -> None:
        """Runs a partition without control flow, and adds what it makes to `known`."""
        for node in nodes:
            arrays = [value and array_of(value, known) for value in node.inputs]
            known.update(zip(node.outputs, compute(node, arrays, symbols), strict=True))

    def run_control(self, node: Node, arrays: list[Array], symbols: Symbols) -> list[Array]:
        match node.op:
            case "if":
                block = node.blocks[0 if _scalar(node, arrays[0]) else 1]
                return self.run_block(block, arrays[1:], symbols)
            case "while":
                (test, body), carried = node.blocks, node.attrs["carried"]
                while _scalar(node, self.run_block(test, arrays, symbols)[0]):
                    arrays = self.run_block(body, arrays, symbols) + arrays[carried:]
                return arrays[:carried]
            case "bind":
                symbols[node.attrs["symbol"]] = int(_scalar(node, arrays[0]))
                return []
            case "observe":
                if self.observer is not None:
                    self.observer(node, arrays[0])
                return arrays
        if self.fallback is None:
            raise QfuseError(f"{node.name} needs PyTorch. Install it, and load with qfuse.load.")
        return self.fallback(node, resolved(node, symbols), arrays)


def _scalar(node: Node, array: Array) -> Any:
    if array.size != 1:
        raise misfit(node, ShapeError(f"it needs one element, not {array.size}"))
    return array.item()


def array_of(value: Value, known: dict[Value, Array]) -> Array:
    return known[value] if value.data is None else value.data


def _schedule(block: Block) -> list[tuple[tuple[Node, ...], list[Value]]]:
    """Control nodes and the partitions between, each with the values it is the last to need."""
    groups: list[list[Node]] = []
    for node in block.nodes:
        if not groups or node.operator.is_control or groups[-1][0].operator.is_control:
            groups.append([])
        groups[-1].append(node)
    last = {
        value: index
        for index, group in enumerate(groups)
        for node in group
        for value in (*node.operands, *node.outputs)
    }
    finished: list[list[Value]] = [[] for _ in groups]
    for value, index in last.items():
        if block.end not in value.users:
            finished[index].append(value)
    return [(tuple(group), values) for group, values in zip(groups, finished, strict=True)]
