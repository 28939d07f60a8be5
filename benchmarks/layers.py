"""Where a model's time goes."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from benchmarks.data import Batch


@dataclass(frozen=True)
class Step:
    name: str
    op: str
    kernel: str
    seconds: float
    macs: int


def profile(model: Any, example: Batch, repeats: int) -> list[Step]:
    """Each executed step with its median time."""
    model(**example)
    runs = [model.profile(**example) for _ in range(repeats)]
    return [
        Step(s[0].name, s[0].op, s[0].kernel, statistics.median(r.seconds for r in s), s[0].macs)
        for s in zip(*runs, strict=True)
    ]


def by_kernel(steps: list[Step]) -> list[Step]:
    """The sums for each operator and kernel, slowest first."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.op, step.kernel].append(step)
    sums = [_sum(group, *key) for key, group in groups.items()]
    return sorted(sums, key=lambda step: -step.seconds)


def table(title: str, steps: list[Step], threads: int) -> Table:
    grid = Table("step", "operator", "kernel", title=title, box=None)
    for heading in ("µs", "share", "MMAC", "GMAC/s a thread"):
        grid.add_column(heading, justify="right")
    total = _sum(steps, "", "")
    for step in [*steps, Step("total", "", "", total.seconds, total.macs)]:
        cells = [f"{step.seconds * 1e6:.1f}", f"{step.seconds / total.seconds:.1%}"]
        if step.macs and step.seconds:
            cells += [f"{step.macs / 1e6:.1f}", f"{step.macs / step.seconds / threads / 1e9:.1f}"]
        grid.add_row(step.name, step.op, step.kernel, *cells)
    return grid


def _sum(steps: list[Step], op: str, kernel: str) -> Step:
    seconds, macs = sum(step.seconds for step in steps), sum(step.macs for step in steps)
    return Step(f"{len(steps)} steps", op, kernel, seconds, macs)
