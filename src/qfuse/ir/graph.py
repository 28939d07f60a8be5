"""A typed SSA graph: values that know their users, nodes, and nested blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from qfuse.ir.operator import RETURN, Operator, definition
from qfuse.ir.quant import ChannelQuantParams, QuantParams
from qfuse.ir.signature import Guard, Signature
from qfuse.ir.sizes import Shape
from qfuse.ir.text import format_graph

Array: TypeAlias = npt.NDArray[Any]

# The names that the first release had.
Quant, ChannelQuant = QuantParams, ChannelQuantParams


class Source(NamedTuple):
    """An operator of the user's model: its plain functional name, and the module that ran it."""

    op: str
    module: str


class _Released:
    """Stands in for the `data` of a value that has let its array go."""

    def __get__(self, value: Value | None, owner: type) -> Array | None:
        return None if value is None else vars(value)["_restore"]()


@dataclass(eq=False, repr=False)
class Value:
    """A node's output, a block's parameter or, with `data`, a constant that any block may use."""

    dtype: str
    shape: Shape
    quant: QuantParams | ChannelQuantParams | None = None
    name: str = ""
    data: Array | None = _Released()  # type: ignore[assignment]
    producer: Node | None = None
    users: list[Node] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def is_released(self) -> bool:
        return "data" not in vars(self)

    def release(self, restore: Callable[[], Array]) -> None:
        """Lets a constant's array go. Each later reading of `data` makes it anew with `restore`."""
        vars(self)["_restore"] = restore
        vars(self).pop("data", None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the array itself, since what restores it belongs to one runtime."""
        state = vars(self) | {"data": self.data}
        state.pop("_restore", None)
        return state

    def like(self) -> Value:
        """A fresh value of the same type."""
        return Value(self.dtype, self.shape, self.quant, self.name)

    def replace_with(self, other: Value, *, only: Iterable[Node] | None = None) -> None:
        """Redirects every use, or those of `only`, except that by `other`'s own producer."""
        for user in list(self.users if only is None else only):
            if user is not other.producer:
                user.inputs = [other if value is self else value for value in user.inputs]

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {self.dtype}{list(self.shape)})"


def constant(
    data: npt.ArrayLike, quant: QuantParams | ChannelQuantParams | None = None, name: str = ""
) -> Value:
    """A constant. Graphs share its array, so nothing may write to that afterwards."""
    array = np.asarray(data)
    return Value(array.dtype.name, array.shape, quant, name, array)


class Node:
    """One operator call. An absent optional operand is `None`.

    Attributes are `None`, booleans, numbers, strings, sizes, or tuples of those. `sources` lists
    what was fused into the node, and `reason` says why it is not native int8.
    """

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attrs: dict[str, Any] | None = None,
        blocks: Sequence[Block] = (),
        sources: Sequence[Source] = (),
        reason: str = "",
    ) -> None:
        self.op = op
        self._inputs: tuple[Value | None, ...] = ()
        self.inputs = inputs
        self.outputs = tuple(outputs)
        self.attrs = attrs or {}
        self.blocks = tuple(blocks)
        self.sources = tuple(sources)
        self.reason = reason
        for output in self.outputs:
            output.producer = self

    @property
    def inputs(self) -> tuple[Value | None, ...]:
        return self._inputs

    @inputs.setter
    def inputs(self, values: Sequence[Value | None]) -> None:
        for value in self.operands:
            value.users.remove(self)
        self._inputs = tuple(values)
        for value in self.operands:
            value.users.append(self)

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self._inputs if value is not None]

    @property
    def operator(self) -> Operator:
        """The definition, which answers every question about what kind of node this is."""
        return RETURN if self.op == RETURN.name else definition(self.op)

    def operand(self, name: str) -> Value | None:
        """An operand by its declared name; `None` if it is absent or not declared."""
        position = self.operator.positions.get(name)
        return None if position is None else self._inputs[position]

    def __getitem__(self, name: str) -> Value:
        """An operand that must be present."""
        if (value := self.operand(name)) is None:
            raise KeyError(f"{self} has no {name}")
        return value

    def __setitem__(self, name: str, value: Value | None) -> None:
        self.set_input(self.operator.positions[name], value)

    def set_input(self, index: int, value: Value | None) -> None:
        self.inputs = [*self._inputs[:index], value, *self._inputs[index + 1 :]]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def module(self) -> str:
        """The qualified name of the module that ran the first source operator, padding aside."""
        sources = [source for source in self.sources if source.op != "pad"] or self.sources
        return sources[0].module if sources else ""

    @property
    def name(self) -> str:
        """What reports and messages call this node."""
        return self.module or (self.output.name if self.outputs else "") or self.op

    def detach(self) -> None:
        """Gives up every use that the node, and whatever is nested in it, makes."""
        self.inputs = ()
        for block in self.blocks:
            for node in (*block.nodes, block.end):
                node.detach()

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.name!r})"


