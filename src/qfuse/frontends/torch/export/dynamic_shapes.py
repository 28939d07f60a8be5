"""Keeps every size free that the float model lets be free, also where the example's is 1.

Tracing takes a dynamic size for more than 1. So the example is enlarged first, and the graph is
then compared with the float model at size 1, which it either passes or is guarded against.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from qfuse.errors import QfuseError
from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.export.comparing import (
    Tensors,
    agrees,
    calls_of,
    float_result,
    resized,
    sizes_of,
)
from qfuse.frontends.torch.export.exporting import COARSE_TOLERANCE, Axis, FlatModel
from qfuse.frontends.torch.export.size_branches import (
    Trace,
    recording_branches,
    with_other_branches,
)
from qfuse.frontends.torch.tensors import to_array
from qfuse.ir import Graph, Guard, Value, symbol
from qfuse.ir.sizes import call, count, holds, resolve, symbols_in
from qfuse.ops import bind_inputs
from qfuse.runtime.stream import initial_state

Exporter: TypeAlias = Callable[[FlatModel, Tensors, set[Axis]], Graph]


def capture_free(flat: FlatModel, export: Exporter) -> Graph:
    """The graph with the most dynamic sizes that export allows and that fits the example."""
    failure = NotExportable("No graph fits the example.")
    for tensors, free in _attempts(flat):
        try:
            first = _trace(flat, export, free, tensors)
        except NotExportable as error:
            failure = error
            if _depends_on_data(error):
                break
            continue
        graph = with_other_branches(first, flat, functools.partial(_trace, flat, export, free))
        if _accepts(graph, flat.examples):
            return graph
    raise failure


def _trace(flat: FlatModel, export: Exporter, free: set[Axis], tensors: Tensors) -> Trace:
    with recording_branches(flat) as branches:
        graph = export(flat, tensors, {(i, a) for i, a in free if tensors[i].shape[a] > 1})
    _check_size_one(graph, flat, tensors)
    return Trace(graph, tuple(branches), tensors)


def _depends_on_data(error: NotExportable) -> bool:
    """Then no choice of sizes helps."""
    return "DataDependent" in type(error.__cause__).__name__


def _attempts(flat: FlatModel) -> Iterator[tuple[Tensors, set[Axis]]]:
    """Examples with their dynamic axes: first all, then only the batch, then none."""
    tried = []
    for tensors in (_enlarged(flat), flat.examples):
        every = {(i, a) for i, t in enumerate(tensors) for a, n in enumerate(t.shape) if n > 1}
        batch = {(i, a) for i, a in every if a == 0}
        for free in (every, batch):
            sizes = [t.shape for t in flat.examples]
            shapes = [
                [tensors[i].shape[a] if (i, a) in free else n for a, n in enumerate(shape)]
                for i, shape in enumerate(sizes)
            ]
            if free and (free, shapes) not in tried:
                tried.append((free, shapes))
                yield list(map(resized, flat.examples, shapes)), free
    yield flat.examples, set()


def _enlarged(flat: FlatModel) -> Tensors:
    """The example, longer along each axis of size 1 where the float model takes that."""
    tensors = list(flat.examples)
    ones = [(i, a) for i, t in enumerate(tensors) for a, n in enumerate(t.shape) if n == 1]

    def grow(axes: Sequence[Axis]) -> bool:
        # A size that no other axis has cannot be tied to one by accident.
        size = next(n for n in itertools.count(2) if all(n not in t.shape for t in tensors))
        grown = [
            resized(t, [size if (i, a) in axes else n for a, n in enumerate(t.shape)])
            for i, t in enumerate(tensors)
        ]
        if float_result(flat, grown) is None:
            return False
        tensors[:] = grown
        return True

    for axis in sorted({axis for _, axis in ones}):
        group = [(i, a) for i, a in ones if a == axis]
        if not grow(group) and len(group) > 1:
            for member in group:
                grow([member])
    return tensors


def _accepts(graph: Graph, tensors: Tensors) -> bool:
    try:
        arrays = [to_array(tensor) for tensor in tensors]
        bind_inputs(graph, [*arrays, *initial_state(graph, arrays)])
    except QfuseError:
        return False
    return True


def _check_size_one(graph: Graph, flat: FlatModel, tensors: Tensors) -> None:
    """Lets the graph run at size 1 exactly where it then agrees with the float model."""
    sizes, executor = sizes_of(graph, tensors), None
    for ones in _doubtful(graph, sizes, sizes_of(graph, flat.examples)):
        probe = {**sizes, **dict.fromkeys(ones, 1)}
        guards = [guard for guard in graph.guards if symbols_in(guard.condition) <= sizes.keys()]
        broken = [guard for guard in guards if not holds(guard.condition, probe)]
        # Only a guard against 1 alone is in doubt. Any other tells that the graph is wrong there.
        at_two = {**sizes, **dict.fromkeys(ones, 2)}
        if not all(
            symbols_in(g.condition) <= set(ones) and holds(g.condition, at_two) for g in broken
        ):
            continue
        shapes = [resolve(param.shape, probe) for param in graph.inputs]
        cut = list(map(_unpadded, graph.inputs, map(resized, tensors, shapes)))
        for small in _with_small_integers(cut):
            if expected := float_result(flat, small, calls_of(graph)):
                break
        else:
            continue
        executor = executor or flat.executor(dataclasses.replace(graph, guards=()))
        if agrees(executor, small, expected[0], flat.tolerance()):
            relaxed = (_relax(guard) if guard in broken else guard for guard in graph.guards)
            graph.guards = tuple(filter(None, relaxed))
        elif not broken:
            product = count(map(symbol, ones))
            graph.guards += (Guard(call("ne", product, 1), f"{product} != 1"),)


def _unpadded(param: Value, tensor: torch.Tensor) -> torch.Tensor:
    """A sequence's only token is no padding, and models count on that."""
    is_mask = param.name == "attention_mask" and tensor.shape[1:] == (1,) and not param.is_float
    return torch.ones_like(tensor) if is_mask else tensor


