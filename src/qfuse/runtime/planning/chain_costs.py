"""Decides which steps to chain, and on how many lines at a time. Costs are cycles of wall time.

A chain saves barriers and the trips of maps through the outer caches. It pays for lines that two
threads both compute, for shorter loops, and for coarser tasks.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from qfuse.ir.sizes import evaluate
from qfuse.runtime.machine import cache_bytes
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.planner import Target
from qfuse.runtime.planning.stages import Stage
from qfuse.runtime.planning.steps import code

# A barrier, with the wait for the last task and the cold start after it.
_STEP_CYCLES = 10_000
# For a byte that is written to, or read from, beyond the core's own cache.
_BYTE_CYCLES = 0.12
_WEIGHT_BYTE_CYCLES = 0.05  # Weights are read in order, and fetched ahead.
_COPIED_BYTE_CYCLES = 0.4  # A plain copy has no arithmetic to hide its misses behind.
# Each band starts each stage anew, and leaves the last tile partly empty.
_BAND_CYCLES, _WASTED_PIXELS = 600, 3
_WINOGRAD_LINES, _WINOGRAD_WASTED_PIXELS = 4, 32
# Cores differ in speed, and none can help another with its last band.
_UNEVENNESS = 0.08
_BANDS_PER_THREAD = (1, 2, 4, 8, 16, 32)
_USABLE_CACHE = 0.75
_MOST_BAND_LINES = 256  # Binding prepares each stage for every number of lines up to a band's.


class Chain(NamedTuple):
    """The steps from `start` to `stop`, on `band_lines` of the last one's output at a time."""

    start: int
    stop: int
    band_lines: int


class _Load(NamedTuple):
    """A stage in numbers, for one image."""

    images: int
    lines: int
    cycles: float
    band_cycles: float
    weight_bytes: int
    written_bytes: int
    read_bytes: list[int]


def cheapest_chains(
    stages: Sequence[Stage | None], target: Target, sizes: Mapping[str, int]
) -> list[Chain]:
    """The chains of the cheapest way to run all steps."""
    model = _Model(stages, target, sizes)
    best: list[tuple[float, list[Chain]]] = [(0, [])]
    for stop in range(1, len(stages) + 1):
        cost, chains = best[-1]
        ways = [(cost + model.alone(stop - 1), chains)]
        ways += [
            (best[chain.start][0] + cost, [*best[chain.start][1], chain])
            for cost, chain in model.chains_ending(stop)
        ]
        best.append(min(ways, key=lambda way: way[0]))
    return best[-1][1]


