"""A schedule in the executor's own form, and the plan that binding a call's sizes makes of it.

Neither changes once it is made, so threads share both.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qfuse import _native
from qfuse.errors import QfuseError
from qfuse.ir import Array, Node, Size
from qfuse.ir.sizes import evaluate
from qfuse.ops.movement import index_error
from qfuse.ops.transformer import overflow_error
from qfuse.runtime.machine import memory_limit, too_large
from qfuse.runtime.planning.arena import stack
from qfuse.runtime.planning.formulas import Formulas
from qfuse.runtime.planning.partition import Schedule
from qfuse.runtime.planning.planner import CACHE_LINE, Target, aligned_bytes, check_size
from qfuse.runtime.planning.steps import Arguments, Step, code
from qfuse.runtime.planning.views import ITEM_SIZES, Buffer, Ints, View, row_major

# The least work for a task of its own. Handing one to another core costs about a tenth of this.
TASK_CYCLES = 8_000


class Timing(NamedTuple):
    """One executed step."""

    node: Node
    kernel: str
    seconds: float
    macs: int

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def op(self) -> str:
        return self.node.op


class Program:
    """A call's slots are its workspace (the arena, then scratch), its inputs and its outputs.

    A call's sizes are the values of `symbols`, and then every dimension of every input. With
    `isolate`, each buffer is an allocation of its own, so that a sanitizer sees every access
    beyond it. With `beside_torch`, PyTorch's threads do the work if they can.
    """

    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        typical: Mapping[str, int],
        *,
        beside_torch: bool = False,
        isolate: bool = False,
    ) -> None:
        self.schedule, self.target, self.beside_torch = schedule, target, beside_torch
        self.symbols = list(typical)
        formulas = Formulas(self.symbols, [n for view in schedule.inputs for n in view.shape])
        for condition in (*schedule.choices, *schedule.assumptions):
            formulas.require(formulas.of(condition))
        isolated = list(schedule.lifetimes) if isolate else []
        slots = [view.buffer for view in (*schedule.inputs, *schedule.outputs)] + isolated
        offsets, self._arena = stack(
            {} if isolate else schedule.lifetimes, CACHE_LINE, typical, formulas
        )
        places = {buffer: (0, offset) for buffer, offset in offsets.items()}
        places |= {buffer: (slot, formulas.of(0)) for slot, buffer in enumerate(slots, 1)}
        self._bytes = formulas.fold("add", [self._arena, *(formulas.of(b.size) for b in slots)])
        self._isolated = [formulas.of(buffer.size) for buffer in isolated]
        self._outputs = [
            ([*map(formulas.of, view.shape)], np.dtype(view.dtype), _unusual_order(view))
            for view in schedule.outputs
        ]
        pairs = zip(schedule.steps, schedule.arguments, strict=True)
        self._load([_encode(*pair, places, formulas) for pair in pairs], 1 + len(slots))
        self._formulas = formulas.compile()

    def bind(self, sizes: Sequence[int]) -> "Plan | None":
        """The plan for these sizes, or `None` if the schedule does not serve them."""
        evaluated = self._formulas.evaluate(sizes)
        if evaluated is None:
            return None
        numbers = memoryview(evaluated).cast("q")
        check_size(numbers[self._bytes])
        native = self._bound(evaluated, numbers[self._arena])
        outputs = [([numbers[n] for n in shape], *rest) for shape, *rest in self._outputs]
        needed = numbers[self._bytes] - numbers[self._arena] + native.workspace_bytes
        check_size(needed)
        return Plan(self, sizes, native, outputs, [numbers[n] for n in self._isolated], needed)

    def _load(self, steps: list[Any], slots: int) -> None:
        self._native = _native.Program(steps, slots)

    def _bound(self, numbers: bytes, arena: int) -> Any:
        isa, threads = self.target.isa.name, self.target.threads
        return _native.Plan(
            self._native, numbers, arena, isa, threads, TASK_CYCLES, self.beside_torch
        )


def _encode(
    step: Step, arguments: Arguments, places: Mapping[Buffer, tuple[int, int]], formulas: Formulas
) -> tuple[Any, ...]:
    """The kernel, its arguments, the fields that formulas give, and those that point into slots."""
    layout, values, relocations = step.layout, list(arguments.values), []
    open_fields = {i: formulas.of(value) for i, value in enumerate(values) if type(value) is Size}
    for index, view in arguments.pointers:
        if view.buffer.data is None:
            slot, start = places[view.buffer]
            relocations.append((layout.offsets[index], slot))
        else:
            start = formulas.of(_native.address(view.buffer.data))
        offset = formulas.of(view.offset * ITEM_SIZES[view.dtype])
        open_fields[index] = formulas.apply("add", start, offset)
    patches = []
    for index, formula in open_fields.items():
        values[index] = formulas.constant(formula)
        if values[index] is None:
            values[index] = 0
            patches.append((layout.offsets[index], formula))
    return layout.number, layout.struct.pack(*values), patches, relocations


def _unusual_order(view: View) -> Ints | None:
    return None if view.is_dense(row_major(len(view.shape))) else view.order


class Plan:
    """`outputs` has each one's shape, dtype, and order of axes if that is not row-major."""

    def __init__(
        self,
        program: Program,
        sizes: Sequence[int],
        native: Any,
        outputs: list[tuple[Any, ...]],
        isolated: list[int],
        needed_bytes: int,
    ) -> None:
        self._program, self._sizes, self._native = program, sizes, native
        self._outputs, self._isolated, self._needed = outputs, isolated, needed_bytes
        self.workspace_bytes: int = native.workspace_bytes

    def run(
        self, inputs: Sequence[Array], workspaces: list[Array], timings: list[Timing] | None = None
    ) -> list[Array]:
        """Borrows one of `workspaces` for the call. The outputs are new arrays."""
        try:
            workspace = workspaces.pop()
        except IndexError:
            workspace = None
        try:
            if workspace is None or len(workspace) < self.workspace_bytes:
                # Growing in leaps spares slowly growing inputs fresh pages at every call.
                leap = 0 if workspace is None else min(2 * len(workspace), memory_limit() // 8)
                workspace = None  # Let the old one go first.
                workspace = aligned_bytes(max(self.workspace_bytes, leap))
            outputs = [
                np.empty(shape, dtype) if order is None else _ordered(shape, dtype, order)
                for shape, dtype, order in self._outputs
            ]
        except MemoryError:
            raise too_large(self._needed) from None
        slots = [workspace, *inputs, *outputs]
        if self._isolated:
            slots += [np.empty(size, np.uint8) for size in self._isolated]
        steps, seconds = self._program.schedule.steps, None
        if timings is not None:
            seconds = np.zeros((self._program.target.threads, len(steps), 1 + code("chain_stages")))
        failure = self._native.run(slots, seconds)
        workspaces.append(workspace)
        if failure:
            raise self._explain(failure)
        if timings is not None and seconds is not None:
            symbols = dict(zip(self._program.symbols, self._sizes, strict=False))
            timings += [
                Timing(step.node, step.variant or step.kernel, time, evaluate(step.macs, symbols))
                for pair in zip(steps, seconds.sum(0).tolist(), strict=True)
                for step, time in _shares(*pair)
            ]
        return outputs

    def _explain(self, failure: int) -> QfuseError:
        index, status = divmod(failure, code("status_count"))
        name = self._program.schedule.steps[index].node.name
        if status == code("bad_index"):
            return index_error(name)
        if status == code("overflow"):
            return overflow_error(name)
        return QfuseError(f"{name} divides an integer by zero. Check the inputs.")


def _shares(step: Step, seconds: list[float]) -> list[tuple[Step, float]]:
    """A chain's time is shared among its stages as the threads' was, unless no clock ticked."""
    total, *own = seconds
    if not step.stages:
        return [(step, total)]
    own = own if any(own) else [1.0] * len(step.stages)
    pairs = zip(step.stages, own, strict=False)
    return [(stage, total * time / sum(own)) for (_, stage), time in pairs]


def _ordered(shape: Sequence[int], dtype: Any, order: Ints) -> Array:
    array = np.empty([shape[axis] for axis in order], dtype)
    return array.transpose([order.index(axis) for axis in range(len(order))])
