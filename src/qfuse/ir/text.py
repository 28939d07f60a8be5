"""The text form of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from qfuse.ir.quant import GroupQuantParams, QuantParams

if TYPE_CHECKING:
    from qfuse.ir.graph import Block, Graph, Node, Value


def format_graph(graph: Graph) -> str:
    lines = list(_Printer().block("graph", graph.body, ""))
    lines += [f"state {slot.name}" for slot in graph.state]
    return "\n".join([*lines, *(f"guard {guard.text}" for guard in graph.guards)])


def format_type(value: Value) -> str:
    text = f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value.quant, QuantParams):
        return f"{text}{{{value.quant.scale:.6g}, {value.quant.zero_point}}}"
    if isinstance(value.quant, GroupQuantParams):
        return f"{text}{{4 bits in groups of {value.quant.group}}}"
    return text if value.quant is None else f"{text}{{per channel}}"


class _Printer:
    """Numbers values in order, so that equal graphs print alike whatever their origin."""

    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}

    def block(self, title: str, block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({self.definitions(block.params)}):"
        for node in block.nodes:
            yield f"{indent}  {self.node(node)}"
            for inner in node.blocks:
                yield from self.block("block", inner, indent + "    ")
        yield f"{indent}  return {', '.join(map(self.use, block.results))}"

    def node(self, node: Node) -> str:
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        attrs = [f"{key}={value!r}" for key, value in node.attrs.items() if value is not None]
        text = f"{node.op}({', '.join([*map(self.use, inputs), *attrs])})"
        if node.outputs:
            text = f"{self.definitions(node.outputs)} = {text}"
        origin = " ".join(filter(None, [node.module, "+".join(s.op for s in node.sources)]))
        return f"{text}  # {origin}" if origin else text

    def definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.use(value)}: {format_type(value)}" for value in values)

    def use(self, value: Value | None) -> str:
        if value is None:
            return "_"
        if value.data is None:
            return f"%{self.numbers.setdefault(value, len(self.numbers))}"
        if value.rank == 0 and value.quant is None:
            return str(value.data)
        return f"const {format_type(value)}"
