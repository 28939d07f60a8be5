"""Keeps every size free that the float model lets be free, also where the example's is 1.

Tracing takes a free size for more than 1. So the example is enlarged first, and the graph is
then compared with the float model at size 1, which it either passes or is guarded against.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from qfuse.errors import QfuseError
from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.export.exporting import Axis, FlatModel
from qfuse.frontends.torch.isolation import own_random_numbers
from qfuse.frontends.torch.tensors import to_array
from qfuse.ir import Array, Graph, Guard, Size, symbol
from qfuse.ir.sizes import call, count, evaluate, resolve, symbols_in
from qfuse.ops import bind_inputs
from qfuse.runtime.executor import Executor

Tensors: TypeAlias = Sequence[torch.Tensor]
Exporter: TypeAlias = Callable[[FlatModel, Tensors, set[Axis]], Graph]

# Relative errors that rounding explains: in float32, and where the model has 16-bit floats.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 1e-1


def capture_free(flat: FlatModel, export: Exporter) -> Graph:
    """The graph with the most free sizes that export allows and that fits the example."""
    failure = NotExportable("No graph fits the example.")
    for tensors, free in _attempts(flat):
        try:
            graph = export(flat, tensors, free)
        except NotExportable as error:
            failure = error
            if _depends_on_data(error):
                break
            continue
        _check_size_one(graph, flat, tensors)
        if _accepts(graph, flat.examples):
            return graph
    raise failure


def _depends_on_data(error: NotExportable) -> bool:
    """Then no choice of sizes helps."""
    return "DataDependent" in type(error.__cause__).__name__


def _attempts(flat: FlatModel) -> Iterator[tuple[Tensors, set[Axis]]]:
    """Examples with their free axes: first all, then only the batch, then none."""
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
                yield list(map(_resized, flat.examples, shapes)), free
    yield flat.examples, set()


def _enlarged(flat: FlatModel) -> Tensors:
    """The example, longer along each axis of size 1 where the float model takes that."""
    tensors = list(flat.examples)
    ones = [(i, a) for i, t in enumerate(tensors) for a, n in enumerate(t.shape) if n == 1]

    def grow(axes: Sequence[Axis]) -> bool:
        # A size that no other axis has cannot be tied to one by accident.
        size = next(n for n in itertools.count(2) if all(n not in t.shape for t in tensors))
        grown = [
            _resized(t, [size if (i, a) in axes else n for a, n in enumerate(t.shape)])
            for i, t in enumerate(tensors)
        ]
        if _float_result(flat, grown) is None:
            return False
        tensors[:] = grown
        return True

    for axis in sorted({axis for _, axis in ones}):
        group = [(i, a) for i, a in ones if a == axis]
        if not grow(group) and len(group) > 1:
            for member in group:
                grow([member])
    return tensors


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or repeated, so that it holds only values that the model takes."""
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def _accepts(graph: Graph, tensors: Tensors) -> bool:
    try:
        bind_inputs(graph, [to_array(tensor) for tensor in tensors])
    except QfuseError:
        return False
    return True


def _check_size_one(graph: Graph, flat: FlatModel, tensors: Tensors) -> None:
    """Lets the graph run at size 1 exactly where it then agrees with the float model."""
    sizes, executor = _sizes(graph, tensors), None
    for ones in _doubtful(graph, sizes, _sizes(graph, flat.examples)):
        probe = {**sizes, **dict.fromkeys(ones, 1)}
        broken = [guard for guard in graph.guards if not _holds(guard, probe)]
        # Only a guard against 1 alone is in doubt. Any other tells that the graph is wrong there.
        at_two = {**sizes, **dict.fromkeys(ones, 2)}
        if not all(symbols_in(g.condition) <= set(ones) and _holds(g, at_two) for g in broken):
            continue
        shapes = [resolve(param.shape, probe) for param in graph.body.params]
        small = list(map(_resized, tensors, shapes))
        expected = _float_result(flat, small)
        if expected is None:
            continue
        executor = executor or Executor(dataclasses.replace(graph, guards=()))
        if _agrees(executor, small, expected[0], flat.is_coarse()):
            relaxed = (_relax(guard) if guard in broken else guard for guard in graph.guards)
            graph.guards = tuple(filter(None, relaxed))
        elif not broken:
            product = count(map(symbol, ones))
            graph.guards += (Guard(call("ne", product, 1), f"{product} != 1"),)


def _doubtful(graph: Graph, sizes: Mapping[str, int], example: Mapping[str, int]) -> Any:
    """The sets of symbols to try at 1: each alone, and those that may only be 1 together."""
    groups = [[name] for name in sizes]
    groups += [[name for name in sizes if sizes[name] == size] for size in sizes.values()]
    groups += [[name for name in sizes if example[name] == 1]]
    groups += [[name for name in sizes if name in symbols_in(g.condition)] for g in graph.guards]
    return list(dict.fromkeys(tuple(group) for group in groups if group))


def _sizes(graph: Graph, tensors: Tensors) -> dict[str, int]:
    return {
        size.symbol: actual
        for param, tensor in zip(graph.body.params, tensors, strict=True)
        for size, actual in zip(param.shape, tensor.shape, strict=True)
        if isinstance(size, Size) and size.symbol
    }


def _holds(guard: Guard, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(guard.condition, sizes))
    except ZeroDivisionError:
        return False


def _relax(guard: Guard) -> Guard | None:
    """The guard, also true where its sizes are 1; `None` if that was all it ruled out."""
    product = count(map(symbol, sorted(symbols_in(guard.condition))))
    if guard.condition in (call("lt", 1, product), call("le", 2, product), call("ne", product, 1)):
        return None
    return Guard(guard.condition + call("eq", product, 1), f"{guard.text} or {product} == 1")


def _float_result(flat: FlatModel, tensors: Tensors) -> list[Any] | None:
    """The float model's result in a list of one, unless it refuses the tensors."""
    try:
        return [flat.run(tensors)]
    except Exception:
        # Models refuse a size with every kind of exception.
        return None


def reproduces(graph: Graph, flat: FlatModel, expected: Any) -> bool:
    """Whether the graph gives about the float model's result on the example."""
    return _agrees(Executor(graph), flat.examples, expected, coarse=True)


def _agrees(executor: Executor, tensors: Tensors, expected: Any, coarse: bool) -> bool:
    try:
        with own_random_numbers():
            outputs = executor.run([to_array(tensor) for tensor in tensors])
    except QfuseError:
        return False
    result = executor.graph.signature.unflatten(outputs, classes=False)
    return _same(result, expected, _HALF_TOLERANCE if coarse else _TOLERANCE)


def _same(ours: Any, theirs: Any, tolerance: float) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return list(ours) == list(theirs) and _same([*ours.values()], [*theirs.values()], tolerance)
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(_same(*pair, tolerance) for pair in pairs)
    if isinstance(ours, np.ndarray | float) and isinstance(theirs, torch.Tensor | float):
        return _close(np.asarray(ours), to_array(torch.as_tensor(theirs)), tolerance)
    return type(ours) is type(theirs) and ours == theirs


def _close(ours: Array, theirs: Array, tolerance: float) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind not in "fc":
        return np.array_equal(ours, theirs)
    # Masks would make any error look small.
    peak = np.abs(theirs[np.abs(theirs) < 1e30]).max(initial=0)
    return np.allclose(ours, theirs, tolerance, tolerance * peak + 1e-6, equal_nan=True)
