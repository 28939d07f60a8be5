"""Runs a graph on the native kernels: one call into C for each partition without control flow."""

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, ChannelQuantParams, Graph, Node, Value
from qfuse.ops import Attrs, Interpreter
from qfuse.ops.interpreter import Observer, Symbols
from qfuse.runtime import kernels as kernels  # Registers the operators' rules.
from qfuse.runtime.binding import KEPT_PLANS, Binder, remember
from qfuse.runtime.inputs import InputCheck, densified
from qfuse.runtime.machine import Isa, choose_isa, choose_threads
from qfuse.runtime.plan import Plan, Program, Timing
from qfuse.runtime.planning.partition import Partition
from qfuse.runtime.planning.planner import Target, check_size
from qfuse.runtime.switch import Switch, is_switch

_timings: contextvars.ContextVar[list[Timing] | None] = contextvars.ContextVar("t", default=None)


@contextlib.contextmanager
def profiling() -> Iterator[list[Timing]]:
    """Collects the time of each step that this thread runs inside, in any graph."""
    timings: list[Timing] = []
    token = _timings.set(timings)
    try:
        yield timings
    finally:
        _timings.reset(token)


def run_fallback(node: Node, attrs: Attrs, arrays: list[Array]) -> list[Array]:
    from qfuse.runtime import fallback

    start = time.perf_counter()
    results = fallback.run(node, attrs, arrays)
    if (timings := _timings.get()) is not None:
        timings.append(Timing(node, "torch", time.perf_counter() - start, 0))
    return results


