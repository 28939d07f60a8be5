"""Fits the entry points' programs into one arena: first scratch, then any state, then tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from qfuse.errors import QfuseError
from qfuse.export.c import memory
from qfuse.export.c.fixed import GENEROUS_SCRATCH, specialized
from qfuse.export.c.patches import Patcher
from qfuse.export.c.program import Jump, Program
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.views import Buffer


class Layout(NamedTuple):
    """Offsets count from the start of the tensors. The rest are sizes in bytes."""

    programs: list[Program]
    offsets: list[dict[Buffer, int]]
    scratch: int
    state: int
    tensors: int

    @property
    def arena(self) -> int:
        return self.scratch + self.state + self.tensors


def lay_out(programs: Sequence[Program], state: int, max_ram: int | None, batch: int) -> Layout:
    """The fastest layout within `max_ram`: as it is, or in patches, or also with less scratch."""
    layout = _layout(programs, state, GENEROUS_SCRATCH)
    if max_ram is None or layout.arena <= max_ram:
        return layout
    patchers = [Patcher(program) for program in programs]
    least, peak = max(p.least_peak for p in patchers), max_ram - state - layout.scratch
    while peak > least:
        layout = _layout([p.within(peak) for p in patchers], state, GENEROUS_SCRATCH)
        if layout.arena <= max_ram:
            return layout
        # Packing left gaps, so ask for less than these programs hold.
        peak = min(peak, max(memory.peak(program.lifetimes) for program in layout.programs)) - 1
    smallest = [p.within(least) for p in patchers]
    layout = _layout(smallest, state, 0)
    if layout.arena > max_ram:
        hint = f" This one has a batch of {batch}, and patches need a batch of 1." * (batch > 1)
        raise QfuseError(
            f"The model does not fit max_ram={max_ram}. The least that works is "
            f"max_ram={layout.arena}. Allow that, or export for a smaller example.{hint}"
        )
    spare = (max_ram - state - layout.tensors) // memory.ALIGNMENT * memory.ALIGNMENT
    return _layout(smallest, state, min(spare, GENEROUS_SCRATCH))


def _layout(programs: Sequence[Program], state: int, scratch: int) -> Layout:
    programs = [
        program.with_code(
            [s if isinstance(s, Jump) else specialized(s, scratch) for s in program.code]
        )
        for program in programs
    ]
    offsets, sizes = zip(*(memory.pack(p.lifetimes, p.heirs) for p in programs), strict=True)
    scratch = round_up(max(1, *(program.scratch for program in programs)), memory.ALIGNMENT)
    return Layout(programs, list(offsets), scratch, state, max(sizes))
