"""Plans that give a stray access nowhere to hide, and that can run in another process."""

import dataclasses

import numpy as np

from qfuse import _native
from qfuse.runtime import plan
from qfuse.runtime.executor import Executor
from qfuse.runtime.planning.views import Buffer

# As floats NaN, so that a result which depends on memory that nothing wrote is wrong.
POISON = 0xFF


def native_execute(isa, steps, slots, threads, task_cycles):
    """Runs encoded steps on `slots`, arrays of bytes of which the first is the arena."""
    program = _native.Program([(*step[:2], [], step[2]) for step in steps], len(slots))
    bound = _native.Plan(program, b"", len(slots[0]), isa, threads, task_cycles, False)
    return bound.run([np.full(bound.workspace_bytes, POISON, np.uint8), *slots[1:]], None)


def _bytes(array):
    return array.ravel(order="K").view(np.uint8)


def _with_constants_as_inputs(schedule):
    views = [view for step in schedule.arguments for _, view in step.pointers]
    constants = {view.buffer: view for view in views if view.buffer.data is not None}
    copies = {buffer: Buffer(buffer.size) for buffer in constants}

    def moved(view):
        return view._replace(buffer=copies.get(view.buffer, view.buffer))

    arguments = [
        step._replace(pointers=[(index, moved(view)) for index, view in step.pointers])
        for step in schedule.arguments
    ]
    inputs = [*schedule.inputs, *(moved(view)._replace(shape=()) for view in constants.values())]
    arrays = [buffer.data for buffer in constants]
    return dataclasses.replace(schedule, arguments=arguments, inputs=inputs), arrays


class StrictPlan:
    """Runs on copies of exactly the slots' sizes. The inputs must come back unchanged."""

    def __init__(self, program, numbers, arena):
        self.program, self.workspace_bytes, self.steps = program, arena, []
        for kernel, arguments, patches, relocations in program.encoded:
            filled = bytearray(arguments)
            for field, number in patches:
                filled[field : field + 8] = numbers[8 * number : 8 * number + 8]
            self.steps.append((kernel, bytes(filled), relocations))

    def run(self, slots, seconds):
        program, target = self.program, self.program.target
        inputs = range(1, 1 + len(program.schedule.inputs))
        given = inputs.stop - len(program.constants)
        arena = slots[0][: self.workspace_bytes]
        slots = [*map(_bytes, [arena, *slots[1:given], *program.constants, *slots[given:]])]
        copies = [
            slot.copy() if index in inputs else np.full_like(slot, POISON)
            for index, slot in enumerate(slots)
        ]
        status = program.execute(
            target.isa.name, self.steps, copies, target.threads, plan.TASK_CYCLES
        )
        for index, (slot, copy) in enumerate(zip(slots, copies, strict=True)):
            if index in inputs:
                assert slot.tobytes() == copy.tobytes(), "A kernel wrote to what it may only read."
            else:
                slot[:] = copy
        return status


def strict_executor(graph, execute=native_execute, **options):
    """Its weights are allocations of their own too, and nothing follows its scratch."""

    class StrictProgram(plan.Program):
        def __init__(self, schedule, *args, **kwargs):
            schedule, self.constants = _with_constants_as_inputs(schedule)
            self.execute = execute
            super().__init__(schedule, *args, **kwargs)

        def _load(self, steps, slots):
            self.encoded = steps

        def _bound(self, numbers, arena):
            return StrictPlan(self, numbers, arena)

    class StrictExecutor(Executor):
        program_type = StrictProgram

    return StrictExecutor(graph, **options)
