"""Sorts the tapes of calibration into segments, each with a graph and statistics of its own."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator

from qfuse.compiler import Compilation, StageGraphs, lower_in_float
from qfuse.errors import QfuseError
from qfuse.frontends.torch.lazy.host import Host
from qfuse.frontends.torch.lazy.tape import Result, Tape
from qfuse.frontends.torch.lazy.template import Template, capture_tape
from qfuse.ir import Graph
from qfuse.ops import bind_inputs
from qfuse.recipe import Recipe

BETWEEN_LAYERS = "it comes after a segment's last layer, where float keeps tests and results exact"
RARELY_SEEN = "calibration gave its segment too few values to set ranges by"
FEWEST_VALUES = 512
# The most graphs for the same ops, as when an index picks one of many weights.
MAX_VARIANTS = {True: 64, False: 4}
SAMPLE_TAPES, SAMPLE_BYTES = 64, 2**26


class Segment:
    """The tapes that one graph serves. Without a graph, `problem` says why PyTorch runs them."""

    def __init__(
        self, example: Tape, template: Template, recipe: Recipe, threads: int | None
    ) -> None:
        self.example, self.template = example, template
        self.captured: Graph | None = None
        self.compilation: Compilation | None = None
        self.problem = ""
        self.sample: list[Tape] = []
        self.seen = self.values = 0
        self._random = random.Random(recipe.seed)
        try:
            self.captured = capture_tape(example, template)
        except QfuseError as error:
            self.problem = str(error)
            return
        if example.has_layers:
            self.compilation = Compilation(self.captured, recipe, threads)

    def takes(self, tape: Tape) -> bool:
        """Whether the graph computes the tape's ops, for the tape's sizes and numbers."""
        if self.captured is None:
            return True
        if self.template.differences(tape):
            return False
        try:
            bind_inputs(self.captured, self.template.arrays(tape))
        except QfuseError:
            return False
        return True

    def observe(self, tape: Tape) -> None:
        if self.compilation is not None:
            self.compilation.observe(self.template.arrays(tape))
        self.values += sum(tensor.numel() for tensor in tape.inputs)
        # A reservoir, from which a wider graph can learn what this one has seen.
        self.seen += 1
        size = sum(tensor.nbytes for tensor in tape.inputs) + 1
        room = min(SAMPLE_TAPES, SAMPLE_BYTES // size) if tape.has_layers else 1
        if len(self.sample) < max(room, 1):
            self.sample.append(tape)
        elif (index := self._random.randrange(self.seen)) < len(self.sample):
            self.sample[index] = tape

    def convert(self, calls: int) -> StageGraphs:
        """`calls` counts the batches of calibration."""
        # Such as each of a stream's first calls, while a list of past frames fills.
        is_rare = self.values < FEWEST_VALUES and 4 * self.seen < calls
        if self.compilation is not None and not is_rare:
            return self.compilation.convert()
        assert self.captured is not None
        reason = BETWEEN_LAYERS if self.compilation is None else RARELY_SEEN
        return lower_in_float(self.captured, self.template.arrays(self.sample[0]), reason)


class Catalogue:
    """The segments in the order in which calibration met them."""

    def __init__(self, host: Host, recipe: Recipe, threads: int | None) -> None:
        self.host, self.recipe, self.threads = host, recipe, threads
        self.segments: list[Segment] = []

    def find(self, tape: Tape, wider: Callable[[Tape], Tape | None]) -> Segment | None:
        """The segment that serves a tape, made or widened if need be.

        `wider` may give the same tape for a larger batch, since tracing fixes sizes of 1.
        """
        if not tape.read or not tape.is_worth_a_graph:
            return None
        kin = [
            s for s in self.segments if (s.example.key, s.example.place) == (tape.key, tape.place)
        ]
        for segment in kin:
            if tape.read <= set(segment.template.outputs) and segment.takes(tape):
                return segment
        for old in sorted(kin, key=lambda segment: segment.takes(tape))[-1:]:
            if (widened := self._widen(old, tape, wider)) is not None:
                self.segments[self.segments.index(old)] = widened
                return widened
        if len(kin) >= MAX_VARIANTS[tape.has_layers]:
            return None
        for example in _examples(tape, wider):
            fresh = self._make(example, tape.read, _differing(example, tape), tape)
            if fresh and (example is tape or (fresh.captured and fresh.takes(tape))):
                self.segments.append(fresh)
                return fresh
        return None

    def _widen(
        self, old: Segment, tape: Tape, wider: Callable[[Tape], Tape | None]
    ) -> Segment | None:
        """One segment for what `old` served and for the tape: more outputs, or fewer constants."""
        outputs = tape.read | set(old.template.outputs)
        free = old.template.free | old.template.differences(tape)
        example = old.example if old.takes(tape) else next(_examples(tape, wider))
        segment = self._make(example, outputs, free, tape, *old.sample)
        if not (segment and segment.captured and all(map(segment.takes, [tape, *old.sample]))):
            return None
        for earlier in old.sample:
            segment.observe(earlier)
        return segment

    def _make(
        self, example: Tape, outputs: Collection[Result], free: set[int], *served: Tape
    ) -> Segment | None:
        template = Template.of(example, outputs, self.host.written_numbers, free)
        if any(map(template.differences, served)):
            return None
        return Segment(example, template, self.recipe, self.threads)


def _examples(tape: Tape, wider: Callable[[Tape], Tape | None]) -> Iterator[Tape]:
    if any(tensor.shape[:1] == (1,) for tensor in tape.inputs) and (example := wider(tape)):
        yield example
    yield tape


def _differing(first: Tape, second: Tape) -> set[int]:
    pairs = enumerate(zip(first.numbers, second.numbers, strict=True))
    return {position for position, (a, b) in pairs if a != b}
