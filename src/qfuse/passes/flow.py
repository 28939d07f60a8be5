"""Follows float values through the cheap operators that pass them on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from qfuse.ir import Graph, Kind, Node, Value
from qfuse.passes.kinds import is_cheap


class Flow:
    """Which float values are made from which by cheap operators, across blocks' edges too."""

    def __init__(self, graph: Graph) -> None:
        self.forward: dict[Value, list[Value]] = defaultdict(list)
        self.backward: dict[Value, list[Value]] = defaultdict(list)
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self.stream: dict[Value, list[Value]] = defaultdict(list)
        for node in graph.walk():
            for source, target in _edges(node):
                if source.data is not None or not source.is_float:
                    continue
                self.stream[source].append(target)
                # What is pooled from a convolutional network does not draw that into a stream.
                if node.operator.kind is not Kind.AVERAGE:
                    self.stream[target].append(source)
                self.forward[source].append(target)
                self.sources[target].append(source)
                if not node.operator.is_layer:
                    self.backward[target].append(source)

    def before(self, values: Iterable[Value]) -> set[Value]:
        return _flood(values, self.backward)

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """Unlike `before`, this passes the residuals that layers add."""
        return _flood(values, self.sources)

    def after(self, values: Iterable[Value]) -> set[Value]:
        return _flood(values, self.forward)

    def around(self, values: Iterable[Value]) -> set[Value]:
        return _flood(values, self.stream)


def _edges(node: Node) -> Iterator[tuple[Value, Value]]:
    if is_cheap(node) or node.operator.shares_scale or node.operator.kind is Kind.COPY:
        yield from ((value, node.output) for value in node.operands)
    elif node.operator.is_layer and (residual := node.operand("residual")):
        yield residual, node.output
    elif node.op == "if":
        for block in node.blocks:
            yield from zip(node.operands[1:], block.params, strict=True)
            yield from zip(block.results, node.outputs, strict=True)
    elif node.op == "while":
        carried = node.blocks[1].results
        for targets in (node.blocks[0].params, node.blocks[1].params, node.outputs):
            yield from zip(node.operands, targets, strict=False)
            yield from zip(carried, targets, strict=False)


def _flood(seeds: Iterable[Value], edges: dict[Value, list[Value]]) -> set[Value]:
    reached = {value for value in seeds if value.data is None}
    pending = list(reached)
    while pending:
        for value in edges.get(pending.pop(), ()):
            if value not in reached:
                reached.add(value)
                pending.append(value)
    return reached
