"""A schedule at fixed addresses, ready to run. Plans never change, so threads share them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qfuse import _native
from qfuse.errors import QfuseError
from qfuse.ir import Array, Node
from qfuse.ops.movement import index_error
from qfuse.runtime.machine import too_large
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.planner import CACHE_LINE, Target, aligned_bytes, check_size
from qfuse.runtime.planning.steps import LAYOUTS, code
from qfuse.runtime.planning.stretch import Schedule
from qfuse.runtime.planning.views import ITEM_SIZES, Buffer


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


class Plan:
    """A call's slots are its workspace (scratch, then the arena), its inputs and its outputs.

    With `isolate`, each buffer is an allocation of its own instead, so that a sanitizer sees
    every access beyond it. With `beside_torch`, PyTorch's threads do the work if they can.
    """

    make_program: Any = _native.Program

    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        *,
        beside_torch: bool = False,
        isolate: bool = False,
    ) -> None:
        self.steps = schedule.steps
        self._outputs = [
            (view.shape, np.dtype(view.dtype), None if view.is_dense(_axes(view)) else view.order)
            for view in schedule.outputs
        ]
        self._isolated = list(schedule.lifetimes) if isolate else []
        slots = [view.buffer for view in (*schedule.inputs, *schedule.outputs)] + self._isolated
        threads = min(target.threads, max((step.tasks for step in self.steps), default=1))
        scratch = round_up(schedule.scratch, CACHE_LINE)
        offsets, arena = ({}, 0) if isolate else schedule.arena(CACHE_LINE)
        self.workspace_bytes = threads * scratch + arena
        self._bytes = self.workspace_bytes + sum(buffer.size for buffer in slots)
        check_size(self._bytes)
        places = {buffer: (0, threads * scratch + offset) for buffer, offset in offsets.items()}
        places |= {buffer: (slot, 0) for slot, buffer in enumerate(slots, 1)}
        self._program = self.make_program(
            target.isa.name,
            self._encode(schedule, places),
            1 + len(slots),
            scratch,
            threads,
            beside_torch,
        )

    def _encode(self, schedule: Schedule, places: dict[Buffer, tuple[int, int]]) -> list[Any]:
        encoded = []
        for step, (values, pointers) in zip(schedule.steps, schedule.arguments, strict=True):
            layout, values, relocations = LAYOUTS[step.kernel], list(values), []
            for index, view in pointers:
                if view.buffer.data is None:
                    slot, start = places[view.buffer]
                    relocations.append((layout.offsets[index], slot))
                else:
                    start = _native.address(view.buffer.data)
                values[index] = start + view.offset * ITEM_SIZES[view.dtype]
            if step.tasks >= 2**31:
                raise too_large(self._bytes)
            kernel = _native.CONSTANTS[f"KERNEL_{step.kernel}"]
            encoded.append((kernel, step.tasks, layout.pack(*values), relocations))
        return encoded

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
                workspace = None  # Let the old one go first.
                workspace = aligned_bytes(self.workspace_bytes)
            outputs = [
                np.empty(shape, dtype) if order is None else _ordered(shape, dtype, order)
                for shape, dtype, order in self._outputs
            ]
        except MemoryError:
            raise too_large(self._bytes) from None
        slots = [workspace, *inputs, *outputs]
        if self._isolated:
            slots += [np.empty(buffer.size, np.uint8) for buffer in self._isolated]
        seconds = None if timings is None else np.zeros(len(self.steps))
        failure = self._program.run(slots, seconds)
        workspaces.append(workspace)
        if failure:
            raise self._explain(failure)
        if timings is not None and seconds is not None:
            timings += [
                Timing(step.node, step.variant or step.kernel, float(time), step.macs)
                for step, time in zip(self.steps, seconds, strict=True)
            ]
        return outputs

    def _explain(self, failure: int) -> QfuseError:
        index, status = divmod(failure, code("status_count"))
        name = self.steps[index].node.name
        if status == code("bad_index"):
            return index_error(name)
        return QfuseError(f"{name} divides an integer by zero. Check the inputs.")


def _axes(view: Any) -> tuple[int, ...]:
    return tuple(range(len(view.shape)))


def _ordered(shape: tuple[int, ...], dtype: Any, order: tuple[int, ...]) -> Array:
    array = np.empty([shape[axis] for axis in order], dtype)
    return array.transpose([order.index(axis) for axis in range(len(order))])
