"""Neighbouring nodes without control flow, and the steps that compute them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfuse.ir import Dim, Kind, Node, Shape, Value
from qfuse.ir.assumptions import agree, at_least, collecting
from qfuse.ir.sizes import count, substitute, symbols_in
from qfuse.ops import compute, quant_of
from qfuse.ops.interpreter import misfit, resolved
from qfuse.ops.registry import ShapeError, require
from qfuse.runtime.planning.padding import find_padding
from qfuse.runtime.planning.planner import RULES, Planner, Target, check_size
from qfuse.runtime.planning.steps import Arguments, Step
from qfuse.runtime.planning.views import (
    Buffer,
    Ints,
    NeedsNumbers,
    View,
    constant_view,
    dense,
    numbers,
    row_major,
)


@dataclass(frozen=True)
class Schedule:
    """Steps, and where their tensors are: in `inputs`, `outputs`, constants, or the arena.

    It serves the sizes at which none of `choices` and `assumptions` is zero. Where a choice is,
    another schedule would serve. Where an assumption is, a size is empty, broadcast or wrong.
    """

    steps: list[Step]
    arguments: list[Arguments]
    inputs: list[View]
    outputs: list[View]
    lifetimes: dict[Buffer, range]
    choices: list[Dim]
    assumptions: list[Dim]


class Partition:
    """`inputs` are what the nodes read from before them, `outputs` what is read after them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        inside = set(nodes)
        read = (
            value
            for node in nodes
            for value in node.operands
            if not value.is_released and value.data is None
        )
        self.nodes = nodes
        self.inputs = list(dict.fromkeys(v for v in read if v.producer not in inside))
        self.outputs = [v for node in nodes for v in node.outputs if not inside.issuperset(v.users)]
        sized = {node: symbols_in(tuple(node.attrs.values())) for node in nodes}
        self.symbols = sorted(
            symbols_in(tuple(v.shape for v in self.inputs)).union(*sized.values())
        )
        self._sized = {node for node in nodes if sized[node]}
        self._channels_last = _wanted_channels_last(nodes)
        self._padding = find_padding(nodes)

    def schedule(
        self,
        target: Target,
        layouts: Sequence[tuple[Shape, Ints]],
        fixed: Mapping[str, int],
        example: Mapping[str, int] | None = None,
        typical: Mapping[str, int] | None = None,
    ) -> Schedule:
        """The steps for inputs of these shapes, each dense in the given order of axes.

        Symbols that are not `fixed` stay open. The planner's choices then need the other two.
        """
        planner = Planner(target, self._channels_last, example, typical)
        inputs = [
            dense(value.dtype, shape, order, quant_of(value))
            for value, (shape, order) in zip(self.inputs, layouts, strict=True)
        ]
        views = planner.views = dict(zip(self.inputs, inputs, strict=True))
        external = {view.buffer for view in inputs}
        try:
            with np.errstate(all="ignore"), collecting() as assumptions:
                for view in inputs:
                    _assume_usual(view.shape)
                for node in self.nodes:
                    planner.node, planner.attrs = node, self._attributes(node, fixed)
                    if self._padding:
                        self._padding.tell(planner, views.get(self._padding.mask))
                    operands = [v and (views.get(v) or _constant(target, v)) for v in node.inputs]
                    views.update(
                        zip(node.outputs, _plan_node(planner, operands, fixed), strict=True)
                    )
                outputs = [_export(planner, v, views[v], external) for v in self.outputs]
        except ShapeError as error:
            raise misfit(planner.node, error) from None
        steps = planner.steps
        arguments = [step.flatten() for step in steps]
        lives = lifetimes(arguments, external)
        return Schedule(
            steps, arguments, inputs, outputs, lives, [*planner.choices], [*assumptions]
        )

    def _attributes(self, node: Node, fixed: Mapping[str, int]) -> Mapping[str, Any]:
        if node not in self._sized:
            return node.attrs
        if fixed.keys() >= symbols_in(tuple(node.attrs.values())):
            return resolved(node, dict(fixed))
        return {name: substitute(item, fixed) for name, item in node.attrs.items()}


