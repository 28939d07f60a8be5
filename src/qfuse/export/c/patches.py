"""Runs chains of convolutions patch by patch, so that their large maps never exist whole.

A patch is some whole lines. Lines that neighbouring patches both need are computed twice.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qfuse.export.c.fixed import lines_read, works_in_place
from qfuse.export.c.memory import ALIGNMENT
from qfuse.export.c.program import Instruction, Program
from qfuse.export.c.steps import PreparedStep, prepare
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.steps import Fields, Step
from qfuse.runtime.planning.views import ITEM_SIZES, Buffer, View, number

_LONGEST_CHAIN = 12
_PATCH_COUNTS = (2, 3, 4, 5, 6, 8, 12, 16)
# A chain may take so many times its multiply-adds. A step's flash is counted as some too.
_MOST_WORK, _STEP_COST = 2, 2000


class Chain(NamedTuple):
    """The instructions from `start` to `stop`, run on each of so many `patches` in turn.

    `peak` is the most bytes of tensors meanwhile, and `extra` the multiply-adds that are repeated.
    """

    start: int
    stop: int
    patches: int
    peak: int
    extra: int

    @property
    def cost(self) -> int:
        return self.extra + _STEP_COST * (self.patches - 1) * (self.stop - self.start)


class _Access(NamedTuple):
    """A layer's use of a map of `height` lines, each of `line` elements."""

    view: View
    height: int
    line: int

    @property
    def line_bytes(self) -> int:
        return self.line * ITEM_SIZES[self.view.dtype]


class _Layer:
    """A convolution of one image."""

    def __init__(self, step: PreparedStep) -> None:
        self.step, self.window = step, step.fields["window"]
        epilogue = step.fields["epilogue"]
        self.x = self._access(step.fields["x"], "")
        self.y = self._access(epilogue["y"], "out_")
        self.residual = epilogue["residual"]["data"] and self._access(epilogue["residual"], "out_")
        self.accesses = [self.x, self.y, *filter(None, [self.residual])]
        self.in_place = works_in_place(step)
        self.line_macs = macs(step) // self.y.height

    def _access(self, tensor: Fields, side: str) -> _Access:
        line = self.window[f"{side}width"] * tensor["pitch"]
        return _Access(tensor["data"], self.window[f"{side}height"], line)

    def top(self, lines: range) -> int:
        """The first input line of these output lines. It is negative in the padding."""
        return int(lines.start * self.window["stride_y"] - self.window["top"])

    def input_lines(self, lines: range) -> range:
        top = self.top(lines)
        return range(max(top, 0), min(top + lines_read(self.window, len(lines)), self.x.height))


def macs(step: Instruction) -> int:
    if not (isinstance(step, PreparedStep) and step.kernel in ("gemm", "depthwise")):
        return 0
    f, w = step.fields, step.fields["window"]
    terms = w["kernel_height"] * w["kernel_width"] * w["channels"]
    if step.kernel == "gemm":
        return int(terms * f["groups"] * f["rows"] * f["columns"])
    return int(terms * f["images"] * w["out_height"] * w["out_width"])


def _layer(step: Instruction) -> _Layer | None:
    if not (isinstance(step, PreparedStep) and macs(step)):
        return None
    f, w = step.fields, step.fields["window"]
    if step.kernel == "gemm":
        one_image = f["rows"] == w["out_height"] * w["out_width"] and not f["group_rows"]
        one_image = one_image and not f["overlay"]
    else:
        one_image = f["images"] == 1
    return _Layer(step) if one_image and not f["epilogue"]["row_scales"] else None


