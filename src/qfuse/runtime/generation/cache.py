"""Keeps the keys and values of the tokens that a decoder has seen."""

from collections.abc import Sequence

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Value
from qfuse.ops.cache import BLOCK
from qfuse.runtime.generation.decoder import Decoder, Next, Sources
from qfuse.runtime.generation.signature import CAPACITY
from qfuse.runtime.planning.arena import round_up

# Memory that no token has reached yet costs nothing, but moving a cache does.
_SMALLEST_CAPACITY = 16 * BLOCK
# So many tokens are run at once, which bounds the memory of a long prompt's activations and mask.
_CHUNK = 512
# So many steps are prepared together. Each step's weights push Python out of the CPU's caches, so
# that takes a fraction of the time that it would between them.
_AHEAD = 32


class Cache:
    """The keys and values of a batch of sequences, which are all as long.

    It finds by itself which earlier sequence each new one continues, as beam search needs.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._ids = np.zeros((0, 0), np.int64)
        self._arrays: list[Array] = []
        self._capacity = 0
        self._sources: Sources = {}
        self._encoded: list[Array] = []
        self._switches: list[Array] = []
        # For each row, the first of its neighbours that have the same source, as beams do.
        self._origins = np.zeros(0, np.int64)
        self._next: dict[int, Next] = {}

    @property
    def room(self) -> int:
        """For how many further tokens, without growing or passing the model's context."""
        return min(self._capacity, self._decoder.context or self._capacity) - self._ids.shape[1]

    def has_sources(self, sources: Sources | None) -> bool:
        return all(np.array_equal(x, self._sources.get(k, ())) for k, x in (sources or {}).items())

    def logits(self, ids: Array, sources: Sources | None = None) -> Array:
        """Those of the token after each of the whole sequences `ids`. The last `sources` hold."""
        batch, length = ids.shape
        self._decoder.check_length(length)
        self._next = {}
        if sources and not self.has_sources(sources):
            self._start(sources, batch)
        switches = self._decoder.switches(ids, self._sources)
        if not all(map(np.array_equal, switches, self._switches)):
            self._ids = self._ids[:, :0]
        self._switches = switches
        parents, past = self._common_start(ids[:, :-1])
        # A step that fails may have overwritten what follows.
        self._ids = ids[:, :past].copy()
        if not past or length > self._capacity or len(parents) != len(self._arrays[0]):
            capacity = max(2 * length, _SMALLEST_CAPACITY)
            self._move(
                parents, past, round_up(min(capacity, self._decoder.context or capacity), BLOCK)
            )
        elif moved := [row for row in range(batch) if parents[row] != row]:
            for value, array in zip(self._decoder.step.caches, self._arrays, strict=True):
                filled = _filled(value, array, past)
                filled[moved] = filled[parents[moved]]
        for start in range(past, length, _CHUNK):
            kept = [*self._arrays, *self._encoded, *switches]
            logits = self._decoder.run(ids[:, : start + _CHUNK], start, self._sources, kept)
        self._ids = ids.copy()
        return logits[:, 0]

    def prepare(self) -> None:
        """Binds the sizes for the next few calls of `next_logits`, unless it has."""
        length = self._ids.shape[1] + 1
        if length not in self._next and not self._switches:
            lengths = range(length, length + min(self.room, _AHEAD))
            kept = [*self._arrays, *self._encoded]
            self._next = self._decoder.next_steps(lengths, self._sources, kept)

    def next_logits(self, token: int) -> Array:
        """`logits` of the one sequence that it last had, with a further token."""
        self.prepare()
        length = self._ids.shape[1] + 1
        if length not in self._next:
            return self.logits(np.append(self._ids, [[token]], 1))
        ids, run = self._next[length]
        ids[:, :-1], ids[0, -1] = self._ids, token
        logits = run()[0][:, 0]
        self._ids = ids
        return logits

    def logits_along(self, tokens: Sequence[int]) -> Array:
        """`next_logits` for each of several tokens in one step. It needs room, and no switches."""
        ids, kept = np.append(self._ids, [tokens], 1), [*self._arrays, *self._encoded]
        logits = self._decoder.run(ids, self._ids.shape[1], self._sources, kept, len(tokens))
        self._ids = ids
        return logits.swapaxes(0, 1)

    def forget(self, count: int) -> None:
        """Drops so many tokens from the end."""
        self._ids = self._ids[:, : self._ids.shape[1] - count]

    def _start(self, sources: Sources, batch: int) -> None:
        if any(len(array) != batch for array in sources.values()):
            raise QfuseError("The encoder's inputs must have a row for each generated sequence.")
        differs = [(x[1:] != x[:-1]).any(tuple(range(1, x.ndim))) for x in sources.values()]
        origins = np.maximum.accumulate(np.arange(batch) * np.r_[True, np.any(differs, 0)])
        self._encoded = self._decoder.encode(sources, origins)
        self._sources = {name: array.copy() for name, array in sources.items()}
        self._origins, self._ids = origins, self._ids[:, :0]

    def _common_start(self, ids: Array) -> tuple[Array, int]:
        """For each row a kept one, and for how many tokens they all agree."""
        rows, length = np.arange(len(ids)), min(ids.shape[1], self._ids.shape[1])
        given, kept = ids[:, :length], self._ids[:, :length]
        if not (length and self._arrays) or np.array_equal(given, kept):
            return rows, length if self._arrays else 0
        agreeing = np.logical_and.accumulate(given[:, None] == kept, -1).sum(-1)
        if self._sources:
            agreeing *= self._origins[:, None] == self._origins
        return agreeing.argmax(1), int(agreeing.max(1).min())

    def _move(self, parents: Array, past: int, capacity: int) -> None:
        arrays = self._decoder.empty_caches(len(parents), capacity)
        for value, new, old in zip(self._decoder.step.caches, arrays, self._arrays, strict=False):
            if past:
                _filled(value, new, past)[:] = _filled(value, old, past)[parents]
        self._arrays, self._capacity = arrays, capacity


def _filled(cache: Value, array: Array, tokens: int) -> Array:
    tokens = round_up(tokens, BLOCK)
    return array[tuple(slice(tokens if size == CAPACITY else None) for size in cache.shape)]
