"""A bounded, seeded sample of the calibration inputs, for the passes after the first."""

import heapq
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Size
from qfuse.ops import bind_inputs

MAX_BYTES = 2**28
MAX_PIECE = 8
# One piece in so many is held out.
HELD_OUT = 4


class Piece(NamedTuple):
    """Flat inputs that hold `size` samples."""

    arrays: list[Array]
    size: int


class Sample:
    """Each piece of the stream has the same chance to be kept, wherever it came."""

    def __init__(
        self, graph: Graph, run: Callable[[Sequence[Array]], list[Array]], size: int, seed: int
    ) -> None:
        self._graph = graph
        self._run, self._size, self._random = run, size, random.Random(seed)
        leading = [param.shape[0] if param.rank else None for param in graph.body.params]
        batch = next((size for size in leading if isinstance(size, Size)), None)
        self._batched = [batch is not None and size == batch for size in leading]
        self._separable: bool | None = None
        self._heap: list[tuple[float, int, Piece]] = []
        self._offered = 0

    def add(self, arrays: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        """Offers a batch, of which `outputs` is the float result. Without that, it is trusted."""
        sizes = [len(a) for a, batched in zip(arrays, self._batched, strict=True) if batched]
        size = sizes[0] if sizes else 1
        if size == 0:
            return
        step = min(-(-size // MAX_PIECE), MAX_PIECE)
        if size > 1 and self._separable is None:
            if outputs is None:
                # A decoder's batch may have a size of its own, since its encoder's could be 1.
                self._batched = [
                    param.rank > 0 and isinstance(param.shape[0], Size) and len(array) == size
                    for param, array in zip(self._graph.body.params, arrays, strict=True)
                ]
            first = self._cut(arrays, 0, step)
            self._separable = outputs is None or self._gives_alone(first, outputs, step)
        if step < size and not (self._separable and self._fits(self._cut(arrays, 0, step))):
            step = size
        # A shorter last piece is left out, since a guard might refuse its size.
        for start in range(0, size - step + 1, step):
            self._offer(Piece(self._cut(arrays, start, step), step))

    def split(self) -> tuple[list[Piece], list[Piece]]:
        """The pieces to fit to, and those held out to judge by: none, if there is one in all."""
        pieces = [piece for _, _, piece in sorted(self._heap)]
        held = max(len(pieces) // HELD_OUT, len(pieces) > 1)
        return pieces[held:], pieces[:held]

    def _cut(self, arrays: Sequence[Array], start: int, size: int) -> list[Array]:
        pairs = zip(arrays, self._batched, strict=True)
        return [array[start : start + size] if batched else array for array, batched in pairs]

    def _fits(self, piece: list[Array]) -> bool:
        try:
            bind_inputs(self._graph, piece)
        except QfuseError:
            return False
        return True

    def _gives_alone(self, piece: list[Array], outputs: Sequence[Array], size: int) -> bool:
        """Whether the first samples fare as in their batch. If not, that axis is no batch."""
        try:
            alone = self._run(piece)
        except QfuseError:
            return False
        pairs = [(a, b[:size]) for a, b in zip(alone, outputs, strict=True) if a.shape != b.shape]
        return bool(pairs) and all(a.shape == b.shape and _close(a, b) for a, b in pairs)

    def _offer(self, piece: Piece) -> None:
        self._offered += 1
        priority = self._random.random()
        if self._full(spare=piece) and priority < self._heap[0][0]:
            return
        kept = Piece([np.array(array) for array in piece.arrays], piece.size)
        heapq.heappush(self._heap, (priority, self._offered, kept))
        while self._full():
            heapq.heappop(self._heap)

    def _full(self, spare: Piece | None = None) -> bool:
        pieces = [piece for _, _, piece in self._heap] + ([spare] if spare else [])
        size = sum(piece.size for piece in pieces)
        nbytes = sum(array.nbytes for piece in pieces for array in piece.arrays)
        return len(pieces) > 2 and (size > self._size or nbytes > MAX_BYTES)


def _close(actual: Array, expected: Array) -> bool:
    # Masked logits would make any difference look small.
    peak = np.abs(expected[np.abs(expected) < 1e30]).max(initial=0)
    return np.allclose(actual, expected, 1e-3, 1e-3 * peak)
