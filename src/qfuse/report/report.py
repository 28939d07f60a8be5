"""The report, gathered from lowered graphs."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.console import RenderableType

from qfuse.errors import QfuseError
from qfuse.ir import Block, ChannelQuantParams, Graph, GroupQuantParams, Node, Value
from qfuse.ir.constants import distinct_constants
from qfuse.ir.quant import BLOCK
from qfuse.ir.sizes import evaluate, resolve
from qfuse.passes import journal
from qfuse.quantization.lint import Finding, lint
from qfuse.quantization.steps import activation_bits, reason, source_ops, step_name, steps
from qfuse.quantization.weights import weight_bits
from qfuse.report.comparison import Comparison
from qfuse.report.contents import Contents, Layer, Range, Trial
from qfuse.report.macs import float_extent, is_uncounted, macs
from qfuse.report.page import save_page
from qfuse.report.table import as_text, renderable
from qfuse.runtime.planning.arena import round_up

# Calibration clips rare outliers on purpose, but far fewer than this.
_MUCH_SATURATION = 0.01
_SATURATION_FINDINGS = 5


class Report(Contents):
    """The contents, with the ways to show them."""

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one page that needs no other file."""
        save_page(self, path)

    def __rich__(self) -> RenderableType:
        return renderable(self)

    def __repr__(self) -> str:
        return as_text(self)


def build_report(
    graphs: Sequence[Graph],
    comparisons: Sequence[Comparison] = (),
    notes: Sequence[str] = (),
    float_seconds: float | None = None,
) -> Report:
    """The report on a model's lowered graphs, with the measurements of those that were compared."""
    # A graph that runs for only some batches costs only its share of a batch's time.
    batches = max((comparison.batches for comparison in comparisons), default=0)
    if comparisons and not batches:
        raise QfuseError("`data` holds no batches. Pass at least one.")
    report = Report(notes=list(notes), float_seconds=float_seconds)
    if comparisons:
        report.seconds = sum(comparison.total_seconds for comparison in comparisons) / batches
    for number, graph in enumerate(graphs, 1):
        comparison = next((c for c in comparisons if c.graph is graph and c.batches), None)
        place = f"graph {number}" if len(graphs) > 1 else ""
        _add_layers(report, graph, place, comparison, batches)
        for output, snr_db in _errors(graph, comparison):
            report.errors[f"{place} {output}".strip()] = snr_db
        report.notes += _notes(graph)
        report.findings += lint(graph)
        report.trials += [
            Trial(entry["change"], entry["gain_db"], entry["taken"])
            for entry in journal.read(graph, "trials")
        ]
        report.ranges += [
            Range(entry["layer"], entry["seen"], entry["chosen"], entry["counts"])
            for entry in journal.read(graph, "ranges")
        ]
    report.findings += saturation_findings(report.layers)
    report.notes = list(dict.fromkeys(report.notes))
    report.weight_bytes, report.float_weight_bytes = _weight_bytes(graphs)
    return report


def saturation_findings(layers: Sequence[Layer]) -> list[Finding]:
    """Only the first few steps get one, since later ones mostly suffer from the same cause."""
    saturated = [(x.name, x.saturated) for x in layers if (x.saturated or 0) >= _MUCH_SATURATION]
    return [
        Finding(
            "saturated",
            name,
            f"{share:.1%} of its values lie outside the calibrated range, and are clipped.",
            "Preprocess this data as the calibration data was, or calibrate on data like it.",
        )
        for name, share in saturated[:_SATURATION_FINDINGS]
    ]


