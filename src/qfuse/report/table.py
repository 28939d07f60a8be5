"""The report as a table for a terminal."""

import io

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from qfuse.report.report import Layer, Report
from qfuse.report.wording import amount, decibels, duration, summary

_NUMBERS = ("multiply-adds", "SNR", "time")


def renderable(report: Report) -> RenderableType:
    rows = [_cells(layer) for layer in report.layers]
    headings = [heading for heading in (rows[0] if rows else ()) if any(r[heading] for r in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        justify = "right" if heading in _NUMBERS else "left"
        table.add_column(heading, justify=justify, overflow="fold")  # type: ignore[arg-type]
    for layer, row in zip(report.layers, rows, strict=True):
        style = "red" if layer.engine == "torch" else "yellow" if layer.reason else None
        table.add_row(*[_plain(row[heading]) for heading in headings], style=style)
    lines = [f"{figure.label}: {figure.value} ({figure.detail})" for figure in summary(report)]
    lines += [f"Note: {note}" for note in report.notes]
    lines += [f"Lint: {finding}" for finding in report.findings]
    return Group(table, "", *map(_plain, lines))


def as_text(report: Report) -> str:
    """Without colour, and so wide that no name is broken."""
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(report)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _plain(text: str) -> Text:
    """Names come from the model, so they are neither markup nor terminal codes."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def _cells(layer: Layer) -> dict[str, str]:
    return {
        "block": layer.block,
        "layer": layer.name,
        "operators": "+".join(layer.ops),
        "precision": layer.precision,
        "engine": layer.engine,
        "multiply-adds": amount(layer.macs) if layer.macs else "",
        "SNR": "" if layer.snr_db is None else decibels(layer.snr_db),
        "time": duration(layer.seconds) if layer.seconds else "",
        "why not int8": layer.reason or "",
    }
