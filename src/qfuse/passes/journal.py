"""What quantizing learned that the lowered graph cannot show, kept as JSON in its metadata.

Copies of a graph and saved files carry it along, so that a loaded model reports like a fresh one.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Node, QuantParams, Refusal

BINS = 64
# The form of each topic's entries: a type, a list of one form, a tuple of forms, or their dict.
_FORMS: dict[str, Any] = {
    "notes": str,
    "sizes": (str, int),
    "errors": {"output": str, "snr_db": float},
    "refusals": {"layer": str, "ops": [str], "reason": str},
    "uncalibrated": str,
    "wider_outputs": (int, int),  # An output's index, and the bytes of its floats.
    "output_ranges": (int, float, float),  # An output's index, and its extremes.
    "ranges": {"layer": str, "seen": (float, float), "chosen": (float, float), "counts": [int]},
    "trials": {"change": str, "gain_db": float, "taken": bool},
    # What got more than 8 bits, with its share of the error before and the time that it adds.
    "precision": {"layer": str, "precision": str, "error_share": float, "time_share": float},
    "factors": {"step": str, "factors": [float]},
}


def read(graph: Graph, topic: str) -> list[Any]:
    """A topic's entries. They may come from any file, so their form is checked."""
    entries = graph.metadata.get(f"qfuse.{topic}", [])
    if not _fits(entries, [_FORMS[topic]]):
        raise QfuseError(f"The model's record of {topic} is damaged. Quantize and save it again.")
    return list(entries)


def _fits(data: Any, form: Any) -> bool:
    if isinstance(form, dict):
        return isinstance(data, dict) and all(_fits(data.get(k), f) for k, f in form.items())
    if isinstance(form, list | tuple):
        if not isinstance(data, list | tuple):
            return False
        forms = form * len(data) if isinstance(form, list) else form
        return len(data) == len(forms) and all(map(_fits, data, forms))
    if not isinstance(data, form):
        return False
    return math.isfinite(data) if form is float else form is str or 0 <= data < 2**63


def _append(graph: Graph, topic: str, *entries: Any) -> None:
    # A new list, since copies of the graph share the old one.
    graph.metadata[f"qfuse.{topic}"] = [*graph.metadata.get(f"qfuse.{topic}", ()), *entries]


def note(graph: Graph, text: str) -> None:
    """A sentence for the report."""
    if text not in read(graph, "notes"):
        _append(graph, "notes", text)


def record_sizes(graph: Graph, symbols: Mapping[str, int]) -> None:
    """The free sizes of a calibration batch, at which the report counts multiply-adds."""
    graph.metadata["qfuse.sizes"] = [[name, int(size)] for name, size in symbols.items()]


def record_output_ranges(graph: Graph, ranges: Mapping[int, tuple[float, float]]) -> None:
    """The finite extremes of each float output in calibration, for exports that give integers."""
    graph.metadata["qfuse.output_ranges"] = [[index, *ends] for index, ends in ranges.items()]


def record_error(graph: Graph, output: str, snr_db: float) -> None:
    """An output's signal-to-noise ratio against the float model, within ±200 dB."""
    bounded = float(np.clip(np.nan_to_num(snr_db, nan=-200), -200, 200))
    others = [entry for entry in read(graph, "errors") if entry["output"] != output]
    graph.metadata["qfuse.errors"] = [*others, {"output": output, "snr_db": bounded}]


def record_refusals(graph: Graph, refusals: Iterable[Refusal]) -> None:
    """The fusions that the matcher saw and refused."""
    for _, nodes, reason in refusals:
        ops = [op for node in nodes for op in [s.op for s in node.sources] or [node.op]]
        entry = {"layer": nodes[0].name, "ops": ops, "reason": reason}
        if entry not in read(graph, "refusals"):
            _append(graph, "refusals", entry)


def record_uncalibrated(graph: Graph, layer: str) -> None:
    """A branch, named by its first layer, that no calibration sample took."""
    if layer not in read(graph, "uncalibrated"):
        _append(graph, "uncalibrated", layer)


def record_range(
    graph: Graph,
    layer: str,
    quant: QuantParams,
    low: float,
    high: float,
    counts: Array | None = None,
) -> None:
    """The extremes that calibration saw, their histogram in even bins, and the chosen scale."""
    merged: list[int] = []
    if counts is not None and len(counts):
        below = np.concatenate([[0], np.cumsum(counts, dtype=np.float64)])
        edges = np.linspace(0, len(counts), BINS + 1)
        shares = np.diff(np.interp(edges, np.arange(len(below)), below))
        merged = np.ceil(shares.round(6)).astype(np.int64).tolist()
    seen = np.nan_to_num(np.array([low, high], np.float32)).tolist()
    chosen = list(quant.range)
    entry = {"layer": layer, "seen": seen, "chosen": chosen, "counts": merged}
    _append(graph, "ranges", entry)


def record_factors(graph: Graph, node: Node, factors: Array) -> None:
    """Equalisation multiplied each channel of this node's output by a factor."""
    _append(graph, "factors", {"step": step_keys(graph)[node], "factors": factors.tolist()})


def record_trial(graph: Graph, change: Mapping[str, Any], gain_db: float, taken: bool) -> None:
    """A change of method that held-out samples judged."""
    text = ", ".join(f"{name}={value}" for name, value in change.items())
    _append(graph, "trials", {"change": text, "gain_db": gain_db, "taken": taken})


def record_precision(graph: Graph, layer: str, precision: str, error: float, time: float) -> None:
    """A tensor that was given "16 bits", or a layer that was left in "float"."""
    shares = {"error_share": round(error, 4), "time_share": round(time, 4)}
    _append(graph, "precision", {"layer": layer, "precision": precision, **shares})


def step_keys(graph: Graph) -> dict[Node, str]:
    """Names that a node keeps from fusion to lowering: which call of which operator ends it."""
    calls: dict[tuple[str, str], int] = {}
    keys = {}
    for node in graph.walk():
        for source in node.sources:
            calls[source] = calls.get(source, 0) + 1
            keys[node] = f"{source.module}:{source.op}:{calls[source]}"
    return keys
