"""Carries a graph's state from one call to the next."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph
from qfuse.ir.sizes import evaluate, symbols_in
from qfuse.ops.interpreter import Interpreter, Symbols, bind_inputs, bind_sizes
from qfuse.runtime.executor import run_fallback
from qfuse.runtime.planning.planner import check_size

# From all of a graph's parameters to all of its results, in arrays that nothing else refers to.
Run: TypeAlias = Callable[[Sequence[Array]], list[Array]]


class Stream:
    """One sequence of calls. `state` is `None` until the first, whose inputs give it its sizes."""

    def __init__(self, graph: Graph, run: Run, state: list[Array] | None = None) -> None:
        self.graph, self.state = graph, state
        self._run, self._outputs = run, len(graph.outputs)

    def reset(self) -> None:
        self.state = None

    def arguments(self, inputs: Sequence[Array]) -> list[Array]:
        """The inputs, followed by the state that a call on them would start from."""
        return [*inputs, *(initial_state(self.graph, inputs) if self.state is None else self.state)]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The model's flat outputs. A call that fails leaves the state as it was."""
        if not self.graph.state:
            return self._run(inputs)
        try:
            results = self._run(self.arguments(inputs))
        except QfuseError:
            if not self._starts_again(inputs):
                raise
            results = self._run([*inputs, *initial_state(self.graph, inputs)])
        self.state = results[self._outputs :]
        return results[: self._outputs]

    def _starts_again(self, inputs: Sequence[Array]) -> bool:
        """Whether the float model would start afresh here. Raises if the state is at fault."""
        graph = self.graph
        if self.state is None:
            return False
        bind_inputs(graph, [*inputs, *initial_state(graph, inputs)])
        needed = _state_shapes(graph, inputs, self.state)
        for slot, array, shape in zip(graph.state, self.state, needed, strict=True):
            if array.shape != shape and graph.metadata.get("qfuse.restarts"):
                return True
            if array.shape != shape:
                raise QfuseError(
                    f"Earlier calls left the state {slot.name!r} with shape {list(array.shape)}, "
                    f"but this input needs {list(shape)}. Keep the sizes of a stream, or call "
                    "reset() to start another."
                )
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise QfuseError(
                    f"An earlier call left NaN in the state {slot.name!r}. Check that call's input "
                    "for infinities, and call reset()."
                )
        return False


def reference_run(graph: Graph) -> Run:
    """The graph on the plain reference operators."""
    interpreter = Interpreter(graph, run_fallback)

    def run(arrays: Sequence[Array]) -> list[Array]:
        for param, array in zip(graph.body.params, arrays, strict=False):
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise QfuseError(f"The input {param.name!r} holds NaN. Replace or remove it.")
        return [np.array(result) for result in interpreter.run(arrays)]

    return run


def initial_state(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Each slot's initial value, for a stream of such inputs."""
    values = [slot.initial for slot in graph.state]
    shapes = _state_shapes(graph, inputs, values)
    check_size(sum(math.prod(shape) * 8 for shape in shapes))
    return [np.broadcast_to(*pair).copy() for pair in zip(values, shapes, strict=True)]


def _state_shapes(
    graph: Graph, inputs: Sequence[Array], state: Sequence[Array]
) -> list[tuple[int, ...]]:
    """The state's shapes, with each size that the inputs decide set to what they need."""
    params, symbols = graph.inputs, Symbols()
    if len(inputs) != len(params):
        raise QfuseError(f"The model takes {len(params)} tensors, but got {len(inputs)}.")
    bind_sizes(params, inputs, symbols)
    return [
        tuple(
            max(evaluate(size, symbols), 0) if symbols_in(size) <= symbols.keys() else own
            for size, own in zip(param.shape, array.shape, strict=True)
        )
        for param, array in zip(graph.body.params[len(params) :], state, strict=True)
    ]
