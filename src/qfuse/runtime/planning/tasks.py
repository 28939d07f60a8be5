"""Cuts a step's work into tasks. Costs are rough counts of cycles."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from qfuse import _native
from qfuse.ops.registry import require
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.steps import Fields
from qfuse.runtime.planning.views import Ints, View

# Handing a task to another core costs about a tenth of this.
TASK_CYCLES = 8_000
# Small tasks let a quick thread take over from one that is slowed.
TASKS_PER_THREAD = 32
_SHORT_ROW = 8


class Grid(NamedTuple):
    """Rows by columns, cut into blocks. Threads own neighbouring rows, or with `columns_first`
    neighbouring columns."""

    rows: int
    columns: int
    row_block: int
    column_block: int
    columns_first: bool = False

    @property
    def tasks(self) -> int:
        return pieces(self.rows, self.row_block) * pieces(self.columns, self.column_block)

    @property
    def fields(self) -> Fields:
        return self._asdict()


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def wanted_tasks(cycles: float, threads: int) -> int:
    """One, or a multiple of the threads where the work is enough for that."""
    tasks = min(int(cycles / TASK_CYCLES), threads * TASKS_PER_THREAD) if threads > 1 else 1
    return max(1, tasks if tasks < threads else tasks // threads * threads)


def block_size(size: int, parts: int, multiple: int = 1) -> int:
    """The size of block that cuts `size` into at most `parts`."""
    return round_up(pieces(size, max(parts, 1)), multiple)


def split(rows: int, columns: int, tasks: int, multiple: int = 64) -> Grid:
    """Cuts the rows and, if they are too few, the columns at a `multiple`."""
    across = pieces(tasks, rows) if rows < tasks else 1
    return Grid(rows, columns, block_size(rows, tasks), block_size(columns, across, multiple))


def walk(views: Sequence[View | None], cycles: float, threads: int) -> tuple[Fields, int]:
    """How to visit an output and operands of its shape, at `cycles` an element, and the tasks."""
    output = views[0]
    assert output is not None
    absent = (0,) * len(output.shape)
    strides = [absent if view is None else view.strides for view in views]
    strides += [absent] * (4 - len(views))
    return _walk(output.shape, tuple(strides), wanted_tasks(output.elements * cycles, threads))


@functools.lru_cache(maxsize=1024)
def _walk(shape: Ints, strides: tuple[Ints, ...], tasks: int) -> tuple[Fields, int]:
    axes: list[tuple[int, Ints]] = []  # Sizes and strides, the innermost first.
    for size, steps in sorted(
        zip(shape, zip(*strides, strict=True), strict=True), key=_output_step
    ):
        if axes and steps == tuple(step * axes[-1][0] for step in axes[-1][1]):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, steps))
    axes = axes or [(1, (1, 1, 1, 1))]
    require(len(axes) <= _native.CONSTANTS["RANK"], "it has too many axes that do not merge")
    rows = 1
    for size, _ in axes[1:]:
        rows *= size
    if len(axes) > 1 and axes[0][0] < _SHORT_ROW < axes[1][0]:
        # As with an image's three colours: run along the pixels, in blocks that stay in cache.
        axes[0], axes[1] = axes[1], axes[0]
        short, columns = axes[1][0], axes[0][0]
        rows = rows * short // columns
        across = pieces(tasks * short, rows)
        down = pieces(tasks, across)
        grid = Grid(
            rows, columns, block_size(rows, down, short), min(block_size(columns, across, 64), 4096)
        )
    else:
        grid = split(rows, axes[0][0], tasks)
    fields = {
        "grid": grid.fields,
        "rank": len(axes),
        "shape": [size for size, _ in axes],
        "strides": [step for _, steps in axes for step in steps],
    }
    return fields, grid.tasks


def _output_step(axis: tuple[int, Ints]) -> int:
    return abs(axis[1][0])
