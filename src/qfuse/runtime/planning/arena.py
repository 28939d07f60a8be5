"""Places buffers in one block of memory, so that those alive at once never overlap."""

from collections.abc import Mapping, Sequence

from qfuse.runtime.planning.views import Buffer


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def place(
    lifetimes: Mapping[Buffer, range], alignment: int, order: Sequence[Buffer] = ()
) -> tuple[dict[Buffer, int], int]:
    """Offsets, and the arena's size. In `order`, or largest first, each goes as low as it can."""
    taken: list[list[tuple[int, int]]] = [
        [] for _ in range(max((steps.stop for steps in lifetimes.values()), default=0))
    ]
    offsets, total = {}, 0
    for buffer in order or sorted(lifetimes, key=lambda buffer: -buffer.size):
        size, steps, offset = round_up(buffer.size, alignment), lifetimes[buffer], 0
        neighbours = taken[steps.start : steps.stop]
        for start, end in sorted(set().union(*neighbours)):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for spans in neighbours:
            spans.append((offset, offset + size))
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total
