"""Finds the schedule that serves a call's sizes, and binds them.

One schedule, with every symbol left open, serves nearly all calls. Where it does not, as for an
empty input or a size of 1 that is broadcast, the symbols that are 0 or 1 are fixed first, and
if that does not do, all of them.
"""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from qfuse.errors import QfuseError
from qfuse.ir import Array, Dim
from qfuse.ir.sizes import evaluate, substitute
from qfuse.runtime.inputs import memory_order
from qfuse.runtime.plan import Plan, Program
from qfuse.runtime.planning.chains import chained
from qfuse.runtime.planning.partition import Partition, Schedule
from qfuse.runtime.planning.planner import Target
from qfuse.runtime.planning.views import Ints, NeedsNumbers

# A plan is quick to bind again. A schedule for fixed sizes is not.
KEPT_PLANS, KEPT_FIXED_SCHEDULES = 8, 64

MakeProgram: TypeAlias = Callable[[Schedule, Target, Mapping[str, int]], Program]


class _Tried(NamedTuple):
    """The outcome of scheduling, which is the same for all sizes that meet its `choices`."""

    choices: Sequence[Dim]
    program: Program | None


class Binder:
    """One partition's programs. `calibrated` has the sizes that the model was quantized on."""

    def __init__(
        self, partition: Partition, target: Target, calibrated: Mapping[str, int], make: MakeProgram
    ) -> None:
        self.partition, self._target = partition, target
        self._calibrated, self._make = calibrated, make
        self._tried: dict[Hashable, list[_Tried]] = {}
        self._fixed: dict[Hashable, Program] = {}

    def bind(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Plan:
        # A symbol without a value fails the check of the inputs' shapes, and is then not needed.
        values = {name: symbols.get(name, 0) for name in self.partition.symbols}
        sizes = [*values.values(), *[size for array in inputs for size in array.shape]]
        orders = tuple([memory_order(array) for array in inputs])
        if values and all(abs(value) < 2**62 for value in values.values()):
            small = {name: value for name, value in values.items() if value in (0, 1)}
            for fixed in ({}, small) if small else ({},):
                if plan := self._bind_open(orders, fixed, values, sizes):
                    return plan
        return self._bind_fixed(orders, inputs, values)

    def _bind_open(
        self,
        orders: tuple[Ints, ...],
        fixed: dict[str, int],
        values: dict[str, int],
        sizes: list[int],
    ) -> Plan | None:
        tried = self._tried.setdefault((orders, *fixed.items()), [])
        for _, program in tried:
            if program and (plan := program.bind(sizes)):
                return plan
        if not any(_meets(choices, values) for choices, _ in tried):
            with self._target.scheduling():
                if not any(_meets(choices, values) for choices, _ in tried):
                    tried.append(self._schedule_open(orders, fixed, values))
        return next(filter(None, (program.bind(sizes) for _, program in tried if program)), None)

    def _schedule_open(
        self, orders: tuple[Ints, ...], fixed: dict[str, int], values: dict[str, int]
    ) -> _Tried:
        typical = {name: max(n, self._calibrated.get(name, 1)) for name, n in values.items()}
        # Whatever is wrong with the call is raised, in numbers, once all sizes are fixed.
        with contextlib.suppress(NeedsNumbers, QfuseError, ArithmeticError):
            shapes = [substitute(value.shape, fixed) for value in self.partition.inputs]
            layouts = list(zip(shapes, orders, strict=True))
            schedule = self.partition.schedule(self._target, layouts, fixed, values, typical)
            schedule = chained(schedule, self._target, values, typical)
            return _Tried(schedule.choices, self._make(schedule, self._target, typical))
        return _Tried((), None)

    def _bind_fixed(
        self, orders: tuple[Ints, ...], inputs: Sequence[Array], values: dict[str, int]
    ) -> Plan:
        layouts = tuple(zip([array.shape for array in inputs], orders, strict=True))
        key = (layouts, *values.values())
        if not (program := self._fixed.get(key)):
            with self._target.scheduling():
                if not (program := self._fixed.get(key)):
                    schedule = self.partition.schedule(self._target, layouts, values)
                    schedule = chained(schedule, self._target, {}, {})
                    program = self._make(schedule, self._target, {})
                    remember(self._fixed, key, program, KEPT_FIXED_SCHEDULES)
        plan = program.bind([size for array in inputs for size in array.shape])
        assert plan is not None
        return plan


def _meets(conditions: Sequence[Dim], values: Mapping[str, int]) -> bool:
    try:
        return all(evaluate(condition, values) for condition in conditions)
    except ZeroDivisionError:
        return True  # No schedule would serve these.


def remember(cache: dict[Hashable, Any], key: Hashable, entry: Any, kept: int) -> None:
    """Drops the oldest entries. Each statement is atomic, which is all that threads need."""
    cache[key] = entry
    for old in list(cache)[:-kept]:
        cache.pop(old, None)