def _with_small_integers(tensors: Tensors) -> Iterator[Tensors]:
    """The tensors, then with lengths of 1 and with offsets of 0, which fit an axis of size 1."""
    yield tensors
    integers = [t.dtype in (torch.int32, torch.int64) for t in tensors]
    for high in (1, 0) if any(integers) else ():
        yield [t.clamp(max=high) if fits else t for t, fits in zip(tensors, integers, strict=True)]


def _doubtful(graph: Graph, sizes: Mapping[str, int], example: Mapping[str, int]) -> Any:
    """The sets of symbols to try at 1: each alone, and those that may only be 1 together."""
    groups = [[name] for name in sizes]
    groups += [[name for name in sizes if sizes[name] == size] for size in sizes.values()]
    groups += [[name for name in sizes if example[name] == 1]]
    groups += [[name for name in sizes if name in symbols_in(g.condition)] for g in graph.guards]
    return list(dict.fromkeys(tuple(group) for group in groups if group))


def _relax(guard: Guard) -> Guard | None:
    """The guard, also true where its sizes are 1; `None` if that was all it ruled out."""
    product = count(map(symbol, sorted(symbols_in(guard.condition))))
    if guard.condition in (call("lt", 1, product), call("le", 2, product), call("ne", product, 1)):
        return None
    return Guard(guard.condition + call("eq", product, 1), f"{guard.text} or {product} == 1")


def reproduces(graph: Graph, flat: FlatModel, expected: Any) -> bool:
    """Whether the graph gives about the float model's result on the example."""
    if graph.state:
        expected = flat.run(flat.examples, calls_of(graph))
    return agrees(flat.executor(graph), flat.examples, expected, COARSE_TOLERANCE)
