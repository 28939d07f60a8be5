"""Runs a captured graph and its float model at other sizes than the example's, and compares."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from qfuse.errors import QfuseError
from qfuse.frontends.torch.export.exporting import FlatModel
from qfuse.frontends.torch.isolation import one_tracer, own_random_numbers
from qfuse.frontends.torch.tensors import same, to_array
from qfuse.ir import Graph
from qfuse.ir.sizes import resolve
from qfuse.ops.interpreter import Interpreter, bind_sizes
from qfuse.runtime import preconditions
from qfuse.runtime.executor import Executor
from qfuse.runtime.stream import Stream
from qfuse.torch_internals import TorchDispatchMode, schema

Tensors: TypeAlias = Sequence[torch.Tensor]
Sizes: TypeAlias = Mapping[str, int]

# A model with state is compared after so many calls.
_CALLS = 3


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or repeated, so that it holds only values that the model takes."""
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def sizes_of(graph: Graph, tensors: Tensors) -> dict[str, int]:
    sizes: dict[str, int] = {}
    bind_sizes(graph.inputs, tensors, sizes)
    return sizes


class _CheckedIndices(TorchDispatchMode):
    """Resized offsets and pivots may be nonsense, on which PyTorch would crash the process."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and any(map(_is_indices, args)):
            names = (argument.name for argument in schema(func).arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            preconditions.check(func.overloadpacket.__name__, given)
        return func(*args, **kwargs)


def _is_indices(argument: object) -> bool:
    return isinstance(argument, torch.Tensor) and argument.dtype in (torch.int32, torch.int64)


def float_result(flat: FlatModel, tensors: Tensors, calls: int = 1) -> list[Any] | None:
    """The float model's result in a list of one, unless it refuses the tensors."""
    try:
        with one_tracer(), _CheckedIndices():
            return [flat.run(tensors, calls)]
    except Exception:
        # Models refuse a size with every kind of exception.
        return None


def calls_of(graph: Graph) -> int:
    return _CALLS if graph.state else 1


def agrees(executor: Interpreter, tensors: Tensors, expected: Any, tolerance: float) -> bool:
    stream = Stream(executor.graph, executor.run)
    try:
        for _ in range(calls_of(executor.graph)):
            with own_random_numbers():
                outputs = stream.run([to_array(tensor) for tensor in tensors])
    except QfuseError:
        return False
    result = executor.graph.signature.unflatten(outputs, classes=False)
    return same(result, expected, tolerance)


class Prober:
    """Compares stateless graphs that take the same inputs as `graph`, and remembers the answers."""

    def __init__(self, flat: FlatModel, graph: Graph, tensors: Tensors) -> None:
        self.sizes = sizes_of(graph, tensors)
        self._flat, self._tensors = flat, tensors
        self._shapes = [param.shape for param in graph.inputs]
        self._expected: dict[tuple[Any, ...], list[Any] | None] = {}
        self._executors: dict[Graph, Executor] = {}
        self._verdicts: dict[tuple[Graph, tuple[Any, ...]], bool] = {}

    def elements(self, sizes: Sizes) -> int:
        return sum(math.prod(resolve(shape, sizes)) for shape in self._shapes)

    def tensors(self, sizes: Sizes) -> Tensors:
        return [
            resized(t, resolve(s, sizes)) for t, s in zip(self._tensors, self._shapes, strict=True)
        ]

    def float_takes(self, sizes: Sizes) -> bool:
        return self._float_result(sizes) is not None

    def agrees(self, graph: Graph, sizes: Sizes) -> bool:
        """Whether the graph, its guards aside, gives the float model's result."""
        key = graph, tuple(sizes.items())
        if key not in self._verdicts:
            if graph not in self._executors:
                self._executors = {graph: Executor(dataclasses.replace(graph, guards=()))}
            expected = self._float_result(sizes)
            self._verdicts[key] = expected is not None and agrees(
                self._executors[graph], self.tensors(sizes), expected[0], self._flat.tolerance()
            )
        return self._verdicts[key]

    def _float_result(self, sizes: Sizes) -> list[Any] | None:
        key = tuple(sizes.items())
        if key not in self._expected:
            self._expected[key] = float_result(self._flat, self.tensors(sizes))
        return self._expected[key]
