"""One graph for a model whose first call computes something else than the later ones."""

import functools

import numpy as np

from qfuse.frontends.torch.errors import NotExportable
from qfuse.ir import Block, Graph, Node, Slot, Value, constant
from qfuse.ops import build

STARTED = "started"


def merge(first: Graph, later: Graph) -> Graph:
    """`later`, with a slot that tells the first call, and a `where` wherever the two differ.

    What both compute alike is computed once, so each layer keeps one weight and one range.
    """
    same_inputs = [v.shape for v in first.body.params] == [v.shape for v in later.inputs]
    results = first.body.results, later.body.results
    same_results = [_type(v) for v in results[0]] == [_type(v) for v in results[1]]
    binds_sizes = any(not node.outputs for graph in (first, later) for node in graph.walk())
    if not (same_inputs and same_results and first.signature == later.signature) or binds_sizes:
        raise NotExportable("Its first call gives results of another form than later ones.")
    for ours, theirs in zip(first.body.params, later.inputs, strict=True):
        ours.replace_with(theirs)
    _share_equal_values(first.body, later.body)
    started, added = Value("bool", (), name=STARTED), list[Node]()

    @functools.cache
    def either(a: Value | None, b: Value | None) -> Value | None:
        if a is b or a is None or b is None:
            return b
        if a.producer and b.producer and _differ_in_operands(a.producer, b.producer):
            return joined(a.producer, b.producer).outputs[b.producer.outputs.index(b)]
        added.append(build("where", b, a, started))
        added[-1].output.shape = b.shape
        return added[-1].output

    @functools.cache
    def joined(a: Node, b: Node) -> Node:
        inputs = list(map(either, a.inputs, b.inputs))
        outputs = [value.like() for value in b.outputs]
        added.append(Node(b.op, inputs, outputs, dict(b.attrs), (), b.sources, b.reason))
        return added[-1]

    try:
        merged = list(filter(None, map(either, first.body.results, later.body.results)))
    except RecursionError:
        raise NotExportable("Its first call differs from later ones in too long a chain.") from None
    first.body.results = later.body.results = []
    nodes = [*later.body.nodes, *first.body.nodes, *added]
    later.body = Block([*later.body.params, started], nodes, [*merged, constant(True)])
    later.body.prune()
    later.guards = tuple(dict.fromkeys((*later.guards, *first.guards)))
    later.state += (Slot(STARTED, np.array(False)),)
    return later


def _type(value: Value | None) -> object:
    return value and (value.dtype, value.shape)


def _share_equal_values(first: Block, later: Block) -> None:
    """Makes `first` read the values of `later` that it would compute in the same way."""
    theirs, ours = _constants(later), _constants(first)
    for value in ours:
        alike = (v for v in theirs if _type(v) == _type(value))
        if twin := next((v for v in alike if np.array_equal(v.data, value.data)), None):  # type: ignore[arg-type]
            value.replace_with(twin)
    for node in first.nodes:
        if other := next(
            (n for n in later.nodes if n.inputs == node.inputs and _alike(n, node)), None
        ):
            for value, twin in zip(node.outputs, other.outputs, strict=True):
                value.replace_with(twin)


def _constants(block: Block) -> list[Value]:
    operands = [value for node in (*block.nodes, block.end) for value in node.operands]
    return list(dict.fromkeys(value for value in operands if value.data is not None))


def _alike(a: Node, b: Node) -> bool:
    same_outputs = list(map(_type, a.outputs)) == list(map(_type, b.outputs))
    return (a.op, a.attrs) == (b.op, b.attrs) and same_outputs and not a.blocks


def _differ_in_operands(a: Node, b: Node) -> bool:
    """Whether one node can stand for both, given a choice of operands. Weights are no choice."""
    if not _alike(a, b) or list(map(_type, a.inputs)) != list(map(_type, b.inputs)):
        return False
    return all(
        x is y or x is None or y is None or (x.data is None and y.data is None)
        for x, y in zip(a.inputs, b.inputs, strict=True)
    )
