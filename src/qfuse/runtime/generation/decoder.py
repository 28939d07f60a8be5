"""Runs a step's graph, and keeps the keys and values of the tokens that it has seen."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Size, Value
from qfuse.ir.sizes import resolve, symbols_in
from qfuse.ops.cache import BLOCK
from qfuse.runtime.executor import Executor
from qfuse.runtime.generation.step import (
    CAPACITY,
    cannot_generate,
    derive_step,
    source_inputs,
    token_input,
)
from qfuse.runtime.inputs import densified
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.planner import aligned_bytes, check_size

# The metadata that holds a Hugging Face model's generation settings.
GENERATION = "qfuse.generation"
# Memory that no token has reached yet costs nothing, but moving a cache does.
_SMALLEST_CAPACITY = 16 * BLOCK
# So many tokens are run at once, which bounds the memory of a long prompt's activations and mask.
_CHUNK = 512
# So many steps are prepared together. Each step's weights push Python out of the CPU's caches, so
# that takes a fraction of the time that it would between them.
_AHEAD = 32
# A step's logits may differ from a whole pass's by this share of their spread.
_TOLERANCE = 1e-2
# The names that configurations have for the most tokens of a sequence.
_CONTEXTS = ("max_target_positions", "max_position_embeddings", "max_seq_len")

# An encoder's inputs, by name.
Sources: TypeAlias = Mapping[str, Array]


class Next(NamedTuple):
    """A step that is ready to `run`, once the last of its `ids` is written."""

    ids: Array
    run: Callable[[], list[Array]]


class Decoder:
    """A causal language model. Any number of caches, in any threads, may share it.

    `sources` are the inputs of its encoder, if it has one.
    """

    def __init__(
        self, whole: Graph, threads: int | None = None, beside_torch: bool = False
    ) -> None:
        self._whole, self._ids, self.sources = whole, token_input(whole), source_inputs(whole)
        if self.setting("is_encoder_decoder") and not self.sources:
            raise cannot_generate("it was quantized on batches without decoder_input_ids")
        self.step = step = derive_step(whole)
        options: Any = {"threads": threads, "release_weights": True, "beside_torch": beside_torch}
        own = step.graph.inputs[len(whole.inputs) :]
        self._executor = Executor(step.graph, in_place=own, **options)
        self._encoder = Executor(step.encoder, **options) if step.encoder else None
        self._switches = Executor(step.switches, **options) if step.switches else None
        context = next(filter(None, map(self.setting, _CONTEXTS)), None)
        self.context = context if isinstance(context, int) and context > 0 else None
        ends = self.setting("eos_token_id")
        self._ends = ends if isinstance(ends, list) else [ends]
        self._check()
        # Where the whole pass has not packed a weight itself, the step's is the only copy.
        for value, copy in step.copies:
            if copy.is_released and not value.is_released:
                value.release(functools.partial(getattr, copy, "data"))
        step.copies.clear()

    def setting(self, name: str) -> Any:
        """From the model's generation settings, or else its configuration."""
        sources = [self._whole.metadata.get(key) for key in (GENERATION, "qfuse.config")]
        found = [source.get(name) for source in sources if isinstance(source, dict)]
        return next((item for item in found if item is not None), None)

    def ends_with(self, token: int) -> bool:
        return token in self._ends

    def check_length(self, length: int) -> None:
        if self.context is not None and length > self.context:
            raise QfuseError(
                f"The sequence has reached {length} tokens, but the model's context holds "
                f"{self.context}. Give a shorter prompt, or ask for fewer new tokens."
            )

    def empty_caches(self, batch: int, capacity: int) -> list[Array]:
        sizes = {str(self._ids.shape[0]): batch, str(CAPACITY): capacity}
        shapes = [resolve(cache.shape, sizes) for cache in self.step.caches]
        check_size(4 * sum(map(math.prod, shapes)))
        return [np.ndarray(s, np.float32, aligned_bytes(4 * math.prod(s))) for s in shapes]

    def encode(self, sources: Sources, rows: Array) -> list[Array]:
        """The encoder's results for these rows of its inputs, each of which is computed once."""
        if self._encoder is None:
            return []
        distinct, order = np.unique(rows, return_inverse=True)
        batches = {self._ids.shape[0], self.sources[0].shape[0]}
        results = self._encoder.graph.outputs
        if not all(isinstance(v.shape[0], Size) and v.shape[0] in batches for v in results):
            distinct = rows
        chosen = {name: array[distinct] for name, array in sources.items()}
        length = self._ids.shape[1]
        ids = np.zeros((len(distinct), length if isinstance(length, int) else 2), np.int64)
        encoded = self._encoder.run(self._inputs(ids, chosen))
        return encoded if np.array_equal(distinct, rows) else [array[order] for array in encoded]

    def switches(self, ids: Array, sources: Sources) -> list[Array]:
        return self._switches.run(self._inputs(ids, sources)) if self._switches else []

    def run(self, ids: Array, past: int, sources: Sources, kept: list[Array]) -> Array:
        """The last logits. `kept` has caches of `past` tokens, encoder results and switches."""
        positions = np.arange(past, ids.shape[1])
        return self._executor.run([*self._inputs(ids, sources), positions, *kept])[0][:, 0]

    def next_steps(self, ids: Array, count: int, sources: Sources, kept: list[Array]) -> list[Next]:
        """So many steps of one token after the one sequence `ids`, the last first."""
        past = ids.shape[1]
        longest = np.pad(ids.astype(self._ids.dtype), ((0, 0), (0, count)))
        sources = {v.name: densified(np.asarray(sources[v.name], v.dtype)) for v in self.sources}
        steps = []
        for end in range(past + count, past, -1):
            arrays = [*self._inputs(longest[:, :end], sources), np.array([end - 1]), *kept]
            steps.append(Next(longest[:, :end], self._executor.prepared(arrays)))
        return steps

    def _inputs(self, ids: Array, sources: Sources) -> list[Array]:
        """Those of a whole pass, for sequences without padding."""
        return [
            np.asarray(sources[v.name] if v.name in sources else self._input(v, ids), v.dtype)
            for v in self._whole.inputs
        ]

    def _input(self, param: Value, ids: Array) -> Array:
        if param is self._ids:
            # An id that the model's type cannot hold stays out of range, and does not wrap.
            return ids if ids.dtype == param.dtype else ids.clip(-1, np.iinfo(param.dtype).max)
        if param.name.endswith("attention_mask") and param not in self.sources:
            return np.ones(ids.shape, param.dtype)
        if param.name == "position_ids":
            rows = 1 if param.shape[:1] == (1,) else len(ids)
            return np.tile(np.arange(ids.shape[1], dtype=param.dtype), (rows, 1))
        raise QfuseError(
            f"This model cannot generate, since it needs the input {param.name!r}. Quantize it "
            "on batches that have only input_ids, and attention_mask if they are padded."
        )

    def _check(self) -> None:
        """Whatever else lets tokens meet, or lets one see a later one, shows here."""
        batch = self._ids.shape[0] if isinstance(self._ids.shape[0], int) else 1
        length = max(min(12, self.context or 12), 4)
        vocabulary = self.step.graph.outputs[0].shape[-1]
        highest = vocabulary if isinstance(vocabulary, int) else 2
        ids = np.random.default_rng(0).integers(0, highest, (batch, length))
        sizes = dict.fromkeys(symbols_in(tuple(v.shape[1:] for v in self.sources)), length)
        sources = {v.name: np.ones((batch, *resolve(v.shape[1:], sizes))) for v in self.sources}
        kept = [*self.empty_caches(batch, BLOCK), *self.encode(sources, np.arange(batch))]
        kept += self.switches(ids, sources)
        expected = self.run(ids, 0, sources, kept)
        for past, end in itertools.pairwise((0, length // 2, length - 1, length)):
            actual = self.run(ids[:, :end], past, sources, kept)
        finite = np.isfinite(expected)
        if not np.allclose(actual, expected, 0, _TOLERANCE * expected[finite].std()):
            raise cannot_generate(
                "with a cache it gives other logits than without, so it is not causal, or its "
                "tokens meet outside attention"
            )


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
        self._next: list[Next] = []

    def logits(self, ids: Array, sources: Sources | None = None) -> Array:
        """Those of the token after each of the whole sequences `ids`. The last `sources` hold."""
        batch, length = ids.shape
        self._decoder.check_length(length)
        self._next = []
        if sources and not all(
            np.array_equal(x, self._sources.get(k, ())) for k, x in sources.items()
        ):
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
        return logits

    def next_logits(self, token: int) -> Array:
        """`logits` of the one sequence that it last had, with a further token."""
        if not (self._next or self._switches):
            room = min(self._capacity, self._decoder.context or self._capacity) - self._ids.shape[1]
            kept = [*self._arrays, *self._encoded]
            self._next = self._decoder.next_steps(self._ids, min(room, _AHEAD), self._sources, kept)
        if not self._next:
            return self.logits(np.append(self._ids, [[token]], 1))
        ids, run = self._next[-1]
        ids[0, -1] = token
        logits = run()[0][:, 0]
        self._ids = self._next.pop().ids
        return logits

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
