"""Observes one graph batch by batch, then judges the accuracy methods and converts it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Node, Value
from qfuse.passes import journal
from qfuse.passes.kinds import channel_axis
from qfuse.quantization import place
from qfuse.quantization.accuracy.attention import AttentionSearch
from qfuse.quantization.accuracy.caches import compact_caches
from qfuse.quantization.accuracy.conditioning import condition_inputs
from qfuse.quantization.accuracy.converter import Candidate, Converter
from qfuse.quantization.accuracy.evaluator import Evaluator
from qfuse.quantization.accuracy.search import Search
from qfuse.quantization.calibration import ranges
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece, Sample
from qfuse.quantization.calibration.statistics import Key, Statistics
from qfuse.recipe import Rule


@dataclass(frozen=True)
class Conversion:
    """`snrs_db` has each output's signal-to-noise ratio, and `notes` the methods chosen."""

    qdq: Graph
    snrs_db: list[float]
    notes: dict[str, Any]
    _candidate: Candidate
    _evaluator: Callable[[], Evaluator]

    @property
    def layers(self) -> list[Node]:
        """The fused nodes that run in int8, those with weights first."""
        graph = self._candidate.graph
        placement = place(graph, self._candidate.recipe)
        others = [node for node in graph.walk() if node in placement.integer]
        return list(dict.fromkeys([*placement.modes, *others]))

    def error(self, rules: Sequence[Rule]) -> float:
        """The outputs' relative squared error, were further rules to keep layers in float."""
        recipe = replace(self._candidate.recipe, rules=[*self._candidate.recipe.rules, *rules])
        return self._evaluator().score(self._candidate.qdq(recipe)).total


class Calibrator:
    """`graph` is the fused graph with its observers, and `count` the batches it has seen."""

    def __init__(self, plan: CalibrationPlan, *, threads: int | None = None) -> None:
        self.plan, self._threads = plan, threads
        fused, recipe = plan.graph, plan.recipe
        self._stream = Statistics(fused, self.plan.axes, threads)
        self._sample = Sample(fused, self._stream.run, recipe.samples, recipe.seed)
        self.graph = self._stream.graph
        self.count = 0

    @property
    def must_run(self) -> bool:
        """Whether each batch needs `run`. If not, `add` serves where nobody wants the result."""
        return True

    def add(self, arrays: Sequence[Array], outputs: Sequence[Array] | None = None) -> None:
        """Offers one batch to the sample, with its float result if that is known."""
        self._sample.add(arrays, outputs)
        self.count += 1

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Observes one batch, given as flat inputs, and returns the float result."""
        outputs = self._stream.observe(arrays)
        self.add(arrays, outputs)
        return outputs

    def convert(self, progress: Callable[[str], None] = lambda stage: None) -> Conversion:
        """May be called again after more batches."""
        threads, (fitted, held_out) = self._threads, self._pieces()
        plan, everything = condition_inputs(self.plan, self._stream.observers)
        progress("Measuring the layers' inputs")
        # The ranges before residuals are for exporters, and play no part in the trials.
        axes: dict[Key, int | None] = {k: a for k, a in plan.axes.items() if isinstance(k, Value)}
        fit = Statistics(plan.graph, axes, threads, plan.moments())
        fit.gather(fitted)
        converter = Converter(plan, fit, fitted, threads)
        evaluator = Evaluator(plan.graph, held_out or fitted, threads)
        search = Search(converter, evaluator, everything, progress)
        methods = search.choose() if held_out else search.start()
        progress("Quantizing")
        candidate = converter.candidate(methods, everything, everything)
        upgrades, cycles = search.allocate(candidate)
        error = search.score(candidate).total or 1
        candidate = candidate.upgraded([upgrade.source for upgrade in upgrades])
        candidate = search.refit(candidate, methods) if held_out else candidate
        _record(candidate, converter)
        qdq = candidate.qdq()
        score = AttentionSearch(search).apply(qdq, search.score(candidate), bool(held_out))
        for trial in search.log:
            journal.record_trial(qdq, **trial)
        for source, caused, added in upgrades:
            precision = "float" if isinstance(source, Node) else "16 bits"
            share = min(float(caused.sum()) / error, 1.0)
            journal.record_precision(qdq, source.name, precision, share, added / cycles)
        notes = asdict(methods) | {"trials": search.log, "judged": sum(p.size for p in held_out)}
        qdq.metadata["qfuse.methods"] = notes
        snrs_db = evaluator.snrs_db(score)
        return Conversion(qdq, snrs_db, notes, candidate, lambda: evaluator)

    def compact_caches(self, qdq: Graph) -> None:
        """The last change to a converted graph, if it is a decoder's."""
        fitted, held_out = self._pieces()
        compact_caches(self.plan, qdq, held_out + fitted, self._threads)

    def _pieces(self) -> tuple[list[Piece], list[Piece]]:
        fitted, held_out = self._sample.split()
        if not fitted:
            raise QfuseError("Calibration saw no samples. Run the model on some before converting.")
        return fitted, held_out


def _record(candidate: Candidate, converter: Converter) -> None:
    """Keeps the ranges, their histograms and the factors of equalisation for the report."""
    shown = {value: o for seen in candidate.ranges.values() for value, o in seen.items()}
    converter.count(candidate, shown, pieces=4)
    for group, seen in candidate.ranges.items():
        quant, observers = candidate.quants[group.values[0]], list(seen.values())
        low, high = ranges.extremes(observers)
        centres, counts = ranges.histogram(observers)
        even = None
        if len(counts) and high > low:
            even = np.histogram(centres, journal.BINS, (low, high), weights=counts)[0]
        journal.record_range(candidate.graph, group.name, quant, low, high, even)
    keys = journal.step_keys(candidate.graph)
    for channels, factors in candidate.equalized.items():
        for value, layout in channels.values.items():
            node = candidate.mapped(value).producer
            if (
                node in keys
                and not node.operator.is_view
                and layout == (channel_axis(node, value), 1)
            ):
                journal.record_factors(candidate.graph, node, factors)