def _constant(target: Target, value: Value) -> View:
    packing = (Kind.LAYER, Kind.RECURRENT)
    packs = value in target.tied or all(user.operator.kind in packing for user in value.users)
    if value.is_released and packs:
        # Their rules pack the weight themselves, and need only the shape here.
        return dense(value.dtype, value.shape, row_major(value.rank))
    if value not in target.cache:
        assert value.data is not None
        target.cache[value] = constant_view(value.data, quant_of(value))
    view: View = target.cache[value]
    return view


def _assume_usual(shape: Shape) -> None:
    """Rules count on a symbolic size not being zero, and on the elements fitting in memory."""
    check_size(count([size for size in shape if at_least(size, 1)]))


def _plan_node(planner: Planner, operands: list[Any], fixed: Mapping[str, int]) -> list[View]:
    node, operator = planner.node, planner.node.operator
    shapes = planner.shapes = operator.infer(planner.attrs, [v and v.shape for v in operands])
    for shape in shapes:
        _assume_usual(shape)
    if all(0 in shape for shape in shapes):
        return [planner.output(None, index) for index in range(len(shapes))]
    present = [view for view in operands if view is not None]
    # With an empty operand, as in a sum over nothing, no element of the others matters.
    vacuous = any(0 in view.shape for view in present) and not RULES[node.op].takes_empty
    sized = symbols_in((*planner.attrs.values(), *shapes))
    known = operator.exact and not operator.is_view and all(view.is_static for view in present)
    if vacuous or (known and not sized):
        if sized:
            raise NeedsNumbers
        check_size(8 * sum(map(count, shapes)))
        arrays = compute(node, [view and _elements(view) for view in operands], dict(fixed))
        views = [constant_view(a, quant_of(v)) for a, v in zip(arrays, node.outputs, strict=True)]
    else:
        planned = RULES[node.op].plan(planner, *operands)
        views = planned if isinstance(planned, list) else [planned]
    for view, shape, value in zip(views, shapes, node.outputs, strict=True):
        fits = len(view.shape) == len(shape) and all(map(agree, view.shape, shape))
        require(view.dtype == value.dtype and fits, "its operands have wrong dtypes")
    return views


def _elements(view: View) -> Any:
    if not view.is_static or not view.elements:
        return np.broadcast_to(np.zeros((), view.dtype), numbers(view.shape))
    return view.array()


def _export(planner: Planner, value: Value, view: View, external: set[Buffer]) -> View:
    """The value in a buffer of its own, which becomes an array. Results are row-major."""
    returned = any(user.op == "return" for user in value.users)
    order = row_major(len(view.shape)) if returned else view.order
    own = dense(view.dtype, view.shape, order, view.quant)
    free = view.buffer.data is None and view.buffer not in external
    if free and view.buffer.size == own.buffer.size and view.is_dense(order):
        own = own._replace(buffer=view.buffer)
    else:
        assert value.producer is not None
        planner.node = value.producer
        planner.copy(view, own)
    external.add(own.buffer)
    return own


def lifetimes(arguments: Sequence[Arguments], external: set[Buffer]) -> dict[Buffer, range]:
    first: dict[Buffer, int] = {}
    final: dict[Buffer, int] = {}
    for index, step in enumerate(arguments):
        for _, view in step.pointers:
            if view.buffer.data is None and view.buffer not in external:
                first.setdefault(view.buffer, index)
                final[view.buffer] = index
    return {buffer: range(start, final[buffer] + 1) for buffer, start in first.items()}


def _wanted_channels_last(nodes: Sequence[Node]) -> set[Value]:
    """The values that reach a spatial operator with their axes as they are."""
    wanted: set[Value] = set()
    for node in reversed(nodes):
        if node.operator.is_spatial or (node.operator.keeps_axes and node.output in wanted):
            wanted.update(value for value in node.operands if value.rank == node.output.rank)
    return wanted