class _Model:
    def __init__(
        self, stages: Sequence[Stage | None], target: Target, sizes: Mapping[str, int]
    ) -> None:
        self.stages, self.threads = stages, target.threads
        self.cache = _USABLE_CACHE * cache_bytes(2)
        self.loads = {i: _load(stage, target, sizes) for i, stage in enumerate(stages) if stage}
        self.step_cycles = _STEP_CYCLES if self.threads > 1 else 0

    def traffic(self, load: _Load, size: int) -> float:
        """Of a whole map. A single thread finds a small one still in its cache."""
        near = self.threads == 1 and load.images * size < self.cache
        return 0 if near else _BYTE_CYCLES * size

    def alone(self, index: int) -> float:
        if (load := self.loads.get(index)) is None:
            return 0
        moved = sum(self.traffic(load, size) for size in (load.written_bytes, *load.read_bytes))
        # Threads share out the larger operand, and each reads all of the other.
        weights: float = load.weight_bytes
        weights /= self.threads if weights > load.images * load.read_bytes[0] else 1
        shared = load.images * (load.cycles + moved) / self.threads
        return self.step_cycles + shared + _WEIGHT_BYTE_CYCLES * weights

    def chains_ending(self, stop: int) -> Iterator[tuple[float, Chain]]:
        """Each with its best band. Going backwards, a stage is added after all that read it."""
        final = self.stages[stop - 1]
        if final is None:
            return
        sums, bands = _Sums(), self._bands(self.loads[stop - 1])
        # For each stage that later ones read: the lines that neighbouring bands both need.
        overlaps: dict[int, int] = {}
        # The cost of reads that stay whole unless the chain takes in the stage that they wait for.
        waiting: dict[int, float] = {}
        shifted: set[int] = set()
        barred: set[int] = set()
        for start in reversed(range(max(stop - code("chain_stages"), 0), stop)):
            stage = self.stages[start]
            if stage is None or stage.images != final.images:
                return
            load, overlap = self.loads[start], overlaps.get(start, 0)
            sums.add(stage, load, overlap, self.loads[stop - 1].lines)
            sums.cycles -= waiting.pop(start, 0)
            whole = stage.last_use >= stop or start not in overlaps
            if start in overlaps and (start in shifted or not whole):
                sums.window_bytes += load.written_bytes
                sums.cycles += whole * _COPIED_BYTE_CYCLES * load.written_bytes
            else:
                sums.cycles += self.traffic(load, load.written_bytes)
            for read, sources in enumerate(stage.sources):
                moved = self.traffic(load, load.read_bytes[read])
                sums.cycles += moved
                if sources:
                    waiting[sources[0]] = waiting.get(sources[0], 0) + moved
                wider = overlap if read else (overlap - 1) * stage.stride + stage.reach
                for source in sources:
                    overlaps[source] = max(overlaps.get(source, 0), wider)
                if start in shifted or not stage.reads_own_lines(read):
                    shifted.update(sources)
            barred |= stage.barred
            if start < stop - 1 and start not in barred:
                cost, band = min((self._cost(sums, self.loads[stop - 1], n), n) for n in bands)
                yield cost, Chain(start, stop, band)

    def _bands(self, last: _Load) -> set[int]:
        fewest = self.threads // math.gcd(self.threads, last.images)
        counts = (1, *(fewest * n for n in _BANDS_PER_THREAD))
        even = {min(math.ceil(last.lines / count), _MOST_BAND_LINES) for count in counts}
        return even | {min(round_up(lines, _WINOGRAD_LINES), last.lines) for lines in even}

    def _cost(self, sums: "_Sums", last: _Load, band_lines: int) -> float:
        share, threads = band_lines / last.lines, self.threads
        bands = -(-last.lines // band_lines)
        band = share * sums.cycles + sums.band_cycles
        if sums.winograd_cycles:
            lines = band_lines * sums.winograd_scale
            band += share * sums.winograd_cycles * (-lines % _WINOGRAD_LINES) / lines
        held = share * sums.window_bytes
        if held + sums.weight_bytes > self.cache:
            band += 2 * _BYTE_CYCLES * max(held - self.cache / 2, 0)
            weight_reads = -(-last.images * bands // threads)
        else:
            weight_reads = 1
        turns = -(-last.images * bands // threads)
        cost = self.step_cycles + turns * band
        cost += weight_reads * _WEIGHT_BYTE_CYCLES * sums.weight_bytes
        if threads > 1:
            # A thread starts inside an image, or takes a band from another at the end.
            fresh = (1 - 1 / threads) * bool(last.images % threads) + 0.5 * (turns > 1)
            cost += _UNEVENNESS * band + (bands > 1) * fresh * sums.overlap_cycles
        return cost


class _Sums:
    """Over a chain's stages, for one image."""

    def __init__(self) -> None:
        self.cycles = self.band_cycles = self.overlap_cycles = self.winograd_cycles = 0.0
        self.weight_bytes = self.window_bytes = 0
        # The fewest lines that a Winograd stage has for each of the last stage's.
        self.winograd_scale = math.inf

    def add(self, stage: Stage, load: _Load, overlap: int, last_lines: int) -> None:
        self.cycles += load.cycles
        self.band_cycles += load.band_cycles
        self.weight_bytes += load.weight_bytes
        if stage.step.kernel == "winograd":
            self.winograd_cycles += load.cycles
            self.winograd_scale = min(self.winograd_scale, max(round(load.lines / last_lines), 1))
            overlap = round_up(overlap, 2 * _WINOGRAD_LINES)
        self.overlap_cycles += load.cycles * min(overlap / load.lines, 1)


def _load(stage: Stage, target: Target, sizes: Mapping[str, int]) -> _Load:
    step, isa = stage.step, target.isa
    images, channels, lines, pixels = (max(evaluate(n, sizes), 1) for n in stage.y.view.shape)
    outputs, macs = channels * lines * pixels, evaluate(step.macs, sizes) / images
    wasted = _WASTED_PIXELS
    if step.kernel == "gemm":
        (kind,) = (name for name in isa.gemm if code(name) == step.fields["epilogue"]["gemm_type"])
        cycles = isa.cycles(kind, macs) + 6 * outputs / isa.lanes
    elif step.kernel == "winograd":
        cycles = isa.cycles("S16", macs / 4) + 20 * outputs / isa.lanes
        wasted = _WINOGRAD_WASTED_PIXELS
    else:
        cycles = (stage.reach**2 + 8) * outputs / isa.lanes if not macs else macs / isa.lanes * 1.5
    weights = step.fields.get("weights")
    read_bytes = [
        read.item_bytes
        * math.prod(
            evaluate(size, sizes)
            for size, stride in zip(read.view.shape[1:], read.view.strides[1:], strict=True)
            if stride
        )
        for read in stage.reads
    ]
    return _Load(
        images,
        lines,
        cycles,
        _BAND_CYCLES + wasted * cycles / (lines * pixels),
        evaluate(weights.buffer.size, sizes) if weights else 0,
        outputs * stage.y.item_bytes,
        read_bytes,
    )
