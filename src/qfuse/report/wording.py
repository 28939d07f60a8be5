"""Figures in words, alike in the table and on the page."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from qfuse.report.comparison import LIMIT_DB
from qfuse.report.contents import Contents, Layer

# The columns that are aligned to the right.
NUMBERS = ("multiply-adds", "SNR", "saturated", "time")


class Figure(NamedTuple):
    label: str
    value: str
    detail: str


def amount(number: float, unit: str = "") -> str:
    """`1.81 G`, `11.7 MB`."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".strip()


def duration(seconds: float) -> str:
    for unit, size in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def decibels(snr_db: float) -> str:
    return "exact" if snr_db >= LIMIT_DB else f"{snr_db:.1f} dB"


def share(part: float) -> str:
    """A percentage that is 100 only if nothing is left."""
    return "100%" if part == 1 else f"{min(part, 0.999):.1%}"


def summary(report: Contents) -> list[Figure]:
    """The headline figures that are known."""
    layers = report.layers
    counts = Counter(
        "in PyTorch" if x.engine == "torch" else f"native {x.precision}" for x in layers
    )
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common()) or "nothing runs"
    whole = f"of {amount(report.macs)} multiply-adds" if report.macs else "of the work"
    if wide := sum(layer.macs for layer in layers if layer.activation_bits == 16):
        whole += f", {share(wide / report.macs)} on 16-bit activations"
    if narrow := sum(layer.macs for layer in layers if layer.weight_bits == 4):
        whole += f", {share(narrow / report.macs)} with 4-bit weights"
    figures = [
        Figure("In int8", share(report.int8_mac_share), whole),
        Figure("Steps", str(len(layers)), kinds),
    ]
    if report.float_weight_bytes:
        part = report.weight_bytes / report.float_weight_bytes
        detail = f"{part:.0%} of {amount(report.float_weight_bytes, 'B')} in float"
        figures.append(Figure("Weights", amount(report.weight_bytes, "B"), detail))
    if report.seconds:
        detail = "a batch"
        if report.float_seconds:
            ratio = report.float_seconds / report.seconds
            detail += f", {ratio:.1f}× the speed of float's {duration(report.float_seconds)}"
        figures.append(Figure("Time", duration(report.seconds), detail))
    if report.errors:
        worst = min(report.errors, key=report.errors.__getitem__)
        detail = f"of {worst} against float"
        if len(report.errors) > 1:
            detail += f", the lowest of {len(report.errors)}"
        figures.append(Figure("Signal to noise", decibels(report.errors[worst]), detail))
    return figures


def columns(layers: Sequence[Layer]) -> dict[str, list[str]]:
    """The table's cells by heading, less the columns that would be empty."""
    rows = [_cells(layer) for layer in layers]
    table = {heading: [row[heading] for row in rows] for heading in (rows[0] if rows else ())}
    return {heading: cells for heading, cells in table.items() if any(cells)}


def trials(report: Contents) -> list[str]:
    """A sentence for each accuracy method that calibration tried."""
    return [
        f"{trial.change} changed the held-out SNR by {trial.gain_db:+.1f} dB, and was "
        f"{'taken' if trial.taken else 'not taken'}."
        for trial in report.trials
    ]


def _saturated(part: float | None) -> str:
    return "" if not part else "<0.01%" if part < 1e-4 else f"{part:.2%}"


def _cells(layer: Layer) -> dict[str, str]:
    return {
        "block": layer.block,
        "layer": layer.name,
        "operators": "+".join(layer.ops),
        "precision": layer.precision,
        "weights": "4 bits" if layer.weight_bits == 4 else "",
        "activations": "16 bits" if layer.activation_bits == 16 else "",
        "engine": layer.engine,
        "output": "×".join(map(str, layer.shape)),
        "multiply-adds": amount(layer.macs) if layer.macs else "",
        "SNR": "" if layer.snr_db is None else decibels(layer.snr_db),
        "saturated": _saturated(layer.saturated),
        "time": duration(layer.seconds) if layer.seconds else "",
        "why not int8": layer.reason or "",
    }
