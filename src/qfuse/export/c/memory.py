"""Packs a program's tensors into as small an arena as a short search finds."""

import itertools
import random
from collections.abc import Mapping

from qfuse.runtime.planning.arena import place, round_up
from qfuse.runtime.planning.views import Buffer, number

ALIGNMENT = 8
_ATTEMPTS = 200


def peak(lifetimes: Mapping[Buffer, range]) -> int:
    """The bytes of the largest set of tensors that are alive at once. No arena is smaller."""
    changes = sorted(
        (step, sign * round_up(number(buffer.size), ALIGNMENT))
        for buffer, life in lifetimes.items()
        for step, sign in ((life.start, 1), (life.stop, -1))
    )
    return max(itertools.accumulate((change for _, change in changes), initial=0))


def pack(
    lifetimes: Mapping[Buffer, range], heirs: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Each tensor's offset, and the size. Those that stick out go earlier in the next attempt."""
    taken_over = set(heirs.values())
    free = (buffer for buffer in lifetimes if buffer not in taken_over)
    order, least = sorted(free, key=lambda buffer: -number(buffer.size)), peak(lifetimes)
    best = offsets, size = place(lifetimes, ALIGNMENT, order, heirs=heirs)
    rng = random.Random(0)
    for _ in range(_ATTEMPTS):
        if size == least:
            break
        for index, buffer in enumerate(list(order)):
            if offsets[buffer] + number(buffer.size) > least:
                order.insert(rng.randint(0, index), order.pop(index))
        offsets, size = place(lifetimes, ALIGNMENT, order, heirs=heirs)
        if size < best[1]:
            best = offsets, size
    return best
