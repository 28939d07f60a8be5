"""Places buffers in one block of memory, so that those alive at once never overlap."""

from collections.abc import Mapping, Sequence

from qfuse.ir.sizes import ceil_div, evaluate
from qfuse.runtime.planning.formulas import Formulas
from qfuse.runtime.planning.views import Buffer


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def place(
    lifetimes: Mapping[Buffer, range],
    alignment: int,
    order: Sequence[Buffer] = (),
    symbols: Mapping[str, int] | None = None,
    heirs: Mapping[Buffer, Buffer] | None = None,
) -> tuple[dict[Buffer, int], int]:
    """Offsets, and the arena's size. In `order`, or largest first, each goes as low as it can.

    A buffer's heir is no larger, gets the same offset, and is left out of `order`.
    """
    taken: list[list[tuple[int, int]]] = [[] for _ in range(_step_count(lifetimes))]
    sizes = {buffer: evaluate(buffer.size, symbols or {}) for buffer in lifetimes}
    offsets: dict[Buffer, int] = {}
    total = 0
    for buffer in order or sorted(lifetimes, key=lambda buffer: -sizes[buffer]):
        line, offset = [buffer], 0
        while heirs and line[-1] in heirs:
            line.append(heirs[line[-1]])
        needs = [
            (round_up(sizes[member], alignment), spans)
            for member in line
            for spans in taken[lifetimes[member].start : lifetimes[member].stop]
        ]
        # No offset between these two will do.
        for low, end in sorted({(a - size, b) for size, spans in needs for a, b in spans}):
            if offset <= low:
                break
            offset = max(offset, end)
        for size, spans in needs:
            spans.append((offset, offset + size))
        offsets |= dict.fromkeys(line, offset)
        total = max(total, offset + round_up(sizes[buffer], alignment))
    return offsets, total


def stack(
    lifetimes: Mapping[Buffer, range],
    alignment: int,
    typical: Mapping[str, int],
    formulas: Formulas,
) -> tuple[dict[Buffer, int], int]:
    """The formulas of the offsets and of the arena's size, which hold for any sizes.

    Buffers keep the order from low to high that `place` finds for the typical sizes. Each lies on
    top of those below it that are alive with it.
    """
    placed, _ = place(lifetimes, alignment, symbols=typical)
    tops = [formulas.of(0)] * max(_step_count(lifetimes), 1)
    offsets = {}
    for buffer in sorted(placed, key=placed.__getitem__):
        life = lifetimes[buffer]
        offsets[buffer] = formulas.fold("max", sorted(set(tops[life.start : life.stop])))
        size = formulas.of(ceil_div(buffer.size, alignment) * alignment)
        tops[life.start : life.stop] = [formulas.apply("add", offsets[buffer], size)] * len(life)
    return offsets, formulas.fold("max", sorted(set(tops)))


def _step_count(lifetimes: Mapping[Buffer, range]) -> int:
    return max((steps.stop for steps in lifetimes.values()), default=0)
