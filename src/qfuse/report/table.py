"""The report as a table for a terminal."""

import io

from rich import box
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from qfuse.report.contents import Contents
from qfuse.report.wording import NUMBERS, columns, summary, trials


def renderable(report: Contents) -> RenderableType:
    cells = columns(report.layers)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in cells:
        justify: JustifyMethod = "right" if heading in NUMBERS else "left"
        table.add_column(heading, justify=justify, overflow="fold")
    for layer, *row in zip(report.layers, *cells.values(), strict=True):
        style = "red" if layer.engine == "torch" else "yellow" if layer.reason else None
        table.add_row(*map(_plain, row), style=style)
    lines = [f"{figure.label}: {figure.value} ({figure.detail})" for figure in summary(report)]
    lines += [f"Trial: {trial}" for trial in trials(report)]
    lines += [f"Note: {note}" for note in report.notes]
    lines += [f"Lint: {finding}" for finding in report.findings]
    return Group(table, "", *map(_plain, lines))


def as_text(report: Contents) -> str:
    """Without colour, and so wide that no name is broken."""
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(report)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _plain(text: str) -> Text:
    """Names come from the model, so they are neither markup nor terminal codes."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))