class Executor(Interpreter):
    """Any number of threads may call it at once. Only making a schedule takes a lock.

    With `release_weights`, the graph's weights are kept only as the kernels have packed them.
    The parameters `in_place` are row-major arrays of the caller's own making. They are not checked
    for NaN, and a scatter into one overwrites it.
    """

    program_type = Program

    def __init__(
        self,
        graph: Graph,
        *,
        threads: int | None = None,
        isa: str | Isa | None = None,
        observer: Observer | None = None,
        beside_torch: bool = False,
        isolate: bool = False,
        release_weights: bool = False,
        in_place: Collection[Value] = (),
    ) -> None:
        super().__init__(graph, run_fallback, observer)
        self.target = Target(
            isa if isinstance(isa, Isa) else choose_isa(isa),
            choose_threads(threads),
            release_weights,
            in_place=frozenset(in_place),
            tied=_tied_weights(graph),
        )
        groups = [nodes for schedule in self.schedules.values() for nodes, _ in schedule]
        beside_torch = beside_torch or any(nodes[0].op == "torch" for nodes in groups)
        make = functools.partial(self.program_type, isolate=isolate, beside_torch=beside_torch)
        calibrated = _calibrated_sizes(graph)
        self._binders = {
            nodes[0]: Binder(Partition(nodes), self.target, calibrated, make)
            for nodes in groups
            if not nodes[0].operator.is_control
        }
        self._check = InputCheck(graph, self.target.in_place)
        self._plans: dict[Node, dict[Hashable, Plan]] = {first: {} for first in self._binders}
        self._workspaces: list[Array] = []
        self._switch: Switch | None = None
        if observer is None and not in_place and is_switch(graph):
            options: Any = {"threads": threads, "isa": self.target.isa, "isolate": isolate}
            options |= {"beside_torch": beside_torch, "release_weights": release_weights}
            self._switch = Switch(graph, functools.partial(type(self), **options))
        # A graph that is one partition skips the interpreter.
        self._whole: Binder | None = None
        self._whole_plans: dict[Hashable, Plan] = {}
        if len(groups) == len(self._binders) == 1:
            (binder,), params, results = (
                self._binders.values(),
                graph.body.params,
                graph.body.results,
            )
            outputs = binder.partition.outputs
            if len(results) == len(outputs) and set(results) == set(outputs):
                self._whole = binder
                self._reads = [params.index(value) for value in binder.partition.inputs]
                self._returns = [outputs.index(value) for value in results]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """The graph's flat outputs, as arrays that nothing else refers to."""
        if self._switch is not None:
            return self._switch.run(arrays)
        key = _layouts(arrays)
        plan = self._whole_plans.get(key)
        if plan is None:
            symbols = self._check.symbols(arrays)
            check_size(sum([array.nbytes for array in arrays]))
            try:
                if self._whole is None:
                    return self.run_with(arrays, symbols)
                arrays = [densified(array) for array in arrays]
                key = _layouts(arrays)
                plan = self._whole_plans.get(key) or self._whole.bind(
                    [arrays[i] for i in self._reads], symbols
                )
            except MemoryError:
                raise QfuseError(
                    "This input needs more memory than is free. Use a smaller batch or input."
                ) from None
            remember(self._whole_plans, key, plan, KEPT_PLANS)
        self._check.scan(arrays)
        return self._run_whole(plan, [arrays[i] for i in self._reads])

    def run_with(self, arrays: Sequence[Array], symbols: Symbols) -> list[Array]:
        """`run` with the values of the `symbols` given. It adds those that the graph binds."""
        arrays = [densified(array) for array in arrays]
        self._check.scan(arrays)
        return self._unshared(self.run_block(self.graph.body, arrays, symbols))

    def _run_whole(self, plan: Plan, inputs: list[Array]) -> list[Array]:
        outputs = plan.run(inputs, self._workspaces, _timings.get())
        return [outputs[index] for index in self._returns]

    def prepared(self, arrays: Sequence[Array]) -> Callable[[], list[Array]]:
        """A later `run` on these dense arrays, whose sizes are bound now. They may be filled until
        then, so they are not checked for NaN."""
        if self._whole is not None and self._switch is None:
            with contextlib.suppress(QfuseError, MemoryError):  # `run` will raise it in its turn.
                inputs = [arrays[i] for i in self._reads]
                plan = self._whole.bind(inputs, self._check.symbols(arrays))
                return functools.partial(self._run_whole, plan, inputs)
        return functools.partial(self.run, arrays)

    def profile(self, arrays: Sequence[Array]) -> list[Timing]:
        """Runs once, and gives the time of each step."""
        with profiling() as timings:
            self.run(arrays)
        return timings

    def run_nodes(
        self, nodes: tuple[Node, ...], known: dict[Value, Array], symbols: Symbols
    ) -> None:
        binder, plans = self._binders[nodes[0]], self._plans[nodes[0]]
        partition = binder.partition
        inputs = [densified(known[value]) for value in partition.inputs]
        key = (_layouts(inputs), *map(symbols.get, partition.symbols))
        if not (plan := plans.get(key)):
            for value, array in zip(partition.inputs, inputs, strict=True):
                if array.dtype != value.dtype or array.ndim != value.rank:
                    raise QfuseError(
                        f"{nodes[0].name} got {array.dtype}{list(array.shape)} where the captured "
                        f"model had {value.dtype}{list(value.shape)}. "
                        "Quantize again on such inputs."
                    )
            plan = binder.bind(inputs, symbols)
            remember(plans, key, plan, KEPT_PLANS)
        outputs = plan.run(inputs, self._workspaces, _timings.get())
        known.update(zip(partition.outputs, outputs, strict=True))

    def _unshared(self, outputs: list[Array]) -> list[Array]:
        """Copies what may be an input, a constant or another result."""
        results = self.graph.body.results
        return [
            array
            if value.producer
            and not value.producer.operator.is_control
            and value not in results[:index]
            else np.array(array, order="C")
            for index, (value, array) in enumerate(zip(results, outputs, strict=True))
        ]


def _tied_weights(graph: Graph) -> frozenset[Value]:
    """Those that a table and a linear layer share, known by their scales: they may be released."""
    tables, layers = (
        {
            node["weight"]: id(quant.scales)
            for node in graph.walk()
            if node.op == op and isinstance(quant := node["weight"].quant, ChannelQuantParams)
            if node["weight"].users == [node]
        }
        for op in ("embedding", "linear")
    )
    shared = {*tables.values()} & {*layers.values()}
    return frozenset(weight for weight, key in (tables | layers).items() if key in shared)


def _layouts(arrays: Sequence[Array]) -> Hashable:
    return tuple([(a.shape, a.strides, a.dtype, a.flags.aligned) for a in arrays])


def _calibrated_sizes(graph: Graph) -> dict[str, int]:
    """They only guide choices of speed, so a damaged record is as good as none."""
    try:
        return {name: min(int(size), 2**20) for name, size in graph.metadata["qfuse.sizes"]}
    except (KeyError, TypeError, ValueError, OverflowError):
        return {}