def _cut(layers: Sequence[_Layer], patches: int) -> list[list[range]] | None:
    """For each patch, the lines that each layer must write, unless some would write none."""
    height, cuts = layers[-1].y.height, []
    for index in range(patches):
        own = range(index * height // patches, (index + 1) * height // patches)
        needed, written = {layers[-1].y.view.buffer: own}, []
        for layer in reversed(layers):
            lines = needed.get(layer.y.view.buffer)
            if not lines or not layer.input_lines(lines):
                return None
            written.append(lines)
            for access, read in ((layer.x, layer.input_lines(lines)), (layer.residual, lines)):
                if access:
                    other = needed.get(access.view.buffer, read)
                    hull = range(min(other.start, read.start), max(other.stop, read.stop))
                    needed[access.view.buffer] = hull
        cuts.append(written[::-1])
    return cuts


class Patcher:
    """Knows every way to run a program, as chains. A lone instruction is a chain of one patch."""

    def __init__(self, program: Program) -> None:
        self._program, self._lives = program, program.lifetimes
        self._layers = [_layer(step) for step in program.code]
        self._chains: list[list[Chain]] = [
            [
                Chain(stop - 1, stop, 1, self._bytes(self._held(stop - 1)), 0),
                *itertools.chain.from_iterable(
                    self._chains_of(start, stop)
                    for start in range(max(stop - _LONGEST_CHAIN, 0), stop - 1)
                ),
            ]
            for stop in range(1, len(program.code) + 1)
        ]

    @property
    def least_peak(self) -> int:
        peaks = [0]
        for chains in self._chains:
            peaks.append(min(max(peaks[chain.start], chain.peak) for chain in chains))
        return peaks[-1]

    def within(self, peak: int) -> Program:
        """The program with the least work whose tensors stay within `peak`, or the least peak."""
        peak = max(peak, self.least_peak)
        best: list[tuple[float, list[Chain]]] = [(0, [])]
        for chains in self._chains:
            ways = [
                (best[c.start][0] + c.cost, [*best[c.start][1], c])
                for c in chains
                if c.peak <= peak
            ]
            best.append(min(ways, default=(math.inf, [])))
        return self._program.with_code([step for c in best[-1][1] for step in self._steps(c)])

    def _alive(self, start: int, stop: int) -> set[Buffer]:
        return {b for b, life in self._lives.items() if life.start < stop and start < life.stop}

    def _held(self, index: int) -> set[Buffer]:
        """The tensors that need memory of their own during an instruction."""
        alive, layer = self._alive(index, index + 1), self._layers[index]
        if (
            layer
            and layer.in_place
            and layer.x.view.buffer in alive - self._alive(index + 1, index + 2)
        ):
            return alive - {layer.y.view.buffer}
        return alive

    @staticmethod
    def _bytes(buffers: set[Buffer]) -> int:
        return sum(round_up(number(buffer.size), ALIGNMENT) for buffer in buffers)

    def _is_closed(self, layers: list[_Layer], start: int, stop: int) -> bool:
        """Whether each map but the last is made whole by one layer, and read only here, as made."""
        made = {layer.y.view.buffer: layer.y for layer in layers}
        last = layers[-1].y.view.buffer
        uses = [access for layer in layers for access in layer.accesses]
        if len(made) < len(layers) or sum(use.view.buffer is last for use in uses) > 1:
            return False
        for index, layer in enumerate(layers[:-1], start):
            y, life = layer.y, self._lives.get(layer.y.view.buffer)
            if not life or life.start != index or life.stop > stop:
                return False
            alike = (
                (use.view.offset, use.height, use.line_bytes) == (0, y.height, y.line_bytes)
                for use in uses
                if use.view.buffer is y.view.buffer
            )
            if not all(alike):
                return False
        return True

    def _chains_of(self, start: int, stop: int) -> Iterator[Chain]:
        layers = [layer for layer in self._layers[start:stop] if layer]
        if len(layers) < stop - start or not self._is_closed(layers, start, stop):
            return
        inner = [layer.y.view.buffer for layer in layers[:-1]]
        outer = self._bytes(self._alive(start, stop) - set(inner))
        # A chain's first layer cannot overwrite lines that the next patch reads.
        own = [self._alive(start, start + 1), *map(self._held, range(start + 1, stop))]
        alive = [[n for n, buffer in enumerate(inner) if buffer in held] for held in own]
        whole = sum(macs(layer.step) for layer in layers)
        for patches in _PATCH_COUNTS:
            peak = work = 0
            for written in _cut(layers, patches) or ():
                counts = list(zip(layers, map(len, written), strict=True))
                sizes = [round_up(n * layer.y.line_bytes, ALIGNMENT) for layer, n in counts]
                peak = max(peak, *(sum(sizes[n] for n in held) for held in alive))
                work += sum(n * layer.line_macs for layer, n in counts)
            if 0 < work <= _MOST_WORK * whole:
                yield Chain(start, stop, patches, outer + peak, max(work - whole, 0))

    def _steps(self, chain: Chain) -> Iterator[Instruction]:
        if chain.patches == 1:
            yield self._program.code[chain.start]
            return
        layers = [layer for layer in self._layers[chain.start : chain.stop] if layer]
        for written in _cut(layers, chain.patches) or ():
            parts = {
                layer.y.view.buffer: (Buffer(len(lines) * layer.y.line_bytes), lines.start)
                for layer, lines in zip(layers[:-1], written, strict=False)
            }
            pairs = zip(layers, written, strict=True)
            yield from prepare([_on_lines(layer, lines, parts) for layer, lines in pairs])


def _on_lines(layer: _Layer, lines: range, parts: dict[Buffer, tuple[Buffer, int]]) -> Step:
    """The layer for some output lines. `parts` has the patches of maps, and their first lines."""

    def from_line(tensor: Fields, access: _Access, line: int) -> Fields:
        buffer, first = parts.get(access.view.buffer, (access.view.buffer, 0))
        offset = access.view.offset + (line - first) * access.line
        return {**tensor, "data": access.view._replace(buffer=buffer, offset=offset)}

    fields: dict[str, Any] = dict(layer.step.fields)
    epilogue, read = dict(fields["epilogue"]), layer.input_lines(lines)
    epilogue["y"] = from_line(epilogue["y"], layer.y, lines.start)
    if layer.residual:
        epilogue["residual"] = from_line(epilogue["residual"], layer.residual, lines.start)
    sizes = {"height": len(read), "out_height": len(lines), "top": read.start - layer.top(lines)}
    fields |= {"x": from_line(fields["x"], layer.x, read.start), "window": layer.window | sizes}
    if layer.step.kernel == "gemm":
        fields["rows"] = len(lines) * layer.window["out_width"]
    return Step(layer.step.node, layer.step.kernel, fields | {"epilogue": epilogue})
