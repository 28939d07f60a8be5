"""A progress bar for calibration, on a terminal."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


class Stages:
    """Shows one stage at a time. Without a `Progress`, it shows nothing."""

    def __init__(self, progress: Progress | None) -> None:
        self.progress = progress

    def begin(self, title: str, total: int | None = None) -> None:
        if self.progress is not None:
            for task in self.progress.task_ids:
                self.progress.remove_task(task)
            self.progress.add_task(title, total=total, count="")
            self.progress.refresh()

    def advance(self) -> None:
        if self.progress is not None:
            (task,) = self.progress.tasks
            count = f"{task.completed + 1:.0f}" + (f"/{task.total:.0f}" if task.total else "")
            self.progress.update(task.id, advance=1, count=f"batch {count}")


@contextlib.contextmanager
def stages(wanted: bool | None) -> Iterator[Stages]:
    """With `None`, the bar shows if standard error is a terminal."""
    if wanted is None:
        wanted = sys.stderr is not None and sys.stderr.isatty()
    if not wanted:
        yield Stages(None)
        return
    texts = TextColumn("{task.description}"), TextColumn("{task.fields[count]}")
    columns = SpinnerColumn(), texts[0], BarColumn(), texts[1], TimeElapsedColumn()
    console = Console(stderr=True, force_terminal=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield Stages(progress)