class Block:
    """Nodes in execution order. A block reads only its parameters, its own values and constants.

    The results are the operands of a closing `return` node, so being returned counts as a use.
    """

    def __init__(
        self, params: Sequence[Value], nodes: Sequence[Node] = (), results: Sequence[Value] = ()
    ) -> None:
        self.params = list(params)
        self.nodes = list(nodes)
        self.end = Node(RETURN.name, results, ())

    @property
    def results(self) -> list[Value]:
        return self.end.operands

    @results.setter
    def results(self, values: Sequence[Value]) -> None:
        self.end.inputs = values

    def blocks(self) -> Iterator[Block]:
        """This block and all that are nested in it."""
        yield self
        for node in list(self.nodes):
            for block in node.blocks:
                yield from block.blocks()

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those nested in it."""
        for node in list(self.nodes):
            yield node
            for block in node.blocks:
                yield from block.walk()

    def insert_before(self, anchor: Node, *nodes: Node) -> None:
        index = len(self.nodes) if anchor is self.end else self.nodes.index(anchor)
        self.nodes[index:index] = nodes

    def insert_after(self, value: Value, *nodes: Node) -> None:
        """Inserts nodes as soon as `value` is known."""
        index = 0 if value.producer is None else self.nodes.index(value.producer) + 1
        self.nodes[index:index] = nodes

    def remove(self, node: Node) -> None:
        node.detach()
        self.nodes.remove(node)

    def prune(self) -> None:
        """Removes the nodes whose outputs nobody reads. A node without outputs is an effect."""
        for node in reversed(list(self.nodes)):
            if node.outputs and not any(output.users for output in node.outputs):
                self.remove(node)
            else:
                for block in node.blocks:
                    block.prune()

    def copy(self, values: dict[Value, Value] | None = None) -> Block:
        """A copy that shares the constants' arrays. Fills `values` with each value's copy."""
        value_map = {} if values is None else values

        def mapped(value: Value) -> Value:
            if value not in value_map:
                value_map[value] = value.like()
                if value.is_released:
                    value_map[value].release(vars(value)["_restore"])
                else:
                    value_map[value].data = value.data
            return value_map[value]

        nodes = [
            Node(
                node.op,
                [value and mapped(value) for value in node.inputs],
                [mapped(value) for value in node.outputs],
                dict(node.attrs),
                [block.copy(value_map) for block in node.blocks],
                node.sources,
                node.reason,
            )
            for node in self.nodes
        ]
        return Block([mapped(v) for v in self.params], nodes, [mapped(v) for v in self.results])


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor that the model keeps from one call to the next, and the value that it starts with.

    `initial` is broadcast along the axes whose sizes the inputs decide, such as the batch. An axis
    with a symbol of its own starts at the size of `initial`, and may grow with each call.
    """

    name: str
    initial: Array


@dataclass(eq=False)
class Graph:
    """A whole model: its body, how it is called, and the conditions on its inputs' sizes.

    The body is a pure function: the slots of `state` are its last parameters and its last results.
    """

    body: Block
    signature: Signature
    guards: tuple[Guard, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    state: tuple[Slot, ...] = ()

    @classmethod
    def of(cls, body: Block) -> Graph:
        """A graph that takes the block's parameters in order and returns its results."""
        names = [value.name or f"input{i}" for i, value in enumerate(body.params)]
        return cls(body, Signature.plain(names, len(body.results)))

    @property
    def inputs(self) -> list[Value]:
        """The parameters that a caller gives."""
        return self.body.params[: len(self.body.params) - len(self.state)]

    @property
    def outputs(self) -> list[Value]:
        """The results that a caller gets."""
        results = self.body.results
        return results[: len(results) - len(self.state)]

    @property
    def carried(self) -> list[tuple[Value, Value]]:
        """For each slot, the parameter that it enters by and the result that it leaves by."""
        params, results = self.body.params, self.body.results
        return list(zip(params[len(self.inputs) :], results[len(self.outputs) :], strict=True))

    def walk(self) -> Iterator[Node]:
        return self.body.walk()

    def copy(self, values: dict[Value, Value] | None = None) -> Graph:
        return replace(self, body=self.body.copy(values), metadata=dict(self.metadata))

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        # Following users and producers would recurse as deep as the model is long.
        return self.copy()

    def __str__(self) -> str:
        return format_graph(self)
