"""Runs a step's graph, and keeps the keys and values of the tokens that it has seen."""

from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Value
from qfuse.ir.sizes import resolve
from qfuse.runtime.executor import Executor
from qfuse.runtime.generation.step import CAPACITY, cannot_generate, derive_step, token_input
from qfuse.runtime.planning.planner import check_size

# The metadata that holds a Hugging Face model's generation settings.
GENERATION = "qfuse.generation"
_SMALLEST_CAPACITY = 64
# So many tokens are run at once, which bounds the memory of a long prompt's activations and mask.
_CHUNK = 512
# A step's logits may differ from a whole pass's by this share of their spread.
_TOLERANCE = 1e-2


class Decoder:
    """A causal language model. Any number of caches, in any threads, may share it."""

    def __init__(self, whole: Graph, threads: int | None = None) -> None:
        self.step, self._whole = derive_step(whole), whole
        self._ids = token_input(whole)
        self._executor = Executor(
            self.step.graph, threads=threads, release_weights=True, in_place=self.step.caches
        )
        context = self.setting("max_position_embeddings")
        self.context = context if isinstance(context, int) and context > 0 else None
        self._check()
        # Where the whole pass has not packed a weight itself, the step's is the only copy.
        for value, copy in self.step.copies.items():
            if copy.is_released and not value.is_released:
                value.release(lambda copy=copy: copy.data)  # type: ignore[misc]

    def setting(self, name: str) -> Any:
        """From the model's generation settings, or else its configuration."""
        sources = [self._whole.metadata.get(key) for key in (GENERATION, "qfuse.config")]
        found = [source.get(name) for source in sources if isinstance(source, dict)]
        return next((item for item in found if item is not None), None)

    def check_length(self, length: int) -> None:
        if self.context is not None and length > self.context:
            raise QfuseError(
                f"The sequence has reached {length} tokens, but the model's context holds "
                f"{self.context}. Give a shorter prompt, or ask for fewer new tokens."
            )

    def empty_caches(self, batch: int, capacity: int) -> list[Array]:
        sizes = {str(self._ids.shape[0]): batch, str(CAPACITY): capacity}
        shapes = [resolve(cache.shape, sizes) for cache in self.step.caches]
        check_size(4 * sum(int(np.prod(shape)) for shape in shapes))
        return [np.zeros(shape, np.float32) for shape in shapes]

    def run(self, ids: Array, past: int, caches: list[Array]) -> Array:
        """The last logits, if the caches hold `past` tokens. They then hold all."""
        inputs = [self._input(param, ids) for param in self._whole.inputs]
        (logits,) = self._executor.run([*inputs, np.arange(past, ids.shape[1]), *caches])
        return logits[:, 0]

    def _input(self, param: Value, ids: Array) -> Array:
        """Each input of a whole pass, for sequences without padding."""
        is_read = self.step.copies[param].users
        if param is self._ids or (not is_read and param.shape == self._ids.shape):
            return ids.astype(param.dtype)
        if param.name == "attention_mask":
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
        length = min(12, self.context or 12)
        vocabulary = self.step.graph.outputs[0].shape[-1]
        highest = vocabulary if isinstance(vocabulary, int) else 2
        ids = np.random.default_rng(0).integers(0, highest, (batch, length))
        cache, expected = Cache(self), Cache(self).logits(ids)
        actual = [cache.logits(ids[:, :end]) for end in (length // 2, length - 1, length)][-1]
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

    def logits(self, ids: Array) -> Array:
        """Those of the token after each of the whole sequences `ids`."""
        batch, length = ids.shape
        self._decoder.check_length(length)
        parents, past = self._common_start(ids[:, :-1])
        # A step that fails may have overwritten what follows.
        self._ids = ids[:, :past].copy()
        if not past or length > self._capacity or len(parents) != len(self._arrays[0]):
            self._move(parents, past, max(2 ** (length - 1).bit_length(), _SMALLEST_CAPACITY))
        elif moved := [row for row in range(batch) if parents[row] != row]:
            for value, array in zip(self._decoder.step.caches, self._arrays, strict=True):
                filled = _filled(value, array, past)
                filled[moved] = filled[parents[moved]]
        for start in range(past, length, _CHUNK):
            logits = self._decoder.run(ids[:, : start + _CHUNK], start, self._arrays)
        self._ids = ids.copy()
        return logits

    def _common_start(self, ids: Array) -> tuple[Array, int]:
        """For each row a kept one, and for how many tokens they all agree."""
        rows, length = np.arange(len(ids)), min(ids.shape[1], self._ids.shape[1])
        given, kept = ids[:, :length], self._ids[:, :length]
        if not (length and self._arrays) or np.array_equal(given, kept):
            return rows, length if self._arrays else 0
        agreeing = np.logical_and.accumulate(given[:, None] == kept, -1).sum(-1)
        return agreeing.argmax(1), int(agreeing.max(1).min())

    def _move(self, parents: Array, past: int, capacity: int) -> None:
        arrays = self._decoder.empty_caches(len(parents), capacity)
        for value, new, old in zip(self._decoder.step.caches, arrays, self._arrays, strict=False):
            if past:
                _filled(value, new, past)[:] = _filled(value, old, past)[parents]
        self._arrays, self._capacity = arrays, capacity


def _filled(cache: Value, array: Array, tokens: int) -> Array:
    return array[tuple(slice(tokens if size == CAPACITY else None) for size in cache.shape)]
