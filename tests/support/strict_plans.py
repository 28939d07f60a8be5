"""Plans that give a stray access nowhere to hide, and that can run in another process."""

import dataclasses

import numpy as np

from qfuse import _native
from qfuse.runtime.executor import Executor
from qfuse.runtime.plan import Plan
from qfuse.runtime.planning.views import Buffer

# As floats NaN, so that a result which depends on memory that nothing wrote is wrong.
POISON = 0xFF


def native_execute(isa, steps, slots, scratch, threads):
    """Runs encoded steps on `slots`, which are arrays of bytes, and gives the status."""
    return _native.Program(isa, steps, len(slots), scratch, threads, False).run(slots, None)


def _bytes(array):
    return array.ravel(order="K").view(np.uint8)


def _with_constants_as_inputs(schedule):
    views = [view for step in schedule.arguments for _, view in step.pointers]
    constants = {view.buffer: view for view in views if view.buffer.data is not None}
    value_map = {buffer: Buffer(buffer.size) for buffer in constants}

    def moved(view):
        return view._replace(buffer=value_map.get(view.buffer, view.buffer))

    arguments = [
        step._replace(pointers=[(index, moved(view)) for index, view in step.pointers])
        for step in schedule.arguments
    ]
    inputs = [*schedule.inputs, *map(moved, constants.values())]
    arrays = [buffer.data for buffer in constants]
    return dataclasses.replace(schedule, arguments=arguments, inputs=inputs), arrays


class StrictProgram:
    """Runs on copies of exactly the slots' sizes. The inputs must come back unchanged."""

    def __init__(self, execute, input_count, exact_scratch, isa, steps, _, scratch, threads, __):
        self.execute, self.isa, self.steps = execute, isa, steps
        self.inputs, self.exact = range(1, 1 + input_count), exact_scratch is not None
        # Only the last thread's scratch ends where its allocation does.
        self.scratch, self.threads = (exact_scratch, 1) if self.exact else (scratch, threads)

    def run(self, slots, seconds):
        slots = [_bytes(slot) for slot in slots]
        if self.exact:
            slots[0] = np.empty(self.scratch, np.uint8)
        copies = [
            slot.copy() if index in self.inputs else np.full_like(slot, POISON)
            for index, slot in enumerate(slots)
        ]
        status = self.execute(self.isa, self.steps, copies, self.scratch, self.threads)
        for index, (slot, copy) in enumerate(zip(slots, copies, strict=True)):
            if index in self.inputs:
                assert slot.tobytes() == copy.tobytes(), "A kernel wrote to what it may only read."
            else:
                slot[:] = copy
        return status


def strict_executor(graph, execute=native_execute, **options):
    """Its weights are allocations of their own too, and with `isolate` so is its scratch."""

    class StrictPlan(Plan):
        def __init__(self, schedule, target, *, isolate, **rest):
            schedule, self.constants = _with_constants_as_inputs(schedule)
            scratch = -(-schedule.scratch // 4) * 4 if isolate else None
            known = (execute, len(schedule.inputs), scratch)
            self.make_program = lambda *program: StrictProgram(*known, *program)
            super().__init__(schedule, target, isolate=isolate, **rest)

        def run(self, inputs, *rest):
            return super().run([*inputs, *self.constants], *rest)

    executor = Executor(graph, **options)
    executor.plan_type = StrictPlan
    return executor
