"""Measures each step of a lowered graph: its time, its saturation and its error."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qfuse import ops
from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Node, QuantParams
from qfuse.ops.codes import real
from qfuse.passes import journal
from qfuse.passes.kinds import channel_axis
from qfuse.quantization.steps import steps
from qfuse.report.timing import median_seconds, repeat
from qfuse.runtime import Model, input_ranges
from qfuse.runtime.executor import Executor

# Of a larger activation, this many elements are compared, so that memory stays bounded.
SAMPLE = 1 << 16
LIMIT_DB = 200.0


@dataclass
class Energy:
    """As in calibration, the signal is the energy about each sample's mean."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        """Takes a row for each sample."""
        # Masks hold infinities, or the lowest float, in both.
        kept = np.abs(expected) < 1e30
        expected, actual = (
            np.where(kept, rows, 0).astype(np.float64) for rows in (expected, actual)
        )
        if expected.size:
            whole, spread = np.square(expected).sum(), expected.var(1).sum() * expected.shape[1]
            self.signal += float(spread if spread > 1e-6 * whole else whole)
            self.noise += float(np.square(actual - expected).sum())

    @property
    def snr_db(self) -> float:
        if self.noise == 0:
            return LIMIT_DB
        ratio = self.signal / self.noise
        decibels = 10 * math.log10(ratio) if ratio > 0 else -LIMIT_DB
        return max(-LIMIT_DB, min(decibels, LIMIT_DB))


@dataclass
class Saturation:
    """Counts the values that lie beyond the last codes."""

    clipped: int = 0
    total: int = 0

    def add(self, values: Array, quant: QuantParams) -> None:
        low, high = quant.range
        # A mask's lowest float is meant to end at the lowest code.
        below = (values < low - quant.scale / 2) & (values > -1e30)
        self.clipped += int((below | (values > high + quant.scale / 2)).sum())
        self.total += values.size

    @property
    def share(self) -> float:
        return self.clipped / max(self.total, 1)


class Comparison:
    """Runs a model and the fused float graph that it came from side by side, batch by batch."""

    def __init__(self, fused: Graph, model: Model) -> None:
        self.graph, self._model = model.graph, model
        self.batches = 0
        self.total_seconds = 0.0
        self.seconds: dict[Node, float] = defaultdict(float)
        self.errors: dict[Node, Energy] = defaultdict(Energy)
        self.saturation: dict[Node, Saturation] = defaultdict(Saturation)
        self.outputs: dict[int, Energy] = defaultdict(Energy)

        keys = journal.step_keys(self.graph)
        floats = {key: node for node, key in journal.step_keys(fused).items()}
        self._steps = {keys[node]: node for node in steps(self.graph.body) if node in keys}
        self._check_origin(fused, floats)
        sites = {
            key
            for key, node in self._steps.items()
            if key in floats
            and node.op != "quantize"
            and floats[key].output.is_float
            and ops.real_dtype(node.output) == "float32"
        }
        self._factors = {e["step"]: e["factors"] for e in journal.read(self.graph, "factors")}
        self._expected: dict[str, list[tuple[tuple[int, ...], Array]]] = defaultdict(list)
        self._float = _watched(fused, {floats[key]: key for key in sites}, self._keep)
        # A `quantize` has no twin in the float graph. What it clips shows in its own operand.
        self._quantizers = {
            f"quantize {index}": node
            for index, node in enumerate(steps(self.graph.body))
            if node.op == "quantize"
        }
        watched = {self._steps[key]: key for key in sites}
        watched |= {node: key for key, node in self._quantizers.items()}
        self._int8 = _watched(self.graph, watched, self._compare)

    def add(self, arrays: Sequence[Array]) -> None:
        """Takes one batch, as the graph's flat inputs."""
        self._expected.clear()
        pairs = zip(self._float.run(arrays), self._int8.run(arrays), strict=True)
        for index, (expected, actual) in enumerate(pairs):
            if expected.dtype == np.float32 and expected.shape == actual.shape:
                self.outputs[index].add(_rows(expected), _rows(actual))
        self._time(arrays)
        self.batches += 1

    def _time(self, arrays: Sequence[Array]) -> None:
        executor = self._model.executor
        self.total_seconds += median_seconds(lambda: executor.run(arrays))
        for records in zip(*repeat(lambda: executor.profile(arrays)), strict=False):
            self.seconds[records[0].node] += statistics.median(r.seconds for r in records)

    def _check_origin(self, fused: Graph, floats: dict[str, Node]) -> None:
        ours, theirs = ([len(g.body.params), len(g.body.results)] for g in (self.graph, fused))
        strangers = [
            node.name
            for key, node in self._steps.items()
            if node.operator.is_layer and _weight_shape(floats.get(key)) != _weight_shape(node)
        ]
        if strangers or ours != theirs:
            cause = f"it has no layer like {strangers[0]}" if strangers else "it has other tensors"
            raise QfuseError(
                f"`model` is not the model that was quantized: {cause}. Pass the original."
            )

    def _keep(self, site: Node, array: Array) -> None:
        self._expected[site.attrs["site"]].append((array.shape, _sample(array)))

    def _compare(self, site: Node, array: Array) -> None:
        key = site.attrs["site"]
        if node := self._quantizers.get(key):
            self._count_clipped(node, _sample(array))
            return
        # The two graphs may take different branches, or loop for longer.
        shape, expected = self._expected[key].pop(0) if self._expected[key] else (None, array)
        if shape != array.shape:
            return
        node, actual = self._steps[key], real(site.operands[0], _sample(array))
        scaling: Array | float = 1.0
        if key in self._factors:
            trailing = array.ndim - 1 - channel_axis(node, node.output)
            factors = np.reshape(self._factors[key], (-1, *[1] * trailing))
            scaling = _sample(np.broadcast_to(factors, shape))
        self.errors[node].add(expected, actual / scaling)
        self._count_clipped(node, expected * scaling)

    def _count_clipped(self, node: Node, values: Array) -> None:
        if quant := ops.quant_of(node.output):
            self.saturation[node].add(values, quant)


def _weight_shape(node: Node | None) -> object:
    return node["weight"].shape if node is not None and node.operator.is_layer else None


def _rows(array: Array) -> Array:
    count = max(len(array), 1) if array.ndim > 1 else 1
    return array.reshape(count, array.size // count)


def _sample(array: Array) -> Array:
    """A row for each sample: a copy of the same elements for any array of this shape."""
    rows = _rows(array)
    if rows.size <= SAMPLE:
        return rows.copy()
    return rows[:, np.random.default_rng(0).integers(rows.shape[1], size=SAMPLE // len(rows) + 1)]


def _watched(
    graph: Graph, sites: dict[Node, str], observer: Callable[[Node, Array], None]
) -> Executor:
    """An executor that shows the observer what each step in `sites` gives, or quantizes."""
    twin = graph.copy()
    # The model's own executor gives that warning.
    twin.metadata.pop(input_ranges.KEY, None)
    names = {
        new: sites[old] for old, new in zip(graph.walk(), twin.walk(), strict=True) if old in sites
    }
    for block in twin.body.blocks():
        for node in [node for node in block.nodes if node in names]:
            value = node["x"] if node.op == "quantize" else node.output
            block.insert_after(node.output, ops.build("observe", value, site=names[node]))
    return Executor(twin, observer=observer)