def _add_layers(
    report: Report, graph: Graph, place: str, comparison: Comparison | None, batches: int
) -> None:
    # A size that depends on the data counts as 1.
    sizes = defaultdict(lambda: 1, journal.read(graph, "sizes"))
    positions = {node: i for i, node in enumerate(steps(graph.body), len(report.layers))}
    places = dict(_places(graph.body, place))
    inputs = _step_inputs(graph.body, positions, {})
    for node in positions:
        extent = float_extent(node) if reason(node) else []
        layer = Layer(
            name=step_name(node),
            ops=source_ops(node),
            precision="float" if reason(node) else "int8",
            engine="torch" if node.op == "torch" else "native",
            reason=reason(node),
            activation_bits=activation_bits(node),
            weight_bits=weight_bits(node),
            shape=list(resolve(node.output.shape, sizes)) if node.outputs else [],
            macs=evaluate(macs(node), sizes),
            float_elements=max((evaluate(size, sizes) for size in extent), default=0),
            block=places[node],
            inputs=sorted({i for value in node.operands for i in inputs.get(value, ())}),
        )
        if comparison is not None:
            error, seconds = comparison.errors.get(node), comparison.seconds.get(node, 0.0)
            saturation = comparison.saturation.get(node)
            layer = replace(
                layer,
                snr_db=error.snr_db if error else None,
                seconds=seconds / batches,
                saturated=saturation.share if saturation else None,
            )
        report.layers.append(layer)


def _places(block: Block, place: str) -> Iterator[tuple[Node, str]]:
    """Each node with the path of blocks that leads to it."""
    for node in block.nodes:
        yield node, place
        titles = ("if true", "if false") if node.op == "if" else ("loop test", "loop body")
        for title, inner in zip(titles, node.blocks, strict=False):
            yield from _places(inner, f"{place} / {title}" if place else title)


def _step_inputs(
    block: Block, positions: dict[Node, int], makers: dict[Value, set[int]]
) -> dict[Value, set[int]]:
    """Fills in the steps that may have made each value, seen through views and blocks' edges."""
    for node in block.nodes:
        behind = [makers.get(value, set()) for value in node.operands]
        for inner in node.blocks:
            makers.update(zip(inner.params, behind[node.op == "if" :], strict=True))
            _step_inputs(inner, positions, makers)
        for index, output in enumerate(node.outputs):
            if node.blocks:
                ends = node.blocks[node.op == "while" :]
                behind = [makers.get(inner.results[index], set()) for inner in ends]
            makers[output] = {positions[node]} if node in positions else set().union(*behind)
    return makers


def _errors(graph: Graph, comparison: Comparison | None) -> Iterator[tuple[str, float]]:
    if comparison is None:
        for entry in journal.read(graph, "errors"):
            yield entry["output"], entry["snr_db"]
        return
    names = graph.signature.output_names()
    for index, energy in comparison.outputs.items():
        yield names.get(index, f"output {index}"), energy.snr_db


def _notes(graph: Graph) -> Iterator[str]:
    yield from journal.read(graph, "notes")
    for entry in journal.read(graph, "precision"):
        memory = " Its weights take four bytes each." * (entry["precision"] == "float")
        yield (
            f"Automatic precision chose {entry['precision']} for {entry['layer']}, which caused "
            f"{entry['error_share']:.0%} of the error, for an estimated "
            f"{entry['time_share']:.1%} more time.{memory}"
        )
    for node in graph.walk():
        if node.blocks:
            yield "The multiply-adds count each branch, and each loop's body, once."
        if is_uncounted(node):
            yield f"The multiply-adds leave out {node.name}: those of its operator are unknown."


def _weight_bytes(graphs: Sequence[Graph]) -> tuple[int, int]:
    """The constants' size as stored, and with float32 in place of all codes."""
    stored = wide = 0
    for value, data in distinct_constants(graphs):
        quant = value.quant
        if isinstance(quant, GroupQuantParams):
            stored += len(data) * round_up(data.shape[1], BLOCK) // 2
            stored += quant.codebooks.nbytes + quant.selectors.nbytes
        else:
            stored += data.nbytes
        stored += quant.scales.nbytes if isinstance(quant, ChannelQuantParams) else 0
        wide += data.nbytes * (4 if quant else 1)
    return stored, wide
