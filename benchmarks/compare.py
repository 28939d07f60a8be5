"""Measures qfuse and its peers on one network, and prints the result."""

from functools import partial
from typing import Any

import numpy as np
from rich.table import Table

from benchmarks.case import Case
from benchmarks.data import Array
from benchmarks.runners import FLOAT, QFUSE, Quantizer, open_float, peers
from benchmarks.timing import median_latencies

Row = dict[str, Any]

MIN_AGREEMENT = 0.9
COLUMNS = {
    "latency_ms": ("ms", "{:.2f}"),
    "hard_ms": ("hard input", "{:.2f}"),
    "agreement": ("agrees", "{:.1%}"),
    "snr_db": ("SNR dB", "{:.1f}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "quantize_seconds": ("quantize s", "{:.1f}"),
    "file_mb": ("file MB", "{:.1f}"),
}


def snr_db(expected: Array, actual: Array) -> float:
    """The float logits' energy about each sample's mean over the error's, pooled over samples."""
    expected, actual = (a.reshape(len(a), -1).astype(np.float64) for a in (expected, actual))
    signal = np.square(expected - expected.mean(axis=1, keepdims=True)).sum()
    return float(10 * np.log10(signal / np.square(actual - expected).sum()))


def quality(case: Case, outputs: Array) -> Row:
    """How close `outputs`, on the evaluation samples, are to the float model's and the labels."""
    row = {}
    if outputs is not case.float_outputs:
        row["snr_db"] = snr_db(case.float_outputs, outputs)
    if case.network.judged:
        row["agreement"] = float(np.mean(outputs.argmax(1) == case.float_outputs.argmax(1)))
        if case.labels is not None:
            row["accuracy"] = float(np.mean(outputs.argmax(1) == case.labels))
    return row


def prepare(case: Case, runner: Quantizer, threads: int, fresh: bool) -> Row:
    """Everything about a runner but its latency."""
    row = runner.ensure(case, 1, fresh)
    row["file_mb"] = row.pop("file_bytes") / 1e6
    return row | quality(case, runner.outputs(case, threads))


def compare(
    case: Case, ours: Row, *, batch: int, threads: int, turns: int, fresh: bool, everyone: bool
) -> Row:
    """Times qfuse beside the peers that agree with the float model, or beside `everyone`."""
    rows = {QFUSE.name: ours}
    timed: list[Quantizer] = [QFUSE]
    rivals = []
    for peer in peers(case.network):
        rows[peer.name] = prepare(case, peer, threads, fresh)
        agrees = rows[peer.name].get("agreement", 1.0) >= MIN_AGREEMENT
        if agrees:
            rivals.append(peer.name)
        if agrees or everyone:
            peer.ensure(case, batch)
            timed.append(peer)
    runs = {runner.name: runner.open(runner.folder(case, batch), threads) for runner in timed}
    if everyone:
        runs[FLOAT] = open_float(case, threads)
        weights = sum(tensor.nbytes for tensor in case.model.state_dict().values())
        rows[FLOAT] = quality(case, case.float_outputs) | {"file_mb": weights / 1e6}
    example = case.example(batch)
    calls = {name: partial(run, example) for name, run in runs.items()}
    calls["hard"] = partial(runs[QFUSE.name], case.hard_example(batch))
    latencies = median_latencies(calls, turns)
    ours["hard_ms"] = latencies.pop("hard") * 1e3
    for name, latency in latencies.items():
        rows[name]["latency_ms"] = latency * 1e3
    fastest = min(rivals, key=lambda name: rows[name]["latency_ms"], default=None)
    return {
        "model": case.name,
        "title": case.network.title,
        "batch": batch,
        "threads": threads,
        "samples": len(case.float_outputs),
        "runners": rows,
        "fastest_peer": fastest,
        "speed_ratio": rows[fastest]["latency_ms"] / ours["latency_ms"] if fastest else None,
    }


def table(result: Row) -> Table:
    caption = f"No peer agrees with the float model on {MIN_AGREEMENT:.0%} of the samples"
    if result["fastest_peer"]:
        caption = "{fastest_peer} over qfuse: {speed_ratio:.2f}".format_map(result)
    title = "{title}: batch {batch}, {threads} threads, {samples} samples".format_map(result)
    return grid(title, result["runners"], caption)


def grid(title: str, rows: dict[str, Row], caption: str | None = None) -> Table:
    columns = {
        key: column for key, column in COLUMNS.items() if any(key in r for r in rows.values())
    }
    result = Table("runner", title=title, caption=caption, box=None, caption_style="bold")
    for heading, _ in columns.values():
        result.add_column(heading, justify="right")
    for name, row in rows.items():
        cells = [form.format(row[key]) if key in row else "" for key, (_, form) in columns.items()]
        result.add_row(name, *cells)
    return result
