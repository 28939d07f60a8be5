"""Runs a graph on the native kernels: one call into C for each stretch without control flow."""

import contextvars
import os
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from qfuse import _native
from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Node, Value
from qfuse.ops import CONTROL, Attrs, Interpreter, bind_inputs
from qfuse.ops.interpreter import Observer, Symbols
from qfuse.runtime import kernels as kernels  # Registers the operators' rules.
from qfuse.runtime.machine import Isa, choose_isa, choose_threads
from qfuse.runtime.plan import Plan, Timing
from qfuse.runtime.planning.planner import Target, check_size
from qfuse.runtime.planning.stretch import Stretch
from qfuse.runtime.planning.views import Ints, order_of, row_major

T = TypeVar("T")
PLANS_PER_STRETCH = 64
_timings: contextvars.ContextVar[list[Timing] | None] = contextvars.ContextVar("t", default=None)
# Threads that made their first plans at once would each pack, and keep, all the weights.
_planning = threading.Lock()


def _unlock_in_child() -> None:
    global _planning
    _planning = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


def run_fallback(node: Node, attrs: Attrs, arrays: list[Array]) -> list[Array]:
    from qfuse.runtime import fallback

    start = time.perf_counter()
    results = fallback.run(node, attrs, arrays)
    if (timings := _timings.get()) is not None:
        timings.append(Timing(node, "torch", time.perf_counter() - start, 0))
    return results


class Executor(Interpreter):
    """Any number of threads may call it at once. Only making a plan takes a lock."""

    plan_type = Plan

    def __init__(
        self,
        graph: Graph,
        *,
        threads: int | None = None,
        isa: str | Isa | None = None,
        observer: Observer | None = None,
        beside_torch: bool = False,
        isolate: bool = False,
    ) -> None:
        super().__init__(graph, run_fallback, observer)
        self.target = Target(
            isa if isinstance(isa, Isa) else choose_isa(isa), choose_threads(threads)
        )
        groups = [nodes for schedule in self.schedules.values() for nodes, _ in schedule]
        self._stretches = {n[0]: Stretch(n) for n in groups if n[0].op not in CONTROL}
        self._plans: dict[Stretch, dict[Hashable, Plan]] = {s: {} for s in self._stretches.values()}
        self._workspaces: list[Array] = []
        beside_torch = beside_torch or any(nodes[0].op == "torch" for nodes in groups)
        self._options = {"isolate": isolate, "beside_torch": beside_torch}
        params, results = graph.body.params, graph.body.results
        self._floats = [index for index, value in enumerate(params) if value.is_float]
        # A graph that is one stretch skips the interpreter once its inputs' layout has been seen.
        self._whole: Stretch | None = None
        self._shortcuts: dict[Hashable, Plan] = {}
        if len(groups) == len(self._stretches) == 1:
            (stretch,) = self._stretches.values()
            if len(results) == len(stretch.outputs) and set(results) == set(stretch.outputs):
                self._whole = stretch
                self._reads = [params.index(value) for value in stretch.inputs]
                self._returns = [stretch.outputs.index(value) for value in results]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """The graph's flat outputs, as arrays that nothing else refers to."""
        key = tuple([(a.shape, a.strides, a.dtype, a.flags.aligned) for a in arrays])
        plan = self._shortcuts.get(key)
        if plan is None:
            symbols = bind_inputs(self.graph, arrays)
            check_size(sum([array.nbytes for array in arrays]))
            try:
                given, arrays = arrays, [_densified(array) for array in arrays]
                if self._whole is None:
                    self._refuse_nan(arrays)
                    return self._unshared(self.run_block(self.graph.body, arrays, symbols))
                plan = self._plan(self._whole, [arrays[index] for index in self._reads], symbols)
            except MemoryError:
                raise QfuseError(
                    "This input needs more memory than is free. Use a smaller batch or input."
                ) from None
            if all(a is b for a, b in zip(given, arrays, strict=True)):
                _remember(self._shortcuts, key, plan)
        self._refuse_nan(arrays)
        outputs = plan.run([arrays[i] for i in self._reads], self._workspaces, _timings.get())
        return [outputs[index] for index in self._returns]

    def profile(self, arrays: Sequence[Array]) -> list[Timing]:
        """Runs once, and gives the time of each step."""
        timings: list[Timing] = []
        token = _timings.set(timings)
        try:
            self.run(arrays)
        finally:
            _timings.reset(token)
        return timings

    def run_nodes(
        self, nodes: tuple[Node, ...], known: dict[Value, Array], symbols: Symbols
    ) -> None:
        stretch = self._stretches[nodes[0]]
        inputs = [_densified(known[value]) for value in stretch.inputs]
        for value, array in zip(stretch.inputs, inputs, strict=True):
            if array.dtype != value.dtype or array.ndim != value.rank:
                raise QfuseError(
                    f"{nodes[0].name} got {array.dtype}{list(array.shape)} where the captured "
                    f"model had {value.dtype}{list(value.shape)}. Quantize again on such inputs."
                )
        outputs = self._plan(stretch, inputs, symbols).run(inputs, self._workspaces, _timings.get())
        known.update(zip(stretch.outputs, outputs, strict=True))

    def _plan(self, stretch: Stretch, inputs: Sequence[Array], symbols: Symbols) -> Plan:
        layouts = tuple([(array.shape, _order(array)) for array in inputs])
        key = (layouts, *[symbols[name] for name in stretch.symbols])
        plans = self._plans[stretch]
        if plan := plans.get(key):
            return plan
        with _planning:
            if not (plan := plans.get(key)):
                schedule = stretch.schedule(self.target, layouts, symbols)
                plan = self.plan_type(schedule, self.target, **self._options)
                _remember(plans, key, plan)
        return plan

    def _refuse_nan(self, arrays: Sequence[Array]) -> None:
        for index in self._floats:
            if _native.has_nan(arrays[index]):
                name = self.graph.body.params[index].name
                raise QfuseError(
                    f"The input {name!r} holds NaN, which integers cannot stand for. "
                    "Replace it first, for example with nan_to_num."
                )

    def _unshared(self, outputs: list[Array]) -> list[Array]:
        """Copies what may be an input, a constant or another result."""
        results = self.graph.body.results
        return [
            array
            if value.producer and value.producer.op not in CONTROL and value not in results[:index]
            else np.array(array, order="C")
            for index, (value, array) in enumerate(zip(results, outputs, strict=True))
        ]


def _remember(cache: dict[Hashable, T], key: Hashable, entry: T) -> None:
    """Drops the oldest entries. Each statement is atomic, which is all that threads need."""
    cache[key] = entry
    for old in list(cache)[:-PLANS_PER_STRETCH]:
        cache.pop(old, None)


def _order(array: Array) -> Ints:
    return (
        row_major(array.ndim) if array.flags.c_contiguous else order_of(array.shape, array.strides)
    )


def _densified(array: Any) -> Array:
    """The array itself if it has no gaps in some order of its axes, else a row-major copy."""
    flags = array.flags
    gapless = flags.c_contiguous or array.transpose(_order(array)).flags.c_contiguous
    result: Array = array if gapless and flags.aligned else np.array(array, order="C")
    return result
