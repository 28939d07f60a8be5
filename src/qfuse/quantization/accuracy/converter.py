"""Makes the Q/DQ graph for one choice of methods, and remembers what other choices can reuse."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from qfuse.ir import Array, Graph, Node, QuantParams, Value
from qfuse.passes.equalize import Channels, folds, rescale
from qfuse.quantization import Choices, ObserverGroup, Placement, insert_qdq
from qfuse.quantization.accuracy.factors import WORTHWHILE, equalizing_factors, smoothing_factors
from qfuse.quantization.accuracy.rounding import Rounded, round_layer
from qfuse.quantization.calibration import ranges
from qfuse.quantization.calibration.observers import Observer
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece
from qfuse.quantization.calibration.statistics import Key, Statistics
from qfuse.quantization.observer_groups import share_wide_scales
from qfuse.quantization.weights import has_pair_limit, quantize_weight, weight_group
from qfuse.recipe import Recipe

Observers = Mapping[Key, Observer]
# A source of rounding error: a group of activations, or a layer's weight and per-token input.
Source = ObserverGroup | Node

SENSITIVE = "automatic precision found that rounding it costs too much accuracy"
_COUNTING = ("percentile", "mse")


@dataclass(frozen=True)
class Methods:
    """What holds wherever the recipe says "auto". The defaults are those that usually help."""

    per_token: bool = False
    smooth: bool = True
    equalize: bool = True
    bias_correction: bool = True
    error_feedback: bool = True
    range: str = "minmax"

    def resolve(self, name: str, settings: Any) -> Any:
        value = getattr(settings, name)
        return getattr(self, name) if value == "auto" else value


@dataclass
class Candidate:
    """A float graph, equalised or not, and all the numbers that quantize it.

    The numbers are kept by the original graph's values and nodes; `value_map` leads to `graph`'s.
    `wide` has the 16-bit scales of the groups that may be given them.
    `tied` has the tables that take the codes of a layer.
    """

    graph: Graph
    recipe: Recipe
    placement: Placement
    value_map: dict[Value, Value]
    equalized: dict[Channels, Array]
    quants: dict[Key, QuantParams] = field(default_factory=dict)
    reasons: dict[Key, str] = field(default_factory=dict)
    weights: dict[Node, Value] = field(default_factory=dict)
    biases: dict[Node, Array] = field(default_factory=dict)
    smoothing: dict[Value, tuple[Array, Array]] = field(default_factory=dict)
    ranges: dict[ObserverGroup, dict[Value, Observer]] = field(default_factory=dict)
    wide: dict[ObserverGroup, QuantParams] = field(default_factory=dict)
    rotations: dict[Value, int] = field(default_factory=dict)
    tied: dict[Node, Node] = field(default_factory=dict)

    @cached_property
    def factors(self) -> dict[Key, Array]:
        """What equalisation multiplies each value's channels by."""
        return dict(_by_key(self.equalized))

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for two candidates that give the same graph."""
        biases = [bias.tobytes() for bias in self.biases.values()]
        return (self.recipe.per_token, *self.weights.values(), *self.quants.values(), *biases)

    def mapped(self, key: Any) -> Any:
        return (
            self.value_map[key] if isinstance(key, Value) else self.value_map[key.output].producer
        )

    def upgraded(self, sources: Collection[Source]) -> "Candidate":
        """With 16 bits for the groups among `sources`, and float for the layers."""
        groups = [source for source in sources if isinstance(source, ObserverGroup)]
        layers = {source: SENSITIVE for source in sources if isinstance(source, Node)}
        return replace(
            self,
            quants=self.quants | {v: self.wide[group] for group in groups for v in group.values},
            weights={node: codes for node, codes in self.weights.items() if node not in layers},
            reasons=self.reasons | layers,
        )

    def qdq(self, recipe: Recipe | None = None, only: Collection[Source] | None = None) -> Graph:
        """The Q/DQ graph. Another `recipe` may keep more in float. `only` those are rounded."""
        tied = {t: self.mapped(n) for t, n in self.tied.items() if {t, n} <= self.weights.keys()}
        tables: Any = (self.quants, self.weights, self.biases, self.smoothing, self.reasons)
        tables += (self.rotations, tied)
        moved: Any = [{self.mapped(key): item for key, item in t.items()} for t in tables]
        rounded = {
            self.mapped(key)
            for source in only or ()
            for key in (source.values if isinstance(source, ObserverGroup) else [source])
        }
        return insert_qdq(self.graph, recipe or self.recipe, Choices(*moved), rounded or None)


class Converter:
    """`fit` has the statistics of `pieces`, which leave out the samples that judge."""

    def __init__(
        self, plan: CalibrationPlan, fit: Statistics, pieces: list[Piece], threads: int | None
    ) -> None:
        self.plan, self.fit, self.pieces, self.threads = plan, fit, pieces, threads
        self._rounded: dict[tuple[Any, ...], Rounded] = {}
        self._smoothing: dict[tuple[Node, ...], tuple[Array, Array] | None] = {}
        self._equalized: dict[tuple[Any, ...], tuple[Observers, dict[Channels, Array]]] = {}
        self._plain: dict[tuple[Any, ...], tuple[Array | None, Value]] = {}

    def candidate(
        self, methods: Methods, observers: Observers, for_factors: Observers
    ) -> Candidate:
        """Takes ranges from `observers`, and equalisation from `for_factors`."""
        plan, value_map = self.plan, dict[Value, Value]()
        recipe = (methods.per_token and plan.per_token) or plan.recipe
        placement = plan.placements[recipe is not plan.recipe]
        key = (methods.equalize, id(placement), id(for_factors))
        if key not in self._equalized:
            # The observers are kept too, so that no others can take their id.
            self._equalized[key] = for_factors, self._equalize(methods, placement, for_factors)
        equalized = self._equalized[key][1]
        graph = rescale(plan.graph, equalized, value_map)
        candidate = Candidate(graph, recipe, placement, value_map, equalized)
        self._smooth(candidate, methods, placement)
        for node, mode in placement.modes.items():
            self._quantize_layer(candidate, methods, node, mode == "per_token")
        for table, layer in plan.tied.items():
            own, other = (candidate.mapped(node)["weight"].data for node in (table, layer))
            bits = {weight_group(node, plan.settings[node]) for node in (table, layer)}
            ignored = layer["x"] in candidate.smoothing and placement.modes[layer] == "static"
            if own is other and len(bits) == 1 and not ignored:
                candidate.tied[table] = layer
        self._choose_ranges(candidate, methods, placement, observers)
        return candidate

    def _equalize(
        self, methods: Methods, placement: Placement, observers: Observers
    ) -> dict[Channels, Array]:
        chosen: dict[Channels, Array] = {}
        later: dict[Node, Array] = {}
        for channels, values in reversed(self.plan.channels.items()):
            settings = [self.plan.recipe.settings(node) for node in channels.writers]
            seen = {v: observers[v] for v in values if v in placement.readers}
            if not seen or not all(observer.usable for observer in seen.values()):
                continue
            if all(methods.resolve("equalize", s) for s in settings):
                factors, noise = equalizing_factors(channels, seen, self.fit.moments, later)
                if noise < WORTHWHILE or any(s.equalize is True for s in settings):
                    chosen[channels] = factors
                    later |= dict.fromkeys(channels.writers, factors)
        return chosen

    def _smooth(self, candidate: Candidate, methods: Methods, placement: Placement) -> None:
        for x, readers in self.plan.smoothable(placement).items():
            wanted = any(methods.resolve("smooth", self.plan.settings[n]) for n in readers)
            if (
                wanted
                and x not in candidate.factors
                and all(n in self.fit.moments for n in readers)
            ):
                key, moments = tuple(readers), self.fit.moments[readers[0]]
                # Outside a transformer, features are often sparse, and a few rows misjudge them.
                static = self.plan.placement.modes[readers[0]] == "static"
                if static and moments.count < moments.mean.size:
                    continue
                if key not in self._smoothing:
                    self._smoothing[key] = smoothing_factors(readers, moments)
                if factors := self._smoothing[key]:
                    candidate.smoothing[x] = factors

    def _quantize_layer(
        self, candidate: Candidate, methods: Methods, node: Node, rows: bool
    ) -> None:
        mapped, settings = candidate.mapped(node), self.plan.settings[node]
        group = weight_group(node, settings)
        if node not in self.fit.moments:
            candidate.weights[node] = self._unfitted(mapped, group)
            return
        corrected = methods.resolve("bias_correction", settings)
        shared = node in self.plan.shared
        feedback = methods.resolve("error_feedback", settings) and not shared
        x = node.operands[0]
        equalized, smoothing = (
            candidate.factors.get(x),
            candidate.smoothing.get(x) if rows else None,
        )
        factors = (equalized, candidate.factors.get(node.output), *(smoothing or ()))
        key = (node, feedback, feedback and corrected, *map(_fingerprint, factors))
        if key not in self._rounded:
            self._rounded[key] = round_layer(
                mapped,
                self.fit.moments[node],
                equalized=equalized,
                smoothing=smoothing,
                feedback=feedback,
                corrected=corrected,
                given=self._unfitted(mapped, group) if shared else None,
                group=group,
            )
        candidate.weights[node], offset, correction = self._rounded[key]
        if corrected or smoothing:
            bias = mapped.operand("bias")
            change = offset + correction if corrected else offset
            candidate.biases[node] = change if bias is None else bias.data + change

    def _unfitted(self, node: Node, group: int | None) -> Value:
        """The same codes for every layer that has this weight."""
        weight = node.operand("weight")
        assert weight is not None
        key = (id(weight.data), group or has_pair_limit(node))
        if key not in self._plain:
            # The float array is kept too, so that no other can take its id.
            self._plain[key] = weight.data, quantize_weight(node, group=group)
        return self._plain[key][1]

    def _choose_ranges(
        self, candidate: Candidate, methods: Methods, placement: Placement, observers: Observers
    ) -> None:
        seen = {
            key: observer.scaled(candidate.factors[key]) if key in candidate.factors else observer
            for key, observer in observers.items()
            if observer.samples
        }
        asked = [
            s for s in placement.groups if candidate.recipe.settings(s.node).range in _COUNTING
        ]
        self.count(candidate, {v: seen[v] for group in asked for v in group.observed if v in seen})

        def choose(
            node: Node, observed: Sequence[Key], keys: Sequence[Key], bits: int = 8
        ) -> QuantParams | None:
            settings = candidate.recipe.settings(node)
            found = [seen[k] for k in observed if k in seen]
            if not found:
                return None
            if reason := ranges.objection(found):
                candidate.reasons |= dict.fromkeys(keys, reason)
                return None
            # Equalisation fits each channel to the range, and leaves no outliers to clip.
            counted = all(observer.counts.any() for observer in found)
            method = methods.resolve("range", settings) if counted else "minmax"
            if bits == 16 and settings.range == "auto":
                method = "headroom"
            symmetric = settings.symmetric_activations
            return ranges.choose_quant(found, method, settings.percentile, symmetric, bits)

        def choose_for(group: ObserverGroup, bits: int) -> QuantParams | None:
            if group.fixed:
                symmetric = candidate.recipe.settings(group.node).symmetric_activations
                return ranges.quant_for(*group.fixed, symmetric, bits)
            return choose(group.node, group.observed, group.values, bits)

        for group in placement.groups:
            asked_bits = candidate.recipe.bits_between(group.nodes)
            wide = asked_bits == 16 or (asked_bits == "auto" and placement.wide)
            if not (quant := choose_for(group, 16 if wide else 8)):
                continue
            candidate.quants |= dict.fromkeys(group.values, quant)
            if not group.fixed:
                candidate.ranges[group] = {v: seen[v] for v in group.observed if v in seen}
            if asked_bits == "auto" and not wide and (finer := choose_for(group, 16)):
                candidate.wide[group] = finer
        candidate.wide = share_wide_scales(candidate.wide)
        for node in self.plan.inner(placement):
            if quant := choose(node, [node], []):
                candidate.quants[node] = quant

    def count(
        self, candidate: Candidate, observers: Mapping[Value, Observer], pieces: int | None = None
    ) -> None:
        """Gives equalised values the histograms that they lack, by running the equalised graph."""
        value_map = {candidate.mapped(v): o for v, o in observers.items() if not o.counts.any()}
        if value_map:
            statistics = Statistics(candidate.graph, dict.fromkeys(value_map), self.threads)
            statistics.gather(self.pieces[:pieces])
            for mapped, observer in value_map.items():
                observer.counts = statistics.observers[mapped].counts


def _by_key(equalized: Mapping[Channels, Array]) -> Iterator[tuple[Key, Array]]:
    for channels, factors in equalized.items():
        for value, layout in channels.values.items():
            yield value, np.repeat(factors, layout.repeat)
        yield from ((node, factors) for node in channels.writers if folds(node, channels))


def _fingerprint(factors: Array | None) -> bytes | None:
    return None if factors is None else factors.tobytes()
