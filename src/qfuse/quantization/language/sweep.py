"""Runs a model on its calibration tokens, and quantizes each layer on the way.

Each layer is rounded for the quantized model's input. If any has 4 bits, each is also fitted to the
float model's result, so it makes up for what it can predict of the error before it. Only one
input's statistics exist at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from qfuse.ir import Array, GroupQuantParams, Node, Value, constant
from qfuse.ops import build
from qfuse.quantization.accuracy.converter import Candidate
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece
from qfuse.quantization.language.fitting import Fitter
from qfuse.quantization.language.statistics import InputStatistics, Rows
from qfuse.quantization.language.tokens import real_tokens, rows_of
from qfuse.quantization.weights import quantize_weight, weight_group
from qfuse.spill import Spill, forget_spilled

# Statistics take in about so many tokens at once.
ROWS = 1024


class Sweep:
    """`exact` also runs the `held_out` pieces, which come first and which nothing is fitted to."""

    def __init__(
        self,
        plan: CalibrationPlan,
        groups: dict[Node, int | None],
        pieces: Sequence[Piece],
        held_out: Sequence[Piece],
        threads: int | None,
    ) -> None:
        self.plan, self.groups, self.pieces = plan, groups, pieces
        self._held, self._follows = len(held_out), any(groups.values())
        self._copies: dict[Value, Value] = {}
        self._graph = plan.graph.copy(self._copies)
        fitted, held = ([piece.arrays for piece in part] for part in (pieces, held_out))
        followed = held + fitted if self._follows else held
        self.exact = Lockstep(plan.graph, followed, threads, spills=True)
        self._rounded = Lockstep(self._graph, fitted, threads, spills=True)
        self._spill = Spill()
        self._codebooks: Array | None = None
        value_map: dict[Value, Value] = {}
        graph = plan.graph.copy(value_map)
        self._candidate = Candidate(graph, plan.recipe, plan.placement, value_map, {})

    def run(self, progress: Callable[[str], None]) -> Candidate:
        """Leaves `exact` before the last layer."""
        plan, candidate = self.plan, self._candidate
        readers = defaultdict(list)
        for layer in plan.layers:
            readers[layer["x"]].append(layer)
        candidate.tied = plan.tied
        # An encoder and its decoder may look tokens up in one table.
        rounded: dict[tuple[int, int | None], Value] = {}
        for table in plan.placement.modes.keys() - {*plan.layers, *candidate.tied}:
            group = weight_group(table, plan.settings[table])
            if (key := (id(table["weight"].data), group)) not in rounded:
                rounded[key] = self._spilled(quantize_weight(table, group=group))
            candidate.weights[table] = rounded[key]
        for index, layers in enumerate(readers.values()):
            if not index % 8:
                progress(f"Quantizing layers ({100 * index // len(readers)}%)")
            self._quantize(layers)
            forget_spilled()
        self.exact.run_up_to(plan.layers[-1])
        candidate.weights |= {t: candidate.weights[layer] for t, layer in candidate.tied.items()}
        return candidate

    def _quantize(self, layers: Sequence[Node]) -> None:
        candidate, x, seen = self._candidate, layers[0]["x"], self._measure(layers)
        if not seen.usable:
            for layer in layers:
                candidate.weights[layer] = quantize_weight(layer, group=self.groups[layer])
        else:
            settings = self.plan.settings
            smooth = all(settings[layer].smooth for layer in layers)
            fitter = Fitter(layers, seen, smooth, any(self.groups[layer] for layer in layers))
            if fitter.smooth:
                candidate.smoothing[x] = fitter.gain, fitter.shift
                candidate.rotations[x] = fitter.rotation
            for layer in layers:
                fixed = layer in candidate.tied.values()
                group = self.groups[layer]
                codes, bias = fitter.fit(layer, settings[layer], group, fixed, self._codebooks)
                if isinstance(codes.quant, GroupQuantParams):
                    self._codebooks = codes.quant.codebooks
                candidate.weights[layer], candidate.biases[layer] = self._spilled(codes), bias
        self._install(layers)

    def _measure(self, layers: Sequence[Node]) -> InputStatistics:
        self.exact.run_up_to(layers[0])
        self._rounded.run_up_to(self._copy(layers[0]))
        x = layers[0]["x"]
        # A later reader's residual may not have been computed yet.
        added = [layer.operand("residual") for layer in layers]
        ready = [v for v in added if v and v in self.exact.known[0]]
        residuals = [v for v in ready if v.shape[:-1] == x.shape[:-1]]
        seen = InputStatistics(layers[0], residuals, self._follows)
        masks = [real_tokens(self.plan.graph, piece.arrays, x) for piece in self.pieces]
        values = {value: value for value in (x, *residuals)}
        rounded = _gathered(self._rounded.known, {v: self._copies[v] for v in values}, masks)
        exact = _gathered(self.exact.known[self._held :], values, masks)
        for rows in rounded:
            seen.update(rows, next(exact) if self._follows else {})
        return seen

    def _install(self, layers: Sequence[Node]) -> None:
        """Makes the layers of the quantized model compute on codes."""
        candidate, x = self._candidate, layers[0]["x"]
        factors = map(constant, candidate.smoothing.get(x, ()))
        rows = build(
            "quantize_rows", self._copies[x], *factors, rotation=candidate.rotations.get(x, 1)
        )
        self._graph.body.insert_before(self._copy(layers[0]), rows)
        for layer in layers:
            step, codes = self._copy(layer), candidate.weights[layer]
            step["x"], step["row_scale"], step["row_zero_point"] = rows.outputs
            step["weight"] = constant(np.asarray(codes.data), codes.quant)
            if layer in candidate.biases:
                step["bias"] = constant(candidate.biases[layer])

    def _copy(self, layer: Node) -> Node:
        copy = self._copies[layer.output].producer
        assert copy is not None
        return copy

    def _spilled(self, codes: Value) -> Value:
        return constant(self._spill.keep(np.asarray(codes.data)), codes.quant, codes.name)


def _gathered(
    known: Sequence[Rows], values: Mapping[Value, Value], masks: Sequence[Array | None]
) -> Iterator[Rows]:
    """The real tokens of some pieces at a time. Each of `values` stands for the one it maps to."""
    parts: list[list[Array]] = []
    for arrays, real in zip(known, masks, strict=True):
        parts.append([rows_of(arrays[value], real) for value in values.values()])
        if arrays is known[-1] or sum(len(part[0]) for part in parts) >= ROWS:
            rows = dict(zip(values, map(np.concatenate, zip(*parts, strict=True)), strict=True))
            parts.clear()
            forget_spilled()
            yield rows
