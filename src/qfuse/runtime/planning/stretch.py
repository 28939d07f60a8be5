"""A run of native nodes, and the steps that compute it for inputs of given shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfuse.ir import Node, Value
from qfuse.ir.sizes import symbols_in
from qfuse.ops import OPERATORS, compute, quant_of
from qfuse.ops.interpreter import Symbols, misfit, resolved
from qfuse.ops.registry import ShapeError, require
from qfuse.runtime.planning.arena import place
from qfuse.runtime.planning.planner import RULES, Planner, Target, check_size
from qfuse.runtime.planning.steps import LAYOUTS, Arguments, Step
from qfuse.runtime.planning.views import Buffer, Ints, View, constant_view, dense, row_major

_VIEWS = frozenset({"reshape", "permute", "slice", "expand"})
_SPATIAL = frozenset(
    {"conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"}
    | {"resize_linear", "resize_nearest"}
)
# NumPy's sums of floats differ from CPU to CPU, so these run on kernels even for constants.
_SUMS = _SPATIAL | {"linear", "matmul", "attention", "softmax", "layer_norm", "layer_norm_rows"}
_SUMS |= {"mean", "sum"}
_KEEPS_AXES = frozenset(OPERATORS) - _SUMS - {"reshape", "permute", "index", "quantize_rows"}


@dataclass(frozen=True)
class Schedule:
    """Steps, and where their tensors are: in `inputs`, `outputs`, constants, or the arena."""

    steps: list[Step]
    arguments: list[Arguments]
    inputs: list[View]
    outputs: list[View]
    lifetimes: dict[Buffer, range]

    @property
    def scratch(self) -> int:
        return max((step.scratch for step in self.steps), default=0)

    def arena(self, alignment: int) -> tuple[dict[Buffer, int], int]:
        return place(self.lifetimes, alignment)


class Stretch:
    """`inputs` are what the nodes read from before them, `outputs` what is read after them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        inside = set(nodes)
        read = (value for node in nodes for value in node.operands if value.data is None)
        self.nodes = nodes
        self.inputs = list(dict.fromkeys(v for v in read if v.producer not in inside))
        self.outputs = [v for node in nodes for v in node.outputs if not inside.issuperset(v.users)]
        sized = {node: symbols_in(tuple(node.attrs.values())) for node in nodes}
        self.symbols = sorted(set().union(*sized.values()))
        self._sized = {node for node in nodes if sized[node]}
        self._channels_last = _wanted_channels_last(nodes)

    def schedule(
        self, target: Target, layouts: Sequence[tuple[Ints, Ints]], symbols: Symbols
    ) -> Schedule:
        """The steps for inputs of these shapes, each dense in the given order of axes."""
        planner = Planner(target, self._channels_last)
        inputs = [
            dense(value.dtype, shape, order, quant_of(value))
            for value, (shape, order) in zip(self.inputs, layouts, strict=True)
        ]
        views = dict(zip(self.inputs, inputs, strict=True))
        external = {view.buffer for view in inputs}
        try:
            with np.errstate(all="ignore"):
                for node in self.nodes:
                    planner.node = node
                    planner.attrs = resolved(node, symbols) if node in self._sized else node.attrs
                    operands = [v and (views.get(v) or _constant(target, v)) for v in node.inputs]
                    results = _plan_node(planner, operands, symbols)
                    views.update(zip(node.outputs, results, strict=True))
                outputs = [_export(planner, v, views[v], external) for v in self.outputs]
        except ShapeError as error:
            raise misfit(planner.node, error) from None
        arguments = [LAYOUTS[step.kernel].flatten(step.fields) for step in planner.steps]
        return Schedule(planner.steps, arguments, inputs, outputs, _lifetimes(arguments, external))


def _constant(target: Target, value: Value) -> View:
    if value not in target.cache:
        assert value.data is not None
        target.cache[value] = constant_view(value.data, quant_of(value))
    view: View = target.cache[value]
    return view


def _plan_node(planner: Planner, operands: list[Any], symbols: Symbols) -> list[View]:
    node = planner.node
    shapes: Any = OPERATORS[node.op].infer(planner.attrs, [v and v.shape for v in operands])
    planner.shapes = shapes
    counts = [math.prod(shape) for shape in shapes]
    check_size(math.prod([max(size, 1) for size in shapes[0]]))
    if not any(counts):
        return [planner.output(None, index) for index in range(len(shapes))]
    present = [view for view in operands if view is not None]
    # With an empty operand, as in a sum over nothing, no element of the others matters.
    vacuous = node.op not in ("cat", "pad") and not all(0 not in v.shape for v in present)
    constant = all(view.buffer.data is not None for view in present)
    if vacuous or (constant and node.op not in _SUMS and node.op not in _VIEWS):
        check_size(8 * sum(counts))
        arrays = [view and _elements(view) for view in operands]
        results = zip(compute(node, arrays, symbols), node.outputs, shapes, strict=True)
        views = [(constant_view(array, quant_of(value)), shape) for array, value, shape in results]
    else:
        planned = RULES[node.op](planner, *operands)
        views = list(zip(planned if isinstance(planned, list) else [planned], shapes, strict=True))
    for (view, shape), value in zip(views, node.outputs, strict=True):
        require(view.dtype == value.dtype and view.shape == shape, "its operands have wrong dtypes")
    return [view for view, _ in views]


def _elements(view: View) -> Any:
    if view.buffer.data is None or not view.elements:
        return np.broadcast_to(np.zeros((), view.dtype), view.shape)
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


def _lifetimes(arguments: Sequence[Arguments], external: set[Buffer]) -> dict[Buffer, range]:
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
        if node.op in _SPATIAL or (node.op in _KEEPS_AXES and node.output in wanted):
            wanted.update(value for value in node.operands if value.rank == node.output.rank)
    return wanted
