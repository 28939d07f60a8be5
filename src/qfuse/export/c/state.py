"""Where exported C keeps a model's state between calls."""

from collections.abc import Sequence
from typing import NamedTuple

from qfuse.errors import QfuseError
from qfuse.export.c.memory import ALIGNMENT
from qfuse.ir import Array, Graph
from qfuse.ir.sizes import symbols_in
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.stream import initial_state


class StateSlot(NamedTuple):
    """A call reads the slot at `offset` in the arena, and writes its next value at `next_offset`.

    That is copied back only if the call succeeds.
    """

    initial: Array
    offset: int
    next_offset: int


def refuse_growing_state(graph: Graph) -> None:
    decided = symbols_in(tuple(param.shape for param in graph.inputs))
    for slot, (param, result) in zip(graph.state, graph.carried, strict=True):
        if param.shape != result.shape and not symbols_in(param.shape) <= decided:
            raise QfuseError(
                f"Cannot export to C: the state {slot.name!r} changes its size from call to call. "
                "Give it one size from the start, such as a window of zeros."
            )


def lay_out_state(graph: Graph, inputs: Sequence[Array], start: int) -> tuple[list[StateSlot], int]:
    """The slots from `start` on, and the offset at which they end."""
    slots = []
    for initial in initial_state(graph, inputs):
        size = round_up(initial.nbytes, ALIGNMENT)
        slots.append(StateSlot(initial, start, start + size))
        start += 2 * size
    return slots, start
